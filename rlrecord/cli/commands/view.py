"""The command `view`."""

import contextlib
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from rlrecord.cli import console
from rlrecord.cli.options import (
    DatasetArgument,
    PathsArgument,
    SkipDamaged,
    StorageOptions,
    opens_dataset,
    parse_storage_options,
)
from rlrecord.errors import ConfigError


@opens_dataset
def run_view(
    open_data: Callable[[], DatasetArgument],
    paths: PathsArgument,
    port: Annotated[
        int | None, Option(min=0, max=65535, metavar="N", help="By default the first free one from 8470 on.")
    ] = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Listen on this address. Whoever can reach it can read the dataset.")
    ] = "127.0.0.1",
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the address.")] = False,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="Write a page.html or an episode.gif, and exit.")
    ] = None,
    episode: Annotated[
        list[str] | None,
        Option(
            "--episode",
            "-e",
            metavar="WHICH",
            help="For --output: best, median, worst, best-rendered, all, an eps_id, or the key in an episode's "
            "address. Can be repeated. By default a few notable ones, which the command names.",
        ),
    ] = None,
    max_mib: Annotated[int, Option(min=1, metavar="N", help="For --output: refuse to write a larger file.")] = 25,
    storage_option: StorageOptions = None,
    skip_damaged: SkipDamaged = False,
) -> None:
    """Watch episodes in a browser: returns over iterations, a table of episodes, and each step's frames and actions."""
    options = parse_storage_options(storage_option)
    if output is not None:
        _write_file(open_data, output, options, episode or [], max_mib * 2**20)
        return
    if episode:
        raise ConfigError("--episode chooses what --output writes. Leave it out, and choose in the page's table.")
    # Before pyarrow is imported. Its own allocator keeps what each thread frees, which adds up as a run is followed.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    from rlrecord.viewer import server
    from rlrecord.viewer.code import opening_code
    from rlrecord.viewer.following import Reopener
    from rlrecord.viewer.routes import Routes

    reopen = Reopener(open_data, paths, options) if skip_damaged else open_data
    reopen()  # What is wrong with the paths, the filters or a footer ends the command here.
    routes = Routes(reopen, opening_code(paths, options, skip_damaged))
    with contextlib.suppress(KeyboardInterrupt), server.serving(routes, host, port) as address:
        console.say(address)
        sys.stdout.flush()
        if not server.is_loopback(host):
            console.complain("warning", f"Whoever can reach this machine at {host} can read the dataset.")
        if not no_browser:
            # With a browser in $BROWSER, `open` returns only when that is closed.
            threading.Thread(target=_open_browser, args=(address,), daemon=True).start()
        routes.overview()  # While the browser starts. Damage in the rows that it reads ends the command too.
        importlib.import_module("rlrecord.viewer.episode")  # So that the first click does not wait for it.
        while True:
            time.sleep(3600)


def _write_file(
    open_data: Callable[[], DatasetArgument],
    output: str,
    options: Mapping[str, Any] | None,
    names: list[str],
    max_bytes: int,
) -> None:
    from rlrecord.interchange.new_files import new_file, reporting_write_errors
    from rlrecord.storage.files.location import Location
    from rlrecord.viewer.routes import Routes
    from rlrecord.viewer.sharing.files import write_gif, write_page

    target, routes = Location.parse(output, options), Routes(open_data)
    if not (write := {".html": write_page, ".gif": write_gif}.get(Path(target.name).suffix.lower())):
        raise ConfigError(f"The name {target.name!r} ends in neither .html nor .gif. Choose one of the two.")
    for note in routes.catalogue.notes:
        console.complain("warning", note)
    with new_file(target, overwrite=True) as path, reporting_write_errors(target), path.open("wb") as file:
        content = write(routes, names, file, max_bytes)
    console.say(f"Wrote {output if target.is_local else target}: {content}")


def _open_browser(address: str) -> None:
    import webbrowser

    # Without a display, as over SSH, `webbrowser` would start one that takes over the terminal.
    has_display = sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    if not (has_display and webbrowser.open(address)):
        console.complain("warning", "No browser was opened. Open the address yourself, through ssh -L if need be.")
