"""What every recorder does with its writer, whether it listens to an env, an env runner or a learner."""

import math
import threading
import warnings
from collections import Counter
from typing import Any, Literal, NamedTuple

from rlrecord.errors import RLRecordError, RLRecordWarning
from rlrecord.format.batch import Batch, Id, Part
from rlrecord.recording.choosing import ColumnChoice, listed
from rlrecord.recording.env_log import EnvLog, InfoLog
from rlrecord.recording.options import LOGDIR, LogDir, RecordOptions
from rlrecord.storage.writer import Writer

#: What a recorder is asked to do with its writer, if anything, before it hands over its error.
#: A flush syncs the journal. A seal makes Parquet files of it, and starts the early seals; `seal_soon` does not wait.
Settlement = Literal["open", "flush", "seal", "seal_soon", "close"] | None
#: After a recorder's first seal, the next is due this long after the next batch. Each later one waits so many times as
#: long, until the writer's own `max_age_s` is sooner. So a young run is fresh, and a long one gains only a few files.
_FIRST_SEAL_AGE_S, _SEAL_AGE_GROWTH = 5.0, 3


class Notice(NamedTuple):
    """What the training loop tells a recorder, which may be in another process and cannot know it."""

    iteration: int | None = None
    log_dir: LogDir | None = None
    #: What footers say of the run, such as its id and its settings.
    run: dict[str, Any] | None = None
    #: Set outside of `train`. What is sampled or learnt by hand then is part of no iteration's training.
    is_between_iterations: bool = False
    #: Set while the algorithm evaluates on a runner that otherwise samples for training.
    is_evaluating: bool = False


