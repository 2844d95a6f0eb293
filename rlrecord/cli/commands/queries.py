"""The commands that show what a recording holds: `info`, `schema`, `head` and `episodes`."""

from typing import Annotated, Any

from typer import Option

from rlrecord.cli import console
from rlrecord.cli.options import ColumnsOption, DatasetArgument, Json, reads_dataset
from rlrecord.cli.saves import saves_of
from rlrecord.common.arguments import columns_under
from rlrecord.errors import QueryError
from rlrecord.report.facts import headline_fields, span_text

_MOST_IDS = 8
_MOST_SETTINGS = 6
_LEADING_COLUMNS = ("eps_id", "agent_id", "t")
_ROWS_IN_A_TABLE = 50
_DETAILS = ("truncated", "first_t", "writer_id")


@reads_dataset
def run_info(data: DatasetArgument, as_json: Json = False) -> None:
    """Describe a recording from its footers: steps, runs, policies, spaces, iterations and size."""
    from rlrecord.dataset.overview import overview_of
    from rlrecord.dataset.policy_text import meaning_of

    facts = overview_of(data)
    if as_json:
        console.print_json(facts)
        return
    console.print_fields(headline_fields(facts), title=facts["path"])
    runs = facts["runs"]
    if len(runs) > 1:
        _print_runs(runs)
    for fields in saves_of(facts["run"]):
        console.say("")
        console.print_fields(fields, title="saved from" if len(runs) == 1 else "the newest run was saved from")
    for policy in facts["policies"]:
        console.say("")
        console.print_fields(
            {
                "steps": f"{policy['steps']:,}",
                "runs": _ids_text(policy["runs"]) if len(policy["runs"]) < len(runs) else None,
                "agents": _ids_text(policy["agents"]),
                **meaning_of(policy),
            },
            title=f"policy {policy['policy_id']}",
        )


def _print_runs(runs: list[dict[str, Any]]) -> None:
    """A row for each run, with the settings in which they differ."""
    from rlrecord.dataset.runs import differing_settings

    settings = differing_settings(runs)
    texts = [
        run | {"started": f"{run['started']:%Y-%m-%d %H:%M:%S} UTC", "iterations": span_text(run["iterations"])}
        for run in runs
    ]
    names = ["run", "trial", "started", "steps", "iterations", "env", "algorithm", "seed", *settings[:_MOST_SETTINGS]]
    names = [name for name in names if any(run.get(name) is not None for run in texts)]
    console.say("")
    console.print_table(names, ([run.get(name) for name in names] for run in texts), title="runs, oldest first")
    if len(settings) > _MOST_SETTINGS:
        console.say(f"They differ in {len(settings):,} settings. --json has them all.")


def _ids_text(ids: list[Any]) -> str | None:
    more = f", and {len(ids) - _MOST_IDS:,} more" if len(ids) > _MOST_IDS else ""
    return ", ".join(map(str, ids[:_MOST_IDS])) + more or None


@reads_dataset
def run_schema(
    data: DatasetArgument,
    infos: Annotated[bool, Option(help="List the keys of the infos too, which takes reading them.")] = True,
    as_json: Json = False,
) -> None:
    """List each policy's columns, with their dtypes and shapes."""
    from rlrecord.report.schema import schema_of

    policies = schema_of(data, with_infos=infos)
    if as_json:
        console.print_json(policies)
        return
    for number, policy in enumerate(policies):
        rows = []
        for column in policy["columns"]:
            shape = str(column["shape"] or "").replace("-1", "any")
            rows.append((column["name"], column["dtype"], shape, column["per"], column["stored"]))
        rows += [(key["name"], key["type"], "", "step", "a key of the JSON") for key in policy.get("info_keys", ())]
        if number:
            console.say("")
        header = ["column", "dtype", "shape", "per", "stored as"]
        console.print_table(header, rows, title=f"policy {policy['policy_id']}")


@reads_dataset
def run_head(
    data: DatasetArgument,
    rows: Annotated[int, Option("--rows", "-n", min=0, help="How many steps.")] = 10,
    columns: ColumnsOption = None,
    as_json: Json = False,
) -> None:
    """Show the first steps, with a column for each key of their infos."""
    from rlrecord.dataset.dataset import scan_of
    from rlrecord.dataset.tables.blocks import block_rows, step_blocks
    from rlrecord.dataset.value_filters import first_rows

    names, blocks = step_blocks(first_rows(scan_of(data), rows), columns or None)
    if not columns:
        names = list(dict.fromkeys([*(name for name in _LEADING_COLUMNS if name in names), *names]))
    steps = [row for block in blocks for row in block_rows({name: block[name] for name in names})]
    if as_json:
        console.print_json([dict(zip(names, row, strict=True)) for row in steps])
    else:
        console.print_table(["", *names], [(number, *row) for number, row in enumerate(steps)])


@reads_dataset
def run_episodes(
    data: DatasetArgument,
    rows: Annotated[
        int | None, Option("--rows", "-n", min=0, help=f"How many. By default {_ROWS_IN_A_TABLE}, or all with --json.")
    ] = None,
    sort: Annotated[str | None, Option(metavar="NAME", help="Order by this column, largest first.")] = None,
    ascending: Annotated[bool, Option("--ascending", help="Sort the smallest first.")] = False,
    complete: Annotated[bool, Option("--complete", help="Only trajectories that have every step.")] = False,
    columns: ColumnsOption = None,
    as_json: Json = False,
) -> None:
    """List the trajectories, one for each episode and agent, with length, return and final info."""
    from rlrecord.dataset.tables.blocks import block_rows, frame_block

    summary = data.summary()
    has_runs = summary["run"].nunique() > 1
    names = (
        [name for wanted in columns for name in columns_under(wanted, summary.columns)] if columns else list(summary)
    )
    if complete:
        summary = summary[summary["complete"]]
    if sort is not None:
        sort_by = columns_under(sort, summary.columns)
        try:
            summary = summary.sort_values(sort_by, ascending=ascending, kind="stable")
        except (TypeError, ValueError) as error:
            raise QueryError(f"{sort!r} holds lists, which have no order. Sort by numbers or text.") from error
    limit = rows if rows is not None else len(summary) if as_json else _ROWS_IN_A_TABLE
    block = frame_block(summary[list(dict.fromkeys(names))].head(limit))
    if as_json:
        console.print_json([dict(zip(block, row, strict=True)) for row in block_rows(block)])
        return
    block = block if columns else _condensed(block, has_runs)
    console.print_table(list(block), block_rows(block))
    if limit < len(summary):
        console.say(f"{limit:,} of {len(summary):,} trajectories. Choose how many with -n.")


def _condensed(block: dict[str, list[Any]], has_runs: bool) -> dict[str, list[Any]]:
    """For a table: one column `end` for the two flags, the run first if there are several, and no details or gaps."""
    runs = block.pop("run")
    block = {"run": runs, **block} if has_runs else block
    flags = zip(block["terminated"], block["truncated"], strict=True)
    block["terminated"] = ["terminated" if done else "truncated" if cut else "" for done, cut in flags]
    shown = [name for name, values in block.items() if name not in _DETAILS and set(map(type, values)) != {type(None)}]
    return {"end" if name == "terminated" else name: block[name] for name in shown}
