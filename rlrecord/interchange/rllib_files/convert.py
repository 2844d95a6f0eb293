"""RLlib's own files as a `SourceFormat`. They declare no types, so they are read until all tasks agree on them."""

import contextlib
import re
from collections import Counter
from functools import partial

from rlrecord.building.builder import Attempt, DatasetBuilder
from rlrecord.building.tasks import OnAdvance
from rlrecord.common.text import count
from rlrecord.errors import ConversionError, ReadError
from rlrecord.interchange.d4rl.episodes import episode_notices
from rlrecord.interchange.files import SourceFile
from rlrecord.interchange.finding import find_files
from rlrecord.interchange.minari_files.conventions import METADATA_FILE
from rlrecord.interchange.protocols import ConversionTask, Converted, no_episodes_notices
from rlrecord.interchange.rllib_files.columns.column_types import TypePlan
from rlrecord.interchange.rllib_files.columns.gather import FileSeries, series_of
from rlrecord.interchange.rllib_files.columns.tuples import Tuples
from rlrecord.interchange.rllib_files.limits import Budget, OutOfMemory
from rlrecord.interchange.rllib_files.parsing.archives import RLLIB_FILES, without_copies
from rlrecord.interchange.rllib_files.parsing.leaves import NUMERIC
from rlrecord.interchange.rllib_files.parsing.problems import Problems
from rlrecord.interchange.rllib_files.parsing.reading import read_source_records
from rlrecord.interchange.rllib_files.records import find_clash, show_path
from rlrecord.interchange.rllib_files.task import TaskResult, run_task
from rlrecord.storage.files.location import Location

#: It may take an attempt each to learn which lists are tuples, whether episodes have to be numbered, whether
#: agents take turns, the types, and which tasks have no steps; then one more.
_MAX_ATTEMPTS = 6
_TASKS_PER_CPU = 4
#: In the files of one env, these columns have one shape and type, and so are of none of the uneven kinds.
_EVEN_COLUMNS = {"obs", "actions", *NUMERIC}
_UNEVEN_KINDS = ("ragged", "json")
_MINARI_EPISODE = re.compile(r"/[0-9]+/part-0\.parquet$")


def recognises(source: Location) -> bool:
    return True


def source_files(sources: list[Location], destination: Location) -> list[SourceFile]:
    """The files to read, a series at a time."""
    files = find_files(sources, destination, RLLIB_FILES)
    for file in files:
        _refuse_minari_episode(file.location)
    return without_copies([file for series in _by_series(files) for file in series])


def convert_files(whole: ConversionTask, builder: DatasetBuilder) -> Converted:
    plan, attempts = _attempt_until_agreed(whole, builder)
    results = [attempt.result for attempt in attempts]
    problems = Problems(whole.skip_bad)
    for result in results:
        problems.add(result.problems)
    steps = sum(result.steps for result in results)
    if 0 < steps < problems.unlike_steps:
        raise ConversionError(
            f"Most steps are nested unlike the first ones, starting with {problems.first_unlike}. Nothing was "
            "written. Mend or remove the first ones, or convert the files of each env apart."
        )
    if not any(result.cutter.counts["rows"] for result in results):
        whole.refuse_d4rl_options("those under RLlib's")
    causes = [*problems.examples, *(f"{where}: it is cut short" for where in problems.cut_short)]
    notices, first_problem = _notices(problems, plan, results), causes[0] if causes else ""
    return Converted(attempts, steps, notices, first_problem, problems.lines, problems.files, len(problems.cut_short))


def _refuse_minari_episode(location: Location) -> None:
    """It would pass for a table, and its row of padding for a step."""
    with location.driver_errors(ReadError, "list"):
        if _MINARI_EPISODE.search(location.path) and location.fs.exists((location.parent / METADATA_FILE).path):
            raise ConversionError(
                f"Cannot convert {location}: it is one episode of a Minari dataset. Name each dataset's own folder, "
                f"such as {location.parent.parent}, which must have its {METADATA_FILE}."
            )


