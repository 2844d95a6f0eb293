"""The records of one source file."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from rlrecord.errors import ReadError, RLRecordError
from rlrecord.interchange import files
from rlrecord.interchange.files import ARCHIVE_ERRORS, SourceContent, SourceFile
from rlrecord.interchange.rllib_files.columns.column_types import TypePlan
from rlrecord.interchange.rllib_files.parsing import ray_tables
from rlrecord.interchange.rllib_files.parsing.json_lines import is_cut_short, parse_json, read_lines
from rlrecord.interchange.rllib_files.parsing.limits import BadRecord, Budget
from rlrecord.interchange.rllib_files.parsing.problems import Problems, Where
from rlrecord.interchange.rllib_files.parsing.records import RecordReader, SourceRecord
from rlrecord.interchange.rllib_files.parsing.short_lines import read_together

#: Short lines are read so many bytes at a time.
RUN_BYTES = 2**17

_SHORT_LINE_BYTES = 2**14
_PROGRESS_BYTES = 2**19
#: What NumPy and pyarrow raise when a table's values are not what its schema declares.
_TABLE_ERRORS = (pa.ArrowException, ValueError, TypeError, LookupError, AttributeError)


class FoundRecord(NamedTuple):
    record: SourceRecord
    #: Its bytes, as read and as unpacked.
    size: int
    where: Where


def read_source_records(
    file: SourceFile, plan: TypePlan, problems: Problems, max_line_bytes: int, advance: Callable[[int], None]
) -> Generator[FoundRecord, None, None]:
    done = unreported = 0
    try:
        with files.open_file(file) as stream:
            for content in files.contents(file, stream):
                read = _table_records if files.peek(content.stream) == ray_tables.MAGIC else _line_records
                for found in read(content, plan, problems, max_line_bytes):
                    unreported += found.size
                    yield found
                    del found
                    if unreported > _PROGRESS_BYTES and stream.seekable():
                        position = min(max(done, stream.tell()), file.size)
                        advance(position - done)
                        done, unreported = position, 0
    except ARCHIVE_ERRORS as error:
        problems.report(Where(str(file.location)), f"the archive cannot be read ({error})", ends_file=True)
    except RLRecordError:
        raise
    except OSError as error:
        raise ReadError(f"Cannot read {file.location}: {file.location.explain(error)}.") from error
    advance(file.size - done)


def _line_records(
    content: SourceContent, plan: TypePlan, problems: Problems, max_line_bytes: int
) -> Iterator[FoundRecord]:
    number = 0
    try:
        for run in _runs(read_lines(content.stream, max_line_bytes)):
            budget, where = Budget(max_line_bytes), Where(content.name, "line", number + 1)
            if len(run) > 1 and (record := read_together(run, plan, budget)) and problems.agrees(record, where, plan):
                yield FoundRecord(record, sum(map(len, run)) + budget.spent, where)
                number += len(run)
                continue
            for line in run:
                number += 1
                yield from _line_record(line, Where(content.name, "line", number), plan, problems, max_line_bytes)
    except (*ARCHIVE_ERRORS, UnicodeDecodeError) as error:
        problems.report(Where(content.name, "line", number + 1), f"the file is damaged here ({error})", ends_file=True)


def _runs(lines: Iterator[bytes | BadRecord]) -> Iterator[list[Any]]:
    """Consecutive short lines together, and any other by itself."""
    run: list[Any] = []
    size = 0
    try:
        for line in lines:
            is_short = isinstance(line, bytes) and len(line) < _SHORT_LINE_BYTES
            if is_short:
                run.append(line)
                size += len(run[-1])
            if not is_short or size >= RUN_BYTES:
                yield run
                run, size = [], 0
            if not is_short:
                yield [line]
    except Exception:
        yield run  # What precedes the damage is whole.
        raise
    yield run


def _line_record(
    line: bytes | BadRecord, where: Where, plan: TypePlan, problems: Problems, max_line_bytes: int
) -> Iterator[FoundRecord]:
    if isinstance(line, BadRecord):
        problems.report(where, line)
        return
    if not line or line.isspace():
        return
    try:
        parsed = parse_json(line)
    except BadRecord as error:
        if is_cut_short(line):
            problems.cut_short.append(str(where))
        else:
            problems.report(where, error)
        return
    budget = Budget(max_line_bytes)
    try:
        record = RecordReader(plan, budget).read(parsed)
    except BadRecord as error:
        problems.report(where, error)
        return
    del parsed
    if problems.accepts(record, where, plan):
        yield FoundRecord(record, len(line) + budget.spent, where)


def _table_records(
    content: SourceContent, plan: TypePlan, problems: Problems, max_line_bytes: int
) -> Iterator[FoundRecord]:
    def read(rows: ray_tables.TableRows, row: int | None) -> FoundRecord:
        budget = Budget(max_line_bytes)
        reader = RecordReader(plan, budget)
        try:
            record = reader.read_rows(rows.columns(budget)) if row is None else reader.read(rows.record(row, budget))
        except _TABLE_ERRORS as error:
            raise BadRecord(f"its values do not fit its schema ({str(error)[:200]})") from None
        size = rows.batch.nbytes // (1 if row is None else rows.batch.num_rows)
        return FoundRecord(record, size + budget.spent, Where(content.name, "row", before + (row or 0) + 1))

    before = 0
    try:
        for rows in ray_tables.read_table(content.stream, max_line_bytes):
            try:
                together = read(rows, None) if rows.are_alike_steps else None
            except BadRecord:
                together = None  # One by one, the bad row is found.
            if together and not problems.agrees(together.record, together.where, plan):
                together = None
            if together:
                yield together
            for row in range(0 if together else rows.batch.num_rows):
                try:
                    found = read(rows, row)
                    if problems.accepts(found.record, found.where, plan):
                        yield found
                except BadRecord as error:
                    problems.report(Where(content.name, "row", before + row + 1), error)
            before += rows.batch.num_rows
    except BadRecord as error:
        problems.report(Where(content.name), error, ends_file=True)
