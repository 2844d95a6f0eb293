"""What a dataset's footers say about it as a whole, without reading a row."""

from datetime import UTC, datetime
from typing import Any

from rlrecord.common.text import show
from rlrecord.dataset.dataset import Dataset, scan_of


def overview_of(data: Dataset) -> dict[str, Any]:
    """The selected steps by phase and policy, the run, and the files: what `rlrecord info --json` prints."""
    scan, run, iterations = scan_of(data), data.metadata, data.iterations
    sources = scan.sources if scan.chunks else []
    files = [source for source in sources if not source.is_journal]
    # A journal is a source for each of its policies, but counts once.
    journal_sizes = {str(source.location): source.size for source in sources if source.is_journal}
    times = [chunk.entries[end].written_at for chunk in scan.chunks for end in (0, -1)]
    policies = []
    for policy_id, description in run.pop("policies").items():
        of_policy = data if len(scan.policies) == 1 else data.filter(policy_id=policy_id)
        policies.append({**description, "policy_id": policy_id, "steps": len(of_policy), "agents": of_policy.agents})
    in_eval = len(data.filter(phase="eval"))
    return {
        "path": scan.name,
        "steps": len(data),
        "phases": {phase: steps for phase, steps in (("train", len(data) - in_eval), ("eval", in_eval)) if steps},
        "iterations": {"first": iterations[0], "last": iterations[-1]} if iterations else None,
        "written": [datetime.fromtimestamp(pick(times) / 1e6, UTC) for pick in (min, max)] if times else None,
        "writers": len({source.footer.writer_id for source in sources}),
        "files": len(files),
        "journals": len(journal_sizes),
        "bytes": sum(source.size for source in files) + sum(journal_sizes.values()),
        "run": run,
        "policies": policies,
    }


def transforms_text(transforms: dict[str, Any] | None) -> str:
    """The transforms that changed a policy's steps, such as `normalized_actions, n_step=3`."""
    applied = {name: value for name, value in (transforms or {}).items() if value and (name, value) != ("n_step", 1)}
    return ", ".join(name if value is True else f"{name}={value}" for name, value in applied.items())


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
