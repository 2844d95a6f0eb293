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

import importlib
from typing import TYPE_CHECKING, Any

from rlrecord import old_names
from rlrecord._version import __version__
from rlrecord.errors import (
    BatchError,
    ConfigError,
    ConversionError,
    DamageError,
    DatasetNotFoundError,
    FormatError,
    QueryError,
    ReadError,
    RLRecordError,
    RLRecordWarning,
    VersionError,
    WriteError,
)

if TYPE_CHECKING:
    from rlrecord.dataset.dataset import Dataset, open
    from rlrecord.dataset.sampling.sampler import Sampler
    from rlrecord.dataset.trajectories.episodes import Trajectory
    from rlrecord.dataset.trajectories.joint import JointEpisode
    from rlrecord.jobs.convert import Conversion, convert
    from rlrecord.rllib.recording.record import output_to, record
    from rlrecord.rllib.recording.writer import ParquetWriter
    from rlrecord.rllib.replaying.old_stack.configure import input_from
    from rlrecord.rllib.replaying.old_stack.reader import ParquetReader
    from rlrecord.rllib.replaying.replay import replay
    from rlrecord.storage.writer import Writer

old_names.install()

_MODULES = {
    "Conversion": "jobs.convert",
    "Dataset": "dataset.dataset",
    "JointEpisode": "dataset.trajectories.joint",
    "ParquetReader": "rllib.replaying.old_stack.reader",
    "ParquetWriter": "rllib.recording.writer",
    "Sampler": "dataset.sampling.sampler",
    "Trajectory": "dataset.trajectories.episodes",
    "Writer": "storage.writer",
    "convert": "jobs.convert",
    "input_from": "rllib.replaying.old_stack.configure",
    "open": "dataset.dataset",
    "output_to": "rllib.recording.record",
    "record": "rllib.recording.record",
    "replay": "rllib.replaying.replay",
}

__all__ = [
    "BatchError",
    "ConfigError",
    "Conversion",
    "ConversionError",
    "DamageError",
    "Dataset",
    "DatasetNotFoundError",
    "FormatError",
    "JointEpisode",
    "ParquetReader",
    "ParquetWriter",
    "QueryError",
    "RLRecordError",
    "RLRecordWarning",
    "ReadError",
    "Sampler",
    "Trajectory",
    "VersionError",
    "WriteError",
    "Writer",
    "__version__",
    "convert",
    "input_from",
    "open",
    "output_to",
    "record",
    "replay",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rlrecord' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"rlrecord.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
