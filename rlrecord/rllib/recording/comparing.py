"""Storing the env's own observations and actions, wherever RLlib's do not tell them.

A recorder logs both at the env during a runner's first sample, and compares them with RLlib's. After that it logs
only what a connector or a module gives reason to doubt, so that an ordinary runner pays nothing at each step.
"""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord.common.trees import tree_leaves
from rlrecord.dataset.actions import to_env_actions
from rlrecord.errors import RLRecordError
from rlrecord.format.batch import Id, Part
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS, ENV_SIDE_COLUMNS
from rlrecord.recording.options import RecordOptions
from rlrecord.recording.rows import same_values, stack_rows
from rlrecord.rllib.recording.connectors import UNKNOWN, Changes, Doubts
from rlrecord.rllib.recording.recorder import RunnerRecorder
from rlrecord.spaces import flattening
from rlrecord.spaces.documents import partial_space_from_json, space_to_json
from rlrecord.spaces.precision import in_dtypes_of

#: The columns that come from a `ValueLog`.
ENV_COLUMNS = tuple(ENV_SIDE_COLUMNS.values())
#: RLlib unsquashes one action at a time, in other dtypes than a reader does.
_ACTION_TOLERANCE = 1e-5
#: What values raise if they are not nested or shaped as their space says.
_MISFITS = (ValueError, TypeError, LookupError, AttributeError)


@dataclass
class _Findings:
    """What has been found of a policy. It holds from then on, so that its later files have the same columns."""

    #: What footers would say without these findings.
    stored: dict[str, Any]
    rewriters: list[str] = field(default_factory=list)
    has_other_actions: bool = False


class ComparingRecorder(RunnerRecorder):
    """Keeps a part's `ENV_COLUMNS` if its other columns do not imply them, and says why in the footer.

    Attributes:
        logging: What a subclass is to log at the env, and to add to its parts.
    """

    def __init__(self, runner: Any, options: RecordOptions) -> None:
        super().__init__(runner, options)
        self.logging = Doubts(observations=True, actions=True)
        self._api_stack = "new" if runner.config.enable_env_runner_and_connector_v2 else "old"
        self._findings: dict[Id, _Findings] = {}

    def describe_stored(self, part: Part) -> dict[str, Any]:
        """What footers say of a policy's `obs` and `actions`."""
        raise NotImplementedError

    def env_observation_space(self, part: Part) -> Any:
        raise NotImplementedError

    def doubts(self) -> Doubts:
        """What the runner's connectors and policies may change."""
        raise NotImplementedError

    def known_changes(self, part: Part) -> Changes:
        raise NotImplementedError

    def describe_policy(self, part: Part) -> dict[str, Any]:
        findings = self._findings[part.policy_id]
        described = {**findings.stored, "transforms": dict(findings.stored["transforms"])}
        if findings.rewriters:
            described["env_observation_space"] = space_to_json(self.env_observation_space(part))
            described["transforms"]["observation_filter"] = ", ".join(findings.rewriters)
        if findings.has_other_actions:
            described["transforms"][ACTIONS_FOR_ENV] = True
        return described

    def still_logged(self, columns: dict[str, Any]) -> dict[str, Any]:
        """A fragment's columns, without those left over from when more was logged. They would split its part."""
        return _without_env_columns(columns, self.logging)

    def store(self, parts: list[Part], env_steps: int) -> None:
        doubts = self.doubts()
        by_policy = defaultdict(list)
        for part in parts:
            by_policy[part.policy_id].append(part)
            if logged := part.columns.keys() & ENV_OBSERVATION_COLUMNS.values():
                with contextlib.suppress(LookupError):  # The old API stack runs envs that state no space for an agent.
                    space = self.env_observation_space(part)
                    part.columns = {**part.columns, **{name: _nested_as(space, part.columns[name]) for name in logged}}
        for policy_id, of_policy in by_policy.items():
            is_news = [self._finds_more(part, doubts) for part in of_policy]
            if any(is_news):
                self._describe_anew(policy_id)
        for part in parts:
            findings = self._findings[part.policy_id]
            needed = Doubts(bool(findings.rewriters), findings.has_other_actions)
            part.columns = _without_env_columns(part.columns, needed)
        if self._findings or self.phase not in self.options.phases:
            self.logging = Doubts(
                doubts.observations or any(findings.rewriters for findings in self._findings.values()),
                doubts.actions or any(findings.has_other_actions for findings in self._findings.values()),
            )
        super().store(parts, env_steps)

    def _finds_more(self, part: Part, doubts: Doubts) -> bool:
        """Add what a part shows to its policy's findings, and say whether that is news."""
        if part.policy_id not in self._findings:
            self._findings[part.policy_id] = _Findings(self.describe_stored(part))
        findings = self._findings[part.policy_id]
        before = findings.rewriters, findings.has_other_actions
        changes = self.known_changes(part)
        findings.rewriters = list(dict.fromkeys([*findings.rewriters, *changes.rewriters]))
        if not findings.rewriters:
            if reshaper := findings.stored["transforms"]["observation_filter"]:
                findings.rewriters = [reshaper]
            # A connector that was added while nothing was logged cannot be cleared.
            elif not self._are_own_observations(part, findings.stored, default=not changes.suspects):
                findings.rewriters = changes.suspects or [UNKNOWN]
        if not findings.has_other_actions:
            are_implied = self._are_implied_actions(part, findings.stored, default=not doubts.actions)
            findings.has_other_actions = changes.chooses_for_env or not are_implied
        return (findings.rewriters, findings.has_other_actions) != before

    def _describe_anew(self, policy_id: Id) -> None:
        """A footer speaks for its whole file, so the steps from before a finding are sealed in a file of their own."""
        with self._lock:
            if policy_id in self._described and self._writer is not None:
                self._described.remove(policy_id)
                try:
                    self._writer.flush()
                except RLRecordError as error:
                    self.fail(error)

    def _are_own_observations(self, part: Part, stored: dict[str, Any], default: bool) -> bool:
        """Whether the observations are the env's, flattened at most. `default` holds if the env's were not logged."""
        if "env_obs" not in part.columns:
            return default
        space, transforms = partial_space_from_json(stored["observation_space"]), stored["transforms"]
        how = flattening.OLD_STACK_OBSERVATIONS if self._api_stack == "old" else flattening.NEW_STACK_OBSERVATIONS
        for name in ("obs", "new_obs") if transforms["n_step"] == 1 else ("obs",):
            if name not in part.columns:
                continue
            rows, logged = part.columns[name], part.columns[ENV_OBSERVATION_COLUMNS[name]]
            try:
                if transforms["flattened_observations"]:
                    rows = flattening.unflatten(rows, space, how)
                if not same_values(*(in_dtypes_of(space, value, may_round=True) for value in (rows, logged))):
                    return False
            except _MISFITS:
                return False
        return True

    def _are_implied_actions(self, part: Part, stored: dict[str, Any], default: bool) -> bool:
        """Whether a reader can tell the env's actions from `actions`. `default` holds if they were not logged."""
        if ACTIONS_FOR_ENV not in part.columns or "actions" not in part.columns:
            return default
        try:
            with np.errstate(all="ignore"):
                implied = to_env_actions(part.columns["actions"], stored, self._api_stack)
                return same_values(implied, part.columns[ACTIONS_FOR_ENV], _ACTION_TOLERANCE)
        except _MISFITS:
            return False


