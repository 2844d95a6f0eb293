"""Libraries that only some users need, each of which an extra of the package installs."""

import importlib
from typing import Any

from rlrecord.errors import ConfigError

_EXTRA_OF_MODULE = {"h5py": "hdf5", "tensordict": "tensordict"}


def import_extra(module: str, purpose: str) -> Any:
    """The module, or an error that says how to install it. `purpose` begins its sentence: "Reading HDF5"."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:  # It is installed, and lacks something itself.
            raise
        remedy = f"Install it with: pip install 'rlrecord[{_EXTRA_OF_MODULE[module]}]'"
        raise ConfigError(f"{purpose} needs {module}. {remedy}") from error
