"""A warning about a local path whose recording may end up on several machines' disks."""

import warnings
from typing import Any

import ray

from rlrecord import ray_compat
from rlrecord.errors import RLRecordWarning
from rlrecord.recording.options import LOGDIR, RecordOptions
from rlrecord.rllib.recording import trial_folder


def warn_if_scattered(options: RecordOptions, config: Any, *, of_learners: bool = False) -> None:
    """Warn, beside the algorithm, if a trial, runners or learners on other nodes would write to their own disks."""
    remotes = config.num_learners if of_learners else config.num_env_runners or config.evaluation_num_env_runners
    storage = ray_compat.trial_storage()
    if not (remotes or storage) or (nodes := count_nodes()) == 1:
        return
    if storage and options.path == LOGDIR:
        options = options.resolved(trial_folder.folder_of_trial(storage, options))
        if not remotes and trial_folder.sees_experiment(options):
            return
    if not options.is_url:
        kept = "learners' batches" if of_learners else "runners' steps"
        _warn(
            f"{options.path} is a local path, but this Ray cluster has {nodes} nodes. Unless that folder is shared "
            f"between them, each node keeps its own {kept if remotes else 'trials'}. Record to a shared folder or to "
            "a URL such as s3://bucket/run."
        )


def count_nodes() -> int:
    return sum(bool(node["Alive"]) for node in ray.nodes()) if ray.is_initialized() else 1


def _warn(message: str) -> None:
    warnings.warn(message, RLRecordWarning, stacklevel=4)
