"""A Ray cluster that talks to nothing but this machine. The demo, the tests and the benchmarks start Ray only so.

`python -m tools.local_ray SCRIPT` runs a script that starts Ray by itself.
"""

import atexit
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]


def keep_ray_local() -> None:
    """Set up the environment, which child processes inherit. Call it before Ray is imported."""
    home = Path(tempfile.mkdtemp(prefix="rlrecord-home-"))
    owner = os.getpid()
    atexit.register(lambda: shutil.rmtree(home, ignore_errors=True) if os.getpid() == owner else None)
    # Without this file Ray asks the clouds' metadata services where it is, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Despite its name, this binds Ray to loopback on Linux too.
        AWS_EC2_METADATA_DISABLED="true",
        OMP_NUM_THREADS="1",
        PYTHONPATH=os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")])),
    )


@contextlib.contextmanager
def local_ray(num_cpus: int = 8) -> Iterator[None]:
    """More logical CPUs than a small machine has cores, so that every actor gets scheduled."""
    import ray

    ray.init(
        address="local",
        num_cpus=num_cpus,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=500 * 2**20,
        _node_ip_address="127.0.0.1",
        _system_config={"prestart_worker_first_driver": False, "enable_worker_prestart": False},
    )
    try:
        yield
    finally:
        ray.shutdown()


if __name__ == "__main__":
    keep_ray_local()
    sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))
