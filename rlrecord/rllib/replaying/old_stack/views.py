"""What a model sees of a trajectory's past: earlier actions, rewards and frames, and its recurrent state."""

from functools import partial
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
    trajectory_start = np.repeat(np.cumsum(lengths) - lengths, lengths)
    trajectory_end = trajectory_start + np.repeat(lengths, lengths)
    sequence_starts = rows[(rows - trajectory_start) % policy.config["model"]["max_seq_len"] == 0]
    initial_states = {f"state_in_{i}": np.asarray(state) for i, state in enumerate(policy.get_initial_state())}
    for key, view in views.items():
        view_rows = rows
        padding: Any = 0
        if key.startswith("state_in"):
            view_rows, padding = sequence_starts, initial_states.get(key, 0)
            columns["seq_lens"] = np.diff(view_rows, append=len(rows)).astype(np.int32)
            shape = (len(rows), *view.space.shape)
            if getattr(columns.get(view.data_col), "shape", None) != shape:
                # No state of such a model was recorded, so each sequence starts as an episode does.
                columns[view.data_col] = np.broadcast_to(padding, shape).astype(view.space.dtype)
        shifted = view_rows[:, None] + np.asarray(view.shift_arr)
        is_inside = (shifted >= trajectory_start[view_rows, None]) & (shifted < trajectory_end[view_rows, None])
        if isinstance(view.shift, int):
            shifted, is_inside = shifted[:, 0], is_inside[:, 0]
        columns[key] = tree.map_structure(partial(_take, shifted, is_inside, padding), columns[view.data_col])
    return SampleBatch(columns)


def _take(shifted: Array, is_inside: Array, padding: Any, leaf: Array) -> Array:
    """The rows `shifted` of a leaf, with `padding` for those that are outside their trajectory."""
    taken: Array = leaf.take(shifted, axis=0, mode="clip")
    taken[~is_inside] = padding
    return taken
