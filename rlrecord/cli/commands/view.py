"""The command `view`."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Annotated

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
    storage_option: StorageOptions = None,
    skip_damaged: SkipDamaged = False,
) -> None:
    """Watch episodes in a browser: returns over iterations, a table of episodes, and each step's frames and actions."""
    options = parse_storage_options(storage_option)
    if output is not None:
        from rlrecord.storage.files.location import Location
        from rlrecord.viewer.sharing.files import share

        share(open_data(), Location.parse(output, options), episodes=None)
        return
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
        while True:
            time.sleep(3600)


def _open_browser(address: str) -> None:
    import webbrowser

    # Without a display, as over SSH, `webbrowser` would start one that takes over the terminal.
    has_display = sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    if not (has_display and webbrowser.open(address)):
        console.complain("warning", "No browser was opened. Open the address yourself, through ssh -L if need be.")
