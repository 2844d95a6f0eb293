"""Opening the viewer's page on a dataset, and reading what it shows."""

import io
from contextlib import contextmanager

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from rlrecord.viewer.server import serving
from tests.support.viewing import Viewer


@contextmanager
def viewing(page, path, **filters):
    """Serves the dataset, following it as it grows, and opens its overview."""
    with serving(Viewer(path, **filters).routes) as url:
        page.goto(url)
        try:
            yield url
        finally:
            page.goto("about:blank")  # Or the page would log that the server has gone.


def open_row(page, index=0):
    page.locator(".row.episode a").nth(index).click()
    expect(page.locator(".transport .step")).not_to_be_empty()


def wait_for_step(page, step):
    expect(page.locator(".transport .step")).to_have_text(f"{step:,}")


def go_to_step(page, step):
    page.get_by_role("slider", name="Step").fill(str(step))
    wait_for_step(page, step)


def table_column(page, name):
    """The texts of the column's cells that are elements now."""
    titles = page.locator(".head .row:first-child > div").evaluate_all("all => all.map(cell => cell.firstChild?.title)")
    return page.locator(f".row.episode > :nth-child({titles.index(name) + 1})").all_text_contents()


def numbers(locator):
    """The exact values of the numbers within, with None where there is none."""
    return [
        float(text) if text else None for text in locator.locator("data").evaluate_all("all => all.map(d => d.value)")
    ]


def track(scope, title):
    return scope.locator(f".track:has(canvas[aria-label='{title} over time'])")


def infos(scope, column):
    """The step's `infos` or `new_infos`, as texts by their keys."""
    keys, values = (scope.locator(f".info-lists .{column} {tag}").all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(keys, values, strict=True))


def screen_pixels(target, **options):
    """A screenshot of a locator or a page."""
    return np.asarray(Image.open(io.BytesIO(target.screenshot(**options))).convert("RGB"))


def assert_shows_frame(canvas, frame):
    """The screen has the frame with each pixel enlarged to a square of exactly its colour."""
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    # The box may begin within a pixel, and is a little off inside an iframe, so the frame is looked for around it.
    margin = 8
    around = {side: max(0, int(box[side]) - margin) for side in "xy"}
    around |= {side: int(box[side]) + 2 * margin for side in ("width", "height")}
    shown = screen_pixels(canvas.page, clip=around)
    scale = round(box["width"]) // frame.shape[1]
    enlarged = frame.repeat(scale, axis=0).repeat(scale, axis=1)
    height, width = enlarged.shape[:2]
    corners = np.ndindex(shown.shape[0] - height + 1, shown.shape[1] - width + 1)
    assert scale > 1
    assert any(np.array_equal(shown[top : top + height, left : left + width], enlarged) for top, left in corners)
