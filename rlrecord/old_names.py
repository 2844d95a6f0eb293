"""Keeps the names that a released rlrecord put into RLlib's checkpoints importable. Nothing else uses them.

A pickle names each class and function by its module, and the configs of the first release name a good many. When
such a name is asked for and its module lacks it, or the module itself is gone, `_OLD_NAMES` says what stands for it.
Later releases' configs name only `rllib/checkpointed.py`, so the table grows only when one of the first release's
names moves, which `tests/release/test_checkpoints.py` notices.
"""

import functools
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

#: The classes inside a pickled `Dataset`. Only their attributes are needed, by `plain_of_old_scan`.
_DATASET_INSIDES = """
    dataset.chunk:Chunk dataset.chunk:Selection dataset.scan:Scan dataset.value_filters:_KeptRows format.columns:Column
    format.footer:Footer format.footer:PartEntry format.layout:parse_layout storage.file_plan:Slot
    storage.location:Location storage.parquet_in:ParquetFile storage.records:Record storage.segment:Segment
    storage.segment:SegmentFile storage.segment:_Content
"""
#: Each old name, and today's. Both are without the leading `rlrecord.`. One that ends in `()` is only called by a
#: checkpoint's own code, and gets a `Forwarder`.
_OLD_NAMES = dict.fromkeys(_DATASET_INSIDES.split(), "old_names:Remnant") | {
    # Public names, which a user's own function in a config may refer to.
    "conversion.convert:Conversion": ":Conversion",
    "conversion.convert:convert": ":convert",
    "dataset.episodes:Trajectory": ":Trajectory",
    "dataset.joint:JointEpisode": ":JointEpisode",
    "rllib.recording.writer:output_to": ":output_to",
    "rllib.replaying.old_stack.reader:input_from": ":input_from",
    # What `record` and `output_to` left in a config.
    "rllib.hooks:around": "common.hooks:around()",
    "rllib.recording.driver:Driver": "rllib.recording.driver:RunnerDriver()",
    "rllib.recording.learner:LearnerDriver": "rllib.recording.driver:LearnerDriver()",
    "rllib.recording.options:RecordOptions": "rllib.checkpointed:RecordOptions",
    "rllib.recording.record:_check_hooked": "rllib.recording.callbacks:check_hooked()",
    "rllib.recording.record:_recorder": "rllib.recording.callbacks:new_stack_recorder()",
    "rllib.recording.recorder:warn_if_scattered": "rllib.recording.driver:warn_if_scattered()",
    # What `replay` and `input_from` left in a config.
    "rllib.replaying.new_stack.configure:_encodable_connector": "rllib.checkpointed:encodable_connector",
    "rllib.replaying.new_stack.configure:_recorded_policy": "rllib.checkpointed:recorded_policy",
    "rllib.replaying.new_stack.restore:_wrap_restore": "rllib.checkpointed:allow_restoring",
    "rllib.replaying.source:ReplaySource": "old_names:OldReplaySource",
}


class _Finder:
    """Comes first in `sys.meta_path`, and answers only for the old modules and the packages that held them."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        module = name.removeprefix("rlrecord.")
        if module == name or not any(old.startswith((f"{module}:", f"{module}.")) for old in _OLD_NAMES):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:  # It is gone, though a `__pycache__` may have kept its folder.
            return ModuleSpec(name, _OldNamesLoader(name, ""), is_package=True)
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _OldNamesLoader(name, spec.origin)
        return spec


class _OldNamesLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        vars(module)["__getattr__"] = functools.partial(_resolve, self.name)


def _resolve(module: str, name: str) -> Any:
    old = f"{module.removeprefix('rlrecord.')}:{name}"
    if old not in _OLD_NAMES:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return Forwarder(old) if _OLD_NAMES[old].endswith("()") else _todays(old)


def _todays(old: str) -> Any:
    return pkgutil.resolve_name(f"rlrecord.{_OLD_NAMES[old]}".replace(".:", ":").removesuffix("()"))


class Forwarder(NamedTuple):
    """Calls today's function. A config that is saved again keeps the old name, so today's is free to move."""

    old: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _todays(self.old)(*args, **kwargs)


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

        if hasattr(state["origin"], "groups"):  # It is a scan, and not a tuple of paths.
            state["origin"] = {"plain": plain_of_old_scan(state["origin"])}
        self.__class__ = ReplaySource  # type: ignore[assignment]
        self.__setstate__(state | {"is_as_stored": True})


def plain_of_old_scan(scan: Any) -> dict[str, Any]:
    """The first release pickled a `Scan` with all that it had read. This gives it as `dataset/plain_scan.py` would.

    Its objects may be of today's classes, but they have the attributes and the items of that release.
    """
    import numpy as np

    from rlrecord.storage.files.location import Location
    from rlrecord.storage.parquet.reading import footer_bytes

    row_filters = scan.selection[4]
    sources: dict[tuple[str, str], dict[str, Any]] = {}
    for file, group in scan.groups:
        footer, segment = vars(file.footer), getattr(file, "segment", None)
        at, policy = (file if segment is None else segment).location, str(footer["policy_id"])
        if (at.path, policy) not in sources:
            location = Location(at._fs, at.path, at.scheme, at.secrets).to_plain()
            journal = None if segment is None else (segment._content[0], [r.body_offset for r in segment._records])
            source = {"location": location, "size": getattr(file, "size", 0), "journal": journal, "policy": policy}
            sources[at.path, policy] = source | {"footer": None if journal else footer_bytes(file.metadata)}
            sources[at.path, policy] |= {"groups": [], "kept": []}
        # A part's items began with its batch and its position in that, and the fifth was its rows.
        parts = footer["row_groups"][group]
        key, rows = (footer["segment"], policy, *parts[0][:2]), sum(part[4] for part in parts)
        kept = np.ones(rows, np.uint8)
        for row_filter in row_filters:
            kept &= np.unpackbits(row_filter.bits[key], count=rows) if key in row_filter.bits else 0
        sources[at.path, policy]["groups"].append(group)
        sources[at.path, policy]["kept"].append(kept)
    for source in sources.values():
        source["kept"] = np.packbits(np.concatenate(source["kept"])).tobytes() if row_filters else None
    policies, agents, phases, iterations = (None if ids is None else list(ids) for ids in scan.selection[:4])
    wanted = {"policies": policies, "agents": agents, "phases": phases, "iterations": iterations}
    return {"name": scan.name, **wanted, "sources": list(sources.values())}
