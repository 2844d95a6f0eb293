"""What follows from where a file's rows came from, which its footer names under `run.source`.

Readers ask for these properties and never for the name, so a new source needs only its line here.
"""

from typing import NamedTuple


class Origin(NamedTuple):
    """The defaults hold for a `Writer`, and for a source that this version does not know.

    Attributes:
        episodes_stay_with_writer: No writer continues another's episode, so an id that two of them use is two episodes.
        batches_are_draws: Each batch is drawn afresh, as from a replay buffer. It does not continue the one before,
            and steps recur or are missing by design.
        null_t_began_earlier: A null `t` marks an episode whose start the recording lacks.
        units_may_be_unknown: If a file does not say whether its actions are normalised, they may be.
    """

    episodes_stay_with_writer: bool = False
    batches_are_draws: bool = False
    null_t_began_earlier: bool = False
    units_may_be_unknown: bool = False


ORIGINS = {
    "env_runner": Origin(episodes_stay_with_writer=True),
    "learner": Origin(batches_are_draws=True),
    "converted": Origin(null_t_began_earlier=True, units_may_be_unknown=True),
}
