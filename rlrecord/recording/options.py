"""What to record and where: checked once in the user's process, then carried to every runner and learner."""

import inspect
import os
import tempfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rlrecord.common.arguments import whole_number
from rlrecord.errors import ConfigError
from rlrecord.format.batch import PHASES
from rlrecord.recording.choosing import check_names
from rlrecord.storage.files.location import Location, PathLike, redact
from rlrecord.storage.writer import Writer

#: As a path, the folder that RLlib or Tune gives the run.
LOGDIR = "logdir"
_DEFAULT_MAX_AGE_S = inspect.signature(Writer).parameters["max_age_s"].default


@dataclass(frozen=True)
class LogDir:
    """The folder or URL that `LOGDIR` stands for. It may hold Tune's credentials, so no config or state keeps it."""

    path: str
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True, repr=False)
class RecordOptions:
    """What to record and where. Build it with `checked`. It prints without credentials.

    Checkpoints keep these fields, so none may change, and a new one needs a default.

    Attributes:
        path: An absolute path, a URL or `LOGDIR`.
        columns: The columns and leaves to store, or None for all.
        one_in: Store one episode in this many.
        writer_options: Keyword arguments of `Writer`.
        render_one_in: Keep the rendered frames of one in this many of the stored episodes, or None for no frames.
        render_size: The longer side of a frame at most, in pixels.
    """

    path: str
    phases: tuple[str, ...] = PHASES
    columns: tuple[str, ...] | None = None
    one_in: int = 1
    writer_options: Mapping[str, Any] = field(default_factory=dict)
    render_one_in: int | None = None
    render_size: int | None = None

    @classmethod
    def checked(
        cls,
        path: PathLike,
        writer_options: Mapping[str, Any],
        *,
        phases: str | Collection[str] = PHASES,
        columns: str | Collection[str] | None = None,
        one_in: int = 1,
        render_one_in: int | None = None,
        render_size: int | None = None,
    ) -> "RecordOptions":
        """Check a user's arguments. A relative path is resolved here, as runners and trials work in other folders."""
        phase_names = _names(phases, "phases")
        if not set(phase_names) <= set(PHASES):
            raise ConfigError(f"phases is {phases!r}; expected 'train', 'eval' or both.")
        one_in = whole_number("one_in", one_in, 1)
        if render_one_in is not None:
            render_one_in = whole_number("render_one_in", render_one_in, 1)
        if render_size is not None:
            render_size = whole_number("render_size", render_size, 1)
            if render_one_in is None:
                raise ConfigError("render_size is given, but nothing is rendered. Add render_one_in, or leave it out.")
        known = list(inspect.signature(Writer).parameters)[1:]
        if unknown := [name for name in writer_options if name not in known]:
            raise ConfigError(f"There is no option {unknown[0]!r}. The writer's options are: {', '.join(known)}.")
        if path != LOGDIR:
            location = Location.parse(path, writer_options.get("storage_options"))
            path = location.path if location.is_local else path
        column_names = None if columns is None else _names(columns, "columns")
        check_names(column_names or ())
        return cls(os.fspath(path), phase_names, column_names, one_in, dict(writer_options), render_one_in, render_size)

    @property
    def is_url(self) -> bool:
        return "://" in self.path

    @property
    def max_age_s(self) -> float:
        return float(self.writer_options.get("max_age_s", _DEFAULT_MAX_AGE_S))

    def resolved(self, log_dir: LogDir | None) -> "RecordOptions":
        """These options with a real path in place of `LOGDIR`. The user's `storage_options` win over the folder's."""
        if self.path != LOGDIR:
            return self
        if log_dir is None:
            raise ConfigError('The path "logdir" needs an algorithm, whose folder it names. Give a real path.')
        merged = {**log_dir.storage_options, **(self.writer_options.get("storage_options") or {})}
        return replace(self, path=log_dir.path, writer_options={**self.writer_options, "storage_options": merged})

    def open_writer(self, log_dir: LogDir | None, max_file_bytes: int | None = None) -> Writer:
        """A new writer. `max_file_bytes` holds unless the user gave one."""
        options = self.resolved(log_dir)
        defaults: dict[str, Any] = {"max_file_bytes": max_file_bytes} if max_file_bytes else {}
        return Writer(options.path, **{**defaults, **options.writer_options})

    def try_writer(self) -> None:
        """Raise in the user's process what opening a writer would raise later on a runner."""
        with tempfile.TemporaryDirectory() as log_dir:
            self.open_writer(LogDir(log_dir)).close()

    def __repr__(self) -> str:
        return f"RecordOptions({redact(self.path)!r})"


def _names(value: str | Collection[str], argument: str) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{argument} is {value!r}; expected a name or a list of at least one.")
    return names
