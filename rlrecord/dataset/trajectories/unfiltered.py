"""Which rows besides the selected ones it takes to tell a filtered scan's trajectories.

An `eps_id` may be used again, as when it is the number of a vector env's slot. The rows that a filter leaves out may
then be all that shows where one episode ends and the next begins.
"""

from rlrecord.dataset.scan import Scan
from rlrecord.format.footer import Footer


def may_cut(scan: Scan) -> bool:
    """Whether the selection may keep only some of an actor's steps. One by run, policy, phase or agent does not."""
    selection = scan.selection
    return selection.iterations is not None or bool(selection.row_filters or selection.unwanted_parts)


def lacks_keys(scan: Scan) -> bool:
    """Whether some file has no `eps_id`, or no `t` in whole numbers, as far as footers tell."""
    return not all(_has_keys(source.footer) for source in scan.unlike_sources)


def ids_are_unique(scan: Scan) -> bool:
    """Whether footers show that no `eps_id` is used twice.

    Env runners of RLlib's new API stack draw UUIDs. Those of the old one draw from `random`, which an env may seed.
    """
    footers = (source.footer for source in scan.unlike_sources)
    return all(
        footer.origin.episodes_stay_with_writer and footer.run.get("api_stack") == "new" and _has_keys(footer)
        for footer in footers
    )


def everything(scan: Scan) -> Scan:
    """All the steps of the selected actors."""
    of_actors = scan.selection._replace(iterations=None, row_filters=(), unwanted_parts=frozenset())
    return Scan(scan.groups, of_actors, scan.name)


def meanwhile(scan: Scan) -> Scan:
    """Of `everything`, each writer's row groups from its first with selected rows to its last."""
    selected = {(id(chunk.source), chunk.group) for chunk in scan.filled_chunks}
    numbers = [number for number, (source, group) in enumerate(scan.groups) if (id(source), group) in selected]
    between = range(numbers[0], numbers[-1] + 1) if numbers else ()
    footers = ((number, scan.groups[number][0].footer) for number in between)
    writers = {number: (footer.policy_id, footer.writer_id) for number, footer in footers}
    first, last = ({writers[number]: number for number in ordered} for ordered in (numbers[::-1], numbers))
    groups = [
        scan.groups[number]
        for number, writer in writers.items()
        if writer in first and first[writer] <= number <= last[writer]
    ]
    return everything(Scan(groups, scan.selection, scan.name))


def _has_keys(footer: Footer) -> bool:
    t = footer.columns.get("t")
    return "eps_id" in footer.columns and t is not None and "int" in t.stored
