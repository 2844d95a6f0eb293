"""Telling episodes apart in rows that have only end flags, a block of rows at a time."""

from collections import Counter

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.common.text import count
from rlrecord.format.leaves import HAS_NEW_OBS
from rlrecord.interchange.arrays import as_flags, one_per_step
from rlrecord.interchange.protocols import ConversionTask
from rlrecord.interchange.rllib_files.columns.derive import UNKNOWN_T
from rlrecord.interchange.rllib_files.columns.evidence import are_close
from rlrecord.interchange.rllib_files.limits import BadRecord
from rlrecord.interchange.rllib_files.records import SourceLeaves

_LIMIT_OPTION = "--max-episode-steps N (max_episode_steps=N)"
_FLAG_NAMES = {"terminateds": "terminals", "truncateds": "timeouts", "dones": "dones"}


class EpisodeCutter:
    """Gives consecutive blocks of rows their `eps_id` and `t`. The blocks have a dataset's names for D4RL's columns.

    An episode ends at a flag, at the task's `max_episode_steps`, and wherever `new_obs` is not
    the next row's `obs`.

    Attributes:
        episodes: How many episodes have ended, and so the id of the next.
        counts: The `rows` so far, and what `episode_notices` needs to know of them.
    """

    def __init__(self, task: ConversionTask) -> None:
        self._task = task._replace(files=[])  # A task's result has the cutter, and need not bring these back.
        self.episodes = 0
        self.counts = Counter[str]()
        #: The `t` of the next row.
        self._t = 0
        #: Whether rows are missing since the last end, so that no `t` is known before the next.
        self._has_gap = False
        self._was_terminal = False
        #: The source's names for the flags that the first block had.
        self._flag_names: set[str] | None = None

    def note_gap(self) -> None:
        """Say that rows were skipped before the next block."""
        if self._task.max_episode_steps:
            raise BadRecord("steps cannot be counted up to --max-episode-steps past the bad input before it. Mend that")
        self._has_gap = True

    def cut(self, leaves: SourceLeaves, following: SourceLeaves | None) -> SourceLeaves:
        """The block with bool flags, ids and, if the task asks for it, `new_obs`. That leaves out some rows.

        Args:
            following: The next block, or None if no episode goes on in another.
        """
        task, leaves, rows = self._task, dict(leaves), len(next(iter(leaves.values())))
        self.counts["rows"] += rows
        if ("rewards",) in leaves:
            leaves["rewards",] = one_per_step("rewards", leaves["rewards",])
        flags = {key: as_flags(name, leaves.pop((key,))) for key, name in _FLAG_NAMES.items() if (key,) in leaves}
        flag_names = {_FLAG_NAMES[key] for key in flags}
        if "terminateds" in flags and "dones" in flags:
            flags.setdefault("truncateds", flags["dones"] & ~flags["terminateds"])
        limit = task.max_episode_steps
        derives = task.derive_new_obs and not _leaves_of(leaves, "new_obs")
        if derives and not _leaves_of(leaves, "obs"):
            raise BadRecord("it has no observations to derive new_obs from")
        if leaves.keys() & {("eps_id",), ("t",), ("agent_id",), ("agent_index",)}:
            if limit or derives or not task.terminals_reset:
                raise BadRecord(
                    "it has its own eps_id, t or agents, so its rows need not follow each other, as "
                    "--max-episode-steps, --no-terminals-reset and --derive-new-obs assume. Leave those out"
                )
            return leaves | _flag_columns(flags)
        if self._flag_names is not None and (uneven := flag_names ^ self._flag_names):
            raise BadRecord(
                f"only some steps have {' and '.join(sorted(uneven))}, so the ends of "
                "episodes are not known. Give every step a flag that is not null, or convert unlike files apart"
            )
        self._flag_names = flag_names
        if "truncateds" not in flags and not limit:
            if derives:
                raise BadRecord(
                    "it has no timeouts, so a next row may be of another episode. To derive new_obs, give the env's "
                    f"time limit with {_LIMIT_OPTION}"
                )
            if not flags:
                return leaves
            self.counts["without timeouts"] += rows

        nowhere = np.zeros(rows, bool)
        terminal = flags.get("terminateds", flags.get("dones", nowhere))
        flagged = flags.get("truncateds", nowhere) | (terminal if task.terminals_reset else nowhere)
        next_obs, has_next = _next_observations(leaves, following), np.arange(rows) < rows - (following is None)
        leads_on = _leads_on(_leaves_of(leaves, "new_obs"), next_obs)
        ends = flagged | ~has_next | (nowhere if leads_on is None else ~leads_on)
        t = self._count_steps(ends)
        if limit:
            t %= limit
            at_limit, timeouts = t == limit - 1, flags.get("truncateds", nowhere)
            self.counts["timeouts"] += int(timeouts.sum())
            self.counts["cut"] += int((at_limit & ~flagged).sum())
            self.counts["cuts that lead on"] += 0 if leads_on is None else int((at_limit & ~ends).sum())
            flags["truncateds"] = timeouts | at_limit
            flagged, ends = flagged | flags["truncateds"], ends | flags["truncateds"]
        if leads_on is not None:
            self.counts["unflagged"] += int((ends & has_next & ~flagged).sum())
            self.counts["compared ends"] += int((flagged & has_next).sum())
            self.counts["ends that lead on"] += int((flagged & has_next & leads_on).sum())
        if not derives and not _leaves_of(leaves, "new_obs"):
            self.counts["without new_obs"] += rows
        if task.terminals_reset:
            self.counts["repeated terminals"] += int((terminal & np.append(self._was_terminal, terminal[:-1])).sum())

        eps_id = self.episodes + np.cumsum(ends) - ends
        self._t, self._was_terminal = 0 if ends[-1] else int(t[-1]) + 1, bool(terminal[-1] and has_next[-1])
        if self._has_gap:
            t[eps_id == self.episodes], self._has_gap = UNKNOWN_T, not ends.any()
        self.episodes += int(ends.sum())
        leaves |= {**_flag_columns(flags), ("eps_id",): eps_id, ("t",): t}
        return self._with_new_obs(leaves, next_obs, ends) if derives else leaves

    def _count_steps(self, ends: Array) -> Array:
        """How many rows lie between each row and the end before it."""
        row = np.arange(len(ends))
        first_row = np.where(np.append(False, ends[:-1]), row, -self._t)
        return np.asarray(row - np.maximum.accumulate(first_row))

    def _with_new_obs(self, leaves: SourceLeaves, next_obs: SourceLeaves, ends: Array) -> SourceLeaves:
        """What followed an episode's last step is lost. Only a terminal step can do without, as nothing bootstraps."""
        for path, obs in _leaves_of(leaves, "obs").items():
            next_obs[path][ends] = obs[ends]
        leaves |= {("new_obs", *path): rows for path, rows in next_obs.items()}
        leaves[HAS_NEW_OBS,] = ~ends
        is_kept = ~ends | leaves.get(("terminateds",), False)
        self.counts["stand-ins"] += int((ends & is_kept).sum())
        self.counts["left out"] += int((~is_kept).sum())
        return {path: rows[is_kept] for path, rows in leaves.items()}


