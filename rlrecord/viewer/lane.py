"""One trajectory of an episode: its place on the env's clock, its rewards and values, and its blocks of steps."""

import itertools
import math
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array, ranges
from rlrecord.common.text import count
from rlrecord.common.trees import tree_leaves
from rlrecord.dataset.chunk import Selection
from rlrecord.dataset.tables.typed import as_text
from rlrecord.dataset.trajectories.joint import CLOCK_COLUMNS, agent_of
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.format.renders import LAST_RENDER_ID, NO_FRAME, RENDER_ID
from rlrecord.viewer.actions import LaneActions
from rlrecord.viewer.catalogue import Catalogue
from rlrecord.viewer.observations import LaneObservations
from rlrecord.viewer.steps import StepReader
from rlrecord.viewer.values import leaf_name, named_texts, number, numbers

#: RLlib's name for the value that the policy estimated for a step's observation.
_VALUE_COLUMN = "vf_preds"
_INFOS_PER_BLOCK = 128
#: A block of steps has at most so many of them, so many numbers, and is read from so many bytes of observations.
_MOST_STEPS, _MOST_NUMBERS, _MOST_BYTES = 2048, 100_000, 16 * 2**20


class Lane:
    """The trajectory at a row of a catalogue's summary.

    Attributes:
        t, ticks: As in the contract. The last tick is the earliest possible, until its episode has settled it.
        has_clock: Whether the ticks are the env's, and not just the agent's own count.
    """

    def __init__(self, catalogue: Catalogue, row: int) -> None:
        self._catalogue, self._row, index = catalogue, row, catalogue.index
        self.steps = steps = StepReader(catalogue.scan, index, row)
        self.length = steps.length
        fragments = index.fragments_of(row)
        self.t = ranges(index.fragments.t[fragments], index.fragments.rows[fragments])
        clock = self._clock()
        self.has_clock = clock is not None
        ticks = self.t if clock is None else clock
        self.ticks = np.append(ticks, ticks[-1] + 1)
        self.observations, self.actions = LaneObservations(steps), LaneActions(steps)
        row_numbers = 1 + self.actions.row_numbers + len(self.observations.components)
        fitting = _MOST_NUMBERS // row_numbers, _MOST_BYTES // (1 + self.observations.row_bytes)
        self.steps_per_block = max(1, min(_MOST_STEPS, *fitting))
        self.infos_per_block = _INFOS_PER_BLOCK if any(map(steps.has, INFO_COLUMNS)) else None

    @property
    def has_ended(self) -> bool:
        return bool(self._catalogue.index.ended[self._row])

    def waits(self) -> Array:
        """The distinct numbers of ticks from one of its actions to the next, rising."""
        return np.unique(np.diff(self.ticks[:-1])[np.diff(self.t) == 1])

    def frame_ids(self, name: str) -> Array | None:
        """One of the two columns that name rendered frames, if its recording has them."""
        ids = self.steps.scalars(name) if any(footer.render_names for footer in self.steps.footers) else None
        return None if ids is None else np.ma.filled(ids, NO_FRAME)

    def rendered_end(self) -> int | None:
        """The tick of its last observation, if a frame was rendered with that. Ids count the env's steps."""
        ids, last_ids = self.frame_ids(RENDER_ID), self.frame_ids(LAST_RENDER_ID)
        if ids is None or last_ids is None or not NO_FRAME < ids[-1] < last_ids[-1]:
            return None
        return int(self.ticks[-2] + (last_ids[-1] - ids[-1]))

    def picture(self, image: int, position: int) -> Array:
        """One of its images at a position, as `uint8` of `[height, layers * width]` or that by 3."""
        return self.observations.pixels(image, position)

    def count_pictures(self) -> int:
        """At how many positions it has each of its images."""
        return self.length + self.observations.has_last

    def count_blocks(self, per_block: int | None) -> int:
        return math.ceil(self.length / per_block) if per_block else 0

    def to_json(self) -> dict[str, Any]:
        index, row, observations = self._catalogue.index, self._row, self.observations
        actor, rewards = index.actors[index.actor[row]], self.steps.scalars("rewards")
        doubles = None if rewards is None else np.ma.filled(rewards.astype(np.float64), np.nan)
        with np.errstate(invalid="ignore", over="ignore"):
            running_sum = None if doubles is None else numbers(np.cumsum(doubles))
        value = self._value(doubles)
        return {
            "agent": None if agent_of(actor) is None else as_text(agent_of(actor)),
            "policy": as_text(actor.policy_id),
            "iteration": None if index.iteration[row] < 0 else int(index.iteration[row]),
            "length": self.length,
            "return": None if rewards is None else number(float(self._catalogue.columns["return"][row])),
            "complete": bool(index.complete[row]),
            "end": "terminated" if index.terminated[row] else "truncated" if index.truncated[row] else "unfinished",
            "notes": [*self._gap_notes(), *self._reward_notes(rewards)],
            "ticks": self.ticks,
            "t": self.t,
            "gaps": self._gaps(),
            "rewards": None if rewards is None else numbers(rewards),
            "running_sum": running_sum,
            "value": value,
            "chart_notes": [] if value else self._why_no_value(),
            "actions": [component.to_json() for component in self.actions.components],
            "action_notes": list(map(as_text, dict.fromkeys(self.actions.notes))),
            "components": observations.components,
            "observation_notes": list(map(as_text, observations.notes)),
            "images": [
                {"name": leaf_name(("obs", *path)), "has_last": observations.has_last}
                | {field: getattr(form, field) for field in ("width", "height", "layers", "legend", "notes")}
                for path, form in observations.images.items()
            ],
            "steps_per_block": self.steps_per_block,
            "infos_per_block": self.infos_per_block,
        }

    def steps_block(self, block: int) -> dict[str, Any]:
        positions, last = self._positions(block, self.steps_per_block), None
        if positions[-1] == self.length - 1 and self.observations.has_last:
            last = [values[0] for values in self.observations.values(positions[-1:], new=True)]
        return {
            "start": int(positions[0]),
            "count": len(positions),
            "actions": self.actions.values(positions),
            "components": self.observations.values(positions),
            "last": last,
        }

    def infos_block(self, block: int) -> dict[str, Any]:
        positions = self._positions(block, _INFOS_PER_BLOCK)
        infos = {key: self._infos(key, positions) if self.steps.has(key) else None for key in INFO_COLUMNS}
        return {"start": int(positions[0]), "count": len(positions), **infos}

    def _positions(self, block: int, per_block: int) -> Array:
        return np.arange(block * per_block, min((block + 1) * per_block, self.length))

    def _infos(self, key: str, positions: Array) -> list[list[tuple[str, str]]]:
        infos: list[list[tuple[str, str]]] = []
        for file, read_columns, row_count in self.steps.shares(positions):
            # Infos that were written as a dict of arrays have a leaf for each key.
            stored = file.read(key, read_columns)
            leaves = [] if stored is None else [(leaf_name(path), rows) for path, rows in tree_leaves(stored)]
            for row in range(row_count):
                present = [(name, rows[row]) for name, rows in leaves if not _is_missing(rows[row])]
                infos.append([pair for name, value in present for pair in named_texts(value, name)])
        return infos

    def _clock(self) -> Array | None:
        """The env's number of each step, if a column has those for all of them."""
        for ticks in map(self.steps.scalars, CLOCK_COLUMNS):
            if ticks is not None and ticks.dtype.kind in "iu" and not np.ma.is_masked(ticks):
                whole = np.ma.getdata(ticks).astype(np.int64)
                return whole if (np.diff(whole) > 0).all() else None
        return None

    def _gaps(self) -> list[dict[str, int | None]]:
        index = self._catalogue.index
        missing = np.diff(self.t, prepend=-1) - 1
        gaps: list[dict[str, int | None]] = [
            {"position": int(position), "steps": int(missing[position])} for position in np.flatnonzero(missing > 0)
        ]
        return (
            [{"position": 0, "steps": None}, *gaps] if index.fragments.began_earlier[index.first[self._row]] else gaps
        )

    def _gap_notes(self) -> list[str]:
        if not (missing := [gap["steps"] for gap in self._gaps()]):
            return []
        steps = "some steps" if None in missing else count(sum(filter(None, missing)), "step")
        cause = (
            "the data lacks" if self._catalogue.scan.selection == Selection() else "the filters or the data leave out"
        )
        return [f"This is only a part: {cause} {steps}. The return and the length are of the steps that are shown."]

    def _why_no_value(self) -> list[str]:
        runs = [footer.run for footer in self.steps.footers]
        if all((run.get("api_stack"), run.get("source")) == ("new", "env_runner") for run in runs):
            return [f"No value chart: the env runners of RLlib's default API stack do not compute {_VALUE_COLUMN}."]
        return []

    def _n_step(self) -> int:
        return max(file.transforms.get("n_step") or 1 for file in self.steps.files)

    def _reward_notes(self, rewards: Array | None) -> list[str]:
        notes = []
        if rewards is None and self.steps.has("rewards"):
            notes.append("The column 'rewards' does not have one number of one type for each step, so it is not shown.")
        if any(file.transforms.get("clipped_rewards") for file in self.steps.files):
            notes.append("The rewards were clipped before they were recorded.")
        if self._n_step() > 1:
            notes.append(f"Each reward is a sum over {self._n_step()} steps (n_step), so the return is too large.")
        return notes

    def _value(self, rewards: Array | None) -> dict[str, Any] | None:
        if (estimates := self.steps.scalars(_VALUE_COLUMN)) is None:
            return None
        index, gamma, returns = self._catalogue.index, self._gamma(), None
        is_partial, notes = not index.terminated[self._row], []
        if gamma is None:
            notes.append(
                "The realised return is not drawn, since the recording states no gamma, or several. State it when "
                'recording, as with metadata={"gamma": 0.99}.'
            )
        elif rewards is None or self._n_step() > 1:
            notes.append("The realised return is not drawn, since the steps do not each have their own reward.")
        else:
            sums = itertools.accumulate(rewards[::-1].tolist(), lambda later, reward: reward + gamma * later)
            steps_left = self.t[-1] - self.t
            returns = numbers(np.ma.MaskedArray(list(sums)[::-1], steps_left != np.arange(self.length)[::-1]))
            if is_partial:
                end = "was truncated" if index.truncated[self._row] else "is unfinished"
                notes.append(f"The episode {end}, so the return lacks the later rewards that the estimate counts on.")
        return {
            "estimates": numbers(estimates),
            "returns": returns,
            "gamma": gamma,
            "is_partial": is_partial,
            "notes": notes,
        }

    def _gamma(self) -> float | None:
        first, *others = (_stated_gamma(footer.run) for footer in self.steps.footers)
        is_known = isinstance(first, int | float) and 0 <= first <= 1 and all(other == first for other in others)
        return first if is_known else None


def _stated_gamma(run: dict[str, Any]) -> Any:
    """That of a run's config, or else that of its user's metadata."""
    gammas = (facts.get("gamma") for facts in map(run.get, ("config", "user")) if isinstance(facts, dict))
    return next((gamma for gamma in gammas if gamma is not None), None)


def _is_missing(value: Any) -> bool:
    return value is None or bool(np.ma.is_masked(value))
