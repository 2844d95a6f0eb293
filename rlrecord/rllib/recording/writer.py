"""`ParquetWriter`, RLlib's `OutputWriter` for the format."""

from contextlib import AbstractContextManager
from typing import Any

from ray.rllib.offline.output_writer import OutputWriter

from rlrecord.format.batch import Batch
from rlrecord.recording.choosing import ColumnChoice
from rlrecord.recording.options import LOGDIR, LogDir, RecordOptions
from rlrecord.rllib import episodes
from rlrecord.rllib.batches import from_rllib
from rlrecord.rllib.ray_check import check_ray_for_runners
from rlrecord.rllib.recording.callbacks import check_hooked
from rlrecord.rllib.recording.old_stack import OldStackRecorder
from rlrecord.rllib.recording.placement import warn_if_scattered
from rlrecord.rllib.recording.trial_folder import post_for_workers
from rlrecord.storage.destination import warn_if_temporary
from rlrecord.storage.files.location import PathLike
from rlrecord.storage.writer import Writer


class ParquetWriter(OutputWriter, AbstractContextManager["ParquetWriter"]):
    """Stores sample batches and episodes, as RLlib's `JsonWriter` does.

    By itself it stores exactly what it is given. With the `ioctx` of a live worker it stores what that
    worker samples as the env reported it, and closes when the worker stops.

    Args:
        path: A folder, an fsspec URL, or `"logdir"` for the folder of `ioctx`. For a worker under Tune, that is
            the trial's lasting folder.
        ioctx: What RLlib passes to an `output` function.
        **writer_options: As for `Writer`. `max_file_bytes` defaults to the config's `output_max_file_size`.

    Attributes:
        ioctx: The `IOContext` that it was given, or None.

    Example:
        >>> from ray.rllib.policy.sample_batch import SampleBatch
        >>> with rlrecord.ParquetWriter("runs/batches") as writer:
        ...     writer.write(SampleBatch({"obs": np.zeros((3, 4)), "rewards": np.ones(3)}))
        >>> next(rlrecord.open("runs/batches").batches())
        SampleBatch(3: ['obs', 'rewards'])
    """

    def __init__(self, path: PathLike, ioctx: Any = None, **writer_options: Any) -> None:
        self._open(RecordOptions.checked(path, writer_options), ioctx, only_env_steps=False)
        self._is_place_checked = False

    def _open(self, options: RecordOptions, ioctx: Any, *, only_env_steps: bool) -> None:
        """Open the writer, and attach a recorder to a live worker. The first release's checkpoints call this too.

        `only_env_steps` leaves out what an offline input gave.
        """
        self.ioctx = ioctx
        config, log_dir = getattr(ioctx, "config", None), getattr(ioctx, "log_dir", None)
        worker: Any = getattr(ioctx, "worker", None)
        self._options = options
        self._only_env_steps = only_env_steps
        self._phase = "eval" if config is not None and config.get("in_evaluation") else "train"
        self._recorder: OldStackRecorder | None = None
        self._policies: dict[Any, dict[str, Any]] = {}
        self._is_place_checked = True  # By `record` or `output_to`.
        folder = LogDir(str(log_dir)) if log_dir is not None and options.path == LOGDIR else None
        if not hasattr(worker, "async_env"):
            self._own_writer = options.open_writer(
                folder, None if config is None else config.get("output_max_file_size")
            )
            return
        check_ray_for_runners(worker.config)
        self._recorder = OldStackRecorder(worker, options, folder)
        # Remote workers are built before the local one has posted a trial's folder, and move there later.
        if folder and not ioctx.worker_index:
            post_for_workers(folder.path, options)
            folder = self._recorder.log_dir()
        self._recorder.writer_in(folder)
        if not ioctx.worker_index and self._phase == "train":
            warn_if_scattered(options, config)

    @property
    def _writer(self) -> Writer:
        return self._recorder.latest_writer() if self._recorder else self._own_writer

    @property
    def closed(self) -> bool:
        """Whether `close` has sealed everything.

        Returns:
            A bool. A closed writer takes no more batches.

        Example:
            >>> with rlrecord.ParquetWriter("runs/batches") as writer:
            ...     writer.closed
            False
            >>> writer.closed
            True
        """
        return self._writer.closed

    def write(self, sample_batch: Any) -> None:
        """Store a `SampleBatch`, a `MultiAgentBatch`, a `SingleAgentEpisode` or a `MultiAgentEpisode`.

        Once this returns the batch survives the death of the process, and the caller may change it.

        Example:
            >>> from ray.rllib.env.single_agent_episode import SingleAgentEpisode
            >>> episode = SingleAgentEpisode(observations=[0, 1], actions=[1], rewards=[0.5], len_lookback_buffer=0)
            >>> with rlrecord.ParquetWriter("runs/episodes") as writer:
            ...     writer.write(episode)
            >>> rlrecord.open("runs/episodes").to_numpy("rewards")
            {'rewards': array([0.5])}
        """
        recorder = self._recorder
        if recorder is None:
            self._writer.write_batch(self._as_batch(sample_batch))
        elif self._only_env_steps or recorder.is_from_env(sample_batch):
            recorder.record(sample_batch)
        elif self._phase in self._options.phases:
            writer, batch = recorder.writer(), self._as_batch(sample_batch)
            if (names := self._options.columns) is not None:
                batch.parts = [ColumnChoice(names, part, {}, None)(part) for part in batch.parts]
            writer.write_batch(batch)
        if not self._is_place_checked:
            self._is_place_checked = True
            warn_if_temporary(str(self._writer.location))

    def flush(self) -> None:
        """Make every batch so far survive the machine, as Parquet files that any program can read.

        Example:
            >>> import pandas as pd
            >>> with rlrecord.ParquetWriter("runs/batches") as writer:
            ...     writer.write({"rewards": [1.0, 2.0]})
            ...     writer.flush()
            ...     pd.read_parquet("runs/batches").rewards.tolist()
            [1.0, 2.0]
        """
        self._writer.flush()

    def close(self) -> None:
        """Seal what is left. Calling it again does nothing.

        Example:
            >>> writer = rlrecord.ParquetWriter("runs/batches")
            >>> writer.write({"rewards": [1.0, 2.0]})
            >>> writer.close()
            >>> writer
            <rlrecord.ParquetWriter '.../runs/batches': 1 batches, closed>
        """
        self._writer.close()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._writer).replace("rlrecord.Writer", "rlrecord.ParquetWriter", 1)

    def _as_batch(self, sample: Any) -> Batch:
        if not isinstance(sample, episodes.EPISODE_CLASSES):
            return from_rllib(sample, phase=self._phase)
        batch = episodes.from_episode(sample, phase=self._phase)
        policies = episodes.describe_policies(batch)
        if any(self._policies.get(policy_id) != described for policy_id, described in policies.items()):
            self._policies |= policies
            self._writer.describe(policies=policies)
        return batch


def open_output(options: RecordOptions, is_from_record: bool, ioctx: Any) -> ParquetWriter:
    """A worker's writer, for the `output` that `output_to` gives, or that `record` sets on the old API stack."""
    worker = getattr(ioctx, "worker", None)
    if is_from_record and worker is not None and not worker.config.in_evaluation:
        check_hooked(worker.config, "class")
    writer = ParquetWriter.__new__(ParquetWriter)
    writer._open(options, ioctx, only_env_steps=is_from_record)
    return writer
