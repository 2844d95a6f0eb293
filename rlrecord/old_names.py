"""Keeps the names that a released rlrecord put into RLlib's checkpoints importable. Nothing else uses them.

A pickle names each class and function by its module, and the configs of the first release name a good many. When
such a name is asked for and is no longer in its module, or the module itself is gone, `_OLD_NAMES` says what stands for
it now. Configs made since name only `rllib/checkpointed.py`, so the table grows only when a public name moves.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

_REMNANT = "old_names:Remnant"
#: By old module, then by old name: `"module:name"` of today. Both are without the leading `rlrecord.`.
#: One that ends in `()` is only called by a checkpoint's own code, and gets a `Forwarder`.
_OLD_NAMES = {
    # Public names, which a user's own function in a config may refer to.
    "conversion.convert": {"Conversion": ":Conversion", "convert": ":convert"},
    "dataset.episodes": {"Trajectory": ":Trajectory"},
    "dataset.joint": {"JointEpisode": ":JointEpisode"},
    "rllib.recording.writer": {"ParquetWriter": ":ParquetWriter", "output_to": "rllib.recording.record:output_to"},
    "rllib.replaying.old_stack.reader": {
        "ParquetReader": ":ParquetReader",
        "input_from": "rllib.replaying.old_stack.configure:input_from",
    },
    # What `record` and `output_to` left in a config.
    "rllib.hooks": {"around": "common.hooks:around()"},
    "rllib.recording.driver": {"Driver": "rllib.recording.driver:RunnerDriver()"},
    "rllib.recording.learner": {
        "LearnerDriver": "rllib.recording.callbacks:start_learner_driver()",
        "LearnerRecorder": "rllib.recording.learner:LearnerRecorder()",
    },
    "rllib.recording.options": {"RecordOptions": "rllib.checkpointed:RecordOptions"},
    "rllib.recording.record": {
        "_check_hooked": "rllib.recording.callbacks:check_hooked()",
        "_recorder": "rllib.recording.callbacks:new_stack_recorder()",
    },
    "rllib.recording.recorder": {"warn_if_scattered": "rllib.recording.driver:warn_if_scattered()"},
    # What `replay` and `input_from` left in a config.
    "rllib.replaying.new_stack.configure": {
        "_encodable_connector": "rllib.checkpointed:encodable_connector",
        "_recorded_policy": "rllib.checkpointed:recorded_policy",
    },
    "rllib.replaying.new_stack.connector": {"EncodableObservations": "rllib.checkpointed:EncodableObservations"},
    "rllib.replaying.new_stack.offline_data": {"ReplayData": "rllib.checkpointed:ReplayData"},
    "rllib.replaying.old_stack.marwil_faults": {
        "_training_step": "rllib.replaying.old_stack.marwil_faults:_training_step()"
    },
    "rllib.replaying.new_stack.restore": {"_wrap_restore": "rllib.checkpointed:allow_restoring"},
    "rllib.replaying.source": {"ReplaySource": "old_names:OldReplaySource"},
    # The insides of a pickled `Dataset`.
    "dataset.chunk": {"Chunk": _REMNANT, "Selection": _REMNANT},
    "dataset.scan": {"Scan": _REMNANT},
    "dataset.value_filters": {"_KeptRows": _REMNANT},
    "format.columns": {"Column": _REMNANT},
    "format.footer": {"Footer": _REMNANT, "PartEntry": _REMNANT},
    "format.layout": {"parse_layout": _REMNANT},
    "storage.file_plan": {"Slot": _REMNANT},
    "storage.location": {"Location": _REMNANT},
    "storage.parquet_in": {"ParquetFile": _REMNANT},
    "storage.records": {"Record": _REMNANT},
    "storage.segment": {"Segment": _REMNANT, "SegmentFile": _REMNANT, "_Content": _REMNANT},
}


class _Finder:
    """Comes first in `sys.meta_path`, and answers for the old modules alone."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        old = name.removeprefix("rlrecord.")
        if old == name or not (old in _OLD_NAMES or any(module.startswith(f"{old}.") for module in _OLD_NAMES)):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:  # It is gone, though a `__pycache__` may have kept its folder.
            return ModuleSpec(name, _Loader(name, ""), is_package=True)
        spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        vars(module)["__getattr__"] = functools.partial(_resolve, self.name)


def _resolve(module: str, name: str) -> Any:
    target = _OLD_NAMES.get(module.removeprefix("rlrecord."), {}).get(name)
    if target is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return Forwarder(module.removeprefix("rlrecord."), name) if target.endswith("()") else _load(target)


def _load(target: str) -> Any:
    module, _, name = target.removesuffix("()").partition(":")
    return getattr(importlib.import_module(f"rlrecord.{module}".rstrip(".")), name)


class Forwarder(NamedTuple):
    """Calls today's function. A config that is saved again keeps the old name, so today's is free to move."""

    module: str
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _load(_OLD_NAMES[self.module][self.name])(*args, **kwargs)


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class Remnant(tuple[Any, ...]):
    """Stands for any class that is gone. Its arguments are unpickled as its items, and its attributes as they were."""

    def __new__(cls, *arguments: Any) -> "Remnant":
        return super().__new__(cls, arguments)


class OldReplaySource:
    """Turns into a `ReplaySource` as it is unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        from rlrecord.rllib.checkpointed import ReplaySource

        origin = state["origin"]
        if hasattr(origin, "groups"):
            state |= {"origin": {"plain": plain_of_old_scan(origin)}, "name": origin.name}
        else:
            state["name"] = ReplaySource.of(origin).name
        self.__class__ = ReplaySource  # type: ignore[assignment]
        self.__setstate__(state)


def plain_of_old_scan(scan: Any) -> dict[str, Any]:
    """The first release pickled a `Scan` with all that it had read. This gives it as `dataset/plain_scan.py` would.

    Its objects may be of today's classes, but they have the attributes and the items of that release.
    """
    import numpy as np

    from rlrecord.storage.files.location import Location

    wanted, row_filters = scan.selection[:4], scan.selection[4]
    sources: dict[tuple[str, str], dict[str, Any]] = {}
    for file, group in scan.groups:
        footer, segment = vars(file.footer), getattr(file, "segment", None)
        at, policy = (file if segment is None else segment).location, str(footer["policy_id"])
        if (at.path, policy) not in sources:
            sources[at.path, policy] = {
                "location": Location(at._fs, at.path, at.scheme, at.secrets).to_plain(),
                "size": getattr(file, "size", 0),
                "journal": None
                if segment is None
                else (segment._content[0], [r.body_offset for r in segment._records]),
                "policy": policy,
                "groups": [],
                "kept": [],
            }
        parts = footer["row_groups"][group]
        key, rows = (footer["segment"], policy, *parts[0][:2]), sum(part[4] for part in parts)
        kept = np.ones(rows, np.uint8)
        for row_filter in row_filters:
            kept &= np.unpackbits(row_filter.bits[key], count=rows) if key in row_filter.bits else 0
        sources[at.path, policy]["groups"].append(group)
        sources[at.path, policy]["kept"].append(kept)
    for source in sources.values():
        source["kept"] = np.packbits(np.concatenate(source["kept"])).tobytes() if row_filters else None
    by_context = zip(("policies", "agents", "phases", "iterations"), wanted, strict=True)
    return {"name": scan.name, "sources": list(sources.values())} | {
        key: None if ids is None else list(ids) for key, ids in by_context
    }
