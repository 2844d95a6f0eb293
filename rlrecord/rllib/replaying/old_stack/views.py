"""What a model sees of a trajectory's past: earlier actions, rewards and frames, and its recurrent state."""

from typing import Any

import numpy as np
import tree
from ray.rllib.policy.sample_batch import SampleBatch

from rlrecord.common.arrays import Array


def history_views(policy: Any) -> dict[str, Any]:
    """The policy's view requirements that it acts on and that are another column, shifted in time."""
    return {
        key: view
        for key, view in policy.view_requirements.items()
        if view.data_col not in (None, key) and key != "new_obs" and view.used_for_compute_actions
    }


def with_views(columns: dict[str, Any], lengths: Array, policy: Any) -> Any:
    """A `SampleBatch` of trajectories laid end to end, with these views, and cut into sequences if it has state."""
    views = history_views(policy)
    if not views:
        return SampleBatch(columns)
    columns = dict(columns)
    rows = np.arange(int(lengths.sum()))
    first = np.repeat(np.cumsum(lengths) - lengths, lengths)
    end = first + np.repeat(lengths, lengths)
    sequence_starts = rows[(rows - first) % policy.config["model"]["max_seq_len"] == 0]
    initial_states = {f"state_in_{i}": np.asarray(state) for i, state in enumerate(policy.get_initial_state())}
    for key, view in views.items():
        at = rows
        before: Any = 0
        if key.startswith("state_in"):
            at, before = sequence_starts, initial_states.get(key, 0)
            columns["seq_lens"] = np.diff(at, append=len(rows)).astype(np.int32)
            shape = (len(rows), *view.space.shape)
            if getattr(columns.get(view.data_col), "shape", None) != shape:
                # No state of such a model was recorded, so each sequence starts as an episode does.
                columns[view.data_col] = np.broadcast_to(before, shape).astype(view.space.dtype)
        sources = at[:, None] + np.asarray(view.shift_arr)
        is_inside = (sources >= first[at, None]) & (sources < end[at, None])
        if isinstance(view.shift, int):
            sources, is_inside = sources[:, 0], is_inside[:, 0]
        columns[key] = _take(columns[view.data_col], sources, is_inside, before)
    return SampleBatch(columns)


def _take(value: Any, sources: Array, is_inside: Array, outside: Any) -> Any:
    def take(leaf: Array) -> Array:
        taken: Array = leaf.take(sources, axis=0, mode="clip")
        taken[~is_inside] = outside
        return taken

    return tree.map_structure(take, value)
