"""Observations as the env gave them.

`rlrecord.spaces` imports Gymnasium, which no other query needs, so it is imported only once there is a space to read.
"""

from functools import partial
from typing import Any

import numpy as np

from rlrecord.common.trees import tree_leaves
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.described import join_chunks, read_key
from rlrecord.dataset.scan import Scan
from rlrecord.errors import QueryError
from rlrecord.format.footer import Footer
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS


def env_observations(scan: Scan, *, new: bool) -> Any:
    return join_chunks(scan, "observations", partial(observations_of_chunk, key="new_obs" if new else "obs"))


def observations_of_chunk(chunk: Chunk, policy: dict[str, Any], key: str) -> Any:
    """The env's own values of the column `obs` or `new_obs` in a chunk's selected rows."""
    subject = f"policy {chunk.policy_id!r} in {chunk.source.location}"
    own_key = ENV_OBSERVATION_COLUMNS[key]
    if (own := read_key(chunk, own_key)) is not None and not _lacks_rows(own):
        return _in_space(own, policy.get("env_observation_space"))
    doubt = _doubt(chunk.footer, policy, key) or (own is not None and f"have {own_key!r} in only some steps")
    if doubt:
        raise QueryError(
            f"The observations of {subject} {doubt}, so the env's own are not known. They are stored as {own_key!r} "
            f"when rlrecord.record records env runners, unless columns= leaves that out. to_numpy({key!r}) has the "
            "values as they were stored."
        )
    rows = read_key(chunk, key)
    if rows is None or _lacks_rows(rows):
        raise QueryError(f"Some steps of {subject} have no {key!r}. Filter them out first.")
    if (policy.get("transforms") or {}).get("flattened_observations"):
        rows = _unflattened(rows, policy, chunk.footer, subject)
    return _in_space(rows, policy.get("observation_space"))


def _doubt(footer: Footer, policy: dict[str, Any], key: str) -> str | None:
    """Why a file's column `key` is not or may not be the env's own, as the end of a sentence; None if it is."""
    transforms = policy.get("transforms") or {}
    if (names := transforms.get("observation_filter")) not in (None, "", "NoFilter"):
        return f"were rewritten by {names}"
    if "observation_filter" not in transforms:
        if footer.origin.batches_are_draws:
            return "are a learner's batches, which come after any connectors"
        if footer.origin.units_may_be_unknown:
            return "were converted from files that do not say whether a filter or a preprocessor rewrote them"
    # The first release stored no `env_obs` of what RLlib had rounded, and did not name the rounding.
    if footer.run.get("api_stack") is None or "observation_space" not in policy:
        return None
    from rlrecord.spaces import documents, precision

    space = documents.partial_space_from_json(policy["observation_space"])
    if transforms.get("flattened_observations"):
        is_exact = precision.survives_flattening(space, _flattening(footer))
        return None if is_exact else "were flattened to float32, which does not hold every value of their space"
    has_doubles = any(column.path[0] == key and column.dtype == "float64" for column in footer.columns.values())
    return "were rounded from float64 to float32" if precision.has_doubles(space) and not has_doubles else None


def _flattening(footer: Footer) -> Any:
    from rlrecord.spaces import flattening

    is_old = footer.run.get("api_stack") == "old"
    return flattening.OLD_STACK_OBSERVATIONS if is_old else flattening.NEW_STACK_OBSERVATIONS


def _unflattened(rows: Any, policy: dict[str, Any], footer: Footer, subject: str) -> Any:
    from rlrecord.spaces import documents, flattening

    space, how = documents.space_from_json(policy.get("observation_space")), _flattening(footer)
    if space is None or getattr(rows, "shape", ())[1:] != (flattening.flat_size(space, how),):
        raise QueryError(
            f"The observations of {subject} were flattened, but the file states no space that they fit, so the "
            "env's own are not known. to_numpy('obs') has the values as they were stored."
        )
    return flattening.unflatten(rows, space, how)


def _in_space(rows: Any, document: dict[str, Any] | None) -> Any:
    if document is None:
        return rows
    from rlrecord.spaces import documents, precision

    return precision.in_dtypes_of(documents.partial_space_from_json(document), rows)


def _lacks_rows(value: Any) -> bool:
    return any(np.ma.is_masked(rows) for _, rows in tree_leaves(value))
