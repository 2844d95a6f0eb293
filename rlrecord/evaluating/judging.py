"""Puts recorded trajectories to the judged policy, and brings both policies' probabilities into the env's units."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.common.trees import tree_leaves
from rlrecord.dataset.described import lacks_rows
from rlrecord.dataset.env_view import with_env_actions, with_env_observations
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.episodes import episodes
from rlrecord.dataset.trajectories.trajectory import Trajectory
from rlrecord.dataset.unit_view import in_same_units
from rlrecord.errors import ConfigError
from rlrecord.evaluating.estimators import JudgedSteps
from rlrecord.evaluating.logged import ROUNDING, LoggedProbabilities, check_weighable, one_number_a_step
from rlrecord.evaluating.policies import FunctionPolicy, JudgedPolicy
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.replaying import checks, filtered
from rlrecord.spaces import units
from rlrecord.spaces.forms import Converter
from rlrecord.spaces.structure import is_continuous, leaves, map_leaves, value_at

#: A masked action's logit is a huge negative number and not -inf. Below this, it counts as impossible all the same.
_IMPOSSIBLE = -1e30
#: There is a warning if more than this share of the steps has an action exactly on a bound.
_MOST_ON_BOUNDS = 0.01


class Judge:
    """Judges the trajectories of a scan of one run and one recorded policy.

    Args:
        policy_for: Makes the judged policy ready for such a scan.
        gamma: The discount, or None if only the likelihood is wanted.
        data_is_normalized: What the user says of files that do not state the units of their actions.
    """

    def __init__(
        self,
        scan: Scan,
        policy_for: Callable[[Scan], JudgedPolicy],
        gamma: float | None,
        data_is_normalized: bool | None,
    ) -> None:
        self._subject, self._gamma = checks.subject_of(scan), gamma
        checks.check_columns(scan, dict.fromkeys(("obs", "actions"), "evaluate"))
        if gamma is None:
            scan = with_env_actions(scan)
        else:
            check_weighable(scan)
        # Files that differ in their units are normalised, since unlike the reverse that clips no action.
        self._scan = scan = in_same_units([with_env_observations(scan)], normalized=True)[0]
        _check_is_as_env_had_it(scan, self._subject)
        self._policy = policy = policy_for(scan)
        # A weight needs the action as it was drawn. The likelihood alone is that of what a student was taught.
        policy.scores_clipped = gamma is None and not isinstance(policy, FunctionPolicy)
        self._stored = stored = checks.stored_form(scan, *policy.spaces)
        self._caveats: list[str] = []
        self._has_units = any(units.changes_when_normalized(leaf) for _, leaf in leaves(stored.action_space))
        self._data_is_normalized = self._data_units(data_is_normalized)
        self._policy_is_normalized = self._policy_units()
        nested = replace(stored, flat_observations=None, flat_actions=None, normalized_actions=None)
        self._nester = Converter(replace(stored, normalized_actions=None), nested)
        self._gain = units.log_density_gain(stored.action_space)
        self._logged = None if gamma is None else LoggedProbabilities(scan, stored.action_space)
        self._optional = [key for key in policy.optional if not checks.steps_without(scan, key)]
        self._bounds = self._stored_bounds()
        self._steps = self._steps_on_bounds = 0
        self._has_impossible_floats = False

    def trajectories(self) -> Iterator[Trajectory]:
        """Each of the scan's trajectories, with the columns that judging it takes."""
        keys = ["obs", "actions", *self._optional]
        if self._logged is not None:
            keys += ["rewards", *self._logged.columns]
            keys += [key for key in ("env_t", "terminateds") if not checks.steps_without(self._scan, key)]
        return episodes(self._scan, keys)

    def __call__(self, trajectory: Trajectory) -> JudgedSteps:
        if lacks_rows((trajectory["obs"], trajectory["actions"])):
            raise ConfigError(
                f"Expected an observation and an action in every step, but the episode {trajectory.eps_id!r} of "
                f"{self._subject} lacks some. Choose other episodes."
            )
        actions = self._nester.actions(trajectory["actions"])
        is_discrete = all(rows.dtype.kind != "f" for _, rows in tree_leaves(actions))
        self._count_on_bounds(actions, len(trajectory))
        if self._has_units and self._data_is_normalized != self._policy_is_normalized:
            to_env_units = units.to_env_units if self._policy.scores_clipped else _to_env_units_unclipped
            convert = units.to_normalized if self._policy_is_normalized else to_env_units
            actions = map_leaves(convert, actions, self._stored.action_space)
        steps = {key: trajectory[key] for key in self._optional}
        steps |= {"obs": self._nester.observations(trajectory["obs"]), "actions": actions}
        answer = self._policy.logp(steps, trajectory.agent_id, self._stored)
        logp = _checked(answer, trajectory, is_discrete) - self._gain * self._policy_is_normalized
        if self._logged is None or self._gamma is None:
            return JudgedSteps(logp)
        if "terminateds" in trajectory.columns and trajectory["terminateds"][:-1].any():
            raise ConfigError(
                f"Expected episodes that end where they terminate, but the episode {trajectory.eps_id!r} of "
                f"{self._subject} goes on after 'terminateds'. Drop the later steps with filter(where=...).save(path)."
            )
        self._has_impossible_floats |= not is_discrete and bool(np.isneginf(logp).any())
        logged = self._logged.of(trajectory, logp, is_discrete) - self._gain * self._data_is_normalized
        rewards = one_number_a_step(trajectory, "rewards", self._subject) * self._gamma ** np.arange(len(logp))
        env_t = trajectory.columns.get("env_t")
        return JudgedSteps(logp, logp - logged, rewards, None if np.ma.is_masked(env_t) else env_t)

    def conclude(self) -> Iterator[str]:
        """After the last trajectory: raise for what only all of them show, and give the caveats."""
        yield from (*self._caveats, *self._policy.caveats)
        if self._logged is None:
            return
        yield from self._logged.conclude()
        if self._has_impossible_floats:
            yield (
                f"The judged policy never takes some actions of {self._subject}, as a squashed one takes none beyond "
                "its bounds. Their episodes weigh 0, and log_likelihood is -inf. With estimators=() an RLlib policy "
                "is scored on the clipped actions."
            )
        if any(source.footer.transforms.get("clipped_rewards") for source in self._scan.unlike_sources):
            yield f"The rewards of {self._subject} were recorded with clip_rewards, so returns are of clipped rewards."
        if self._logged.is_squashed and self._policy.is_unbounded:
            yield (
                f"The policy that logged {self._subject} squashed its actions into their bounds, but the judged one is "
                "a Gaussian that is clipped to them. The estimates leave out every episode in which it would be "
                "clipped, and 1 - mean_weight is about the share of those."
            )
        elif not self._logged.is_squashed and self._steps_on_bounds > _MOST_ON_BOUNDS * self._steps:
            yield (
                f"{self._steps_on_bounds:,} actions of {self._subject} are exactly on a bound, as clipped ones are. A "
                "density is not the probability of those, so the estimates are wrong unless both policies give that "
                "probability. Store actions as they were drawn, before any clipping."
            )

    def _data_units(self, told: bool | None) -> bool:
        """Whether the stored actions are normalised."""
        footers = [source.footer for source in self._scan.unlike_sources]
        stated = {footer.transforms.get("normalized_actions") for footer in footers}
        is_converted = None in stated and any(footer.origin.units_may_be_unknown for footer in footers)
        if self._has_units and (is_normalized := self._stored.normalized_actions) is not None:
            if told not in (None, is_normalized):
                raise ConfigError(f"data_units contradicts the units that {self._subject} states. Leave it out.")
            return is_normalized
        has_floats = any(
            column.path[0] == "actions" and "float" in column.dtype for column in self._scan.written_columns
        )
        lacks_space = has_floats and any(leaf.shape is None for _, leaf in leaves(self._stored.action_space))
        if lacks_space and (told or True in stated or self._policy.is_normalized):
            raise ConfigError(
                f"Expected the bounds of the actions, to convert their units, but {self._subject} states no action "
                "space. Leave out policy_units, and pass data_units='env' for the function to get them as stored."
            )
        question = (
            f"{self._subject} does not say whether its actions and their densities are normalised, as RLlib records "
            "them by default. Pass data_units='normalized' or data_units='env'."
        )
        if told is None and is_converted and (self._has_units or lacks_space):
            raise ConfigError(f"Expected actions in known units, but {question}")
        if told is None and self._stored.units_caveat:
            self._caveats.append(f"The actions are taken to be in the env's units, since {question}")
        return bool(told)

    def _policy_units(self) -> bool:
        """Whether the judged policy acts in normalised units."""
        if self._policy.is_normalized is None and self._has_units and not self._data_is_normalized:
            raise ConfigError(
                f"Expected to know the units that the module acts in, but only its config says, and {self._subject} "
                "is not in RLlib's default ones. Pass its Algorithm, or policy_units='normalized' if it had RLlib's "
                "default of normalize_actions=True, or else policy_units='env'."
            )
        if self._policy.is_normalized is not None:
            return self._policy.is_normalized
        if self._has_units:
            self._caveats.append(
                "The module is taken to act in normalised units, as with RLlib's default of normalize_actions=True. "
                "Only its config says. Pass its Algorithm, or policy_units='normalized' or 'env'."
            )
        return self._data_is_normalized

    def _stored_bounds(self) -> list[tuple[Any, Any, Any]]:
        """The path of each Box of floats among the actions, with its bounds in the stored units."""
        boxes = [(path, leaf) for path, leaf in leaves(self._stored.action_space) if is_continuous(leaf)]
        is_normalized = self._data_is_normalized
        return [
            (path, -1, 1) if is_normalized and units.is_scaled(box) else (path, box.low, box.high)
            for path, box in boxes
        ]

    def _count_on_bounds(self, actions: Any, steps: int) -> None:
        self._steps += steps
        for path, low, high in self._bounds:
            rows = value_at(actions, path)
            self._steps_on_bounds += np.count_nonzero(((rows == low) | (rows == high)).reshape(steps, -1).any(axis=1))