def _attempt_until_agreed(whole: ConversionTask, builder: DatasetBuilder) -> tuple[TypePlan, list[Attempt[TaskResult]]]:
    """Each task writes with the types that it has seen so far, and is run again if others prove them wrong."""
    cpus = builder.runner.count_cpus()
    task_files = divide(whole.files, cpus, whole.max_line_bytes) if cpus else [whole.files]
    plan, todo = TypePlan(Tuples(whole.tuples)), list(range(len(task_files)))
    attempts: dict[int, Attempt[TaskResult]] = {}
    for _ in range(_MAX_ATTEMPTS):
        tasks = [whole._replace(files=task_files[number]) for number in todo]
        latest = _attempt(plan, tasks, builder)
        attempts.update(zip(todo, latest, strict=True))
        plan = TypePlan()
        for attempt in attempts.values():
            plan.merge(attempt.result.plan)
        # Steps that have to be counted cannot be divided within a series.
        was_cut = cpus is not None and plan.takes_turns and task_files != _by_series(whole.files)
        if len(task_files) > 1 and any(attempt.result.cutter.episodes for attempt in latest):
            # Each task has numbered its episodes from 0, so one task has to do it all.
            plan, task_files, cpus = TypePlan(Tuples(whole.tuples)), [whole.files], None
            todo, attempts = [0], {}
        elif plan.tuples.guessed_wrong or (plan.takes_turns and plan.kept_t) or was_cut:
            # The types were learned from rows that were really columns, or from the wrong `t`.
            plan = TypePlan(plan.tuples.without_guesses(), takes_turns=plan.takes_turns)
            task_files = _by_series(whole.files) if was_cut else task_files
            todo, attempts = list(range(len(task_files))), {}
        else:
            _check_nesting(plan)
            todo = [number for number, attempt in attempts.items() if not attempt.result.fits(plan)]
            todo = todo or _move_stepless_files(task_files, attempts)
        if not todo:
            return plan, list(attempts.values())
    raise ConversionError("The source changed while it was being read. Convert it once its writers have stopped.")


def _attempt(plan: TypePlan, tasks: list[ConversionTask], builder: DatasetBuilder) -> list[Attempt[TaskResult]]:
    """Run the tasks. Those on one node share its memory, so one that finds too little is run again by itself."""
    sizes = [task.size for task in tasks]
    if len(tasks) == 1:
        return builder.attempt(partial(run_task, plan), tasks, sizes)
    together = builder.attempt(partial(_run_if_it_fits, plan), tasks, sizes)
    return [
        Attempt(attempt.folder, attempt.result) if attempt.result else _attempt(plan, [task], builder)[0]
        for task, attempt in zip(tasks, together, strict=True)
    ]


def _run_if_it_fits(plan: TypePlan, task: ConversionTask, folder: Location, advance: OnAdvance) -> TaskResult | None:
    with contextlib.suppress(OutOfMemory):
        return run_task(plan, task, folder, advance)
    return None


def _move_stepless_files(task_files: list[list[SourceFile]], attempts: dict[int, Attempt[TaskResult]]) -> list[int]:
    """Give the files of tasks without steps to the smallest one with steps, and return that to be run again.

    Footers account for every byte of the source, and a task without steps writes no footer.
    """
    sizes = {number: sum(file.size for file in task_files[number]) for number in attempts}
    with_steps = [number for number, attempt in attempts.items() if attempt.result.steps]
    stepless = [number for number in attempts if number not in with_steps and sizes[number]]
    if not with_steps or not stepless:
        return []
    smallest = min(with_steps, key=sizes.__getitem__)
    for number in stepless:
        task_files[smallest] = [*task_files[smallest], *task_files[number]]
        del attempts[number]
    return [smallest]


