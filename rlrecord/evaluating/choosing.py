"""Which trajectories make each episode, which of them can be judged, and what that choice does to an estimate."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.common.text import count
from rlrecord.dataset.dataset_ids import dataset_id
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories import unfiltered
from rlrecord.dataset.trajectories.fragments import Actor
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories
from rlrecord.dataset.trajectories.returns import trajectory_returns
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id

#: There is a warning if more than this share of the steps is left out.
_MOST_LEFT_OUT = 0.1
#: A random choice of episodes has a mean return this many standard errors off about once in 2,000 times.
_MOST_STANDARD_ERRORS = 3.5


class LoggingPolicy(NamedTuple):
    """A recorded policy in one run, which is named by its dataset's id and its own. No trajectory has two."""

    run: tuple[str, str]
    policy_id: str

    @classmethod
    def of(cls, actor: Actor) -> "LoggingPolicy":
        return cls(_run(actor), str(actor.policy_id))


def scans_by_logger(scan: Scan) -> dict[LoggingPolicy, Scan]:
    """The steps of each logging policy that has any. Each may have stored its values in a form of its own."""
    footers = (chunk.footer for chunk in scan.filled_chunks)
    loggers = (LoggingPolicy((dataset_id(footer), footer.run_id), str(footer.policy_id)) for footer in footers)
    scans = {}
    for logger in dict.fromkeys(loggers):
        (dataset, run), policy_id = logger
        groups = [(source, group) for source, group in scan.groups if dataset_id(source.footer) == dataset]
        scans[logger] = Scan(groups, scan.selection, scan.name).narrow(runs=[run], policies=[policy_id])
    return scans


