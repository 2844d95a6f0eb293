"""`rlrecord info`"""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from rlrecord.cli import console
from rlrecord.cli.options import Json, reads_dataset

if TYPE_CHECKING:
    from rlrecord.dataset.dataset import Dataset

_MOST_AGENTS = 8


@reads_dataset
def run(data: "Dataset", as_json: Json = False) -> None:
    """Describe a recording from its footers: steps, policies, spaces, iterations and size."""
    facts = _facts(data)
    if as_json:
        console.print_json(facts)
        return
    run, iterations = facts["run"], facts["iterations"]
    journals = f", and {facts['journals']:,} journals that are not sealed yet" if facts["journals"] else ""
    console.print_fields(
        {
            "steps": f"{facts['steps']:,}",
            "phases": ", ".join(f"{phase} ({steps:,})" for phase, steps in facts["phases"].items()) or None,
            "iterations": iterations and f"{iterations['first']} to {iterations['last']}",
            "env": run.get("env"),
            "algorithm": run.get("algorithm"),
            "API stack": run.get("api_stack"),
            "source": run.get("source"),
            "written": facts["written"] and " to ".join(f"{time:%Y-%m-%d %H:%M:%S} UTC" for time in facts["written"]),
            "writers": facts["writers"],
            "files": f"{facts['files']:,}{journals}",
            "size": console.show_bytes(facts["bytes"]),
            "metadata": run.get("user") or None,
        },
        title=facts["path"],
    )
    for policy in facts["policies"]:
        agents, transforms = policy["agents"], policy.get("transforms") or {}
        more = f", and {len(agents) - _MOST_AGENTS:,} more" if len(agents) > _MOST_AGENTS else ""
        applied = [k if v is True else f"{k}={v}" for k, v in transforms.items() if v and (k, v) != ("n_step", 1)]
        console.say("")
        console.print_fields(
            {
                "steps": f"{policy['steps']:,}",
                "agents": ", ".join(map(str, agents[:_MOST_AGENTS])) + more or None,
                "observations": _space(policy.get("observation_space")),
                "actions": _space(policy.get("action_space")),
                "transforms": ", ".join(applied) or None,
            },
            title=f"policy {policy['policy_id']}",
        )


def _facts(data: "Dataset") -> dict[str, Any]:
    from rlrecord.dataset.dataset import scan_of

    scan, run, iterations = scan_of(data), data.metadata, data.iterations
    sources = scan.sources if scan.chunks else []
    files = [source for source in sources if not source.is_journal]
    journals = {str(source.location): source.size for source in sources if source.is_journal}
    times = [chunk.entries[end].written_at for chunk in scan.chunks for end in (0, -1)]
    policies = []
    for policy_id, described in run.pop("policies").items():
        own = data if len(scan.policies) == 1 else data.filter(policy_id=policy_id)
        policies.append({**described, "policy_id": policy_id, "steps": len(own), "agents": own.agents})
    in_eval = len(data.filter(phase="eval"))
    return {
        "path": scan.name,
        "steps": len(data),
        "phases": {phase: steps for phase, steps in (("train", len(data) - in_eval), ("eval", in_eval)) if steps},
        "iterations": {"first": iterations[0], "last": iterations[-1]} if iterations else None,
        "written": [datetime.fromtimestamp(pick(times) / 1e6, UTC) for pick in (min, max)] if times else None,
        "writers": len({source.footer.writer_id for source in sources}),
        "files": len(files),
        "journals": len(journals),
        "bytes": sum(source.size for source in files) + sum(journals.values()),
        "run": run,
        "policies": policies,
    }


def _space(space: dict[str, Any] | None) -> str | None:
    match space:
        case {"type": "Box", "dtype": dtype, "shape": shape, "low": low, "high": high}:
            is_uniform = not isinstance(low, list) and not isinstance(high, list)
            bounds = f", {console.show(low)} to {console.show(high)}" if is_uniform else ""
            return f"Box({dtype}{shape}{bounds})"
        case {"type": "Discrete" | "MultiBinary" as kind, "n": size} | {"type": "MultiDiscrete" as kind, "nvec": size}:
            return f"{kind}({size})"
        case {"type": "Tuple", "spaces": spaces}:
            return f"Tuple({', '.join(str(_space(inner)) for inner in spaces)})"
        case {"type": "Dict", "spaces": spaces}:
            return f"Dict({', '.join(f'{key}: {_space(inner)}' for key, inner in spaces)})"
    return None if space is None else str(space.get("repr", space))
