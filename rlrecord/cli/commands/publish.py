"""The command that completes a `convert` or `compact` whose last step failed."""

from typing import Annotated

from typer import Argument, Option

from rlrecord.cli import console
from rlrecord.cli.options import StorageOptions, parse_storage_options


def run_publish(
    draft: Annotated[str, Argument(metavar="DRAFT", help="The hidden folder that the job's error named.")],
    destination: Annotated[
        str, Argument(metavar="DEST", help="The job's destination, or a new one on the same file system.")
    ],
    finished: Annotated[
        str | None, Option(metavar="FOLDERS", help="The draft's finished folders. Give it only as the error did.")
    ] = None,
    storage_option: StorageOptions = None,
) -> None:
    """Move into place the files that a convert or compact finished but could not publish."""
    from rlrecord.building.publishing import publish_kept
    from rlrecord.storage.files.location import Location

    options = parse_storage_options(storage_option)
    target = Location.parse(destination, options)
    publish_kept(Location.parse(draft, options), target, finished.split(",") if finished else ())
    console.say(f"Published {target}.")
