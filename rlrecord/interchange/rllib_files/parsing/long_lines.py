"""A long line whose frames are plain JSON numbers, parsed a few rows at a time.

Parsed whole, each byte of a frame takes about 50, first in the parser and then in lists. So a batch's large columns
are cut out of the text, and go straight into arrays. Any doubt leaves the line to `parse_json`, which alone decides
what is an error. Either way gives the same steps.
"""

import os
import re
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.interchange.rllib_files.columns.arrays import to_array
from rlrecord.interchange.rllib_files.limits import MAX_NESTING, BadRecord, Budget
from rlrecord.interchange.rllib_files.parsing.json_lines import parse_json
from rlrecord.interchange.rllib_files.parsing.leaves import COUNTED_COLUMNS, first_present

LONG_LINE_BYTES = 2**23

_BLOCK_BYTES = 2**18
#: The value of a key, if it is at least a block of nested lists of numbers, with the brackets that open its first row.
_NUMBERS = re.compile(rb": ?(\[(\[{1,15})[-+.,0-9eE \[\]]{%d,}\])" % _BLOCK_BYTES)
#: Blocks with the dtypes of one of these sets join to the dtype that their rows would get together.
_JOINABLE = ({"uint8", "int64"}, {"float32", "float64"})


def parse_long_line(line: bytes, budget: Budget) -> dict[str, Any] | None:
    """The batch in a line, with arrays for its large columns, or None if the line has to be parsed whole."""
    arrays: dict[str, Array] = {}
    rest: list[bytes | memoryview] = []
    text, done = memoryview(line), 0
    try:
        for match in _NUMBERS.finditer(line):
            if (array := _array(line, *match.span(1), len(match[2]), budget)) is not None:
                mark = os.urandom(16).hex()
                arrays[mark] = array
                # If the numbers lie inside a string, these quotes make the line invalid.
                rest += [text[done : match.start(1)], f'"{mark}"'.encode()]
                done = match.end(1)
        if not arrays:
            return None
        rest.append(text[done:])
        budget.reserve(sum(map(len, rest)))
        record = parse_json(b"".join(rest), budget)
    except BadRecord:
        return None
    if type(record) is not dict:
        return None
    policies = record.get("policy_batches", {"": record})
    for batch in policies.values() if type(policies) is dict else ():
        if type(batch) is dict and type(counted := batch.get(first_present(batch, COUNTED_COLUMNS))) is list:
            _put_back(batch, arrays, len(counted))
    return None if arrays else record


def _array(line: bytes, start: int, end: int, row_depth: int, budget: Budget) -> Array | None:
    """The list in this range of the line, if its rows are numbers of one shape and kind."""
    between_rows = b"]" * row_depth + b","
    blocks: list[Array] = []
    start, end = start + 1, end - 1
    while start <= end:
        found = line.find(between_rows, start + _BLOCK_BYTES, end)
        stop = end if found < 0 else found + row_depth
        budget.reserve(2 * (stop - start))
        block = to_array(parse_json(b"[%b]" % line[start:stop], budget))
        blocks.append(block)
        dtypes = {block.dtype.name, blocks[0].dtype.name}
        if not block.size or block.shape[1:] != blocks[0].shape[1:] or not any(dtypes <= kind for kind in _JOINABLE):
            return None
        budget.reserve(block.nbytes)
        start = stop + 1
    budget.reserve(sum(block.size for block in blocks) * max(block.itemsize for block in blocks))
    return np.concatenate(blocks)


def _put_back(columns: dict[str, Any], arrays: dict[str, Array], steps: int, depth: int = 0) -> None:
    """Move arrays to where their marks are. Infos keep their lists, and so does what may be a tuple of columns."""
    for key, value in columns.items():
        if depth > MAX_NESTING or (not depth and key in (*INFO_COLUMNS, "type")):
            continue
        if type(value) is dict:
            _put_back(value, arrays, steps, depth + 1)
        elif type(value) is str and value in arrays and steps not in arrays[value].shape[1:]:
            columns[key] = arrays.pop(value)
