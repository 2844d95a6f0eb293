"""Whether a policy's steps can stand in a replay buffer beside those that the algorithm samples itself."""

import math
from typing import Any

from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.replaying import checks, filtered
from rlrecord.spaces.forms import Clip
from rlrecord.spaces.units import clip_as_unsquashed, clip_to_bounds

_NEEDED_BY = "a replay buffer"


def check_transitions(scan: Scan) -> None:
    """Raise unless the steps are single ones, in order, with the env's own observations."""
    checks.check_columns(scan, dict.fromkeys(("obs", "actions", "rewards", "terminateds"), _NEEDED_BY))
    checks.check_in_order(scan, _NEEDED_BY)
    checks.check_one_step(scan, f"{_NEEDED_BY}, to which the algorithm applies its own n_step")
    subject = checks.subject_of(scan)
    if name := filtered.common_filter(scan, subject)[0]:
        raise ConfigError(
            f"Expected the env's own observations, which the algorithm samples too, but {subject} has only what "
            f"{name!r} made of them. Record again, keeping the columns 'env_obs' and 'new_env_obs'."
        )


def check_rewards(scan: Scan, clipping: bool | float) -> None:
    """Raise if the rewards were recorded with less of their size than the algorithm's own `clip_rewards` leaves."""
    for recorded in (source.footer.transforms.get("clipped_rewards") for source in scan.sources):
        if recorded and clipping is not True and (recorded is True or recorded < (clipping or math.inf)):
            raise ConfigError(
                f"Expected rewards on the scale that the algorithm samples, with clip_rewards={clipping!r}, but "
                f"{checks.subject_of(scan)} was recorded with clip_rewards={recorded!r}. Record without it, or on "
                "the old API stack give the config that setting too."
            )


def action_clip(config: Any, scan: Scan) -> Clip | None:
    """How to clip actions into those that the env got, which are what a Q-function must value."""
    if config.normalize_actions:
        return clip_as_unsquashed
    was_clipped = any(source.footer.transforms.get("clipped_actions") for source in scan.sources)
    return clip_to_bounds if was_clipped or config.clip_actions else None


def recurrent_error() -> ConfigError:
    return ConfigError(
        "Expected a model without recurrent state, since the replay buffer would have to hold the state that this "
        "model had at each step, and no recording does. Use a feed-forward model, or clone the recorded policy with "
        "rlrecord.replay."
    )
