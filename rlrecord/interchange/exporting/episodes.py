"""The episodes that every export is made of: unbroken runs of one agent's single steps, in the order of `summary`."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.common.trees import map_tree, tree_leaves
from rlrecord.dataset.actions import INPUTS
from rlrecord.dataset.reconciling import of_filled_files
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.episodes import columns_by_policy, episodes
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.dataset.trajectories.trajectory import Trajectory
from rlrecord.dataset.unit_view import in_env_units, unconverted_inputs
from rlrecord.errors import QueryError
from rlrecord.format.leaves import END_FLAGS, ENV_SIDE_COLUMNS, HAS_NEW_OBS, INFO_COLUMNS
from rlrecord.interchange.exporting import checks
from rlrecord.interchange.exporting.env_side import EnvSide, missing_in
from rlrecord.interchange.exporting.notices import Notices
from rlrecord.recording.rows import HAS_RESET_SEED, RESET_SEED, same_values

ONLY_COMPLETE = "To leave out incomplete episodes, add --complete, or in Python filter(complete=True)."
#: The columns that an episode has fields for.
_OWN_KEYS = {*ENV_SIDE_COLUMNS, *ENV_SIDE_COLUMNS.values(), "rewards", *END_FLAGS, *INFO_COLUMNS, HAS_NEW_OBS}
_OWN_KEYS |= {RESET_SEED, HAS_RESET_SEED}
#: The columns that only place a step, as its episode and its position there do.
_PLACING_KEYS = {"eps_id", "t"}
_IDENTITY = ("run", "eps_id", "policy_id", "agent_id", "phase", "iteration")


@dataclass(frozen=True)
class ExportedEpisode:
    """T consecutive steps of one agent. Arrays have time as their first axis, and are nested as their space is.

    Attributes:
        observations: T + 1 rows, or T if the last observation was not recorded.
        terminated, truncated: T flags each. Both are false at the end of an episode that goes on.
        infos: T + 1 dicts, of which the first came with the first observation.
        columns: Whatever else was written for each step. Missing values are masked or None.
        seed: That of its reset, if it is known and the episode starts there.
        identity: Its run, `eps_id`, policy, agent, phase and iteration if the data names them, and its `first_t`.
            `has_new_obs` is there, and false, if the last observation only stands in for one that is not known.
    """

    observations: Any
    actions: Any
    rewards: Array
    terminated: Array
    truncated: Array
    infos: list[Mapping[Any, Any]]
    columns: dict[str, Any]
    seed: int | None
    identity: dict[str, Any]

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def has_last_observation(self) -> bool:
        return len(next(tree_leaves(self.observations))[1]) > len(self)

    @property
    def has_ended(self) -> bool:
        return bool(self.terminated[-1] or self.truncated[-1])


class ExportedEpisodes:
    """A scan's steps as episodes, one in memory at a time. What footers show to be unfit is refused at once.

    Args:
        target: The library that they are for, as messages name it.
        with_columns: Whether it has a place for further columns. Otherwise they are reported, and not read.
        advance: Told of each further number of steps that has been given.

    Attributes:
        notices: What was left out or changed. The target adds its own, and warns once its result is whole.
    """

    def __init__(
        self, scan: Scan, target: str, *, with_columns: bool = True, advance: Callable[[int], None] = lambda _: None
    ) -> None:
        if not scan.rows:
            raise QueryError(f"No step of {scan.name} is selected, so there is nothing to export. Widen the filters.")
        self.scan, self.target, self.notices, self._advance = of_filled_files(scan), target, Notices(), advance
        checks.refuse_unfit(self.scan, target)
        self.observations = EnvSide(self.scan, "observation_space", self.notices)
        self.actions = EnvSide(self.scan, "action_space", self.notices)
        self._in_env_units = of_filled_files(in_env_units(self.scan))
        self._names = self._names_to_read(with_columns)
        for notice in checks.lost_meanings(self.scan, target, with_columns):
            self.notices.say(notice)

    def __iter__(self) -> Iterator[ExportedEpisode]:
        index = index_trajectories(self.scan)
        agents = {(index.actors[code].agent_id, index.actors[code].agent_index) for code in np.unique(index.actor)}
        if len(agents) > 1:
            self.notices.say(
                f"The steps are of {len(agents):,} agents, and each agent's part of an episode is exported as an "
                f"episode of its own: {len(index):,} in all. To export one agent, add --agent, or in Python "
                "filter(agent_id=...)."
            )
        began_earlier = index.fragments.began_earlier[index.first]
        late = f"The first steps of {{}} are missing, so they start in mid-episode. {ONLY_COMPLETE}"
        self.notices.tally(late, "episode", np.count_nonzero((index.first_t != 0) | began_earlier))
        broken = f"Steps are missing inside {{}}. Each unbroken part is exported as an episode. {ONLY_COMPLETE}"
        self.notices.tally(broken, "episode", np.count_nonzero(index.missing))
        stretches = index.stretches
        bounds = np.searchsorted(stretches.trajectory, np.arange(len(index) + 1))
        first_ts = index.fragments.t[stretches.last] + index.fragments.rows[stretches.last] - stretches.rows
        for number, trajectory in enumerate(episodes(self._in_env_units, self._names)):
            parts = [
                (
                    int(stretches.position[n]),
                    int(stretches.rows[n]),
                    None if began_earlier[number] else int(first_ts[n]),
                )
                for n in range(bounds[number], bounds[number + 1])
            ]
            yield from self._episodes_of(trajectory, parts)
            self._advance(len(trajectory))

    def with_last_observations(self) -> Iterator[ExportedEpisode]:
        """The episodes for a target that needs an observation after every action, so each with T + 1 of them."""
        lacked = f"{self.target} needs the observation after an episode's last action, which was not recorded for {{}}"
        is_empty = True
        for episode in self:
            if episode.has_last_observation:
                pass
            elif episode.terminated[-1]:
                self.notices.tally(
                    f"{lacked} that terminated. The one before it is repeated in its place: a value target does not "
                    "use it, but a model of the env must not learn from it. Record new_obs to have the true one.",
                    "episode",
                )
                observations = map_tree(with_last_row_twice, episode.observations)
                episode = replace(episode, observations=observations, identity=episode.identity | {HAS_NEW_OBS: False})
            else:
                self.notices.tally(
                    f"{lacked} that did not terminate. The last action and reward of each are left out. "
                    "Record new_obs to keep them.",
                    "episode",
                )
                if len(episode) == 1:
                    continue
                episode = _without_last_step(episode)
            is_empty = False
            yield episode
        if is_empty:
            raise QueryError(f"No step of {self.scan.name} has the observation that followed it. Record new_obs too.")

    def _names_to_read(self, with_columns: bool) -> list[str]:
        """The stored columns that the export needs or has a place for. It reports the others."""
        by_key: dict[Any, dict[str, bool]] = {}
        for column in self.scan.written_columns:
            by_key.setdefault(column.path[0], {})[column.name] = column.per == "step"
        # Where an env has one agent, `env_t` is `t`. Filters may have left just one of several.
        whole = Scan(self.scan.groups)
        is_multi_agent = len(whole.agents) > 1 or any(s.footer.run.get("multi_agent") for s in self.scan.sources)
        names: list[str] = []
        for key, is_per_step in by_key.items():
            if key in _PLACING_KEYS or (key == "env_t" and not is_multi_agent):
                continue
            if key not in _OWN_KEYS:
                reason = f"{self.target} has no place for" if not with_columns else self._fault(key, is_per_step)
                if reason:
                    self.notices.name(f"Left out the columns that {reason}: {{}}. They stay in the dataset.", str(key))
                    continue
            names += is_per_step
        return names

    def _fault(self, key: Any, is_per_step: dict[str, bool]) -> str | None:
        """Why a further column with these leaves cannot be exported, if it cannot."""
        if not all(is_per_step.values()):
            return "have a value for each sequence and not for each step"
        if key == INPUTS and unconverted_inputs(self._in_env_units):
            return "cannot be converted to the env's units"
        try:
            columns_by_policy(self.scan, list(is_per_step))
        except QueryError:
            return "differ in type or shape between files"
        return None

    def _episodes_of(
        self, trajectory: Trajectory, parts: list[tuple[int, int, int | None]]
    ) -> Iterator[ExportedEpisode]:
        """An episode for each stretch, which is given as its first row, its number of rows and its first `t`."""
        observations, actions = self.observations.read(trajectory), self.actions.read(trajectory)
        following, is_known = self.observations.read_following(trajectory)
        rewards = _number_of_each_step(trajectory, "rewards")
        truncated, has_seed = _flags(trajectory, "truncateds"), _flags(trajectory, HAS_RESET_SEED)
        terminated = _flags(trajectory, "terminateds")
        if "terminateds" not in trajectory.columns:
            terminated = _flags(trajectory, "dones") & ~truncated
        infos, new_infos = (_infos(trajectory, key) for key in INFO_COLUMNS)
        columns = {key: value for key, value in trajectory.items() if key not in _OWN_KEYS}
        identity = {name: value for name in _IDENTITY if (value := getattr(trajectory, name)) is not None}
        for start, length, first_t in parts:
            rows, stop = slice(start, start + length), start + length
            seen = _rows(observations, rows)
            if following is not None:
                checks.check_unbroken(seen, _rows(following, rows), is_known[rows], trajectory)
            if is_known[stop - 1]:
                seen = map_tree(lambda *both: np.concatenate(both), seen, _rows(following, slice(stop - 1, stop)))
            yield ExportedEpisode(
                seen,
                _rows(actions, rows),
                rewards[rows],
                terminated[rows],
                truncated[rows],
                self._joined_infos(infos and infos[rows], new_infos and new_infos[rows], length),
                _rows(columns, rows),
                int(trajectory[RESET_SEED][start]) if has_seed[start] and first_t == 0 else None,
                identity | ({} if first_t is None else {"first_t": first_t}),
            )

    def _joined_infos(self, infos: list[Any] | None, new_infos: list[Any] | None, length: int) -> list[Any]:
        """An info for each observation, from those that came before each step and those that came after."""
        if infos is None or new_infos is None:
            return [*infos, {}] if infos else [{}, *(new_infos or [{}] * length)]
        pairs = list(zip(infos[1:], new_infos, strict=False))
        self.notices.tally(
            "The 'infos' of {} differ from the 'new_infos' of the step before. There is one place for the two, "
            "which has the latter. To keep the former, copy them to another column with Dataset.save(path, transform).",
            "step",
            sum(bool(info and earlier) and not _are_equal(info, earlier) for info, earlier in pairs),
        )
        return [infos[0], *(earlier or info for info, earlier in pairs), new_infos[-1]]


def with_last_row_twice(rows: Array) -> Array:
    return np.concatenate([rows, rows[-1:]])


def _rows(value: Any, rows: slice | Array) -> Any:
    return map_tree(operator.itemgetter(rows), value)


def _without_last_step(episode: ExportedEpisode) -> ExportedEpisode:
    """The episode up to its last observation that is known. If it was truncated, it now is a step sooner."""
    kept = slice(None, -1)
    truncated = episode.truncated[kept].copy()
    truncated[-1] |= episode.truncated[-1]
    shortened = {name: _rows(getattr(episode, name), kept) for name in ("actions", "rewards", "terminated", "columns")}
    return replace(episode, **shortened, truncated=truncated, infos=episode.infos[kept])


def _number_of_each_step(trajectory: Trajectory, key: str) -> Array:
    rows = trajectory[key]
    if (
        not isinstance(rows, np.ndarray)
        or rows.size != len(trajectory)
        or rows.dtype == object
        or missing_in(rows).any()
    ):
        raise QueryError(
            f"Expected one number in {key!r} for each step, which episode {trajectory.eps_id!r} does not have. "
            "Filter out the steps without one, or make it so with Dataset.save(path, transform)."
        )
    return np.asarray(rows).reshape(-1)


def _flags(trajectory: Trajectory, key: str) -> Array:
    """A column as bools, which are false where it is missing."""
    if key not in trajectory.columns:
        return np.zeros(len(trajectory), bool)
    return np.asarray(np.ma.filled(trajectory[key], 0)).astype(bool).reshape(len(trajectory))


def _infos(trajectory: Trajectory, key: str) -> list[Any] | None:
    """A dict for each step, also if the infos were written as a dict of columns, or are no dicts."""

    def entries(column: Any) -> list[Any]:
        if isinstance(column, np.ndarray):
            return list(column) if column.dtype == object else list(map(row_or_none, column, missing_in(column)))
        by_key = dict(enumerate(column)) if isinstance(column, tuple) else column
        steps = zip(*map(entries, by_key.values()), strict=True)
        return [{name: item for name, item in zip(by_key, step, strict=True) if item is not None} for step in steps]

    def row_or_none(row: Any, is_missing: bool) -> Any:
        return None if is_missing else row

    if key not in trajectory.columns:
        return None
    return [
        info if isinstance(info, dict) else {} if info is None else {key: info} for info in entries(trajectory[key])
    ]


def _are_equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b) or same_values(a, b)
    except ValueError:  # They hold arrays.
        return same_values(a, b)
