"""One episode with all of its agents, and its rendered frames."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array, changes
from rlrecord.dataset.renders import Frames
from rlrecord.dataset.tables.typed import as_text
from rlrecord.dataset.trajectories.joint import agent_of
from rlrecord.errors import QueryError
from rlrecord.format.renders import LAST_RENDER_ID, NO_FRAME, RENDER_ID
from rlrecord.viewer.catalogue import Catalogue
from rlrecord.viewer.lane import Lane


class Episode:
    """The trajectories at these rows of a catalogue's summary.

    Attributes:
        frames: The rendered ones, in order.
        frame_ticks: The tick of each of those.
    """

    def __init__(self, catalogue: Catalogue, key: str, rows: Array) -> None:
        self.catalogue, self.key, self.rows = catalogue, key, rows
        self.lanes = [Lane(catalogue, row) for row in rows.tolist()]
        if all(lane.has_clock for lane in self.lanes):
            self._settle_ends()
        ids, self.frame_ticks = self._frame_ids()
        self.frames = Frames(catalogue.scan, ids)

    def render(self, number: int) -> Array:
        """A rendered frame as `uint8`."""
        pixels: Array = self.frames[number]
        return pixels

    def to_json(self) -> dict[str, Any]:
        index, row = self.catalogue.index, self.rows[0]
        actor, eps_id = index.actors[index.actor[row]], self.catalogue.columns["eps_id"][row].as_py()
        notes, renders = list(self._notes()), None
        if len(self.frames):
            try:
                height, width, *_ = self.render(0).shape
                renders = {"width": width, "height": height, "ticks": self.frame_ticks}
            except QueryError as error:
                notes.append(as_text(str(error)))
        return {
            "key": self.key,
            "eps_id": None if eps_id is None else as_text(eps_id),
            "run": as_text(actor.run_id),
            "phase": actor.phase,
            "notes": notes,
            "first_tick": min(int(lane.ticks[0]) for lane in self.lanes),
            "last_tick": max(int(lane.ticks[-1]) for lane in self.lanes),
            "renders": renders,
            "lanes": [lane.to_json() for lane in self.lanes],
        }

    def _notes(self) -> Iterator[str]:
        if len(self.lanes) > 1 and not all(lane.has_clock for lane in self.lanes):
            yield (
                "The steps have no env_t that rises, so each agent's own count stands in for the env's clock. Agents "
                "that joined late or took turns are not lined up."
            )
        index = self.catalogue.index
        agents = [agent for code in index.actor[self.rows] if (agent := agent_of(index.actors[code])) is not None]
        if len(set(agents)) < len(agents):
            yield "An agent that changed its policy has a lane for each, with only the steps under that policy."
        if self.catalogue.is_reused[self.rows].any():
            yield "Other episodes have the same eps_id. They are told apart by their writers and the order of writing."
        if self._may_lack_agents():
            yield "Only the agents and policies that the filters keep are shown."

    def _may_lack_agents(self) -> bool:
        selection = self.catalogue.scan.selection
        return selection.agents is not None or selection.policies is not None

    def _settle_ends(self) -> None:
        """Put each lane's last observation no earlier than it can be known to have come.

        An agent that takes turns gets it after the others have moved, and only a rendered frame's id says when.
        """
        rendered = [lane.rendered_end() for lane in self.lanes]
        last_tick = max(end or int(lane.ticks[-1]) for lane, end in zip(self.lanes, rendered, strict=True))
        acting = np.concatenate([lane.ticks[:-1] for lane in self.lanes])
        for lane, end in zip(self.lanes, rendered, strict=True):
            last_action, waits = lane.ticks[-2], lane.waits()
            next_turn = last_action + waits.max(initial=1)
            if end is not None:
                lane.ticks[-1] = end
            elif waits.max(initial=1) == 1:
                # It may have had only one turn, unless another acted at the same time.
                lane.ticks[-1] = next_turn if (acting == last_action).sum() > 1 or not lane.has_ended else last_tick
            else:
                latest = next_turn if len(waits) == 1 else max(next_turn, last_tick)
                lane.ticks[-1] = min(latest, last_tick) if lane.has_ended and not self._may_lack_agents() else latest

    def _frame_ids(self) -> tuple[Array, Array]:
        """The ids of the frames that any lane names, which rise through an episode, and the tick of each."""
        ids, ticks = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for lane in self.lanes:
            for name, own_ticks in ((RENDER_ID, lane.ticks[:-1]), (LAST_RENDER_ID, lane.ticks[1:])):
                if (own_ids := lane.frame_ids(name)) is not None:
                    ids.append(own_ids)
                    ticks.append(own_ticks)
        all_ids, all_ticks = np.concatenate(ids), np.concatenate(ticks)
        # Lanes without the env's clock may disagree on a frame's tick. The latest counts.
        order = np.lexsort((-all_ticks, all_ids))
        order = order[changes(all_ids[order]) & (all_ids[order] != NO_FRAME)]
        return all_ids[order], np.maximum.accumulate(all_ticks[order])