def _flag_columns(flags: dict[str, Array]) -> SourceLeaves:
    """Some files have `dones` for `terminals`. Those are also set at a timeout, as in Stable-Baselines3's buffers."""
    columns = {(key,): rows for key, rows in flags.items() if key != "dones"}
    if "dones" in flags and "terminateds" not in flags:
        columns["terminateds",] = flags["dones"] & ~flags.get("truncateds", np.False_)
    return columns


def _leaves_of(leaves: SourceLeaves, key: str) -> SourceLeaves:
    """The leaves of one column, by their paths within it."""
    return {path[1:]: rows for path, rows in leaves.items() if path[0] == key}


def _next_observations(leaves: SourceLeaves, following: SourceLeaves | None) -> SourceLeaves:
    """The `obs` of each row's next row. Where there is none, the last row has its own."""
    obs = _leaves_of(leaves, "obs")
    later = _leaves_of(following, "obs") if following else {path: rows[-1:] for path, rows in obs.items()}
    if {path: rows.shape[1:] for path, rows in obs.items()} != {path: rows.shape[1:] for path, rows in later.items()}:
        raise BadRecord("its observations differ in shape from those that follow. Convert the files of each env apart")
    return {path: np.concatenate([rows[1:], later[path][:1]]) for path, rows in obs.items()}


def _leads_on(new_obs: SourceLeaves, next_obs: SourceLeaves) -> Array | None:
    """Whether each row's `new_obs` is the next row's `obs`, or None if no numbers of the two can be compared."""
    pairs = [(rows, next_obs[path]) for path, rows in new_obs.items() if path in next_obs]
    verdicts = [
        are_close(new.reshape(len(new), -1), obs.reshape(len(obs), -1))
        for new, obs in pairs
        if new.shape == obs.shape and {new.dtype.kind, obs.dtype.kind} <= set("biuf")
    ]
    return np.all(verdicts, axis=0) if verdicts else None


def episode_notices(counts: Counter[str]) -> list[str]:
    """What the user should know of the episodes that were cut."""
    notices = []
    if counts["without timeouts"]:
        notices.append(
            "The source has no timeouts, so it does not say where a time limit ended an episode. Several episodes may "
            f"have become one, and n_step refuses the dataset. Convert it again with the env's limit: {_LIMIT_OPTION}."
        )
    if counts["cuts that lead on"] or (counts["cut"] and counts["timeouts"]):
        evidence = "its own timeouts do not" if counts["timeouts"] else "next_observations shows that the env went on"
        notices.append(
            f"--max-episode-steps ended {count(counts['cut'], 'episode')} where {evidence}. Check that it is the "
            "env's limit, or leave it out."
        )
    if repeated := counts["repeated terminals"]:
        notices.append(
            f"terminals is set right after another in {count(repeated, 'row')}, each of which became an episode of one "
            "step. If the env went on after a terminal, as in AntMaze, convert again with --no-terminals-reset "
            "(terminals_reset=False)."
        )
    if unflagged := counts["unflagged"]:
        notices.append(
            f"In {count(unflagged, 'row')} without an end flag, next_observations is not the next row's observations: "
            "the env was reset, or rows are missing or shuffled. An incomplete episode ends at each, and t counts "
            "from 0 after it."
        )
    if counts["ends that lead on"] == counts["compared ends"] > 1:
        notices.append(
            "At every end of an episode, next_observations is the next row's observations. Either the env was not "
            "reset there, or new_obs is the next episode's first observation and not this one's last."
        )
    if counts["without new_obs"]:
        notices.append(
            "The source has no next_observations, so the dataset has no new_obs, which CQL, IQL and n_step need. To "
            "take it from each next row, convert again with --derive-new-obs (derive_new_obs=True)."
        )
    if counts["left out"] or counts["stand-ins"]:
        notices.append(
            f"The source lacks each episode's last observation. Left out: the last step of "
            f"{count(counts['left out'], 'episode')} that did not terminate, which are incomplete now. Kept, with obs "
            f"standing in for new_obs and has_new_obs false: {count(counts['stand-ins'], 'terminal step')}."
        )
    return notices
