"""Makes the columns that the old API stack collects only for an output cheap to build.

A policy drops the columns that it does not train on, unless its config has an output. RLlib builds every column row by
row, so those that it keeps for us would cost more than all of the recording. They are plain runs of a collector's
buffers, which are sliced here. The batches are the same as RLlib's own, down to the order of their columns.
"""

from collections.abc import Mapping
from typing import Any

from ray.rllib.evaluation.collectors.agent_collector import AgentCollector

from rlrecord import ray_compat

#: The buffers that those columns are views of, each with its views. A buffer is made an array once, for all of them.
_VIEWS_OF = {
    "actions": ("actions", "prev_actions"),
    "rewards": ("rewards", "prev_rewards"),
    "action_prob": ("action_prob",),
}


def slice_output_columns(*, episode: Any, **_: Any) -> None:
    """An `on_episode_created` callback, which makes the episode's collectors slice those columns."""
    ray_compat.set_agent_collectors(episode, _Collectors())


class _Collectors(dict[Any, Any]):
    """An episode's collectors by agent.

    Each gets a subclass in place of its class. A wrapper around its method would refer back to it, and so keep its
    observations in memory until the garbage collector comes.
    """

    def __setitem__(self, agent_id: Any, collector: Any) -> None:
        if type(collector) is AgentCollector:
            collector.__class__ = _SlicingCollector
        super().__setitem__(agent_id, collector)


class _SlicingCollector(AgentCollector):
    def build_for_training(self, view_requirements: Mapping[str, Any]) -> Any:
        others = dict(view_requirements)
        sliced: dict[str, Any] = {}
        for buffer, names in _VIEWS_OF.items():
            if names[-1] in others:
                sliced |= self._sliced(buffer, names, others)
        for name in sliced:
            del others[name]
        batch = super().build_for_training(others)
        columns = dict(dict.items(batch)) | sliced
        dict.clear(batch)
        dict.update(batch, {name: columns[name] for name in view_requirements if name in columns} | columns)
        return batch

    def _sliced(self, buffer: str, names: tuple[str, ...], views: Mapping[str, Any]) -> dict[str, Any]:
        """The columns of these views of a buffer. One that is not simply of this step or the last is left to RLlib."""
        if buffer not in self.buffers or buffer in self.data_cols_with_dummy_values:
            return {}
        arrays, first = ray_compat.buffered_arrays(self, buffer), self.shift_before
        for array in arrays:
            if not 0 < first < len(array) or array.dtype.kind not in "biuf":
                return {}
        columns = {}
        for name in names:
            view = views.get(name)
            if view is None or (view.data_col or name) != buffer or view.batch_repeat_value != 1:
                continue
            if (shifts := view.shift_arr.tolist()) in ([0], [-1]):
                rows = slice(first + shifts[0], shifts[0] or None)
                # Copies, since postprocessing may change one column in place.
                columns[name] = ray_compat.nested_as_buffer(self, [array[rows].copy() for array in arrays], buffer)
        return columns
