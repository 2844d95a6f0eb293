"""The lines of a JSON file, each parsed without changing a value."""

import codecs
import io
import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import orjson

from rlrecord.interchange.files import BUFFER_BYTES
from rlrecord.interchange.memory import has_ulimit
from rlrecord.interchange.rllib_files.limits import TOO_DEEP, BadRecord, Budget
from rlrecord.interchange.rllib_files.parsing.archives import peek

_WIDE_ENCODINGS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_READ_BYTES = 2**24
#: About how many bytes the parser and Python's objects take for each of these: an item, a list, a float, a dict, a key.
_PARSED_BYTES = {b",": 24, b"[": 88, b".": 32, b"{": 88, b":": 72}
#: No character takes more than this on average, as it does in lists that hold only lists.
_MOST_PARSED_BYTES = 64
#: A shorter line is parsed without a look at the free memory, which would slow it down.
_JUDGED_BYTES = 2**22
#: The fewest characters, the sign included, of an int that does not fit in 64 bits.
_LONG_INT = 20
_SEARCHED_BYTES = 2**16
_SHORT_BYTES = 2**12
_AS_ZEROS = bytes.maketrans(b"-123456789", b"0" * 10)


def read_lines(stream: IO[bytes], budget: Budget) -> Iterator[bytes | BadRecord]:
    """Each line with its ending, or an error in place of one that is too long."""
    start = peek(stream)
    if encoding := next((name for mark, name in _WIDE_ENCODINGS.items() if start.startswith(mark)), None):
        text = io.TextIOWrapper(stream, encoding, newline="\n")

        def read(size: int, /) -> bytes:
            return text.readline(size).encode()
    else:
        read = stream.readline
    max_bytes = budget.max_line_bytes
    while line := read(min(max_bytes + 1, _READ_BYTES)):
        if line.endswith(b"\n") and len(line) <= max_bytes:
            # Files that were joined end to end have a mark wherever one began.
            yield line.removeprefix(codecs.BOM_UTF8)
        else:
            yield from _long_line(line, read, budget)


def _long_line(start: bytes, read: Callable[[int], bytes], budget: Budget) -> Iterator[bytes | BadRecord]:
    """The line that begins so. One that does not fit in memory is still measured, as it may be too long anyway."""
    line, refusal = io.BytesIO(), None  # It grows in place, where joining the reads would need twice the room.
    line.write(start.removeprefix(codecs.BOM_UTF8))
    size, more, max_bytes = len(start), start, budget.max_line_bytes
    while not more.endswith(b"\n") and size <= max_bytes and (more := read(BUFFER_BYTES)):
        size += len(more)
        if not refusal:
            try:
                budget.reserve(len(more))
                line.write(more)
            except MemoryError as error:
                refusal = error
    if size > max_bytes:
        yield BadRecord(f"it is longer than the limit of {max_bytes:,} bytes, which --max-line-bytes raises")
        while more and not more.endswith(b"\n"):
            more = read(_READ_BYTES)
    elif refusal:
        raise refusal
    else:
        yield _handed_over(line)


def _handed_over(buffer: io.BytesIO) -> bytes:
    """The buffer's bytes, which are not copied, and which it lets go of."""
    with buffer:
        return buffer.getvalue()


def parse_json(text: bytes | str, budget: Budget) -> Any:
    """The value of one line, by orjson where that is exact. Raises `BadRecord`."""
    data = text if isinstance(text, bytes) else text.encode(errors="replace")
    is_long = len(data) >= _JUDGED_BYTES
    if is_long and not budget.has_room(_MOST_PARSED_BYTES * len(data)):
        budget.reserve(_parsed_size(data))
    try:
        # orjson crashes the process when an allocation fails, where Python's parser raises `MemoryError`.
        if not (is_long and has_ulimit()) and not has_long_ints(data):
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


def _parsed_size(text: bytes) -> int:
    """About how much memory it takes to parse a line, judged by its punctuation."""
    counts = {mark: text.count(mark) for mark in _PARSED_BYTES}
    in_strings = max(0, len(text) - 4 * counts[b","] - 16 * counts[b"."])
    # The parser works on a copy of the line.
    return len(text) + in_strings + sum(count * _PARSED_BYTES[mark] for mark, count in counts.items())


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
    # For a short line, NumPy's cost for each call outweighs a plain search.
    if len(text) < _SHORT_BYTES and b"0" * _LONG_INT not in text.translate(_AS_ZEROS):
        return False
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
