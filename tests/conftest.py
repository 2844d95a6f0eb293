import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tools.local_ray import keep_ray_local, local_ray

keep_ray_local()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("deep", settings.get_profile("seeded"), derandomize=False, max_examples=2000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture
def ctrl_c():
    """SIGINT raises `KeyboardInterrupt`. A shell has its background jobs ignore it."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.fixture(scope="session")
def ray_cluster():
    with local_ray():
        yield
