"""`convert`: RLlib's own recordings into a dataset."""

import functools
import hashlib
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rlrecord.building.draft import keep_part, new_dataset
from rlrecord.common.arguments import whole_number
from rlrecord.common.text import count
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError, ConversionError, RLRecordError, RLRecordWarning
from rlrecord.interchange.copies import without_copies
from rlrecord.interchange.files import SourceFile, by_series, find_files
from rlrecord.interchange.rllib_files.columns.column_types import TypePlan
from rlrecord.interchange.rllib_files.columns.nesting import find_clash, show_path
from rlrecord.interchange.rllib_files.columns.tuples import SPACES, Tuples
from rlrecord.interchange.rllib_files.parsing.limits import MAX_LINE_BYTES
from rlrecord.interchange.rllib_files.parsing.problems import Problems
from rlrecord.interchange.rllib_files.parsing.records import NUMERIC
from rlrecord.interchange.rllib_files.task import Task, TaskResult, run_task
from rlrecord.storage.files.location import Location, PathLike
from rlrecord.storage.listing import Paths

#: One each to learn which lists are tuples, whether agents take turns, and the types; and one to write.
_MAX_ATTEMPTS = 4
_UNEVEN = ("ragged", "json")
_EVEN_COLUMNS = {"obs", "actions", *NUMERIC}


@dataclass(frozen=True)
class Conversion:
    """What `convert` did.

    Attributes:
        steps: The rows of the dataset.
        files: The source files.
        skipped_lines: Bad lines or rows left out by `skip_bad`.
        skipped_files: Files that `skip_bad` left out, whole or from some point on.
        cut_short: Last lines left out because their writer did not finish them.
        already_done: The destination held these same files already, so they were not read again.
    """

    steps: int
    files: int
    skipped_lines: int = 0
    skipped_files: int = 0
    cut_short: int = 0
    already_done: bool = False


