"""Tables under D4RL's names. RLlib's reader parses them, as it does any JSON or Parquet, and this finishes its rows."""

from collections.abc import Iterator

from rlrecord.common.arrays import object_array
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.interchange.arrays import AS_IN_THE_ENV, converting, info_rows
from rlrecord.interchange.d4rl.episodes import EpisodeCutter
from rlrecord.interchange.rllib_files.columns.gather import Gathered
from rlrecord.interchange.rllib_files.limits import BadRecord
from rlrecord.interchange.rllib_files.records import PolicyRows, SourceLeaves, find_clash, nest_paths


def with_episodes(batches: Iterator[Gathered], cutter: EpisodeCutter) -> Iterator[Gathered]:
    """The same batches. Those under D4RL's names go through `cutter`, for which each waits until the next is read."""
    waiting, skipped = None, 0
    for batch in batches:
        if waiting:
            goes_on = batch.has_d4rl_names and (batch.series, batch.skipped) == (waiting.series, waiting.skipped)
            yield _cut(waiting, batch if goes_on else None, cutter)
            waiting = None
        if batch.has_d4rl_names:
            if batch.skipped != skipped:
                with converting(batch.origin):
                    cutter.note_gap()
            waiting, skipped = batch, batch.skipped
        else:
            yield batch
        del batch  # It may be huge, so it is not held while the next is read.
    if waiting:
        yield _cut(waiting, None, cutter)


def _cut(batch: Gathered, following: Gathered | None, cutter: EpisodeCutter) -> Gathered:
    with converting(f"the steps from {batch.origin} on"):
        policies: dict[Id, PolicyRows] = {}
        for policy_id, steps in batch.policies.items():
            later = following and following.policies.get(policy_id)
            leaves = cutter.cut(_with_infos(steps), later.leaves if later else None)
            has_counted_t = ("t",) in leaves and ("t",) not in steps.leaves
            if has_counted_t and policy_id != DEFAULT_POLICY:
                raise BadRecord("they name their policies, whose rows may take turns. Add the column eps_id")
            if rows := len(next(iter(leaves.values()))):
                policies[policy_id] = PolicyRows(rows, leaves, steps.per_sequence)
                policies[policy_id].has_derived_t = has_counted_t
    batch.policies, batch.spaces = policies, AS_IN_THE_ENV
    return batch


def _with_infos(steps: PolicyRows) -> SourceLeaves:
    """The leaves, with the flat columns `infos/...` as one column of dicts."""
    flat = [path for path in steps.leaves if path[0].startswith("infos/")]
    if not flat or ("infos",) in steps.leaves:
        return steps.leaves
    nested = {(*path[0].split("/"), *path[1:]): steps.leaves[path] for path in flat}
    if clash := find_clash(nested):
        raise BadRecord(f"{'/'.join(clash)} is a column, and also the start of other columns' names. Rename it")
    infos = object_array(info_rows(nest_paths(nested)["infos"], steps.rows))
    return {path: rows for path, rows in steps.leaves.items() if path not in flat} | {("infos",): infos}
