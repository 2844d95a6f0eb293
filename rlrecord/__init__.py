"""Record RL trajectories to Parquet, query them, and train from them.

Each name is imported on first use, so that writing and reading never import Ray or torch.

Example:
    The examples in these docstrings read this recording, of two episodes with 3 and 2 steps.

    >>> import numpy as np
    >>> import rlrecord
    >>> with rlrecord.Writer("runs/demo", metadata={"note": "a demo"}) as writer:
    ...     for episode, length in enumerate([3, 2]):
    ...         t = np.arange(length)
    ...         steps = {
    ...             "eps_id": np.full(length, episode),
    ...             "t": t,
    ...             "obs": np.float32([[episode, step] for step in t]),
    ...             "new_obs": np.float32([[episode, step + 1] for step in t]),
    ...             "actions": t % 2,
    ...             "action_dist_inputs": np.zeros((length, 2), np.float32),
    ...             "rewards": np.ones(length, np.float32),
    ...             "terminateds": t == length - 1,
    ...             "new_infos": [{"won": episode == 0}] * length,
    ...         }
    ...         writer.write(steps, agent_id="player", iteration=episode + 1)
    >>> rlrecord.open("runs/demo").summary()["return"].tolist()
    [3.0, 2.0]
"""

# ruff: noqa: I001
import importlib
from typing import TYPE_CHECKING, Any

from rlrecord import errors, old_names
from rlrecord._version import __version__ as __version__

old_names.install()

#: The public names besides the errors, by the module that defines them.
_NAMES = {
    "dataset.dataset": ["Dataset", "open"],
    "dataset.sampling.mix": ["Mix", "mix"],
    "dataset.sampling.sampler": ["Sampler"],
    "dataset.statistics": ["Statistics"],
    "dataset.trajectories.joint": ["JointEpisode"],
    "dataset.trajectories.trajectory": ["Trajectory"],
    "evaluating.evaluate": ["evaluate"],
    "evaluating.report": ["Estimate", "Evaluation"],
    "jobs.compaction.compact": ["Compaction", "compact"],
    "jobs.convert": ["Conversion", "convert"],
    "jobs.recover": ["recover"],
    "jobs.verification.checks": ["Finding"],
    "jobs.verification.verify": ["Verification", "verify"],
    "recording.envs.record_env": ["record_env"],
    "rllib.markers": ["without_recording"],
    "rllib.recording.record": ["output_to", "record"],
    "rllib.recording.writer": ["ParquetWriter"],
    "rllib.replaying.old_stack.configure": ["input_from"],
    "rllib.replaying.old_stack.reader": ["ParquetReader"],
    "rllib.prefilling.prefill": ["Prefill", "prefill"],
    "rllib.replaying.replay": ["replay"],
    "rllib.warm_start": ["warm_start"],
    "storage.journal.recovery": ["Recovery"],
    "storage.writer": ["Writer"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
_MODULES |= {name: "errors" for name in vars(errors) if name.endswith(("Error", "Warning"))}

if TYPE_CHECKING:  # Type checkers take `name as name` for a public name, and cannot read a computed `__all__`.
    from rlrecord.dataset.dataset import Dataset as Dataset, open as open
    from rlrecord.dataset.sampling.mix import Mix as Mix, mix as mix
    from rlrecord.dataset.sampling.sampler import Sampler as Sampler
    from rlrecord.dataset.statistics import Statistics as Statistics
    from rlrecord.dataset.trajectories.joint import JointEpisode as JointEpisode
    from rlrecord.dataset.trajectories.trajectory import Trajectory as Trajectory
    from rlrecord.errors import *  # noqa: F403
    from rlrecord.evaluating.evaluate import evaluate as evaluate
    from rlrecord.evaluating.report import Estimate as Estimate, Evaluation as Evaluation
    from rlrecord.jobs.compaction.compact import Compaction as Compaction, compact as compact
    from rlrecord.jobs.convert import Conversion as Conversion, convert as convert
    from rlrecord.jobs.recover import recover as recover
    from rlrecord.jobs.verification.checks import Finding as Finding
    from rlrecord.jobs.verification.verify import Verification as Verification, verify as verify
    from rlrecord.recording.envs.record_env import record_env as record_env
    from rlrecord.rllib.markers import without_recording as without_recording
    from rlrecord.rllib.recording.record import output_to as output_to, record as record
    from rlrecord.rllib.recording.writer import ParquetWriter as ParquetWriter
    from rlrecord.rllib.replaying.old_stack.configure import input_from as input_from
    from rlrecord.rllib.replaying.old_stack.reader import ParquetReader as ParquetReader
    from rlrecord.rllib.prefilling.prefill import Prefill as Prefill, prefill as prefill
    from rlrecord.rllib.replaying.replay import replay as replay
    from rlrecord.rllib.warm_start import warm_start as warm_start
    from rlrecord.storage.journal.recovery import Recovery as Recovery
    from rlrecord.storage.writer import Writer as Writer
else:
    __all__ = sorted([*_MODULES, "__version__"])


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rlrecord' has no attribute {name!r}")
    try:
        module = importlib.import_module(f"rlrecord.{_MODULES[name]}")
    except ImportError as error:
        if not (error.name or "").startswith("ray."):
            raise
        remedy = "Upgrade rlrecord, or install a Ray that it was tested with."
        raise ImportError(f"rlrecord.{name} needs what this Ray lacks: {error}. {remedy}", name=error.name) from error
    value = globals()[name] = getattr(module, name)
    return value


def __dir__() -> list[str]:
    return [*_MODULES, "__version__"]
