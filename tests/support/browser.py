"""A real browser for the viewer's tests: Playwright driving the system's Chromium.

`CHROMIUM` names the program, if it is not `chromium` on the path. Without one the tests are skipped, unless
`REQUIRE_CHROMIUM` is set, as it is in CI.

A test module imports the two fixtures, as in `from tests.support.browser import browser, page  # noqa: F401`.
"""

import os
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

LOOPBACK = ("127.0.0.1", "localhost")
# Chromium would otherwise look for updates and the like. It can resolve no name but loopback's.
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, " + ", ".join(f"EXCLUDE {host}" for host in LOOPBACK),
]


@contextmanager
def chromium():
    """A running, headless Chromium."""
    name = os.environ.get("CHROMIUM", "chromium")
    program = shutil.which(name)
    if program is None:
        give_up = pytest.fail if os.environ.get("REQUIRE_CHROMIUM") else pytest.skip
        give_up(f"There is no program {name!r}. Run `make chromium`, or set CHROMIUM to a Chromium or a Chrome.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE_FLAGS)


@contextmanager
def watched_page(browser, **context_options):
    """A fresh page, which fails on leaving if it logged an error or asked another host for anything.

    `page.errors` has what it logged, so a test that expects an error can clear it. `page.urls` has all that it asked
    for. The options are those of Playwright's `new_context`, such as `viewport` and `color_scheme`.
    """
    with browser.new_context(**{"viewport": {"width": 1366, "height": 800}, **context_options}) as context:
        page = context.new_page()
        page.errors, page.urls = [], []
        page.on("console", lambda message: page.errors.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: page.errors.append(error.stack or error.message))
        page.on("dialog", lambda dialog: (page.errors.append(f"A dialog opened: {dialog.message}"), dialog.dismiss()))
        page.on("request", lambda request: page.urls.append(request.url))
        try:
            yield page
        finally:
            print(*page.errors, sep="\n")  # They explain a test that has failed in another way.
        assert not page.errors
        remote = [url for url in page.urls if url.startswith(("http", "ws")) and urlsplit(url).hostname not in LOOPBACK]
        assert not remote


# Playwright keeps an event loop running in this thread, which would break other modules' `asyncio.run`.
@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    with watched_page(browser) as fresh:
        yield fresh
