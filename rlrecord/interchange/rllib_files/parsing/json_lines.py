"""The lines of a JSON file, each parsed without changing a value."""

import codecs
import io
import json
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import orjson

from rlrecord.interchange.rllib_files.limits import TOO_DEEP, BadRecord
from rlrecord.interchange.rllib_files.parsing.archives import peek

_WIDE_ENCODINGS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_READ_BYTES = 2**24
#: The fewest characters, the sign included, of an int that does not fit in 64 bits.
_LONG_INT = 20
_SEARCHED_BYTES = 2**16


def read_lines(stream: IO[bytes], max_bytes: int) -> Iterator[bytes | BadRecord]:
    """Each line with its ending, or an error in place of one that is too long."""
    start = peek(stream)
    if encoding := next((name for mark, name in _WIDE_ENCODINGS.items() if start.startswith(mark)), None):
        text = io.TextIOWrapper(stream, encoding, newline="\n")

        def read(size: int, /) -> bytes:
            return text.readline(size).encode()
    else:
        read = stream.readline
    while line := read(min(max_bytes + 1, _READ_BYTES)):
        size = len(line)
        if not line.endswith(b"\n"):
            reads = [line]
            while not line.endswith(b"\n") and size <= max_bytes and (line := read(_READ_BYTES)):
                reads.append(line)
                size += len(line)
            line = b"".join(reads) if size <= max_bytes else line
            reads.clear()
        if size <= max_bytes:
            # Files that were joined end to end have a mark wherever one began.
            yield line.removeprefix(codecs.BOM_UTF8)
            continue
        yield BadRecord(f"it is longer than the limit of {max_bytes:,} bytes, which --max-line-bytes raises")
        while line and not line.endswith(b"\n"):
            line = read(_READ_BYTES)


def parse_json(text: bytes | str) -> Any:
    """The value of one line, by orjson where that is exact. Raises `BadRecord`."""
    try:
        if not has_long_ints(text if isinstance(text, bytes) else text.encode(errors="replace")):
            return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise BadRecord(TOO_DEEP) from None
    # Python's own parser is slower, but knows NaN, Infinity, lone surrogates and ints of any size.
    try:
        return json.loads(text.decode() if isinstance(text, bytes) else text)
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None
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


def has_long_ints(text: bytes) -> bool:
    """Whether an int, such as a UUID, may be beyond 64 bits. orjson would read it as a float.

    A regular expression would take longer than the parsing.
    """
    codes = np.frombuffer(text, np.uint8)
    for start in range(0, len(codes) - _LONG_INT, _SEARCHED_BYTES):
        block = codes[start : start + _SEARCHED_BYTES + _LONG_INT]
        in_number = block - np.uint8(ord("-")) <= ord("9") - ord("-")
        runs = in_number & ((block | 1) != ord("/"))  # Neither "." nor "/", which lie between "-" and the digits.
        for shift in (1, 2, 4, 8, 4):  # Each lengthens the runs that are marked, to 20 in the end.
            runs = runs[:-shift] & runs[shift:]
        if (runs[1:] > in_number[:-_LONG_INT]).any():
            return True
    return False
