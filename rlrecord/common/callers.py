"""Which call a warning is about."""

import os
import sys


def level_of_caller() -> int:
    """The `stacklevel` of the user's call, however deep in the package the warning is given."""
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    return level
