"""Terminations inside of trajectories: `eps_id` and `t` overrule a flag, so returns run past them."""

import warnings
from functools import partial

import numpy as np

from rlrecord.common.callers import level_of_caller
from rlrecord.dataset.memo import remembered
from rlrecord.dataset.trajectories.fragments import count_terminations
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.errors import RLRecordWarning
from rlrecord.format.footer import TERMINALS_RESET, Footer


def warn_of_early_ends(index: Trajectories) -> None:
    """Warn if more steps are flagged as terminated than end a trajectory."""
    if not index.is_keyed.any():  # The flags have divided the steps.
        return
    at_ends = np.bincount(index.fragments.chunk[index.last[index.terminated]], minlength=len(index.chunks))
    early = {
        chunk: remembered(chunk, "terminations", partial(count_terminations, chunk)) - count
        for chunk, count in zip(index.chunks, at_ends.tolist(), strict=True)
        if chunk.rows and _flags_only_last_steps(chunk.footer)
    }
    if steps := sum(early.values()):
        warnings.warn(
            f"'terminateds' is true in {steps:,} steps whose trajectory goes on under the same eps_id and the next t, "
            f"as in {max(early, key=early.__getitem__).source.location}. Lengths and returns run past those steps. "
            "If the env was reset there, give the later steps an eps_id of their own, or drop them with "
            "filter(where=...).save(path). If each row spans several steps, say so with "
            "writer.describe(policies={POLICY: {'transforms': {'n_step': N}}}).",
            RLRecordWarning,
            stacklevel=level_of_caller(),
        )


def _flags_only_last_steps(footer: Footer) -> bool:
    """N-step learning flags the last n steps, and converted files may not say that they are of that kind."""
    n_step = footer.transforms.get("n_step")
    may_span_steps = footer.origin.units_may_be_unknown if n_step is None else n_step > 1
    return not (may_span_steps or footer.origin.batches_are_draws or footer.run.get(TERMINALS_RESET) is False)
