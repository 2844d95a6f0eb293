"""Record RL trajectories to Parquet, query them, and train from them.

Each name is imported on first use, so that writing and reading never import Ray or torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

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
    from rlrecord.conversion.convert import Conversion, convert
    from rlrecord.dataset.dataset import Dataset, open
    from rlrecord.dataset.episodes import Trajectory
    from rlrecord.dataset.joint import JointEpisode
    from rlrecord.dataset.sampling.sampler import Sampler
    from rlrecord.rllib.recording.record import record
    from rlrecord.rllib.recording.writer import ParquetWriter, output_to
    from rlrecord.rllib.replaying.old_stack.reader import ParquetReader, input_from
    from rlrecord.rllib.replaying.replay import replay
    from rlrecord.storage.writer import Writer

_MODULES = {
    "Conversion": "conversion.convert",
    "Dataset": "dataset.dataset",
    "JointEpisode": "dataset.joint",
    "ParquetReader": "rllib.replaying.old_stack.reader",
    "ParquetWriter": "rllib.recording.writer",
    "Sampler": "dataset.sampling.sampler",
    "Trajectory": "dataset.episodes",
    "Writer": "storage.writer",
    "convert": "conversion.convert",
    "input_from": "rllib.replaying.old_stack.reader",
    "open": "dataset.dataset",
    "output_to": "rllib.recording.writer",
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
