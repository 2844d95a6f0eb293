"""What a dataset's footers say about it as a whole, without reading a row."""

import copy
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from rlrecord.dataset.dataset import Dataset, scan_of
from rlrecord.dataset.filters import iterations_of
from rlrecord.dataset.runs import facts_of, metadata_of, runs_of
from rlrecord.dataset.scan import Scan
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS


def overview_of(data: Dataset) -> dict[str, Any]:
    """The selected steps by phase, run and policy, and the files: what `rlrecord info --json` prints.

    `run` is all that the newest run's footers say of it, and `runs` has a little about each.
    """
    scan = scan_of(data)
    by_run = runs_of(scan)
    newest = metadata_of(scan, list(by_run))
    runs, iterations = [], []
    for run, of_run in by_run.items():
        facts, numbers = facts_of(run, of_run), iterations_of(of_run)
        runs.append(facts | {"started": _time(facts["started"]), "iterations": _span(numbers)})
        iterations += numbers
    sources = scan.sources if scan.chunks else []
    files = [source for source in sources if not source.is_journal]
    # A journal is a source for each of its policies, but counts once.
    journal_sizes = {str(source.location): source.size for source in sources if source.is_journal}
    times = [chunk.entries[end].written_at for chunk in scan.chunks for end in (0, -1)]
    in_eval = len(data.filter(phase="eval"))
    return {
        "path": scan.name,
        "steps": len(data),
        "phases": {phase: steps for phase, steps in (("train", len(data) - in_eval), ("eval", in_eval)) if steps},
        "iterations": _span(iterations),
        "written": [_time(min(times)), _time(max(times))] if times else None,
        "writers": len({source.footer.writer_id for source in sources}),
        "files": len(files),
        "journals": len(journal_sizes),
        "bytes": sum(source.size for source in files) + sum(journal_sizes.values()),
        "run": {key: value for key, value in newest.items() if key != "policies"},
        "runs": runs,
        "policies": _policies(by_run),
    }


def _policies(by_run: Mapping[str, Scan]) -> list[dict[str, Any]]:
    """An entry for each policy, or several where its runs describe it differently."""
    entries: list[tuple[dict[str, Any], dict[str, Any]]] = []
    for run, scan in by_run.items():
        for policy_id in scan.policies:
            of_policy = scan if len(scan.policies) == 1 else scan.narrow(policies=[policy_id])
            has_env_obs = any(name.partition(".")[0] == ENV_OBSERVATION_COLUMNS["obs"] for name in of_policy.names)
            described = {**of_policy.describe_policy(policy_id), "policy_id": policy_id, "has_env_obs": has_env_obs}
            totals = next((totals for other, totals in entries if other == described), None)
            if totals is None:
                entries.append((described, totals := {"steps": 0, "agents": [], "runs": []}))
            totals["steps"] += of_policy.rows
            totals["agents"] = list(dict.fromkeys([*totals["agents"], *of_policy.agents]))
            totals["runs"].append(run)
    return sorted(
        (copy.deepcopy(facts) | totals for facts, totals in entries), key=lambda entry: str(entry["policy_id"])
    )


def _span(iterations: list[int]) -> dict[str, int] | None:
    return {"first": min(iterations), "last": max(iterations)} if iterations else None


def _time(microseconds: int) -> datetime:
    return datetime.fromtimestamp(microseconds / 1e6, timezone.utc)
