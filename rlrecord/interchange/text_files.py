"""Rows as CSV or JSON Lines."""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import numpy as np
import orjson

from rlrecord.common.plain import plain
from rlrecord.common.text import safe
from rlrecord.dataset.tables.blocks import ValueBlock, block_rows
from rlrecord.dataset.tables.typed import as_text

# What a spreadsheet takes for the start of a formula, also in full width or after blanks and controls.
_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f\ufeff\u200b]*[-=+@\uff0d\uff1d\uff0b\uff20]")
# The characters that a terminal obeys and JSON leaves as they are. It escapes the other controls itself.
_UNESCAPED_CONTROL = re.compile(r"[\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_strictly_plain = functools.partial(plain, strict=True)


def write_csv(file: TextIO, names: Sequence[str], blocks: Iterable[ValueBlock], *, escape: bool) -> None:
    """Write a header and the rows. Arrays and objects become JSON.

    Text is always quoted, as some spreadsheets split at semicolons too.

    Args:
        escape: Spell out control characters, for output that may reach a terminal.
    """

    def text(value: Any) -> str:
        shown = value if isinstance(value, str) else _json(value) if hasattr(value, "ndim") else as_text(value)
        shown = f"'{shown}" if _FORMULA.match(shown) else shown
        shown = safe(shown) if escape else as_text(shown)
        return '"' + shown.replace('"', '""') + '"'

    def cells(values: list[Any]) -> list[str]:
        if set(map(type, values)) <= {str, type(None)}:
            texts = {value: "" if value is None else text(value) for value in set(values)}
            return [texts[value] for value in values]
        return ["" if value is None else str(value) if isinstance(value, _NUMBERS) else text(value) for value in values]

    file.write(",".join(map(text, names)) + "\n")
    for block in blocks:
        # Readers skip an empty line, which a single missing value would make.
        lines = (",".join(row) or '""' for row in zip(*map(cells, block.values()), strict=True))
        file.writelines(f"{line}\n" for line in lines)


def write_jsonl(file: TextIO, names: Sequence[str], blocks: Iterable[ValueBlock], *, escape: bool) -> None:
    """Write an object for each row. NaN and infinity become null, and control characters are always escaped."""
    for block in blocks:
        lines = "".join(f"{_json(dict(zip(block, row, strict=True)))}\n" for row in block_rows(block))
        file.write(_UNESCAPED_CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", lines))


def _json(value: Any) -> str:
    try:
        return orjson.dumps(value, _strictly_plain, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS).decode()
    except orjson.JSONEncodeError:  # A huge int, a tuple as a key, or text that is not valid Unicode.
        return json.dumps(_strictly_plain(value), separators=(",", ":"))
