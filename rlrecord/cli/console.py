"""All that the commands print. Whatever they pass in is shown as text, never obeyed as markup or escapes.

Results go to standard output; progress, warnings and errors go to standard error.
"""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlrecord.building.tasks import OnProgress, ProgressCounter
from rlrecord.common.plain import plain
from rlrecord.common.text import safe, show

_NARROWEST_WRAPPED = 24
_UNBOUNDED = 10**6


def say(text: str) -> None:
    """Print one line of a result."""
    print(_printable(text))


def complain(kind: Literal["warning", "error"], message: Any) -> None:
    style = "bold red" if kind == "error" else "bold yellow"
    _console(stderr=True).print(Text.assemble((f"{kind}: ", style), safe(message)), soft_wrap=True)


def print_json(document: Any) -> None:
    """Strict JSON in ASCII, so that it is safe on a terminal too. NaN and infinity become null."""
    print(json.dumps(plain(document, strict=True), indent=2 if sys.stdout.isatty() else None, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], *, title: str | None = None) -> None:
    """Numbers are aligned right. Columns that do not fit a terminal go on in another table below; none is cut."""
    rows = [list(row) for row in rows]
    cells = [[_printable(show(value)) for value in row] for row in rows]
    names = [_printable(name) for name in header]
    console = _console()
    if title:
        console.print(Text(_printable(title), "bold"), soft_wrap=True)
    widths = [max(map(cell_len, column)) for column in zip(names, *cells, strict=True)]
    for number, columns in enumerate(_fitting(widths, console.width)):
        table = Table(box=None, pad_edge=False, header_style="bold cyan", show_header=any(names))
        for column in columns:
            is_numeric = all(isinstance(row[column], int | float | None) for row in rows)
            table.add_column(Text(names[column]), justify="right" if is_numeric else "left", overflow="fold")
        for row in cells:
            table.add_row(*(Text(row[column]) for column in columns))
        if number:
            console.print()
        # Rich fills each line with spaces up to the table's width.
        for line in console.render_lines(table, pad=False):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            text.rstrip()
            console.print(text, soft_wrap=True)


def print_fields(fields: Mapping[str, Any], *, title: str | None = None) -> None:
    """A name and a value on each line. Fields that are None are left out."""
    print_table(["", ""], [(name, show(value)) for name, value in fields.items() if value is not None], title=title)


@contextlib.contextmanager
def progress(description: str, total: int | None = None) -> Iterator[OnProgress]:
    """A bar that disappears when the work is done. It is drawn only if standard error is a terminal."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = _console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(safe(description), total=total)
    with bar if console.is_terminal else contextlib.nullcontext():
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextlib.contextmanager
def watch_chunks(description: str, total: int) -> Iterator[Callable[[], None]]:
    """A bar for a pass over a scan's chunks, as `watched_by` takes it."""
    with progress(description, total) as on_progress:
        yield ProgressCounter(on_progress, total).advance


class _Console(Console):
    """Leaves a closed pipe to `main`, where Rich would exit with a status of its own."""

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def _console(*, stderr: bool = False) -> Console:
    """A console that obeys no markup, and that wraps lines only on a terminal."""
    console = _Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNBOUNDED
    return console


def _printable(text: str) -> str:
    """The text with escapes for control characters, and for what standard output cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    return safe(text).encode(encoding, "backslashreplace").decode(encoding)


def _fitting(widths: list[int], available: int) -> Iterator[list[int]]:
    """Groups of columns, each led by the first, which tells the rows apart."""
    group, used = [0], widths[0]
    for column, width in list(enumerate(widths))[1:]:
        # The last column may wrap rather than start a table of its own.
        needed = min(width, _NARROWEST_WRAPPED) if column == len(widths) - 1 else width
        if len(group) > 1 and used + 2 + needed > available:
            yield group
            group, used = [0], widths[0]
        group.append(column)
        used += 2 + width
    yield group