class Recorder:
    """Opens a writer for the first batch, describes the run and each policy to it, and stores the chosen columns.

    Args:
        max_file_bytes: The writer's limit, unless the options have their own.
    """

    def __init__(self, options: RecordOptions, max_file_bytes: int | None) -> None:
        self.options = options
        self.notice = Notice()
        self._max_file_bytes = max_file_bytes
        self._writer: Writer | None = None
        #: What the path "logdir" named when the writer was opened.
        self._opened_in: LogDir | None = None
        self._lock = threading.RLock()
        self._described: set[Id] = set()
        self._choices: dict[Id, ColumnChoice] = {}
        self._episodes_by_phase: Counter[str] = Counter()
        self._failure: RLRecordError | None = None
        self._stated_run: dict[str, Any] | None = None
        #: How old a batch may get before the next early seal, and the timer of that seal once there is a batch.
        self._seal_age_s = math.inf
        self._seal_timer: threading.Timer | None = None
        self._is_seal_planned = False
        self._owed_seal: Settlement = None

    def describe_run(self) -> dict[str, Any]:
        raise NotImplementedError

    def describe_policy(self, part: Part) -> dict[str, Any]:
        """What footers say of a policy. It is called once for each, with that policy's first part."""
        raise NotImplementedError

    def log_dir(self) -> LogDir | None:
        """What the path "logdir" names at present."""
        return self.notice.log_dir

    def keeps(self, log: EnvLog | InfoLog, phase: str) -> bool:
        """Whether an episode that has steps is stored. The first answer holds for all of it."""
        if log.is_kept is None:
            log.is_kept = phase in self.options.phases and not self._episodes_by_phase[phase] % self.options.one_in
            self._episodes_by_phase[phase] += 1
        return log.is_kept

    def write(self, batch: Batch, noun: str) -> None:
        """Store a batch under the current iteration. An error goes to `fail`.

        Args:
            noun: What the rows are, for a warning: `"eval steps"`, `"train batches"`.
        """
        with self._lock:
            try:
                self._write(batch, noun)
            except RLRecordError as error:
                self.fail(error)

    def fail(self, error: RLRecordError) -> None:
        """Keep the first error until `settle` hands it over."""
        self._failure = self._failure or error

    def settle(self, action: Settlement, upload_timeout_s: float = math.inf) -> RLRecordError | None:
        """Open, flush or close if asked to, and then hand over the first error since the last call.

        Args:
            upload_timeout_s: After this long, a flush to a URL goes on in the background. See `is_uploading`.
        """
        with self._lock:
            try:
                if action == "open":
                    self.writer()
                elif action == "close":
                    self.close()
                elif self._owed_seal and self._described:
                    action, self._owed_seal = self._owed_seal, None
                    self._flush(action, upload_timeout_s)
                elif action is not None:
                    self._flush(action, upload_timeout_s)
            except RLRecordError as error:
                self._failure = self._failure or error
            failure, self._failure = self._failure, None
            return failure

    @property
    def is_uploading(self) -> bool:
        """Whether a flush to a URL is still under way."""
        is_remote = self._writer is not None and not self._writer.location.is_local
        return is_remote and self._seal_timer is not None and self._seal_timer.is_alive()

    def writer(self) -> Writer:
        """The writer for the next batch, which knows the notice's run. A restore or Tune may have changed that."""
        with self._lock:
            writer = self.writer_in(self.log_dir() if self.options.path == LOGDIR else None)
            if self.notice.run != self._stated_run:
                self._stated_run = self.notice.run
                writer.describe(run=self._stated_run)
            return writer

    def writer_in(self, log_dir: LogDir | None) -> Writer:
        """The open writer, or a new one if "logdir" has come to name another folder, such as the next trial's."""
        earlier = self._writer
        if earlier is not None and (log_dir == self._opened_in or earlier.closed):
            return earlier
        self._writer = writer = self.options.open_writer(log_dir, self._max_file_bytes)
        self._opened_in, self._stated_run = log_dir, None
        self._described.clear()
        if earlier is not None:
            try:
                earlier.close()
            except RLRecordError as error:
                self.fail(error)
        return writer

    def latest_writer(self) -> Writer:
        return self.writer_in(self._opened_in)

    def close(self) -> None:
        with self._lock:
            self._seal_age_s = math.inf
            if (timer := self._seal_timer) is not None:
                timer.cancel()
                timer.join()
            if self._writer is not None:
                self._writer.close()
            self._warn_of_unseen_keys()

    def _warn_of_unseen_keys(self) -> None:
        choices = self._choices.values()
        if choices and (unseen := set.intersection(*(set(choice.unseen) for choice in choices))):
            message = f"columns names {', '.join(sorted(unseen))}, which no info of this recorder's steps had."
            for choice in choices:  # A recorder may be closed twice.
                choice.unseen = []
            warnings.warn(message, RLRecordWarning, stacklevel=2)

    def _flush(self, action: Settlement, upload_timeout_s: float) -> None:
        if action != "flush" and not self._described:  # The first steps may come only in a later iteration.
            self._owed_seal = action
        if action != "flush":
            self._seal_age_s = _FIRST_SEAL_AGE_S
        if self._writer is None or self.is_uploading:  # A store that is behind is not waited for again.
            return
        if action == "seal_soon":
            self._seal_after(0, self._writer)
        elif self._writer.location.is_local or upload_timeout_s == math.inf:
            self._writer.flush(seal=action == "seal")
        else:
            self._seal_after(0, self._writer).join(upload_timeout_s)

    def _seal_after(self, seconds: float, writer: Writer) -> threading.Timer:
        def seal() -> None:
            # A batch that comes during this seal is left for the next, and has to start that one's timer.
            self._is_seal_planned = False
            try:
                writer.flush()
            except RLRecordError as error:
                self._failure = self._failure or error

        self._is_seal_planned = True
        self._seal_timer = threading.Timer(seconds, seal)
        self._seal_timer.daemon = True
        self._seal_timer.start()
        return self._seal_timer

    def _write(self, batch: Batch, noun: str) -> None:
        writer, options, notice = self.writer(), self.options, self.notice
        for part in batch.parts:
            if part.policy_id not in self._described:
                self._describe(writer, part, noun)
        if options.columns is not None:
            batch.parts = [self._choices[part.policy_id](part) for part in batch.parts]
        batch.iteration = None if notice.is_between_iterations and batch.phase == "train" else notice.iteration
        writer.write_batch(batch)
        # On a URL, each iteration's flush is a seal.
        if not self._is_seal_planned and self._seal_age_s < options.max_age_s and writer.location.is_local:
            self._seal_after(self._seal_age_s, writer)
            self._seal_age_s *= _SEAL_AGE_GROWTH

    def _describe(self, writer: Writer, part: Part, noun: str) -> None:
        """Tell the writer of the run and of a part's policy, as far as the chosen columns hold it."""
        run, policy, absent = self.describe_run(), self.describe_policy(part), []
        if self.options.columns is not None:
            choice = ColumnChoice(self.options.columns, part, policy, run.get("api_stack"))
            self._choices[part.policy_id], policy, absent = choice, choice.described, choice.absent
        writer.describe(run=run, policies={part.policy_id: policy})
        self._described.add(part.policy_id)
        if absent:
            warnings.warn(
                f"columns names {', '.join(absent)}, which the {noun} of {part.policy_id!r} lack. "
                f"They have: {listed([*part.columns, *part.reserved])}.",
                RLRecordWarning,
                stacklevel=2,
            )
