import os

import pytest
from hypothesis import HealthCheck, settings

from tools.local_ray import keep_ray_local, local_ray

keep_ray_local()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("deep", settings.get_profile("seeded"), derandomize=False, max_examples=2000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture(scope="session")
def ray_cluster():
    with local_ray():
        yield
