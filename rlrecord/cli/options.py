"""The arguments and options that commands share. Use each as a parameter's annotation."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from typer import Argument, Option

from rlrecord.cli import console
from rlrecord.common.credentials import is_secret_option
from rlrecord.errors import ConfigError

if TYPE_CHECKING:
    from rlrecord.dataset.dataset import Dataset

#: The first parameter of a command under `reads_dataset`. The class itself would be slow to import.
DatasetArgument: TypeAlias = "Dataset"
PathsArgument = Annotated[list[str], Argument(metavar="PATH", help="Folders, files, globs or URLs of recordings.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
SkipDamaged = Annotated[bool, Option("--skip-damaged", help="Leave out what fails its checksum, with a warning.")]
StorageOptions = Annotated[
    list[str] | None, Option("--storage-option", metavar="KEY=VALUE", help="For a URL's file system. Can be repeated.")
]
ColumnsOption = Annotated[
    list[str] | None,
    Option("--column", "-c", metavar="NAME", help="Only this column, or key of an info. Can be repeated."),
]


def _filter_option(name: str, metavar: str, text: str) -> Any:
    return Option(name, metavar=metavar, help=text, rich_help_panel="Filters (each can be repeated)")


PolicyFilter = Annotated[list[str] | None, _filter_option("--policy", "ID", "Only this policy.")]
AgentFilter = Annotated[list[str] | None, _filter_option("--agent", "ID", "Only this agent.")]
PhaseFilter = Annotated[list[str] | None, _filter_option("--phase", "train|eval", "Only this phase.")]
IterationFilter = Annotated[
    list[str] | None, _filter_option("--iteration", "N", "Only this iteration: 3, 3..7, or -1 for the newest.")
]
RunFilter = Annotated[
    list[str] | None, _filter_option("--run", "ID", "Only this run: an id that info lists, or -1 for the newest.")
]


def parse_storage_options(options: list[str] | None) -> dict[str, Any] | None:
    """`true`, `false`, `null`, numbers and objects are read as JSON, but a credential of digits stays text."""
    parsed = {}
    for number, option in enumerate(options or [], 1):
        key, equals, value = option.partition("=")
        if not key or not equals:
            # The option itself may be a secret, so it is not repeated.
            raise ConfigError(f"--storage-option number {number} is not of the form KEY=VALUE, such as anon=true.")
        # Switches such as `look_for_keys` have names like a credential's.
        is_text = (is_secret_option(key) or "user" in key) and not re.match(r"[{\[]|(true|false|null)$", value)
        try:
            parsed[key] = value if is_text else json.loads(value)
        except ValueError:
            parsed[key] = value
    return parsed or None


def open_dataset(
    paths: PathsArgument,
    policy: PolicyFilter = None,
    agent: AgentFilter = None,
    phase: PhaseFilter = None,
    iteration: IterationFilter = None,
    run: RunFilter = None,
    storage_option: StorageOptions = None,
    skip_damaged: SkipDamaged = False,
) -> DatasetArgument:
    """The filtered dataset. These parameters are those that `reads_dataset` gives to a command."""
    from rlrecord.dataset.dataset import open

    iterations = [number for text in iteration for number in _iterations(text)] if iteration else None
    runs = [int(text) if re.fullmatch(r"-[1-9]\d{0,17}", text) else text for text in run] if run else None
    data = open(paths, storage_options=parse_storage_options(storage_option), skip_damaged=skip_damaged)
    return data.filter(
        run=runs, policy_id=policy or None, agent_id=agent or None, phase=phase or None, iteration=iterations
    )


def reads_dataset(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the parameters of `open_dataset` in place of its first, which gets the dataset.

    If the command has one of those parameters too, it gets that value as well.
    """

    @functools.wraps(command)
    def run(open_data: Callable[[], DatasetArgument], **arguments: Any) -> None:
        from rlrecord.dataset.progress import watched_by

        data = open_data()
        with watched_by(console.watch_chunks):
            command(data, **arguments)

    return opens_dataset(run)


def opens_dataset(command: Callable[..., None]) -> Callable[..., None]:
    """As `reads_dataset`, but the first parameter gets a function that opens the dataset as it is then."""
    paths, *shared = inspect.signature(open_dataset).parameters.values()
    declared = list(inspect.signature(command).parameters.values())[1:]
    particular = [parameter for parameter in declared if parameter not in (paths, *shared)]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        options = {parameter.name: arguments[parameter.name] for parameter in (paths, *shared)}
        open_data = functools.partial(open_dataset, **options)
        command(open_data, **{parameter.name: arguments[parameter.name] for parameter in declared})

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (paths, *particular, *shared)]
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _iterations(text: str) -> range:
    """The iterations that `3`, `3..7` or `-1` stand for."""
    match = re.fullmatch(r"(-?\d{1,18})(?:\.\.(-?\d{1,7}))?", text)
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
    if first > last or first < 0 <= last or last - first > 10**7:
        raise ConfigError(f"--iteration is {text!r}; expected a number such as 3, a range such as 3..7, or -1.")
    return range(first, last + 1)
