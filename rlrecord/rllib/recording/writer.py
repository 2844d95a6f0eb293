"""`ParquetWriter`, RLlib's `OutputWriter` for the format, and `output_to`, which puts it in a config."""

import logging
import re
import warnings
from collections.abc import Callable, Collection
from types import TracebackType
from typing import Any, Self

from ray.rllib.offline import offline_env_runner
from ray.rllib.offline.output_writer import OutputWriter

from rlrecord.errors import RLRecordWarning
from rlrecord.format.batch import PHASES, Batch
from rlrecord.recording.options import RecordOptions
from rlrecord.rllib import episodes
from rlrecord.rllib.batches import from_rllib
from rlrecord.rllib.recording.old_stack import WorkerRecorder
from rlrecord.rllib.recording.recorder import warn_if_scattered
from rlrecord.storage.files.location import PathLike

_OPTIONS = "_rlrecord_options"


class ParquetWriter(OutputWriter):
    """Stores sample batches and episodes, as RLlib's `JsonWriter` does.

    By itself it stores exactly what it is given. With the `ioctx` of a live worker it stores what that
    worker samples as the env reported it, and closes when the worker stops.

    Args:
        path: A folder, an fsspec URL, or `"logdir"` for the folder of `ioctx`.
        ioctx: What RLlib passes to an `output` function.
        **writer_options: As for `Writer`. `max_file_bytes` defaults to the config's `output_max_file_size`.
    """

    def __init__(self, path: PathLike, ioctx: Any = None, **writer_options: Any) -> None:
        self._open(RecordOptions.checked(path, writer_options), ioctx, only_env_steps=False)

    def _open(self, options: RecordOptions, ioctx: Any, *, only_env_steps: bool) -> None:
        self.ioctx = ioctx
        config, worker, log_dir = (getattr(ioctx, name, None) for name in ("config", "worker", "log_dir"))
        self._options = options
        self._only_env_steps = only_env_steps
        self._phase = "eval" if config is not None and config.get("in_evaluation") else "train"
        self._recorder = None
        self._policies: dict[Any, dict[str, Any]] = {}
        self._writer = options.open_writer(config, log_dir)
        if hasattr(worker, "async_env"):
            self._recorder = WorkerRecorder(worker, options, self._writer)
            if not ioctx.worker_index and self._phase == "train":
                warn_if_scattered(options, config)

    @property
    def closed(self) -> bool:
        return self._writer.closed

    def write(self, sample_batch: Any) -> None:
        """Store a `SampleBatch`, a `MultiAgentBatch`, a `SingleAgentEpisode` or a `MultiAgentEpisode`.

        Once this returns the batch survives the death of the process, and the caller may change it.
        """
        recorder = self._recorder
        if recorder is None:
            self._writer.write_batch(self._as_batch(sample_batch))
        elif self._only_env_steps or recorder.is_from_env(sample_batch):
            recorder.record(sample_batch)
        elif self._phase in self._options.phases:
            batch = self._as_batch(sample_batch)
            for part in batch.parts:
                part.columns = self._options.select(part.columns)
            self._writer.write_batch(batch)

    def flush(self) -> None:
        """Make every batch so far survive the machine, as Parquet files that any program can read."""
        self._writer.flush()

    def close(self) -> None:
        """Seal what is left. Calling it again does nothing."""
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._writer).replace("rlrecord.Writer", "rlrecord.ParquetWriter", 1)

    def _as_batch(self, given: Any) -> Batch:
        if not isinstance(given, episodes.EPISODE_CLASSES):
            return from_rllib(given, phase=self._phase)
        batch = episodes.from_episode(given, phase=self._phase)
        policies = episodes.describe_policies(batch)
        if any(self._policies.get(policy_id) != described for policy_id, described in policies.items()):
            self._policies |= policies
            self._writer.describe(policies=policies)
        return batch


def output_to(
    path: PathLike,
    *,
    phases: str | Collection[str] = PHASES,
    columns: str | Collection[str] | None = None,
    one_in: int = 1,
    **writer_options: Any,
) -> Callable[[Any], ParquetWriter]:
    """A value for `config.offline_data(output=..., output_write_episodes=False)` on the old API stack.

    The arguments are those of `record`, which works on both stacks and also fills the `iteration` column.
    """
    options = RecordOptions.checked(path, writer_options, phases=phases, columns=columns, one_in=one_in)
    options.try_writer()
    return make_output(options, only_env_steps=False)


def make_output(options: RecordOptions, *, only_env_steps: bool) -> Callable[[Any], ParquetWriter]:
    """RLlib calls an `output` only if it is a real function, and takes anything else for a path.

    Args:
        only_env_steps: Leave out what a worker reads from an offline input.
    """

    def output_to(ioctx: Any) -> ParquetWriter:
        writer = ParquetWriter.__new__(ParquetWriter)
        writer._open(options, ioctx, only_env_steps=only_env_steps)
        return writer

    setattr(output_to, _OPTIONS, options)
    return output_to


def options_of(output: Any) -> RecordOptions | None:
    """The options of an `output` that was made here."""
    return getattr(output, _OPTIONS, None)


def _explain_ignored_output(log_record: logging.LogRecord) -> bool:
    """The new API stack never calls an `output`. The only sign is that it logs its failure to take it for a path."""
    if isinstance(log_record.msg, TypeError) and re.search(r"PathLike.* not '?function", str(log_record.msg)):
        log_record.msg = (
            "Nothing is being recorded: RLlib's new API stack ignores an output function such as "
            "rlrecord.output_to(...). Call rlrecord.record(config) before building the algorithm."
        )
        warnings.warn(log_record.msg, RLRecordWarning, stacklevel=2)
    return True


# On import, which also happens on each remote runner that unpickles an `output_to`.
offline_env_runner.logger.addFilter(_explain_ignored_output)
