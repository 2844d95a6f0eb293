"""An algorithm that is stopped whatever the test does."""

import contextlib


@contextlib.contextmanager
def built(config):
    algorithm = config.build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()
