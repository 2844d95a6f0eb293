"""RLlib's JSON holds one info for each step. The info at the step's other end is taken from its neighbour."""

from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.interchange.rllib_files.columns.fragments import SourceFragment
from rlrecord.interchange.rllib_files.parsing.records import SourceLeaves


class NewInfoFiller:
    """Adds `new_infos` for a source whose `infos` came with `obs`, as RLlib's do from Ray 2.3 on.

    A step's new info is the next step's info. So a fragment's last step waits for the fragment that continues it,
    in this batch or the next. RLlib never wrote the info that ended an episode, which stays None.
    """

    def __init__(self) -> None:
        #: For the batch before and this one: the column and row where a trajectory's last step lacks its new info.
        self._waited: dict[tuple[Any, ...], tuple[Array, int]] = {}
        self._waiting: dict[tuple[Any, ...], tuple[Array, int]] = {}

    def begin_batch(self) -> None:
        self._waited, self._waiting = self._waiting, {}

    def add_new_infos(self, leaves: SourceLeaves, fragments: list[SourceFragment]) -> None:
        infos = leaves["infos",]
        new_infos = leaves["new_infos",] = np.roll(infos, -1)
        for fragment in fragments:
            if fragment.t == 0:
                infos[fragment.start] = _unwrapped(infos[fragment.start])
            waiting = self._waiting.pop(fragment.key, None) or self._waited.pop(fragment.key, None)
            if fragment.continues and waiting:
                column, row = waiting
                column[row] = infos[fragment.start]
            new_infos[fragment.last] = None
            if not fragment.has_ended:
                self._waiting[fragment.key] = (new_infos, fragment.last)


def shift_infos(leaves: SourceLeaves, fragments: list[SourceFragment]) -> None:
    """For a source whose `infos` are really the new infos: name them so, and give each step that of the one before."""
    new_infos = leaves["new_infos",] = leaves["infos",]
    infos = leaves["infos",] = np.roll(new_infos, 1)
    for fragment in fragments:
        infos[fragment.start] = fragment.trajectory.last_new_info if fragment.continues else None
        fragment.trajectory.last_new_info = None if fragment.has_ended else new_infos[fragment.last]


def _unwrapped(info: Any) -> Any:
    """From an env's second episode on, RLlib holds a single agent's reset info as `{env_id: {"agent0": info}}`."""
    if type(info) is dict and len(info) == 1:
        ((env_id, agents),) = info.items()
        if str(env_id).isdigit() and type(agents) is dict and list(agents) == ["agent0"]:
            return agents["agent0"]
    return info