def _by_series(files: list[SourceFile]) -> list[list[SourceFile]]:
    grouped: dict[FileSeries, list[SourceFile]] = {}
    for file in files:
        grouped.setdefault(series_of(file), []).append(file)
    return list(grouped.values())


def divide(files: list[SourceFile], cpus: int, max_line_bytes: int) -> list[list[SourceFile]]:
    """The files of each task. A series stays together and in order, unless its files hold `t` themselves."""
    task_bytes = sum(file.size for file in files) / (cpus * _TASKS_PER_CPU)
    task_files: list[list[SourceFile]] = []
    for series in _by_series(files):
        may_cut = len(series) > 1 and _has_t(series[0], max_line_bytes)
        task_files.append([])
        size = 0
        for file in series:
            if may_cut and task_files[-1] and size >= task_bytes:
                task_files.append([])
                size = 0
            task_files[-1].append(file)
            size += file.size
    return task_files


def _has_t(file: SourceFile, max_line_bytes: int) -> bool:
    records = read_source_records(
        file, Tuples(), Problems(skip_bad=True), partial(Budget, max_line_bytes), lambda _: None
    )
    # The nodes may have more memory than this machine, and an undivided series is never wrong.
    with contextlib.closing(records), contextlib.suppress(OutOfMemory):
        for first, _, _ in records:
            return all(("t",) in steps.leaves for steps in first.policies.values())
    return False


def _check_nesting(plan: TypePlan) -> None:
    for policy_id, types in plan.types.items():
        if clash := find_clash(types):
            raise ConversionError(
                f"{show_path(clash)} of policy {policy_id!r} is nested in one way in some steps and in another way in "
                "others, so they cannot share columns. Convert the files of each env apart."
            )


def _notices(problems: Problems, plan: TypePlan, results: list[TaskResult]) -> list[str]:
    """What the user should know of a conversion that succeeded."""
    notices = []
    if cut := problems.cut_short:
        listed = "; ".join(cut[:3]) + (f"; and {len(cut) - 3} more" if len(cut) > 3 else "")
        notices.append(f"Skipped {count(len(cut), 'last line')} cut short, as when a writer crashes: {listed}.")
    if problems.lines or problems.files:
        counts = {"bad line": problems.lines, "damaged file": problems.files}
        skipped = " and ".join(count(number, noun) for noun, number in counts.items() if number)
        notices.append(f"Skipped {skipped}, starting with {'; '.join(problems.examples)}.")
    notices += episode_notices(sum((result.cutter.counts for result in results), Counter[str]()))
    notices += no_episodes_notices(sum(result.unmarked_steps for result in results))
    if echoes := sum(result.echoes for result in results):
        notices.append(
            f"The source repeats {count(echoes, 'step')} of agents that had finished, as RLlib does while their "
            "episode goes on. Every copy was kept, and summary() lists each as a trajectory."
        )
    if repeats := sum(result.repeats for result in results):
        notices.append(
            f"The source starts an episode that it already holds {count(repeats, 'time')}, as RLlib's recorder does "
            "unless output_max_rows_per_file is set. Every copy was kept."
        )
    if names := plan.tuples.in_doubt():
        options = " ".join(f"--tuple {name}" for name in names)
        notices.append(
            f"In every line, {' and '.join(names)} could be a row for each step or a column for each part of a Tuple "
            f"space. Rows were assumed. For a Tuple, convert again with {options} (tuples=...)."
        )
    for policy_id, types in plan.types.items():
        uneven = [path for path, leaf_type in types.items() if leaf_type.kind in _UNEVEN_KINDS]
        if odd := [show_path(path) for path in uneven if path[0] in _EVEN_COLUMNS]:
            notices.append(
                f"The steps of policy {policy_id!r} differ in the shape or type of {', '.join(odd)}. Every value "
                "was kept, but if the files come from different envs, convert them apart."
            )
    return notices
