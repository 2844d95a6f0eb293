"""Gathers an env's steps, and writes them when they are many, large or old."""

import copy
import itertools
import operator
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from rlrecord.common.callers import level_of_caller
from rlrecord.common.forks import after_fork
from rlrecord.common.threads import begin
from rlrecord.errors import BatchError, ConfigError, RLRecordWarning
from rlrecord.format.batch import Batch, Id, Part
from rlrecord.recording.envs import exiting
from rlrecord.recording.envs.describe import AgentSpaces
from rlrecord.recording.options import RecordOptions
from rlrecord.recording.recorder import Notice, Recorder
from rlrecord.recording.rendering import with_frames_reserved
from rlrecord.spaces.structure import same_space
from rlrecord.storage.files.location import redact

#: Gathered steps are written at the first of these limits, which therefore bound what a kill loses.
MAX_STEPS, MAX_BYTES, MAX_AGE_S = 1000, 16 * 2**20, 1.0

#: Makes parts of gathered steps, given each policy's spaces.
ToParts = Callable[[list[Any], Mapping[Id, AgentSpaces]], Iterable[Part]]

_recorders: "weakref.WeakSet[EnvRecorder]" = weakref.WeakSet()


class EnvRecorder(Recorder):
    """The recording of one wrapper. A copy or a fork of it starts afresh, with a writer and episode ids of its own.

    Attributes:
        run: What footers say of the run.
        episode: What the wrapper knows of the episodes under way, or None. It has a method `finish`.
        iteration: What `set_iteration` said last. Each gathered step has, as its last item, that of its action.
        is_due: Whether the wrapper has to call `write_gathered` before it steps the env again.
    """

    def __init__(
        self, options: RecordOptions, run: dict[str, Any], spaces: dict[Id, AgentSpaces], to_parts: ToParts
    ) -> None:
        super().__init__(options, None)
        self.run, self._spaces, self._to_parts = run, spaces, to_parts
        self.episode: Any = None
        self.iteration: int | None = None
        self.is_due = False
        # Ids stay under 2**53, so that they survive as floats. The global generators belong to the caller.
        self._first_id = int.from_bytes(os.urandom(8), "little") >> 12
        self._episodes = 0
        self._gathered: list[Any] = []
        self._gathered_bytes = 0
        #: The parts that were made of gathered steps, with their iterations, while the file system refuses them.
        self._unwritten: deque[tuple[Part, int | None]] = deque()
        self._timer: threading.Timer | None = None
        #: What went wrong on another thread, until the caller's raises it.
        self._error: Exception | None = None
        self._warned: set[str] = set()
        _recorders.add(self)

    def __reduce__(self) -> Any:
        return EnvRecorder, (self.options, self.run, self._spaces, self._to_parts), {"iteration": self.iteration}

    def open(self) -> None:
        """Open the writer, so that a bad path shows at once. Warns if only some of the folder's recorders render."""
        self.writer()
        path, renders = self.options.path, self.options.render_one_in is not None
        neighbours = [other for other in list(_recorders) if other.options.path == path and other._writer is not None]
        if any(renders != (other.options.render_one_in is not None) for other in neighbours):
            self.warn_once(
                f"Only some of the envs that record to {redact(path)} have render_one_in, so their files differ in "
                "their columns, which pandas, polars and DuckDB do not expect. Give it to all of them (a large one "
                "renders little), or give those envs a folder of their own."
            )

    def describe_run(self) -> dict[str, Any]:
        return self.run

    def describe_policy(self, part: Part) -> dict[str, Any]:
        return self._spaces[part.policy_id].describe()

    def add_policy(self, policy_id: Any, agent_id: Any, spaces: AgentSpaces) -> None:
        """Note the spaces of an agent's policy. Raises `ConfigError` if another of its agents has others."""
        is_id = isinstance(policy_id, str | int | np.integer) and not isinstance(policy_id, bool)
        if not is_id:
            raise ConfigError(f"policy_id is {policy_id!r} for the agent {agent_id!r}; expected a string or an int.")
        for own, shared in zip(spaces, self._spaces.setdefault(policy_id, spaces), strict=True):
            if own is not shared and not same_space(own, shared, bounds=True):
                raise ConfigError(
                    f"The agent {agent_id!r} has the space {own}, but another of the policy {policy_id!r} has "
                    f"{shared}. Map agents with different spaces to different policies, with policy_id={{agent: id}}."
                )

    def count_episodes(self, count: int) -> int:
        """The number of the first of these new episodes. One counts once it has a step."""
        self._episodes += count
        return self._episodes - count

    def fate_of(self, number: Any) -> tuple[Any, Any, Any]:
        """The id of the episode of this number, whether it is stored, and whether it is rendered. It takes arrays."""
        one_in, render_one_in = self.options.one_in, self.options.render_one_in
        is_rendered = render_one_in is not None and number % (one_in * render_one_in) == 0
        return self._first_id + number, number % one_in == 0, is_rendered

    def begin_episode(self, episode: Any) -> None:
        exiting.close_at_exit(self)
        self.episode = episode

    def end_episode(self) -> None:
        """Gather what is left of the episodes under way. Unless the env ended them, they stay unfinished."""
        episode, self.episode = self.episode, None
        if episode is not None:
            episode.finish()

    def gather(self, step: Any, size: int) -> None:
        """Keep a step of about `size` bytes until it is written."""
        self._gathered.append(step)
        self._gathered_bytes += size
        if len(self._gathered) >= MAX_STEPS or self._gathered_bytes >= MAX_BYTES:
            self.is_due = True
        if self._timer is None:
            exiting.close_at_exit(self)
            self._timer = timer = threading.Timer(MAX_AGE_S, self._write_when_old)
            timer.daemon = True
            timer.start()

    def write_gathered(self) -> None:
        """Put all gathered steps in the journal, and raise the first error since the last call.

        Another thread does the writing: Ctrl-C in the midst of it would leave open whether a batch was stored.
        """
        if self._gathered or self.is_due:
            with ThreadPoolExecutor(1, "rlrecord-env") as pool:
                begin(pool, self._write_all)()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, RLRecordWarning, stacklevel=level_of_caller())

    def close(self) -> None:
        """Write and seal everything. After a `WriteError` it can be called again. A later step opens a new writer."""
        try:
            self.end_episode()
        finally:
            try:
                self.write_gathered()
            finally:
                if not self._gathered and not self._unwritten:
                    self._close_writer()

    def _close_writer(self) -> None:
        if (timer := self._timer) is not None:
            timer.cancel()
            self._timer = None
        exiting.forget(self)
        try:
            super().close()
        finally:
            if self._writer is not None and self._writer.closed:
                self._writer = None

    def _write_when_old(self) -> None:
        self._timer = None  # From here on a step starts the next timer, as this write may miss it.
        self._write_all()

    def _write_all(self) -> None:
        with self._lock:
            self.is_due = True  # No more steps are taken meanwhile, nor after a failure until it has been raised.
            try:
                steps, self._gathered_bytes = self._gathered[:], 0
                del self._gathered[: len(steps)]
                for iteration, alike in itertools.groupby(steps, operator.itemgetter(-1)):
                    self._unwritten.extend((part, iteration) for part in self._to_parts(list(alike), self._spaces))
                steps.clear()  # The parts hold copies.
                while self._unwritten:
                    self._write_first()
            except Exception as error:
                self._error = self._error or error
            self.is_due = self._error is not None

    def _write_first(self) -> None:
        (part, iteration), (phase,) = self._unwritten[0], self.options.phases
        self.notice = Notice(iteration)
        rows = len(part.columns["t"])
        if self.options.render_one_in is not None:
            part = with_frames_reserved(part, rows)
        try:
            self._write(Batch([part], phase=phase), f"{phase} steps")
        except (BatchError, ConfigError) as error:  # No second try would fare better.
            self._error = self._error or type(error)(f"{error} The recording lacks that batch of {rows:,} step(s).")
        self._unwritten.popleft()


def _start_afresh() -> None:
    """Make each recorder a copy of itself. Its steps, its writer and its locks are the parent process's."""
    for recorder in list(_recorders):
        vars(recorder).update(vars(copy.copy(recorder)))


after_fork(_start_afresh)
