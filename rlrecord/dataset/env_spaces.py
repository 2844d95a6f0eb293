"""The one observation space and the one action space that the env of a scan's rows had, if the footers tell.

`rlrecord.spaces` imports Gymnasium, which no other query needs, so it is imported only once there is a space to read.
"""

from typing import Any, Literal

from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.described import Meaning, describe_sources
from rlrecord.dataset.policy_text import space_text
from rlrecord.dataset.scan import Scan
from rlrecord.errors import QueryError
from rlrecord.format.layout import ACTIONS_FOR_ENV

SpaceName = Literal["observation_space", "action_space"]

_MOST_LISTED = 5


class _NoOneSpace(QueryError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` tells, and tools that look at every attribute go on."""


def env_space(scan: Scan, name: SpaceName) -> Any:
    """The Gymnasium space that all the files with selected rows state. Raises if there is no such one."""
    stated = stated_spaces(scan, name)
    if not stated:
        raise _NoOneSpace(f"No policy meets all the filters, so there is no {name}.")
    for document, files in stated:
        if document is None:
            choose = f" The others state one: choose them with {_filter_for(stated)}." if len(stated) > 1 else ""
            raise _NoOneSpace(f"The env's {name} is not known for {_whose(files)}: {_why_not(files[0], name)}.{choose}")
    from rlrecord.spaces.documents import space_from_json

    first, *others = spaces = [space_from_json(document) for document, _ in stated]
    for space, (document, files) in zip(spaces, stated, strict=True):
        if space is None:
            raise _NoOneSpace(
                f"The env's {name} of {_whose(files)} is {space_text(document)}, which cannot be rebuilt from the "
                "files. Take it from the env."
            )
    if any(other != first for other in others):
        kinds = [f"{space} for {_whose(files)}" for space, (_, files) in zip(spaces, stated, strict=True)]
        raise _NoOneSpace(
            f"The dataset has no one {name}: it is {_listed(kinds, '; ')}. Choose one with {_filter_for(stated)}."
        )
    return first


def stated_spaces(scan: Scan, name: SpaceName) -> list[tuple[dict[str, Any] | None, list[Meaning]]]:
    """Each distinct JSON that the files have for the env's space, or None for none, with those files."""
    # Filters that leave no step still leave files to describe.
    chunks = scan.filled_chunks or [Chunk(source, 0) for source in scan.sources]
    # A writer's other files may speak for one that says nothing, so the writer is part of what makes files alike.
    footers = {id(chunk.footer): chunk for chunk in chunks}.values()
    unlike = {(c.footer.writer_id, c.footer.run_id, str(c.policy_id), repr(c.footer.policy)): c for c in footers}
    stated: dict[str, tuple[dict[str, Any] | None, list[Meaning]]] = {}
    for file in describe_sources(scan, unlike.values()).values():
        document = _env_document(file, name)
        stated.setdefault(repr(document), (document, []))[1].append(file)
    return list(stated.values())


def _env_document(file: Meaning, name: SpaceName) -> dict[str, Any] | None:
    """A footer's `observation_space` is that of `obs`, and a learner states the spaces of its module."""
    if name == "action_space":
        is_envs = not (file.origin.batches_are_draws and file.transforms.get(ACTIONS_FOR_ENV))
    elif "env_observation_space" in file.policy:
        return dict(file.policy["env_observation_space"])
    elif "observation_filter" in file.transforms:
        is_envs = file.transforms["observation_filter"] in (None, "", "NoFilter")
    else:
        is_envs = not file.origin.batches_are_draws
    return file.policy.get(name) if is_envs else None


def _why_not(file: Meaning, name: SpaceName) -> str:
    if name in file.policy:
        return f"the files state only the policy's, {space_text(file.policy[name])}, which a connector may have changed"
    return f"the files state none. rlrecord.record states it, and a Writer does if it is given {name}="


def _whose(files: list[Meaning]) -> str:
    return _listed(list(dict.fromkeys(f"policy {file.policy_id!r} in run {file.run_id!r}" for file in files)), ", ")


def _listed(items: list[str], separator: str) -> str:
    more = f"{separator}and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
    return separator.join(items[:_MOST_LISTED]) + more


def _filter_for(stated: list[tuple[Any, list[Meaning]]]) -> str:
    """How to keep the files of one space."""

    def tells_apart(*fields: str) -> bool:
        keys = [{tuple(getattr(file, field) for field in fields) for file in files} for _, files in stated]
        return sum(map(len, keys)) == len(set().union(*keys))

    if tells_apart("policy_id"):
        return "filter(policy_id=...)"
    if tells_apart("run_id"):
        return "filter(run=...)"
    return "filter(run=..., policy_id=...)" if tells_apart("run_id", "policy_id") else "open, by their folders or files"
