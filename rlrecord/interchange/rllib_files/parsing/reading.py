"""The records of one source file, whether it holds lines of JSON or a Parquet table, bare or in an archive."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa

from rlrecord.errors import ReadError, RLRecordError
from rlrecord.interchange.files import SourceFile, open_file
from rlrecord.interchange.rllib_files.columns.tuples import Tuples
from rlrecord.interchange.rllib_files.limits import UNCHECKED_BYTES, BadRecord, Budget, OutOfMemory
from rlrecord.interchange.rllib_files.parsing.archives import ARCHIVE_ERRORS, contents, peek
from rlrecord.interchange.rllib_files.parsing.json_lines import is_cut_short, parse_json, read_lines
from rlrecord.interchange.rllib_files.parsing.leaves import LeafReader, read_record, read_steps
from rlrecord.interchange.rllib_files.parsing.long_lines import LONG_LINE_BYTES, parse_long_line
from rlrecord.interchange.rllib_files.parsing.problems import Problems
from rlrecord.interchange.rllib_files.parsing.ray_tables import PARQUET_MAGIC, TableRows, read_table
from rlrecord.interchange.rllib_files.parsing.short_lines import read_together
from rlrecord.interchange.rllib_files.records import SourceRecord, leaf_bytes
from rlrecord.storage.file_plan import MAX_FILE_BYTES

#: Short lines are read so many bytes at a time.
RUN_BYTES = 2**17

_SHORT_LINE_BYTES = 2**14
_PROGRESS_BYTES = 2**19
#: Writing rows that cannot be cut into batches takes at least so many copies of them.
_WRITER_COPIES = 1.5
#: What NumPy and pyarrow raise when a table's values are not what its schema declares.
_TABLE_ERRORS = (pa.ArrowException, ValueError, TypeError, LookupError, AttributeError)

#: A record, its size in bytes as read and as unpacked, and where it begins, for messages.
FoundRecord = tuple[SourceRecord, int, str]


def read_source_records(
    file: SourceFile,
    tuples: Tuples,
    problems: Problems,
    new_budget: Callable[[], Budget],
    advance: Callable[[int], None],
) -> Generator[FoundRecord, None, None]:
    """The good records, in order. `problems` is told of the others, and `advance` of each further count of bytes."""
    done = unreported = 0
    try:
        with open_file(file) as stream:
            for name, content in contents(file, stream):
                if cause := _other_format(name, peek(content)):
                    problems.report(name, cause, ends_file=True)
                    continue
                reader = _ContentReader(name, tuples, problems, new_budget)
                read = reader.table_records if peek(content) == PARQUET_MAGIC else reader.line_records
                for record, size, where in read(content):
                    unreported += size
                    yield record, size, where
                    del record  # It may be large, and would stay in memory while the next is read.
                    if unreported > _PROGRESS_BYTES and stream.seekable():
                        position = min(max(done, stream.tell()), file.size)
                        advance(position - done)
                        done, unreported = position, 0
    except MemoryError as error:
        raise OutOfMemory.at(str(file.location), error) from None
    except ARCHIVE_ERRORS as error:
        problems.report(str(file.location), f"the archive cannot be read ({error})", ends_file=True)
    except RLRecordError:
        raise
    except OSError as error:
        raise ReadError(f"Cannot read {file.location}: {file.location.explain(error)}.") from error
    advance(file.size - done)


def _other_format(name: str, start: bytes) -> str | None:
    """Why a file that begins so is not read, if it is of a format that users have steps in."""
    if start == b"\x89HDF":
        return "it is HDF5, which is read only from a path or glob that ends in .hdf5 or .h5"
    if start == b"ARRO":
        return "it is an Arrow or Feather file, which is read only within a Minari dataset. Save it as Parquet"
    if name.lower().removesuffix(".gz").endswith((".csv", ".tsv")) and not start.startswith(b"{"):
        return (
            "CSV is not read, because it has no one way to spell a vector. Read it with pandas, make one column of "
            "each vector, and save it with to_parquet"
        )
    return None


@dataclass
class _ContentReader:
    """Reads a file, or one member of an archive.

    Alike lines or rows are first tried together, for speed. If that fails they are read one by one, which finds the
    one that is bad.
    """

    name: str
    tuples: Tuples
    problems: Problems
    new_budget: Callable[[], Budget]

    def line_records(self, stream: IO[bytes]) -> Iterator[FoundRecord]:
        lines_read = 0
        try:
            for run in _runs(read_lines(stream, self.new_budget())):
                budget, where = self.new_budget(), f"{self.name}, line {lines_read + 1}"
                record = read_together(run, self.tuples, budget) if len(run) > 1 else None
                if record and self.problems.accepts(record, where, self.tuples, quietly=True):
                    yield record, sum(map(len, run)) + budget.spent, where
                    lines_read += len(run)
                    continue
                run.reverse()
                while run:  # A line is taken out, so that its text can go as soon as it has been parsed.
                    yield from self._line_record(run.pop(), f"{self.name}, line {lines_read + 1}")
                    lines_read += 1
        except MemoryError as error:
            raise OutOfMemory.at(f"{self.name}, line {lines_read + 1}", error) from None
        except (*ARCHIVE_ERRORS, UnicodeDecodeError) as error:
            cause = f"the file is damaged here ({error})"
            self.problems.report(f"{self.name}, line {lines_read + 1}", cause, ends_file=True)

    def _line_record(self, line: bytes | BadRecord, where: str) -> Iterator[FoundRecord]:
        if isinstance(line, BadRecord):
            self.problems.report(where, line)
            return
        if not line or line.isspace():
            return
        budget, size = self.new_budget(), len(line)
        try:
            parsed = (size >= LONG_LINE_BYTES and parse_long_line(line, budget)) or parse_json(line, budget)
        except BadRecord as error:
            if is_cut_short(line):
                self.problems.cut_short.append(where)
            else:
                self.problems.report(where, error)
            return
        del line
        try:
            record = read_record(parsed, LeafReader(self.tuples, budget))
        except BadRecord as error:
            self.problems.report(where, error)
            return
        del parsed
        if self.problems.accepts(record, where, self.tuples):
            yield _found(record, size, budget, where)

    def table_records(self, stream: IO[bytes]) -> Iterator[FoundRecord]:
        number = 1
        try:
            for rows in read_table(stream, self.new_budget()):
                if together := self._table_record(rows, None, number):
                    yield together
                else:
                    records = (self._table_record(rows, row, number + row) for row in range(rows.batch.num_rows))
                    yield from filter(None, records)
                number += rows.batch.num_rows
        except MemoryError as error:
            raise OutOfMemory.at(f"{self.name}, row {number}", error) from None
        except BadRecord as error:
            self.problems.report(self.name, error, ends_file=True)

    def _table_record(self, rows: TableRows, row: int | None, number: int) -> FoundRecord | None:
        """One row, or with `row=None` all of them. None if they are unlike or bad, which only a single row reports."""
        budget, where = self.new_budget(), f"{self.name}, row {number}"
        reader = LeafReader(self.tuples, budget)
        try:
            if row is not None:
                record, size = read_record(rows.record(row, budget), reader), rows.batch.nbytes // rows.batch.num_rows
            elif rows.are_alike_steps:
                record, size = read_steps(rows.columns(budget), reader), rows.batch.nbytes
            else:
                return None
            found = _found(record, size, budget, where)
        except MemoryError as error:  # pyarrow's is among its other errors, but says nothing against the row.
            raise OutOfMemory.at(where, error) from None
        except (BadRecord, *_TABLE_ERRORS) as error:
            if row is not None:
                misfit = f"its values do not fit its schema ({str(error)[:200]})"
                self.problems.report(where, error if isinstance(error, BadRecord) else misfit)
            return None
        return found if self.problems.accepts(record, where, self.tuples, quietly=row is None) else None


def _found(record: SourceRecord, size: int, budget: Budget, where: str) -> FoundRecord:
    """A record that was read from so many bytes, if there is also the memory to write it."""
    size += budget.spent
    for steps in record.policies.values() if size > UNCHECKED_BYTES else ():
        total = leaf_bytes(steps.leaves)
        uncut = total if steps.per_sequence else total // max(1, steps.rows)
        budget.reserve(max(int(_WRITER_COPIES * uncut), min(total, MAX_FILE_BYTES)))
    return record, size, where


def _runs(lines: Iterator[bytes | BadRecord]) -> Iterator[list[Any]]:
    """Consecutive short lines together, and any other by itself."""
    run: list[Any] = []
    size = 0
    try:
        for line in lines:
            if isinstance(line, bytes) and len(line) < _SHORT_LINE_BYTES:
                run.append(line)
                size += len(line)
                if size >= RUN_BYTES:
                    yield run
                    run, size = [], 0
            else:
                yield run
                run, size, alone = [], 0, [line]
                del line
                yield alone
    except Exception:
        yield run  # What precedes the damage is whole.
        raise
    yield run
