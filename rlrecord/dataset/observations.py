"""Observations as the env gave them.

`rlrecord.spaces` imports Gymnasium, which no other query needs, so it is imported only once there is a space to read.
"""

from typing import Any

from rlrecord.dataset.described import Meaning, ReadColumns, join_chunks, lacks_rows
from rlrecord.dataset.scan import Scan
from rlrecord.errors import QueryError
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS


def env_observations(scan: Scan, *, new: bool) -> Any:
    return join_chunks(scan, "observations", lambda chunk, file: own_observations(file, chunk.numpy, new=new))


def own_observations(file: Meaning, read_columns: ReadColumns, *, new: bool) -> Any:
    """The env's own observations in some rows of a file, or with `new` those that followed their actions."""
    key = "new_obs" if new else "obs"
    own_key = ENV_OBSERVATION_COLUMNS[key]
    if (stored := file.read(own_key, read_columns)) is not None and not lacks_rows(stored):
        return _in_space(stored, file.policy.get("env_observation_space"))
    if doubt := _doubt(file, key) or (stored is not None and f"have {own_key!r} in only some steps"):
        raise QueryError(
            f"The observations of {file.subject} {doubt}, so the env's own are not known. rlrecord.record stores those "
            f"of env runners as {own_key!r}, unless columns= leaves that out. to_numpy({key!r}) has the values as "
            "they were stored."
        )
    rows = file.read(key, read_columns)
    if rows is None or lacks_rows(rows):
        raise QueryError(f"Some steps of {file.subject} have no {key!r}. Filter them out first.")
    if file.transforms.get("flattened_observations"):
        rows = _unflattened(rows, file)
    return _in_space(rows, file.policy.get("observation_space"))


def _doubt(file: Meaning, key: str) -> str | None:
    """Why a file's column `key` is not or may not be the env's own, as the end of a sentence; None if it is."""
    if (names := file.transforms.get("observation_filter")) not in (None, "", "NoFilter"):
        return f"were rewritten by {names}"
    if "observation_filter" not in file.transforms:
        if file.origin.batches_are_draws:
            return "are a learner's batches, which come after any connectors"
        if file.origin.units_may_be_unknown:
            return "were converted from files that do not say whether a filter or a preprocessor rewrote them"
    # A recorder that lists the connectors has also named any rounding. A learner's does not, nor the first release's.
    if "connectors" in file.transforms or file.api_stack is None or "observation_space" not in file.policy:
        return None
    from rlrecord.spaces import documents, precision

    space = documents.partial_space_from_json(file.policy["observation_space"])
    if file.transforms.get("flattened_observations"):
        is_exact = precision.survives_flattening(space, _flattening(file))
        return None if is_exact else "were flattened to float32, which does not hold every value of their space"
    dtypes = {column.dtype for column in file.columns.values() if column.path[0] == key}
    is_rounded = precision.has_doubles(space) and "float32" in dtypes and "float64" not in dtypes
    return "were rounded from float64 to float32" if is_rounded else None


def _flattening(file: Meaning) -> Any:
    from rlrecord.spaces import flattening

    return flattening.OLD_STACK_OBSERVATIONS if file.api_stack == "old" else flattening.NEW_STACK_OBSERVATIONS


def _unflattened(rows: Any, file: Meaning) -> Any:
    from rlrecord.spaces import documents, flattening, precision

    space, how = documents.space_from_json(file.policy.get("observation_space")), _flattening(file)
    # The first release also called the old API stack's rescaling of an Atari Box a flattening.
    is_rescaled = space is not None and file.api_stack == "old" and precision.is_taken_for_atari(space)
    if space is None or is_rescaled or getattr(rows, "shape", ())[1:] != (flattening.flat_size(space, how),):
        raise QueryError(
            f"The observations of {file.subject} went through a preprocessor that cannot be undone by their space, so "
            "the env's own are not known. to_numpy('obs') has the values as they were stored."
        )
    return flattening.unflatten(rows, space, how)


def _in_space(rows: Any, document: dict[str, Any] | None) -> Any:
    if document is None:
        return rows
    from rlrecord.spaces import documents, precision

    return precision.in_dtypes_of(documents.partial_space_from_json(document), rows)
