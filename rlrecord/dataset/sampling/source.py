"""What a sampler draws from one scan, and the batcher that suits a shard of it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.sampling import transitions
from rlrecord.dataset.sampling.batcher import LENGTHS, BatchPlan, ShardBatcher
from rlrecord.dataset.sampling.buffer import PADDING_ROW
from rlrecord.dataset.sampling.frames import FrameLoader, FrameNumbers, NeededFrames, StackingBatcher
from rlrecord.dataset.sampling.loader import Derive, Loader
from rlrecord.dataset.sampling.transition_loader import TransitionLoader, piece_starts
from rlrecord.dataset.sampling.transitions import DISCOUNT, TransitionPlan, key_of, obs_leaf, stacked_names
from rlrecord.dataset.sampling.units import SequenceUnits, StepUnits
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.dataset.trajectories.windows import MASK
from rlrecord.errors import ConfigError

UnitKind = Literal["steps", "windows", "trajectories"]
Units = StepUnits | SequenceUnits
Batcher = ShardBatcher | StackingBatcher

#: By unit, what a batch has besides the dataset's columns.
_ADDED_COLUMNS = {"steps": [], "windows": [MASK], "trajectories": [LENGTHS]}
#: A shard that is not the whole scan takes this much for each of the scan's frames, to tell which it holds and where.
_FRAME_NUMBER_BYTES = 9


class UnitPlan(NamedTuple):
    """The checked arguments of a sampler that say what a unit is."""

    kind: UnitKind
    window: int | None
    stride: int | None
    transitions: TransitionPlan | None
    derive: Derive | None


class UnitSource:
    """The units of one scan. It can be pickled, and holds no steps.

    Args:
        names: The chosen columns.
        is_default: Whether the user named none.
        like: The scan whose files decide the dtypes. That of a mix has the files of all its datasets.
    """

    def __init__(self, scan: Scan, names: Sequence[str], plan: UnitPlan, is_default: bool, like: Scan) -> None:
        for added in _ADDED_COLUMNS[plan.kind]:
            if any(column.path[0] == added and column.name in names for column in scan.written_columns):
                raise ConfigError(
                    f"Batches of {plan.kind} have their own {added!r}, and the dataset has a column of that name. "
                    "Give columns=[...] without it."
                )
        self.name, self._scan, self._names, self._plan = scan.name, scan, names, plan
        self._made = made = plan.transitions if plan.transitions and scan.rows else None
        if made:
            transitions.check_steps(scan, names, made, is_default=is_default)
        self._read_names = transitions.names_to_read(scan, names, made) if made else names
        self.columns = tables.common_columns(like, self._read_names)
        self.columns = transitions.fitted_columns(self.columns, made) if made else self.columns
        self._loader = Loader(scan, self._read_names, plan.derive, self.columns)
        self._starts = piece_starts(self._loader, made) if made else self._loader.starts
        if made or plan.kind != "steps":
            self._index = index_trajectories(scan)
        if made and made.behind:
            transitions.warn_of_cut_stacks(self._index, made, scan.name)
        self.units: Units = StepUnits.of(self._starts)
        if plan.kind != "steps":
            group_rows = int(np.diff(self._starts).max(initial=1))
            self.units = SequenceUnits.of(self._index, plan.window, plan.stride, group_rows)

    @cached_property
    def batch_names(self) -> list[str]:
        """The columns of a batch. There must be units."""
        chosen = [name for name in self._loader.probe.examples if name not in self._unasked]
        return [*chosen, *([DISCOUNT] if self._made and self._made.n_step else []), *_ADDED_COLUMNS[self._plan.kind]]

    @property
    def row_bytes(self) -> int:
        """The memory of a step in a batch."""
        return (self._loader if self._made is None else self._transition_loader(self._loader, 0)).probe.row_bytes

    def held_bytes(self, shard: Units, plan: BatchPlan, seed: np.random.SeedSequence) -> int:
        """A budget in which a shard is held decoded. With frame stacks a smaller one may do."""
        if self._made is None:
            return ShardBatcher(self._loader, shard, plan, None, seed).held_bytes
        loader = self._transition_loader(self._loader, plan.memory_budget)
        return ShardBatcher(loader, shard, plan, None, seed).held_bytes + loader.cache_bytes

    def batcher(
        self, shard: Units, plan: BatchPlan, epoch_batches: int | None, seed: np.random.SeedSequence
    ) -> Batcher:
        """See `ShardBatcher`. With frame stacks this may load the frames, to find out whether they fit."""
        if self._made is None or not len(shard):
            return ShardBatcher(self._loader, shard, plan, epoch_batches, seed)
        if self._made.behind and (stacking := self._stacking_batcher(shard, plan, epoch_batches, seed)):
            return stacking
        loader = self._transition_loader(self._loader, plan.memory_budget)
        budget = max(plan.memory_budget - loader.cache_bytes, plan.memory_budget // 2)
        return ShardBatcher(loader, shard, plan._replace(memory_budget=budget), epoch_batches, seed)

    @property
    def _unasked(self) -> list[str]:
        return [name for name in self._read_names if name not in self._names]

    def _transition_loader(self, steps: Loader, budget: int, unasked: Sequence[str] | None = None) -> TransitionLoader:
        assert self._made is not None
        unasked = self._unasked if unasked is None else unasked
        return TransitionLoader(steps, self._index, self._made, unasked, self._starts, budget)

    def _stacking_batcher(
        self, shard: Units, plan: BatchPlan, epoch_batches: int | None, seed: np.random.SeedSequence
    ) -> StackingBatcher | None:
        """None unless the shard's frames fit in memory, decoded or compressed, beside its steps."""
        stacked = stacked_names(self._names)
        chosen_keys = set(map(key_of, stacked))
        keys = ["obs", "new_obs"] if "new_obs" in chosen_keys else ["obs"]
        leaves = [key + obs_leaf(name).removeprefix("obs") for key in keys for name in stacked]
        if any(name not in self.columns for name in leaves):
            return None  # The chosen leaves of `obs` and `new_obs` differ, so their frames are not alike.
        frame_loader = FrameLoader(Loader(self._scan, list(dict.fromkeys(leaves)), None, self.columns), keys)
        count, budget = int(frame_loader.starts[-1]), plan.memory_budget
        dtype = np.int32 if count < 2**31 - 1 else np.int64
        others = [name for name in self._read_names if not stacked_names([name])]
        unasked = [*(name for name in self._unasked if name in others), *set(keys) - chosen_keys]
        first_rows = dict(zip((c.key for c in self._scan.filled_chunks), self._loader.starts.tolist(), strict=False))

        def numbered(held_rows: Array | None) -> TransitionLoader:
            numbers = FrameNumbers(keys, first_rows, dtype, held_rows, self._plan.derive)
            return self._transition_loader(Loader(self._scan, others, numbers, self.columns), budget, unasked)

        loader, frames = numbered(None), StepUnits.of(frame_loader.starts)
        for_steps = ShardBatcher(loader, shard, plan, None, seed).held_bytes + loader.cache_bytes
        for_numbers = 0 if len(shard) == len(self.units) else count * _FRAME_NUMBER_BYTES
        if (for_frames := budget - for_steps - for_numbers) <= 0:
            return None
        if for_numbers:
            is_needed = np.zeros(PADDING_ROW + 1 + count, bool)
            for _, arrays in loader.read_all(shard.by_chunk()):
                for key in chosen_keys:
                    is_needed[arrays[key]] = True
            frames = NeededFrames.among(frame_loader.starts, is_needed[PADDING_ROW + 1 :])
            loader = numbered(np.cumsum(is_needed, dtype=dtype)[PADDING_ROW + 1 :])
        steps = ShardBatcher(loader, shard, plan._replace(memory_budget=for_steps), epoch_batches, seed)
        batch_frames = steps.batch_rows * sum(loader.probe.examples[key].shape[1] for key in chosen_keys)
        frame_plan = plan._replace(batch_size=batch_frames, window=None, drop_last=False, memory_budget=for_frames)
        holder = ShardBatcher(frame_loader, frames, frame_plan, None, seed)
        return StackingBatcher(steps, holder, stacked, plan.prefetch) if holder.in_memory else None
