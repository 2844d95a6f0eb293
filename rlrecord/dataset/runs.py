"""The runs that a scan's rows belong to: their order, and what their footers say of them.

Runs have one order everywhere, by when each last wrote a batch. So a run that is restored and goes on becomes the
newest again, and `runs`, `metadata`, `run=-1` and `iteration=-1` agree on which that is.
"""

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlrecord.common.trees import tree_leaves
from rlrecord.dataset.scan import Scan
from rlrecord.errors import RLRecordWarning
from rlrecord.format.footer import Footer
from rlrecord.storage.footers import Source

_MOST_LISTED = 30
#: In microseconds since 1970. A frame's times end in the year 2262.
_LATEST_TIME = 2**63 // 1000


def runs_of(scan: Scan) -> dict[str, Scan]:
    """A scan for each run that has selected rows, by its id, oldest first. No filter changes their order."""
    groups: dict[str, list[tuple[Source, int]]] = {}
    for source, group in scan.groups:
        groups.setdefault(source.footer.run_id, []).append((source, group))
    scans = {
        run: scan if len(groups) == 1 else Scan(of_run, scan.selection, scan.name) for run, of_run in groups.items()
    }
    ids = [run for run, of_run in scans.items() if of_run.has_rows]
    if len(ids) > 1:
        ids.sort(key=lambda run: (last_written(groups[run]), run))
    return {run: scans[run] for run in ids}


def last_written(groups: Iterable[tuple[Source, int]]) -> int:
    """When the latest row of these row groups was written, in microseconds since 1970."""
    latest = 0
    for source, group in groups:
        if source.footer.run.get("compacted"):
            # A part there joins several batches and states the time of only one. Each row has kept its own.
            time = source.read(group, ["written_at"])["written_at"].to_numpy().max(initial=0)
        else:
            time = next((entry.written_at for entry in reversed(source.footer.row_groups[group]) if entry.rows), 0)
        latest = max(latest, int(time))
    return latest


def listed(runs: Sequence[str]) -> str:
    """The ids for a message. Of very many, the oldest are left out."""
    return ("..., " if len(runs) > _MOST_LISTED else "") + ", ".join(map(repr, runs[-_MOST_LISTED:]))


def metadata_of(scan: Scan, runs: Sequence[str]) -> dict[str, Any]:
    """`Dataset.metadata`: what the files say of the last of these runs, and of that run's policies alone."""
    if runs and any(source.footer.run_id != runs[-1] for source, _ in scan.groups):
        scan = scan.narrow(runs=runs[-1:])
    newest = _newest_footer(scan)
    described = {policy_id: scan.describe_policy(policy_id) for policy_id in scan.policies}
    return copy.deepcopy((newest.run if newest else {}) | {"policies": described})


def facts_of(run: str, scan: Scan) -> dict[str, Any]:
    """A row of `Dataset.runs`, for one of the items of `runs_of`. `started` is in microseconds since 1970."""
    newest = _newest_footer(scan)
    stated = newest.run if newest else {}
    config = stated.get("config")
    settings = tree_leaves(config, ("config",)) if isinstance(config, Mapping) else ()
    return {
        "run": run,
        "trial": _every_value(scan, "trial"),
        "started": _started(scan),
        "steps": scan.rows,
        "env": _every_value(scan, "env"),
        "algorithm": _every_value(scan, "algorithm"),
        "seed": stated.get("seed"),
        **{".".join(path): copy.deepcopy(value) for path, value in settings},
    }


def differing_settings(facts: Sequence[Mapping[str, Any]]) -> list[str]:
    """The names under `config` on which these results of `facts_of` disagree. A run that lacks one has no say."""
    first: dict[str, Any] = {}
    differing: dict[str, None] = {}
    for of_run in facts:
        for name, value in of_run.items():
            if name.startswith("config.") and name != "config.seed" and first.setdefault(name, value) != value:
                differing[name] = None
    return list(differing)


def changed_settings(stated: Iterable[Mapping[str, Any]]) -> list[str]:
    """The settings on which some descriptions of one run disagree, as they do after a restore into another config."""
    configs = (facts["config"] for facts in stated if isinstance(facts.get("config"), Mapping))
    first: dict[Any, Any] = {}
    return list({name: None for c in configs for name, value in c.items() if first.setdefault(name, value) != value})


def runs_frame(scan: Scan) -> Any:
    """`Dataset.runs`."""
    import pyarrow as pa

    from rlrecord.dataset.tables.frames import data_frame
    from rlrecord.dataset.tables.typed import typed

    runs = runs_of(scan)
    rows = [facts_of(*item) for item in runs.items()]
    for run, of_run in runs.items():
        by_writer = {source.footer.writer_id: source.footer.run for source in of_run.sources}
        if names := changed_settings(by_writer.values()):
            message = f"The run {run!r} went on with other values of {', '.join(names)}. Its row has the latest."
            warnings.warn(message, RLRecordWarning, stacklevel=3)
    types = dict.fromkeys(("run", "trial"), pa.string()) | {"started": pa.timestamp("us", "UTC"), "steps": pa.int64()}
    types |= dict.fromkeys(("env", "algorithm"), pa.string())
    columns = {name: pa.array([row[name] for row in rows], kind) for name, kind in types.items()}
    others = ["seed", *sorted({name for row in rows for name in row} - {*types, "seed"})]
    return data_frame(columns | {name: typed([row.get(name) for row in rows]) for name in others}, len(rows))


def _newest_footer(scan: Scan) -> Footer | None:
    return max((source.footer for source in scan.sources), key=lambda footer: footer.segment, default=None)


def _every_value(scan: Scan, key: str) -> str | None:
    """What the files say under a key of their run. Those that name no run count as one, and may well disagree."""
    values = (source.footer.run.get(key) for source in scan.sources)
    return ", ".join(dict.fromkeys(str(value) for value in values if value is not None)) or None


def _started(scan: Scan) -> int:
    """When a run began as its files state it, or else when its first batch was written."""
    stated = (source.footer.run.get("started") for source, _ in scan.groups)
    times = [time for time in stated if type(time) is int and 0 <= time < _LATEST_TIME]
    return min(times or (source.footer.row_groups[group][0].written_at for source, group in scan.groups))