def convert(
    source: Paths,
    destination: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    skip_bad: bool = False,
    infos_with: Literal["obs", "new_obs"] | None = None,
    tuples: str | Collection[str] = (),
    max_line_bytes: int = MAX_LINE_BYTES,
    ray: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Conversion:
    """Turn RLlib's own recordings into a new dataset, which appears whole or not at all.

    Args:
        source: A file, a folder, a glob or an fsspec URL, or a list of those. It is only read.
        destination: A folder or a URL that does not exist yet, or is empty.
        storage_options: For the file system of whichever of the two is a URL.
        skip_bad: Leave out lines that cannot be converted, with a warning that counts them.
        infos_with: Which observation the source's `infos` came with. By default `new_obs` in files
            that have `dones`, as RLlib wrote them then, and otherwise `obs`.
        tuples: Values of a Tuple space, such as `"actions"` or `"obs.pair"`, where the files cannot show it.
        max_line_bytes: The longest line that is read. It may unpack to twice as much.
        ray: Spread the files over the Ray cluster.
        progress: Called now and then with the bytes that are done, and the total.
    """
    if infos_with not in (None, "obs", "new_obs"):
        raise ConfigError(f"infos_with is {infos_with!r}; expected 'obs', 'new_obs' or None.")
    max_line_bytes = whole_number("max_line_bytes", max_line_bytes, 1)
    named = sorted({tuples} if isinstance(tuples, str) else set(map(str, tuples)))
    if any(name.partition(".")[0] not in SPACES.values() for name in named):
        raise ConfigError(f"tuples is {tuples!r}; expected 'obs', 'actions', or keys of them such as 'obs.pair'.")
    files = without_copies(find_files(source, storage_options, Location.parse(destination, storage_options)))
    digest = _digest(files, skip_bad, infos_with, named)
    if (steps := _steps_converted(destination, storage_options, digest, files)) is not None:
        return Conversion(steps, len(files), already_done=True)
    run = {"source": "converted", "converted_from": {"files": len(files), "digest": digest}}
    problems = Problems(skip_bad)
    with new_dataset(destination, storage_options) as draft:
        task = Task(files, TypePlan(Tuples(named)), draft, storage_options, run, skip_bad, infos_with, max_line_bytes)
        plan, outcomes = _run_until_types_agree(task, ray, progress)
        for outcome in outcomes:
            problems.add(outcome.problems)
        steps = sum(outcome.steps for outcome in outcomes)
        if not steps:
            raise _nothing_found(files, problems)
        if problems.unlike_steps > steps:
            raise ConversionError(
                f"Most steps are nested unlike the first ones, starting with {problems.first_unlike}. Nothing was "
                "written. Mend or remove the first ones, or convert the files of each env apart."
            )
        for outcome in outcomes:
            keep_part(draft, outcome.folder, storage_options)
    for notice in _notices(problems, plan, outcomes):
        warnings.warn(notice, RLRecordWarning, stacklevel=2)
    return Conversion(steps, len(files), problems.lines, problems.files, len(problems.cut_short))


def _run_until_types_agree(
    whole: Task, use_ray: bool, progress: Callable[[int, int], None] | None
) -> tuple[TypePlan, list[TaskResult]]:
    """Each task writes with the types that it has seen so far, and is run again if others prove them wrong."""
    run: Callable[[list[Task], Callable[[int], None]], list[TaskResult]] = _run_here
    shares = [whole.files]
    if use_ray:
        from rlrecord.interchange.rllib_files.shares import divide
        from rlrecord.ray_data.convert_on_ray import count_cpus, run_on_ray

        shares, run = divide(whole.files, count_cpus(), whole.max_line_bytes), run_on_ray
    done = total = 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    plan, todo = whole.plan, list(range(len(shares)))
    outcomes: dict[int, TaskResult] = {}
    for _ in range(_MAX_ATTEMPTS):
        total += sum(file.size for number in todo for file in shares[number])
        tasks = [whole._replace(files=shares[number], plan=plan) for number in todo]
        outcomes.update(zip(todo, run(tasks, advance), strict=True))
        plan = TypePlan()
        for outcome in outcomes.values():
            plan.merge(outcome.plan)
        # Steps that have to be counted cannot be divided within a series.
        was_cut = use_ray and plan.takes_turns and shares != by_series(whole.files)
        if plan.tuples.guessed_wrong or (plan.takes_turns and plan.kept_t) or was_cut:
            # The types were learned from rows that were really columns, or from the wrong `t`.
            shares = by_series(whole.files) if was_cut else shares
            plan, todo = TypePlan(plan.tuples.without_guesses(), takes_turns=plan.takes_turns), list(range(len(shares)))
            outcomes.clear()
        else:
            _check_nesting(plan)
            todo = [number for number, outcome in outcomes.items() if not outcome.fits(plan)]
        if not todo:
            return plan, list(outcomes.values())
    raise ConversionError("The source changed while it was being read. Convert it once its writers have stopped.")


def _check_nesting(plan: TypePlan) -> None:
    for policy_id, types in plan.types.items():
        if clash := find_clash(types):
            raise ConversionError(
                f"{show_path(clash)} of policy {policy_id!r} is nested in one way in some steps and in another way in "
                "others, so they cannot share columns. Convert the files of each env apart."
            )


def _run_here(tasks: list[Task], advance: Callable[[int], None]) -> list[TaskResult]:
    return list(map(functools.partial(run_task, advance=advance), tasks))


def _digest(files: list[SourceFile], *options: Any) -> str:
    described = [(str(file.location), file.size, file.stamp) for file in files]
    return hashlib.sha256(ascii((described, options)).encode()).hexdigest()[:32]


def _steps_converted(
    destination: PathLike, storage_options: Mapping[str, Any] | None, digest: str, files: list[SourceFile]
) -> int | None:
    try:
        scan = Scan.open(destination, storage_options)
    except RLRecordError:
        return None
    footers = [source.footer for source in scan.sources]
    if any(footer.run.get("converted_from", {}).get("digest") != digest for footer in footers):
        return None
    shares = {footer.writer_id: footer.run["converted_share"] for footer in footers if "converted_share" in footer.run}
    stated = [sum(share[key] for share in shares.values()) for key in ("steps", "bytes")]
    if stated != [scan.rows, sum(file.size for file in files)]:
        raise ConfigError(
            f"{scan.name} was converted from these files, but its own files are no longer those that were written, "
            "so steps may be missing. Convert to a new folder, or delete that one first."
        )
    return scan.rows


def _nothing_found(files: list[SourceFile], problems: Problems) -> ConversionError:
    name = str(files[0].location) if len(files) == 1 else f"the {len(files)} files from {files[0].location} on"
    causes = [*problems.examples, *(f"{where}: it is cut short" for where in problems.cut_short)]
    return ConversionError(f"There is no step in {name}{f' ({causes[0]})' if causes else ''}. Nothing was written.")


def _notices(problems: Problems, plan: TypePlan, outcomes: list[TaskResult]) -> list[str]:
    notices = []
    if cut := problems.cut_short:
        listed = "; ".join(cut[:3]) + (f"; and {len(cut) - 3} more" if len(cut) > 3 else "")
        notices.append(f"Skipped {count(len(cut), 'last line')} cut short, as when a writer crashes: {listed}.")
    if problems.lines or problems.files:
        counts = {"bad line": problems.lines, "damaged file": problems.files}
        skipped = " and ".join(count(number, noun) for noun, number in counts.items() if number)
        notices.append(f"Skipped {skipped}, starting with {'; '.join(problems.examples)}.")
    if echoes := sum(outcome.echoes for outcome in outcomes):
        notices.append(
            f"The source repeats {count(echoes, 'step')} of agents that had finished, as RLlib does while their "
            "episode goes on. Every copy was kept, and summary() lists each as a trajectory."
        )
    if repeats := sum(outcome.repeats for outcome in outcomes):
        notices.append(
            f"The source starts an episode that it already holds {count(repeats, 'time')}, as RLlib's recorder does "
            "unless output_max_rows_per_file is set. Every copy was kept."
        )
    if names := plan.tuples.in_doubt():
        notices.append(
            f"In every line, {' and '.join(names)} could be a row for each step or a column for each part of a Tuple "
            f"space. Rows were assumed. For a Tuple, convert again with {' '.join(f'--tuple {own}' for own in names)} "
            "(tuples=...)."
        )
    for policy_id, types in plan.types.items():
        odd = [show_path(path) for path, own in types.items() if path[0] in _EVEN_COLUMNS and own.kind in _UNEVEN]
        if odd:
            notices.append(
                f"The steps of policy {policy_id!r} differ in the shape or type of {', '.join(odd)}. Every value "
                "was kept, but if the files come from different envs, convert them apart."
            )
    return notices