def _nested_as(space: Any, rows: Any) -> Any:
    """Logged rows as a tuple of columns wherever their space is a Tuple, for which an env may give a list or array."""
    is_by_row = isinstance(space, spaces.Tuple) and isinstance(rows, list | np.ndarray)
    if is_by_row and all(isinstance(row, list | tuple | np.ndarray) and len(row) == len(space) for row in rows):
        rows = tuple(stack_rows(list(column)) for column in zip(*rows, strict=True))
    if isinstance(space, spaces.Tuple) and isinstance(rows, tuple) and len(rows) == len(space):
        return tuple(map(_nested_as, space, rows))
    if isinstance(space, spaces.Dict) and isinstance(rows, dict):
        return {key: _nested_as(space.spaces.get(key), column) for key, column in rows.items()}
    return rows


def _without_env_columns(columns: Mapping[str, Any], unless: Doubts) -> dict[str, Any]:
    is_kept = dict.fromkeys(ENV_OBSERVATION_COLUMNS.values(), unless.observations) | {ACTIONS_FOR_ENV: unless.actions}
    return {name: value for name, value in columns.items() if is_kept.get(name, True)}


def env_shapes(columns: Mapping[str, Any]) -> tuple[str, ...]:
    """What fragments must agree in to share a part. A connector may give one policy agents whose own spaces differ."""
    if "env_obs" not in columns and ACTIONS_FOR_ENV not in columns:
        return ()
    logged = {name: columns[name] for name in ENV_COLUMNS if name in columns}
    return tuple(sorted(str((path, getattr(leaf, "shape", ())[1:])) for path, leaf in tree_leaves(logged)))
