"""What a dataset's footers say about it as a whole, without reading a row."""

import copy
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from typing import Any

from rlrecord.common.text import show
from rlrecord.dataset.dataset import Dataset, scan_of
from rlrecord.dataset.filters import iterations_of
from rlrecord.dataset.runs import facts_of, metadata_of, runs_of
from rlrecord.dataset.scan import Scan
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS

#: The transforms that `meaning_of` gives a line of their own.
_SHOWN_APART = ("frame_stack", "connectors", "observation_filter")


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


def meaning_of(policy: Mapping[str, Any]) -> dict[str, str | None]:
    """Lines of text on a policy's spaces and on what was done to its values, for an entry of an overview."""
    transforms = dict(policy.get("transforms") or {})
    frames, connectors, rewriter = (transforms.pop(key, None) for key in _SHOWN_APART)
    if rewriter == "NoFilter":
        rewriter = None
    kept = "in env_obs" if policy.get("has_env_obs") else "not stored"
    return {
        "observations": space_text(policy.get("observation_space")),
        "env's observations": space_text(policy.get("env_observation_space")),
        "obs rewritten by": f"{rewriter} (the env's own are {kept})" if rewriter else None,
        "frame stack": f"{frames} (the policy saw that many frames, and obs holds one)"
        if frames and frames != 1
        else None,
        "connectors": (", ".join(map(str, connectors)) if isinstance(connectors, list) else connectors) or None,
        "actions": space_text(policy.get("action_space")),
        "transforms": transforms_text(transforms, policy.get("action_space")) or None,
    }


def transforms_text(transforms: dict[str, Any] | None, action_space: dict[str, Any] | None = None) -> str:
    """The transforms that changed a policy's steps, such as `normalized_actions, n_step=3`."""
    applied = {name: value for name, value in (transforms or {}).items() if value and (name, value) != ("n_step", 1)}
    if action_space is not None:
        # RLlib has these settings for every space, but clips only a Box, and normalises only one that is bounded.
        boxes = list(_boxes(action_space))
        if not boxes:
            applied.pop("clipped_actions", None)
        if all("inf" in str([box.get("low"), box.get("high")]) for box in boxes):
            applied.pop("normalized_actions", None)
    return ", ".join(name if value is True else f"{name}={value}" for name, value in applied.items())


def _boxes(space: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The leaves of a footer's space that are a Box."""
    match space:
        case {"type": "Box"}:
            yield space
        case {"type": "Tuple" | "Dict" as kind, "spaces": spaces}:
            for inner in spaces:
                yield from _boxes(inner[1] if kind == "Dict" else inner)


def space_text(space: dict[str, Any] | None) -> str | None:
    """A footer's space on one line, such as `Box(float32[4], -1 to 1)`. Bounds that are not uniform are left out."""
    match space:
        case {"type": "Box", "dtype": dtype, "shape": shape, "low": low, "high": high}:
            is_uniform = not isinstance(low, list) and not isinstance(high, list)
            bounds = f", {show(low)} to {show(high)}" if is_uniform else ""
            return f"Box({dtype}{shape}{bounds})"
        case {"type": "Discrete" | "MultiBinary" as kind, "n": size} | {"type": "MultiDiscrete" as kind, "nvec": size}:
            return f"{kind}({size})"
        case {"type": "Tuple", "spaces": spaces}:
            return f"Tuple({', '.join(str(space_text(inner)) for inner in spaces)})"
        case {"type": "Dict", "spaces": spaces}:
            return f"Dict({', '.join(f'{key}: {space_text(inner)}' for key, inner in spaces)})"
    return None if space is None else str(space.get("repr", space))
