"""What every writer does before it stores anything: it encodes and checks batches, and describes the run."""

import math
import os
import time
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from rlrecord._version import __version__
from rlrecord.errors import BatchError, ConfigError, RLRecordWarning
from rlrecord.format.arrays import is_foreign_array, to_numpy
from rlrecord.format.batch import Batch, Id
from rlrecord.format.encode import EncodedPart, encode_batch
from rlrecord.format.footer import FORMAT_VERSION
from rlrecord.format.objects import values
from rlrecord.storage.files.location import policy_folder

_MAX_FOLDER_NAME = 255
_MAX_METADATA_DEPTH = 12
_MAX_WARNINGS = 1000


class Intake:
    """Checks and encodes batches for one writer, and keeps its description of the run.

    `metadata` and `strict` are as for `Writer`.

    Attributes:
        description: The writer, and what it knows of the run and the policies.
        clock: When the latest batch was written, in microseconds since 1970.
    """

    def __init__(self, metadata: Mapping[str, Any] | None = None, *, strict: bool = False) -> None:
        if not isinstance(metadata, Mapping | None):
            raise ConfigError(f"metadata is a {type(metadata).__name__}; expected a dict.")
        self.writer_id = os.urandom(6).hex()
        self.clock = 0
        self.description: dict[str, Any] = {
            "version": FORMAT_VERSION,
            "writer_id": self.writer_id,
            "run": {"libraries": {"rlrecord": __version__, "numpy": np.__version__, "pyarrow": pa.__version__}},
            "policies": {},
        }
        self._strict = strict
        self._warned_keys: set[str] = set()
        self._checked_policies: set[Id] = set()
        self.describe({"user": _spelled_out(metadata or {})}, None)

    def describe(self, run: Mapping[str, Any] | None, policies: Mapping[Any, Mapping[str, Any]] | None) -> None:
        """Add to the description. It is replaced and not changed, so whoever holds it may take their time."""
        policies = {str(policy_id): facts for policy_id, facts in (policies or {}).items()}
        plain, _ = values.split({"run": run or {}, "policies": policies}, "metadata", self._report)
        added = orjson.loads(values.to_text(plain))
        old_run, old_policies = self.description["run"], self.description["policies"]
        libraries = old_run["libraries"] | added["run"].get("libraries", {})
        changed_policies = {key: old_policies.get(key, {}) | facts for key, facts in added["policies"].items()}
        new_run = old_run | added["run"] | {"libraries": libraries}
        self.description = self.description | {"run": new_run, "policies": old_policies | changed_policies}

    def encode(self, batch: Batch) -> list[EncodedPart]:
        parts = encode_batch(batch, self._report)
        for part in parts:
            policy_id = part.layout.policy_id
            if policy_id not in self._checked_policies:
                if len(policy_folder(policy_id)) > _MAX_FOLDER_NAME:
                    raise BatchError(f"The policy id {policy_id!r} is too long for the name of a folder. Shorten it.")
                self._checked_policies.add(policy_id)
        return parts

    def tick(self) -> int:
        """The time of the next batch, which is later than the last one's whatever the system's clock does."""
        self.clock = max(self.clock + 1, time.time_ns() // 1000)
        return self.clock

    def _report(self, key: str, value: Any) -> None:
        """Warn once for each key, or refuse if strict, that a value can be stored only as its `repr`."""
        kind = type(value).__name__
        article = "an" if kind.lower().startswith(tuple("aeio")) else "a"  # A "u" is mostly spoken as in "a UUID".
        problem = f"{key} holds {article} {kind}, which cannot be stored"
        if self._strict:
            raise BatchError(f"{problem}. Convert it to numbers, text, arrays, lists or dicts, or drop strict=True.")
        if key not in self._warned_keys and len(self._warned_keys) < _MAX_WARNINGS:
            self._warned_keys.add(key)
            message = f"{problem}; its repr is stored instead. strict=True refuses it."
            warnings.warn(message, RLRecordWarning, stacklevel=2)


def _spelled_out(value: Any, depth: int = 0) -> Any:
    """Metadata has no type notes, so what would be null without one becomes lists or text."""
    if isinstance(value, np.ndarray | np.generic) or is_foreign_array(value):
        value = to_numpy(value).tolist()
    if isinstance(value, Mapping) and depth < _MAX_METADATA_DEPTH:
        return {key: _spelled_out(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset) and depth < _MAX_METADATA_DEPTH:
        return [_spelled_out(item, depth + 1) for item in value]
    is_beyond_json = (
        isinstance(value, complex | bytes | bytearray | os.PathLike)
        or (isinstance(value, float) and not math.isfinite(value))
        or (isinstance(value, int) and not -(2**63) <= value < 2**64)
    )
    return str(value) if is_beyond_json else value