class ChosenEpisodes:
    """A scan's episodes. Its arrays have an element for each trajectory of `index`.

    Args:
        weighs: Whether returns are estimated, which needs every step of every selected agent. The likelihood needs
            only the steps before the one that it is asked of.

    Attributes:
        episode: The number of its episode.
        is_used: Whether it is judged.
        sizes: For each episode, how many of its trajectories are.
    """

    def __init__(self, scan: Scan, weighs: bool) -> None:
        self._scan, self._weighs = scan, weighs
        self.index = index = index_trajectories(scan)
        self._actors = {index.actors[code] for code in np.unique(index.actor).tolist()}
        seats = Counter(run for run, _ in {(_run(actor), _seat(actor)) for actor in self._actors})
        self._shared_runs = {run for run, number in seats.items() if number > 1}
        self.episode, is_short_of_agents = np.arange(len(index)), np.zeros(len(index), bool)
        if self._shared_runs:
            self.episode, is_short_of_agents = self._join_agents()
        if weighs:
            self.is_used = ~np.isin(self.episode, self.episode[~index.complete | is_short_of_agents])
        else:
            self.is_used = (index.first_t == 0) & ~index.fragments.began_earlier[index.first] & (index.missing == 0)
        self.sizes = np.bincount(self.episode, self.is_used).astype(np.int64)
        if not self.is_used.any():
            ends = " to one with 'terminateds' or 'truncateds', for each of the selected agents" if weighs else " on"
            raise ConfigError(
                f"Expected an episode with every step from the first{ends}, but {scan.name} has only "
                f"{count(len(self.sizes), 'incomplete one')}. Choose whole episodes, not steps or a short iteration"
                f"{', and every agent of each or one agent throughout' if is_short_of_agents.any() else ''}."
            )

    @property
    def truncated(self) -> int:
        """How many of the used episodes were cut short for some agent."""
        return len(np.unique(self.episode[self.is_used & self.index.truncated & ~self.index.terminated]))

    @property
    def agents(self) -> list[Id]:
        """The agents that share a used episode with others."""
        codes = np.unique(self.index.actor[self.is_used & (self.sizes[self.episode] > 1)]).tolist()
        return sorted({_seat(self.index.actors[code])[1] for code in codes}, key=str)

    def caveats(self) -> Iterator[str]:
        """Why the used episodes may not be a fair draw from those that the logging policy plays."""
        if not self._weighs:
            return
        if (share := self.index.length[~self.is_used].sum() / self.index.length.sum()) > _MOST_LEFT_OUT:
            yield (
                f"{share:.0%} of the steps are in incomplete episodes, which are left out. A long episode is more "
                "likely to be cut, so the estimates may favour short ones. Choose more iterations, or whole episodes."
            )
        if self._scan.selection.row_filters and (means := self._unlikely_means()):
            yield (
                f"The chosen episodes have a mean return of {means[0]:.4g}, and all those that they were chosen from "
                f"{means[1]:.4g}. If they were chosen by how they went, as by min_return or final_info, the estimates "
                "are biased. Hold episodes out at random, with split()."
            )
        saves = (save for source in self._scan.sources for save in source.footer.saves)
        if any(save.get("dropped") or save.get("selection", {}).get("by_values") for save in saves):
            yield (
                f"{self._scan.name} was saved from some of a dataset's episodes, and does not say how they were "
                "chosen. If that was by how they went, and not at random as by split(), the estimates are biased. Save "
                "them all and split the copy, or judge on the original."
            )
            if self._shared_runs:
                yield "If that left out only some agents of an episode, the others count here as all of its agents."

    @cached_property
    def _everything(self) -> tuple[Trajectories, Array]:
        """The index of the steps before any filter on iterations or values, and which are the selected actors'."""
        index = index_trajectories(unfiltered.everything(self._scan))
        return index, np.array([actor in self._actors for actor in index.actors])[index.actor]

    def _join_agents(self) -> tuple[Array, Array]:
        """Each trajectory's episode, and whether a filter took the whole of a selected agent's trajectory from that."""
        keys, numbers = self._episode_keys(self.index), dict[Hashable, int]()
        named = (trajectory if key is None else key for trajectory, key in enumerate(keys))
        episode = np.array([numbers.setdefault(name, len(numbers)) for name in named])
        sizes = np.bincount(episode)[episode]
        if self._weighs:
            self._check_joined(keys, sizes)
        if not (self._weighs and unfiltered.may_cut(self._scan)):
            return episode, np.zeros(len(keys), bool)
        everything, is_selected = self._everything
        recorded = Counter(key for key, kept in zip(self._episode_keys(everything), is_selected, strict=True) if kept)
        return episode, sizes < [1 if key is None else recorded[key] for key in keys]

    def _episode_keys(self, index: Trajectories) -> list[Hashable]:
        """What each trajectory shares with the others of its episode. None without an id, or in a run of one agent."""
        writers = np.where(index.fragments.stays_with_writer, index.fragments.writer, -1)[index.first].tolist()
        is_shared = np.array([_run(actor) in self._shared_runs for actor in index.actors])[index.actor]
        has_key = is_shared & index.eps_id.is_valid().to_numpy(zero_copy_only=False)
        # The old API stack's env runners draw the same ids again after a restore.
        return [
            (*key, None if writer < 0 else index.writers[writer]) if is_keyed else None
            for key, writer, is_keyed in zip(index.episode_keys(), writers, has_key.tolist(), strict=True)
        ]

    def _check_joined(self, keys: list[Hashable], sizes: Array) -> None:
        """Raise unless ids tell which trajectories were played together."""
        seen = set()
        for code, key, size in zip(self.index.actor.tolist(), keys, sizes.tolist(), strict=True):
            actor = self.index.actors[code]
            kind, name = _seat(actor)
            is_unclear = key is None or (key, name) in seen or (size > 1 and kind == "policy_id")
            if is_unclear and _run(actor) in self._shared_runs:
                choice = "policy_id" if kind == "policy_id" else "agent_id"
                raise ConfigError(
                    f"Expected ids that tell which trajectories of {self._scan.name} were played together, since each "
                    "agent's return depends on the others' actions: an eps_id that no other episode has, and an "
                    f"agent_id. Write those, or judge one at a time with filter({choice}=...)."
                )
            seen.add((key, name))

    def _unlikely_means(self) -> tuple[float, float] | None:
        """The mean return of the used trajectories, and of all like them, if chance does not explain the gap."""
        everything, is_selected = self._everything
        is_alike = is_selected & everything.complete & np.isin(everything.iteration, self.index.iteration[self.is_used])
        chosen, alike = trajectory_returns(self.index)[self.is_used], trajectory_returns(everything)[is_alike]
        if len(chosen) >= len(alike):
            return None
        error = alike.std(ddof=1) * math.sqrt(1 / len(chosen) - 1 / len(alike))
        means = float(chosen.mean()), float(alike.mean())
        return means if abs(means[0] - means[1]) > _MOST_STANDARD_ERRORS * error and not math.isclose(*means) else None


def _run(actor: Actor) -> tuple[str, str]:
    return actor.dataset_id, actor.run_id


def _seat(actor: Actor) -> tuple[str, Id]:
    """What tells an actor from the others in its episode: the name of a field, and its value."""
    fields = ("agent_id", "agent_index", "policy_id")
    return next((name, value) for name in fields if (value := getattr(actor, name)) is not None)
