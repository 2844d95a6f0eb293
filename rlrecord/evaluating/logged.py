"""Whether a dataset's `action_logp` is the probability with which the logging policy really drew each action.

RLlib stores the true one where it samples from the policy's distribution, for a Gaussian before any clipping. It stores
0 without exploration, and on the old API stack also for epsilon-greedy, noise and random steps. DQN on the new API
stack stores none.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.actions import INPUTS
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.trajectory import Trajectory
from rlrecord.errors import ConfigError
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.replaying import checks
from rlrecord.spaces.structure import is_nested

LOGP = "action_logp"
#: By how much rounding may put the logarithm of a probability above 0.
ROUNDING = 1e-4
#: Two log-probabilities that differ by less are taken for the same.
_NEGLIGIBLE = 0.02
_ONLY_LIKELIHOOD = "or pass estimators=() for the log-likelihood alone"


def check_weighable(scan: Scan) -> None:
    """Raise if the footers of a scan of one policy show that its episodes cannot be weighted."""
    subject = checks.subject_of(scan)
    if lacking := checks.steps_without(scan, LOGP):
        raise ConfigError(
            f"Expected the column {LOGP!r}, the log-probability with which each action was drawn, but {subject} lacks "
            f"it in {lacking:,} of {scan.rows:,} steps. Demonstrations, random actions and DQN have none. Use steps "
            f"that a stochastic policy drew, {_ONLY_LIKELIHOOD}."
        )
    if checks.steps_without(scan, "rewards"):
        raise ConfigError(f"Expected 'rewards' in every step of {subject}. Record with those, {_ONLY_LIKELIHOOD}.")
    has_env_actions = checks.steps_without(scan, ACTIONS_FOR_ENV) < scan.rows
    for chunk in scan.filled_chunks:
        footer = chunk.footer
        if (n_step := footer.transforms.get("n_step") or 1) > 1:
            raise ConfigError(
                f"Expected each step's own reward, but {subject} was recorded with n_step={n_step}, so each row's is a "
                f"sum over several. Record with n_step=1, {_ONLY_LIKELIHOOD}."
            )
        if footer.transforms.get(ACTIONS_FOR_ENV) or has_env_actions:
            raise ConfigError(
                f"Expected the probabilities of the actions that the env got, but in {subject} a module or a connector "
                f"gave it {ACTIONS_FOR_ENV!r} in place of those that were drawn. Record without it, {_ONLY_LIKELIHOOD}."
            )
        config = footer.run.get("config") or {}
        for phase in {entry.phase for entry in chunk.entries}:
            overrides = (config.get("evaluation_config") or {}) if phase == "eval" else {}
            if (config | overrides).get("explore") is False:
                raise _unexplored(subject, phase, "its config has explore=False")


class LoggedProbabilities:
    """Checks the values in each trajectory of a scan of one run and policy.

    Args:
        action_space: The space of the actions, which may be a bare `Space`.

    Attributes:
        columns: Those that it reads.
    """

    def __init__(self, scan: Scan, action_space: Any) -> None:
        self._subject = checks.subject_of(scan)
        names = {str(source.footer.policy.get("action_distribution")) for source in scan.unlike_sources}
        self.is_squashed = any("Squashed" in name for name in names)
        # The stored parameters of RLlib's two common distributions give a second opinion.
        known = re.fullmatch("(?:Torch)?(Categorical|DiagGaussian)", "".join(names))
        has_inputs = not is_nested(action_space) and not checks.steps_without(scan, INPUTS)
        self._distribution = known[1] if known and has_inputs else None
        self.columns = [LOGP, INPUTS] if self._distribution else [LOGP]
        self._explored: dict[str, bool] = {}
        self._contradicted = 0

    def of(self, trajectory: Trajectory, judged: Array, is_discrete: bool) -> Array:
        """A trajectory's `action_logp` as doubles, given the judged policy's for the same actions."""
        logged = one_number_a_step(trajectory, LOGP, self._subject)
        if is_discrete and logged.max() > ROUNDING:
            raise ConfigError(
                f"Expected {LOGP!r} to be at most 0 for discrete actions, but {self._subject} has {logged.max():.4g}. "
                "Store the natural logarithm of the probability."
            )
        is_zero = logged == 0
        zeros = int(is_zero.sum())
        self._explored[trajectory.phase] = self._explored.get(trajectory.phase) or zeros < len(logged)
        # A forced move does have the probability 1, but then for the judged policy too. One density may be 1 by chance.
        is_unexplored = zeros == len(logged) and judged.sum() < -_NEGLIGIBLE if is_discrete else zeros > 1
        if self._distribution and (recomputed := self._recomputed(trajectory)) is not None:
            differs = np.abs(recomputed - logged) > _NEGLIGIBLE * (1 + np.abs(logged))
            self._contradicted += int(differs.sum())
            is_unexplored = is_unexplored or bool((differs & is_zero).any())
        if is_unexplored:
            evidence = f"{LOGP!r} is 0 in {zeros:,} of the {len(logged):,} steps of the episode {trajectory.eps_id!r}"
            raise _unexplored(self._subject, trajectory.phase, evidence)
        return logged

    def conclude(self) -> Iterator[str]:
        """Raise or give caveats for what only all the trajectories together show."""
        for phase, is_explored in self._explored.items():
            if not is_explored:
                raise _unexplored(self._subject, phase, f"{LOGP!r} is 0 in every step")
        if self._contradicted:
            yield (
                f"In {self._contradicted:,} steps of {self._subject}, {LOGP!r} is not what {INPUTS!r} gives for the "
                "action. If a connector or a transform replaced the action and not its probability, the estimates are "
                "wrong."
            )

    def _recomputed(self, trajectory: Trajectory) -> Array | None:
        """The log-probabilities by the stored parameters, or None if those do not fit the actions."""
        inputs = np.asarray(trajectory[INPUTS], np.float64).reshape(len(trajectory), -1)
        actions = np.asarray(trajectory["actions"]).reshape(len(trajectory), -1)
        if self._distribution == "Categorical":
            is_chosen = actions[:, :1] == np.arange(inputs.shape[1])
            return np.asarray(np.where(is_chosen, inputs, 0).sum(axis=1) - np.logaddexp.reduce(inputs, axis=1))
        if inputs.shape[1] != 2 * actions.shape[1]:
            return None
        mean, log_std = np.split(inputs, 2, axis=1)
        squares = ((actions - mean) / np.exp(log_std)) ** 2
        return np.asarray(-(squares / 2 + log_std + math.log(2 * math.pi) / 2).sum(axis=1))


def one_number_a_step(trajectory: Trajectory, key: str, subject: str) -> Array:
    """A column as doubles. Raises unless each step has one finite number there."""
    column = trajectory[key]
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf" and column.size == len(trajectory):
        numbers: Array = np.ma.filled(column.astype(np.float64), np.nan).reshape(-1)
        if np.isfinite(numbers).all():
            return numbers
        found = str(numbers[~np.isfinite(numbers)][0])
    else:
        found = f"{column.dtype}{list(column.shape[1:])}" if isinstance(column, np.ndarray) else "nested columns"
    raise ConfigError(
        f"Expected one finite number for each step under {key!r}, but the episode {trajectory.eps_id!r} of {subject} "
        f"has {found}. Correct it in a copy made with save(), {_ONLY_LIKELIHOOD}."
    )


def _unexplored(subject: str, phase: str, evidence: str) -> ConfigError:
    return ConfigError(
        f"Expected actions that were drawn at random with known probabilities, but the phase {phase!r} of {subject} "
        f"was logged without exploration, or with a kind such as epsilon-greedy whose probabilities RLlib does not "
        f"store: {evidence}. It cannot show what other actions would earn. Choose other steps, as with "
        f"filter(phase=...), record with explore=True, {_ONLY_LIKELIHOOD}."
    )
