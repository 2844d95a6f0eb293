"""What the wrappers of all kinds of env have in common."""

from typing import Any

from rlrecord.common.arguments import whole_number
from rlrecord.common.trees import map_tree
from rlrecord.errors import BatchError
from rlrecord.format.arrays import is_foreign_array, to_numpy
from rlrecord.format.layout import CONTEXT_COLUMNS
from rlrecord.format.leaves import END_FLAGS, ENV_SIDE_COLUMNS
from rlrecord.format.renders import RENDER_COLUMNS
from rlrecord.recording.env_log import snapshot
from rlrecord.recording.envs.recorder import EnvRecorder
from rlrecord.recording.rows import HAS_RESET_SEED, RESET_SEED, STEP_COLUMNS

OUTSIDE_EPISODE = (
    "The env was stepped outside of an episode, and such steps are not recorded: before its first reset(), past the "
    "end of an episode, after close() or a step that raised, or as a copy or fork of the wrapper. Call reset() first."
)
#: Columns that the recording fills, or that would change how readers take its rows.
_OWN_COLUMNS = frozenset(
    {*STEP_COLUMNS, *CONTEXT_COLUMNS, *END_FLAGS, *ENV_SIDE_COLUMNS.values(), *RENDER_COLUMNS}
    | {RESET_SEED, HAS_RESET_SEED, "seq_lens", "agent_index"}
)


class RecordingWrapper:
    """The methods that `record_env` adds to a library's own wrapper class, which comes after this one in the bases.

    A wrapper writes before it calls the env, so an error in writing never costs the caller the result of a step.
    """

    env: Any
    _recorder: EnvRecorder
    #: The caller's values for the next step. The dict is replaced and never changed, as steps keep it.
    _attached: dict[str, Any] = {}  # noqa: RUF012

    def attach(self, **values: Any) -> None:
        """Store these values with the next step, each in the column of its name. Other steps have nulls there.

        A vector env takes an array with a row for each sub-env, and a parallel env a dict by agent.
        """
        if taken := sorted(_OWN_COLUMNS.intersection(values)):
            remedy = "Call set_iteration instead" if taken[0] == "iteration" else "Give it another name"
            raise BatchError(f"A value cannot be attached as {taken[0]!r}, which is the recording's own. {remedy}.")
        copies = {name: self._attachment(name, map_tree(_host_copy, value)) for name, value in values.items()}
        self._attached = self._attached | copies

    def set_iteration(self, iteration: int | None) -> None:
        """Label the steps from here on with an iteration, by which queries filter and plots show progress."""
        if iteration is not None:
            iteration = whole_number("iteration", iteration, 0, hint=", or None")
        self._recorder.iteration = iteration

    def flush(self) -> None:
        """Seal the steps so far into Parquet files, which survive the machine and which other programs can read."""
        self._recorder.write_gathered()
        self._recorder.writer().flush()

    def close(self, **kwargs: Any) -> Any:
        """Write and seal what is left, and close the env."""
        try:
            self._recorder.close()
        finally:
            closed = self.env.close(**kwargs)
        return closed

    def _attachment(self, name: str, value: Any) -> Any:
        """A value as this kind of wrapper keeps it. Raises `BatchError` if it is not in the form that `step` takes."""
        return value

    def _before_step(self) -> dict[str, Any]:
        """Write what is due, and take the attached values."""
        if self._recorder.is_due:
            self._recorder.write_gathered()
        attached, self._attached = self._attached, {}
        return attached


def _host_copy(value: Any) -> Any:
    return to_numpy(value).copy() if is_foreign_array(value) else snapshot(value)
