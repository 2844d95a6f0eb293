"""The facts with which `info` and the viewer begin."""

from typing import Any

from rlrecord.common.text import show_bytes


def headline_fields(facts: dict[str, Any]) -> dict[str, Any]:
    """What is said of a dataset as a whole, by name, given its `overview_of`."""
    # What differs between runs is in their table, and is not said of the whole.
    runs = facts["runs"]
    run, only = ({}, {}) if len(runs) > 1 else (facts["run"], runs[0] if runs else {})
    journals = f", and {facts['journals']:,} journals that are not sealed yet" if facts["journals"] else ""
    fields = {
        "steps": f"{facts['steps']:,}",
        "phases": ", ".join(f"{phase} ({steps:,})" for phase, steps in facts["phases"].items()) or None,
        "runs": f"{len(runs):,}" if len(runs) > 1 else None,
        "run": run.get("id"),
        "trial": only.get("trial"),
        "iterations": span_text(only.get("iterations")),
        "env": only.get("env"),
        "algorithm": only.get("algorithm"),
        "seed": only.get("seed"),
        "API stack": run.get("api_stack"),
        "source": run.get("source"),
        "written": facts["written"] and " to ".join(f"{time:%Y-%m-%d %H:%M:%S} UTC" for time in facts["written"]),
        "writers": facts["writers"],
        "files": f"{facts['files']:,}{journals}",
        "size": show_bytes(facts["bytes"]),
        "metadata": run.get("user") or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def span_text(iterations: dict[str, int] | None) -> str | None:
    return " to ".join(map(str, dict.fromkeys(iterations.values()))) if iterations else None
