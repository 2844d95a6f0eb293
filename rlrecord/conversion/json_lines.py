"""The lines of a JSON file, each parsed without changing a value."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

import orjson

from rlrecord.conversion import limits
from rlrecord.conversion.files import peek
from rlrecord.conversion.limits import BadRecord

#: A float of this size may have been an int in the text.
ROUNDED_FROM = 9e18

_WIDE_ENCODINGS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_PIECE_BYTES = 2**24
_LARGE_EXPONENT = re.compile(rb"e\+?[1-9][0-9]+[],}]")


def read_lines(stream: IO[bytes], max_bytes: int) -> Iterator[bytes | BadRecord]:
    """Each line with its ending, or an error in place of one that is too long."""
    start = peek(stream)
    if encoding := next((name for mark, name in _WIDE_ENCODINGS.items() if start.startswith(mark)), None):
        text = io.TextIOWrapper(stream, encoding, newline="\n")

        def read(size: int, /) -> bytes:
            return text.readline(size).encode()
    else:
        read = stream.readline
    while line := read(min(max_bytes + 1, _PIECE_BYTES)):
        if line.endswith(b"\n") and len(line) <= max_bytes:
            yield line.removeprefix(codecs.BOM_UTF8)
            continue
        pieces, size = [line], len(line)
        while not line.endswith(b"\n") and size <= max_bytes and (line := read(_PIECE_BYTES)):
            pieces.append(line)
            size += len(line)
        if size <= max_bytes:
            line = b"".join(pieces)
            pieces.clear()
            # Files that were joined end to end have a mark wherever one began.
            yield line.removeprefix(codecs.BOM_UTF8)
            continue
        pieces.clear()
        yield BadRecord(f"it is longer than the limit of {max_bytes:,} bytes, which --max-line-bytes raises")
        while line and not line.endswith(b"\n"):
            line = read(_PIECE_BYTES)


def parse_json(text: bytes | str) -> Any:
    try:
        record = orjson.loads(text)
        if not _may_have_rounded(record):
            return record
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise limits.too_deep() from None
    # Python's own parser is slower, but knows NaN, Infinity, lone surrogates and ints of any size.
    try:
        return json.loads(text.decode() if isinstance(text, bytes) else text)
    except RecursionError:
        raise limits.too_deep() from None
    except json.JSONDecodeError as error:
        raise BadRecord(
            f"it is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1}); "
            "each line must be one whole object"
        ) from None
    except UnicodeDecodeError as error:
        raise BadRecord(f"it is not UTF-8 text (at byte {error.start + 1})") from None
    except ValueError as error:
        raise BadRecord(f"it holds a number that cannot be read ({str(error)[:60]})") from None


def is_cut_short(line: bytes) -> bool:
    """Whether a line that is not valid JSON looks like the one that a writer died in."""
    # After a power cut, a file may end in zeros.
    body = line.rstrip(b"\0").strip()
    is_open = body.startswith(b"{") and (not body.endswith(b"}") or body.count(b"{") > body.count(b"}"))
    return not line.endswith(b"\n") and (is_open or not body)


def _may_have_rounded(node: Any, depth: int = 0) -> bool:
    """orjson reads an int beyond 64 bits, such as a UUID, as a float.

    Looking at every number would cost more than orjson saves. Ids fill a column, so a column of numbers is
    judged by its first row; objects such as infos are searched whole.
    """
    if type(node) is not dict or depth > limits.MAX_NESTING:
        return False
    for value in node.values():
        first = value[0] if type(value) is list and value else value
        kind = type(first)
        if kind is float:
            if not -ROUNDED_FROM < first < ROUNDED_FROM:
                return True
        elif kind is not dict and first is not None:
            continue
        elif type(value) is dict:
            if _may_have_rounded(value, depth + 1):
                return True
        elif value and any(value) and has_rounded_objects(value):
            return True
    return False


def has_rounded_objects(rows: list[Any]) -> bool:
    """Whether any number in these objects is so large that orjson may have rounded it."""
    try:
        return _LARGE_EXPONENT.search(orjson.dumps(rows)) is not None
    except orjson.JSONEncodeError:
        raise limits.too_deep() from None
