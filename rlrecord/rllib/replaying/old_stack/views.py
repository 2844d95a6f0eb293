"""What a model sees of a trajectory's past: earlier actions, rewards and frames, and its recurrent state."""

from functools import partial
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rlrecord.common.arrays import Array, ranges
from rlrecord.replaying.steps import rows_at


def history_views(policy: Any) -> dict[str, Any]:
    """The policy's view requirements that it acts on and that are another column, shifted in time."""
    return {
        key: view
        for key, view in policy.view_requirements.items()
        if view.data_col not in (None, key) and key != "new_obs" and view.used_for_compute_actions
    }


def reward_clipping(policy: Any) -> bool | float:
    """What the policy's connectors do to a reward, in the terms of `clip_rewards`."""
    clippers = policy.agent_connectors["ClipRewardAgentConnector"] if policy.agent_connectors else []
    return (clippers[0].sign or clippers[0].limit) if clippers else False


def with_views(columns: dict[str, Any], lengths: Array, policy: Any) -> Any:
    """A `SampleBatch` of trajectories laid end to end, with these views, and cut into sequences if it has state.

    The columns of a recurrent policy must have been through `with_states`.
    """
    if not history_views(policy):
        return SampleBatch(columns)
    steps = _Timeline(lengths, policy)
    viewed = steps.views(columns, np.arange(int(lengths.sum())), steps.sequence_starts)
    sequences = {"seq_lens": steps.sequence_lengths} if "state_in_0" in viewed else {}
    return SampleBatch(columns | viewed | sequences)


def with_states(columns: dict[str, Any], lengths: Array, policy: Any, *, final: bool) -> dict[str, Any]:
    """The columns with the states that the policy's model, with its present weights, has along these trajectories.

    A recorded state is another network's. A model that gives a state only for a sequence's last step leaves the
    initial state in the other rows, which no sequence starts from.

    Args:
        final: Whether the state after each trajectory's last step is needed too, as for the value of what follows.
    """
    views = {key: view for key, view in history_views(policy).items() if key.startswith("state_in")}
    if not views:
        return columns
    steps = _Timeline(lengths, policy)
    for key, view in views.items():
        initial = steps.initial_states.get(key, 0)
        shape = (int(lengths.sum()), *view.space.shape)
        columns = columns | {view.data_col: np.broadcast_to(initial, shape).astype(view.space.dtype)}
    if policy.framework != "torch":
        return columns
    starts, sizes = steps.sequence_starts, steps.sequence_lengths
    if not final:
        is_followed = starts + sizes < steps.end[starts]
        starts, sizes = starts[is_followed], sizes[is_followed]
    # Sequences at the same place in their trajectories go through the model together, the earliest first.
    places = starts - steps.start[starts]
    for place, size in sorted(set(zip(places.tolist(), sizes.tolist(), strict=True))):
        first_rows = starts[(places == place) & (sizes == size)]
        rows = ranges(first_rows, np.full(len(first_rows), size))
        inputs = rows_at(columns, rows) | steps.views(columns, rows, first_rows)
        for number, state in enumerate(_states_after(policy, inputs, len(first_rows), size)):
            columns[f"state_out_{number}"][rows if len(state) == len(rows) else first_rows + size - 1] = state
    return columns


def _states_after(policy: Any, inputs: dict[str, Any], sequences: int, size: int) -> list[Array]:
    """The states that a torch model gives for sequences of one size."""
    seq_lens = np.full(sequences, size, np.int32)
    batch = SampleBatch(inputs | {"seq_lens": seq_lens})
    batch.set_get_interceptor(partial(convert_to_torch_tensor, device=policy.device))
    states = [batch[f"state_in_{number}"] for number in range(sum(key.startswith("state_in_") for key in inputs))]
    policy.model.eval()  # As when it acts. RLlib switches it back before each update.
    with torch.no_grad():
        return list(map(convert_to_numpy, policy.model(batch, states, batch["seq_lens"])[1]))


class _Timeline:
    """Trajectories that lie end to end, cut into a policy's sequences.

    Attributes:
        start, end: For each row, the first row of its trajectory, and the first one after that.
    """

    def __init__(self, lengths: Array, policy: Any) -> None:
        self._views, self._clipping = history_views(policy), reward_clipping(policy)
        self.initial_states = {f"state_in_{i}": np.asarray(s) for i, s in enumerate(policy.get_initial_state())}
        rows = np.arange(int(lengths.sum()))
        self.start = np.repeat(np.cumsum(lengths) - lengths, lengths)
        self.end = self.start + np.repeat(lengths, lengths)
        self.sequence_starts = rows[(rows - self.start) % policy.config["model"]["max_seq_len"] == 0]
        self.sequence_lengths = np.diff(self.sequence_starts, append=len(rows)).astype(np.int32)

    def views(self, columns: dict[str, Any], rows: Array, sequence_starts: Array) -> dict[str, Any]:
        """Each view for these rows. A view of the state has a row only for the start of each sequence."""
        viewed = {}
        for key, view in self._views.items():
            at = sequence_starts if key.startswith("state_in") else rows
            shifted, start = at[:, None] + np.asarray(view.shift_arr), self.start[at, None]
            if view.data_col == "obs":  # Before an episode, RLlib repeats its first observation.
                shifted = np.maximum(shifted, start)
            is_inside = (shifted >= start) & (shifted < self.end[at, None])
            if shifted.shape[1] == 1 and (isinstance(view.shift, int) or not key.startswith("state_in")):
                shifted, is_inside = shifted[:, 0], is_inside[:, 0]
            take = partial(_take, shifted, is_inside, self.initial_states.get(key, 0))
            viewed[key] = tree.map_structure(take, columns[view.data_col])
            if view.data_col == "rewards" and (limit := self._clipping):
                viewed[key] = np.sign(viewed[key]) if limit is True else np.clip(viewed[key], -limit, limit)
        return viewed


def _take(shifted: Array, is_inside: Array, padding: Any, leaf: Array) -> Array:
    """The rows `shifted` of a leaf, with `padding` for those that are outside their trajectory."""
    taken: Array = leaf.take(shifted, axis=0, mode="clip")
    taken[~is_inside] = padding
    return taken
