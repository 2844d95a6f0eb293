"""`rlrecord info`"""

from rlrecord.cli import console
from rlrecord.cli.options import DatasetArgument, Json, reads_dataset

_MOST_AGENTS = 8


@reads_dataset
def run(data: DatasetArgument, as_json: Json = False) -> None:
    """Describe a recording from its footers: steps, policies, spaces, iterations and size."""
    from rlrecord.report.overview import overview_of, space_text, transforms_text

    facts = overview_of(data)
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
        agents = policy["agents"]
        more = f", and {len(agents) - _MOST_AGENTS:,} more" if len(agents) > _MOST_AGENTS else ""
        console.say("")
        console.print_fields(
            {
                "steps": f"{policy['steps']:,}",
                "agents": ", ".join(map(str, agents[:_MOST_AGENTS])) + more or None,
                "observations": space_text(policy.get("observation_space")),
                "actions": space_text(policy.get("action_space")),
                "transforms": transforms_text(policy.get("transforms")) or None,
            },
            title=f"policy {policy['policy_id']}",
        )
