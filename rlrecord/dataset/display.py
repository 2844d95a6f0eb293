"""How a `Dataset` shows itself: on one line, and as HTML in a notebook. Both come from footers."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlrecord.common.text import count, safe, show, show_bytes
from rlrecord.dataset.dataset import Dataset, scan_of
from rlrecord.dataset.env_spaces import stated_spaces
from rlrecord.dataset.filters import iterations_of
from rlrecord.dataset.overview import overview_of
from rlrecord.dataset.policy_text import meaning_of, space_text
from rlrecord.dataset.runs import differing_settings
from rlrecord.dataset.scan import Scan

_LONGEST_SPACE = 40
_LONGEST_CELL = 300
_MOST_ROWS, _MOST_COLUMNS_LISTED, _MOST_SETTINGS = 12, 100, 4
# Text keeps the page's colour, and lines are a translucent grey, so that they suit a light theme and a dark one.
_CELL = "text-align:left;vertical-align:top;padding:2px 14px 2px 0;border-bottom:1px solid rgba(128,128,128,.3)"
_TABLE = "border-collapse:collapse;margin:4px 0 10px 0;color:inherit;table-layout:auto"


def one_line(scan: Scan) -> str:
    facts = [f"{scan.rows:,} steps"]
    for singular, plural, ids in (("policy", "policies", scan.policies), ("agent", "agents", scan.agents)):
        if len(ids) > 4:
            facts.append(f"{len(ids):,} {plural}")
        elif ids:
            facts.append(f"{plural} {ids}" if len(ids) > 1 else f"{singular} {ids[0]!r}")
    # Each run counts its own iterations, so no one range describes several.
    if len(run_ids := {chunk.footer.run_id for chunk in scan.filled_chunks}) > 1:
        facts.append(f"{len(run_ids):,} runs")
    elif numbers := iterations_of(scan.narrow(runs=run_ids or None)):
        facts.append(f"iterations {numbers[0]} to {numbers[-1]}" if len(numbers) > 1 else f"iteration {numbers[0]}")
    spaces = {"observations": stated_spaces(scan, "observation_space"), "actions": stated_spaces(scan, "action_space")}
    for noun, stated in spaces.items():
        if scan.rows and len(stated) == 1 and (text := space_text(stated[0][0])) and len(text) <= _LONGEST_SPACE:
            facts.append(f"env {noun} {safe(text)}")
    return f"<rlrecord.Dataset {scan.name!r}: {', '.join(facts)}>"


def as_html(data: Dataset) -> str:
    """What `rlrecord info` says, and the columns. The classes keep notebooks from reading a user's `$` as TeX."""
    facts = overview_of(data)
    runs, policies = facts["runs"], facts["policies"]
    phases = ", ".join(f"{steps:,} {phase}" for phase, steps in facts["phases"].items())
    totals = [
        count(facts["steps"], "step") + (f" ({phases})" if "eval" in facts["phases"] else ""),
        f"{show_bytes(facts['bytes'])} in {count(facts['files'], 'file')}"
        + (f" and {count(facts['journals'], 'journal')}" if facts["journals"] else ""),
    ]
    sections = [
        f"<div><strong>rlrecord.Dataset</strong> {_text(facts['path'])}</div>",
        f'<div style="opacity:.75;margin-bottom:6px">{_text(", ".join(totals))}</div>',
        _table(_run_rows(runs)[-_MOST_ROWS:], len(runs)),
        _table([_policy_row(policy, len(runs)) for policy in policies[:_MOST_ROWS]], len(policies)),
        _columns(scan_of(data)),
    ]
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{"".join(sections)}</div>'


def _run_rows(runs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    settings = differing_settings(runs)[:_MOST_SETTINGS]
    return [
        {
            "run": run["run"],
            "started": f"{run['started']:%Y-%m-%d %H:%M} UTC",
            "steps": f"{run['steps']:,}",
            "iterations": run["iterations"] and " to ".join(map(str, dict.fromkeys(run["iterations"].values()))),
            **{name: run.get(name) for name in ("env", "algorithm", "seed", *settings)},
        }
        for run in runs
    ]


def _policy_row(policy: Mapping[str, Any], all_runs: int) -> dict[str, Any]:
    return {
        "policy": policy["policy_id"],
        "steps": f"{policy['steps']:,}",
        "runs": policy["runs"] if len(policy["runs"]) < all_runs else None,
        "agents": policy["agents"] or None,
        **meaning_of(policy),
    }


def _columns(scan: Scan) -> str:
    """A folded table of the columns that were written, with each type that the files have for one."""
    types: dict[str, dict[str, None]] = {}
    for source in scan.unlike_sources:
        for name, column in source.footer.visible_columns.items():
            shape = str(list(column.shape) or "").replace("-1", "any")
            types.setdefault(name, {})[column.encoding if column.holds_objects else column.dtype + shape] = None
    rows = [{"column": name, "type": " or ".join(kinds)} for name, kinds in types.items()]
    table = _table(rows[:_MOST_COLUMNS_LISTED], len(rows))
    return f'<details><summary style="cursor:pointer">{count(len(rows), "column")}</summary>{table}</details>'


def _table(rows: Sequence[Mapping[str, Any]], total: int) -> str:
    """Some of `total` rows, without the columns that are None in all."""
    if not rows:
        return ""
    names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    body = "".join(_row("td", (row[name] for name in names)) for row in rows)
    rest = f'<div style="opacity:.75">and {total - len(rows):,} more</div>' if total > len(rows) else ""
    return f'<table style="{_TABLE}"><thead>{_row("th", names)}</thead><tbody>{body}</tbody></table>{rest}'


def _row(tag: str, values: Iterable[Any]) -> str:
    return "<tr>" + "".join(f'<{tag} style="{_CELL}">{_text(value)}</{tag}>' for value in values) + "</tr>"


def _text(value: Any) -> str:
    text = safe(show(value))
    return html.escape(text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}...")
