"""Makes the rows that a sampler puts into one batch mean the same, or says why they cannot."""

import warnings
from collections.abc import Mapping

from rlrecord.common.arguments import ColumnNames
from rlrecord.dataset.actions import INPUTS
from rlrecord.dataset.meanings import disagreement, keys_of, steps_without, warn_if_mixed
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.unit_view import in_same_units, unconverted_inputs
from rlrecord.errors import QueryError, RLRecordWarning
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import is_float, parse_dtype
from rlrecord.format.layout import CONTEXT_COLUMNS

#: Whole numbers and floats in one of these are not the same values, as pixels and scaled pixels are not.
_KEYS_OF_SPACES = ("obs", "new_obs", "actions", "prev_actions")


def reconciled(scan: Scan, columns: ColumnNames) -> Scan:
    """One dataset's scan with its actions in the same units. What still disagrees gets a warning, as in a table."""
    (scan,) = in_same_units([scan])
    warn_if_mixed(scan, columns, with_spaces=True)
    if INPUTS in keys_of(scan, columns) and (fault := unconverted_inputs(scan)):
        warnings.warn(fault, RLRecordWarning, stacklevel=3)
    return scan


def reconciled_mix(scans: Mapping[int, Scan], columns: ColumnNames) -> tuple[dict[int, Scan], list[str]]:
    """The scans of a mix's datasets, by their numbers, and the columns to read. They come from `in_same_units`.

    By default those are the ones that every step has. It raises if the datasets do not mean the same by one.
    """
    scans = {number: of_filled_files(scan) for number, scan in scans.items()}
    together = all_together(scans)
    fault_of_inputs = next(filter(None, map(unconverted_inputs, scans.values())), None)
    if columns is None:
        key_by_name = {column.name: str(column.path[0]) for column in together.written_columns}
        shared = {key for key in {key_by_name[name] for name in together.step_names} if not _lacking(scans, key)}
        if fault_of_inputs or disagreement(scans, [INPUTS]):
            shared.discard(INPUTS)
        names = [name for name in together.step_names if key_by_name[name] in shared]
    else:
        names = together.resolve(columns)
    keys = keys_of(together, names)
    if fault := disagreement(scans, keys) or (INPUTS in keys and fault_of_inputs):
        raise QueryError(fault)
    if columns is None and not names:
        raise QueryError("The datasets of the mix have no column in common. Mix datasets of the same kind of steps.")
    for name in names:
        if name not in CONTEXT_COLUMNS:
            _check_forms(scans, name)
    return dict(scans), names


def all_together(scans: Mapping[int, Scan]) -> Scan:
    """A scan of a row group from each file of these scans, for what footers say of their columns."""
    groups = {id(chunk.source): (chunk.source, chunk.group) for scan in scans.values() for chunk in scan.filled_chunks}
    return Scan(list(groups.values()), name="the mix")


def of_filled_files(scan: Scan) -> Scan:
    """The same rows, from a scan in which a file whose rows were all filtered out has no say."""
    filled = Scan(scan.groups, scan.selection, scan.name)
    filled.chunks = scan.filled_chunks
    return filled


def _lacking(scans: Mapping[int, Scan], name: str) -> str | None:
    """Which of the datasets has steps without a column, if any has."""
    for number, scan in scans.items():
        if lacking := steps_without(scan, name):
            return f"{lacking:,} of the {scan.rows:,} steps of dataset {number}, {scan.name}"
    return None


def _check_forms(scans: Mapping[int, Scan], name: str) -> None:
    if lacking := _lacking(scans, name):
        raise QueryError(
            f"The column {name!r} of the mix is missing in {lacking}. Give columns=[...] without it, or add it to "
            "that dataset with save(path, transform)."
        )
    numbers: dict[str, dict[str, None]] = {}
    for number, scan in scans.items():
        for source in scan.unlike_sources:
            numbers.setdefault(_form_in_words(source.footer.columns.get(name)), {})[str(number)] = None
    if len(numbers) > 1:
        forms = "; ".join(f"{form} (dataset {', '.join(having)})" for form, having in numbers.items())
        raise QueryError(
            f"The column {name!r} has different forms in the mix: {forms}. Give columns=[...] without it, keep one "
            "policy with filter(policy_id=...), or change it in one dataset with save(path, transform)."
        )


def _form_in_words(column: Column | None) -> str:
    """What must be the same in all the files that have a column. One API stack's ids are text, the other's ints."""
    if column is None:
        return "nested"
    if column.name == "eps_id":
        return "ids"
    if column.holds_objects:
        return "text" if column.codec.is_text else "objects"
    kind = "numbers"
    if column.path[0] in _KEYS_OF_SPACES:
        kind = "floats" if is_float(parse_dtype(column.dtype)) else "whole numbers"
    return f"{kind} of shape {list(column.shape)}"
