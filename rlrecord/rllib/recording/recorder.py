"""The part of recording that runs on an env runner and is the same on both API stacks."""

import logging
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import orjson
import ray
from ray.experimental import internal_kv

from rlrecord.common.hooks import finally_after
from rlrecord.errors import RLRecordError, RLRecordWarning
from rlrecord.format.batch import DEFAULT_POLICY, Batch, Id, Part
from rlrecord.recording.env_log import EnvLog, InfoLog
from rlrecord.recording.options import RecordOptions
from rlrecord.rllib.recording.describe import describe_run
from rlrecord.storage.writer import Writer

_NAMESPACE = b"rlrecord"
_ATTRIBUTE = "_rlrecord_recorder"

logger = logging.getLogger(__name__)


class Notice(NamedTuple):
    """What the algorithm tells its runners, which cannot know it."""

    iteration: int
    log_dir: str
    #: The name of Tune's folder for this trial.
    trial: str | None
    #: Set while the algorithm evaluates on a runner that otherwise samples for training.
    is_evaluating: bool = False

    def post(self, actor_id: str) -> None:
        """Leave this where a runner finds it after a restart, which the algorithm may never notice."""
        internal_kv._internal_kv_put(actor_id, orjson.dumps(tuple(self)), namespace=_NAMESPACE)

    @staticmethod
    def withdraw(actor_id: str) -> None:
        internal_kv._internal_kv_del(actor_id, namespace=_NAMESPACE)

    @classmethod
    def posted(cls) -> "Notice | None":
        actor_id = ray.get_runtime_context().get_actor_id() if ray.is_initialized() else None
        text = actor_id and internal_kv._internal_kv_get(actor_id, namespace=_NAMESPACE)
        return cls(*orjson.loads(text)) if text else None


class Recorder:
    """Owns one runner's writer, and closes it when the runner stops."""

    def __init__(self, runner: Any, options: RecordOptions, writer: Writer | None = None) -> None:
        self.runner = runner
        self.options = options
        self.notice: Notice | None = None
        self.is_multi_agent = bool(runner.config.is_multi_agent)
        self._writer = writer
        self._has_looked_for_notice = False
        self._described: set[Id] = set()
        self._episodes = dict.fromkeys(options.phases, 0)
        self._failure: RLRecordError | None = None
        setattr(runner, _ATTRIBUTE, self)
        finally_after(runner, "stop", self.close)

    @staticmethod
    def of(runner: Any) -> "Recorder | None":
        return getattr(runner, _ATTRIBUTE, None)

    @property
    def phase(self) -> str:
        return "eval" if self.runner.config.in_evaluation or (self.notice and self.notice.is_evaluating) else "train"

    @property
    def writer(self) -> Writer:
        if self._writer is None:
            log_dir = self.notice.log_dir if self.notice else None
            self._writer = self.options.open_writer(self.runner.config, log_dir)
        return self._writer

    def describe(self, part: Part) -> dict[str, Any]:
        """The description of a part's policy."""
        raise NotImplementedError

    def keeps(self, log: EnvLog | InfoLog) -> bool:
        """Whether an episode that has steps is stored. The answer holds for all of it."""
        if log.is_kept is None:
            phase = self.phase
            log.is_kept = phase in self._episodes and not self._episodes[phase] % self.options.one_in
            if phase in self._episodes:
                self._episodes[phase] += 1
        return log.is_kept

    def store(self, parts: list[Part], env_steps: int) -> None:
        if not parts:
            return
        if self.notice is None and not self._has_looked_for_notice:
            self._has_looked_for_notice, self.notice = True, Notice.posted()
        try:
            self._store(parts, env_steps)
        except RLRecordError as error:
            self.fail(error)

    def fail(self, error: RLRecordError) -> None:
        if self.notice is None or not self.runner.worker_index:
            raise error
        # RLlib would only log an error of a remote runner, and restart it. The algorithm collects this one.
        logger.error("%s", error)
        self._failure = self._failure or error

    def settle(self, action: str | None) -> RLRecordError | None:
        """`"flush"`, `"close"` or do nothing; then hand over the first error since the last call."""
        failure, self._failure = self._failure, None
        try:
            if action == "close":
                self.close()
            elif action == "flush" and self._writer is not None:
                self._writer.flush(seal=False)
        except RLRecordError as error:
            failure = failure or error
        return failure

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _store(self, parts: list[Part], env_steps: int) -> None:
        for part in parts:
            if part.policy_id not in self._described:
                self._introduce(part)
        if self.options.columns is not None:
            select = self.options.select
            parts = [replace(part, columns=select(part.columns), reserved=select(part.reserved)) for part in parts]
        is_plain = not self.is_multi_agent and [part.policy_id for part in parts] == [DEFAULT_POLICY]
        kind, steps = ("SampleBatch", None) if is_plain else ("MultiAgentBatch", env_steps)
        iteration = self.notice.iteration if self.notice else None
        self.writer.write_batch(Batch(parts, kind, steps, self.phase, iteration))

    def _introduce(self, part: Part) -> None:
        run = describe_run(self.runner.config) | {"multi_agent": self.is_multi_agent, "one_in": self.options.one_in}
        if self.notice and self.notice.trial:
            run["trial"] = self.notice.trial
        self.writer.describe(run=run, policies={part.policy_id: self.describe(part)})
        self._described.add(part.policy_id)
        present = [*part.columns, *part.reserved]
        if missing := [name for name in self.options.columns or () if name not in present]:
            warnings.warn(
                f"columns names {', '.join(missing)}, which the {self.phase} steps of {part.policy_id!r} lack. "
                f"They have: {', '.join(present)}.",
                RLRecordWarning,
                stacklevel=2,
            )


def warn_if_scattered(options: RecordOptions, config: Any) -> None:
    """Warn, on the driver, if runners on other nodes would write to their own disks."""
    if not options.is_url and (config.num_env_runners or config.evaluation_num_env_runners) and count_nodes() > 1:
        warnings.warn(
            f"{options.path} is a local path, but this Ray cluster has {count_nodes()} nodes. Unless that folder is "
            "shared between them, each node keeps its own runners' steps. Record to a shared folder or to a URL "
            "such as s3://bucket/run.",
            RLRecordWarning,
            stacklevel=2,
        )


def count_nodes() -> int:
    return sum(bool(node["Alive"]) for node in ray.nodes()) if ray.is_initialized() else 1
