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
    from rlrecord.conversion.convert import convert
    from rlrecord.dataset.dataset import Dataset, open
    from rlrecord.rllib.reader import ParquetReader, input_from
    from rlrecord.rllib.record import record
    from rlrecord.rllib.replay import replay
    from rlrecord.rllib.writer import ParquetWriter, output_to
    from rlrecord.storage.writer import Writer

_MODULES = {
    "Dataset": "dataset.dataset",
    "ParquetReader": "rllib.reader",
    "ParquetWriter": "rllib.writer",
    "Writer": "storage.writer",
    "convert": "conversion.convert",
    "input_from": "rllib.reader",
    "open": "dataset.dataset",
    "output_to": "rllib.writer",
    "record": "rllib.record",
    "replay": "rllib.replay",
}

__all__ = [
    "BatchError",
    "ConfigError",
    "ConversionError",
    "DamageError",
    "Dataset",
    "DatasetNotFoundError",
    "FormatError",
    "ParquetReader",
    "ParquetWriter",
    "QueryError",
    "RLRecordError",
    "RLRecordWarning",
    "ReadError",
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