def _check_is_as_env_had_it(scan: Scan, subject: str) -> None:
    """Raise unless a scan has the observations that the env gave, and the actions that it got.

    Observations that a user's own transform made may be just what the policy was trained on. They get a warning later.
    """
    name = filtered.common_filter(scan, subject)[0]
    if name and not name.startswith("save("):
        lost = f"observations, but {subject} has only what {name!r} made of them", "env_obs"
    elif any(source.footer.transforms.get(ACTIONS_FOR_ENV) for source in scan.unlike_sources):
        lost = f"actions, but {subject} has only those that a module or a connector made them from", ACTIONS_FOR_ENV
    else:
        return
    raise ConfigError(f"Expected the env's own {lost[0]}. Record again, and keep the column {lost[1]!r}.")


def _to_env_units_unclipped(rows: Array, leaf: Any) -> Any:
    """A density is that of the action as it was drawn, so unlike the env's action this is not clipped."""
    if units.is_scaled(leaf) and is_continuous(leaf):
        return leaf.low + (rows + 1) * units.half_range(leaf)
    return units.to_env_units(rows, leaf)


def _checked(answer: Any, trajectory: Trajectory, is_discrete: bool) -> Array:
    """What a policy gave for a trajectory's actions, as doubles. Raises unless it is their log-probabilities."""
    try:
        logp = np.asarray(answer)
    except (TypeError, ValueError, RuntimeError):  # Ragged lists, or tensors on a GPU or with gradients.
        logp = np.asarray(None)
    if logp.dtype.kind not in "iuf":
        fault = f"a {type(answer).__name__} that is no array of numbers. Return a NumPy array of floats"
    elif logp.shape != (len(trajectory),):
        fault = f"the shape {logp.shape}. Give one for each step's own action, summed over the action's components"
    elif not (highest := logp.max()) < np.inf:
        fault = f"{highest}. Check its weights and the observations, and give -inf for an action that it never takes"
    elif is_discrete and highest > ROUNDING:
        fault = f"{highest:.4g}, though no discrete action's is above 0. Give logarithms, not probabilities or logits"
    else:
        return np.where(logp < _IMPOSSIBLE, -np.inf, logp.astype(np.float64))
    raise ConfigError(
        f"Expected {len(trajectory):,} log-probabilities for the episode {trajectory.eps_id!r}, but the policy gave "
        f"{fault}."
    )
