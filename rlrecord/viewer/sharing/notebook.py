"""A trajectory's player as a notebook cell's output."""

import html
import re

from rlrecord.common.text import show_bytes
from rlrecord.dataset.dataset import Dataset
from rlrecord.dataset.trajectories.trajectory import ScanLink
from rlrecord.errors import RLRecordError
from rlrecord.viewer.routes import Routes
from rlrecord.viewer.sharing.embedding import address_of, bytes_in_page, embedded, page_with

#: The notebook's file keeps each output, and Jupyter's server holds back one that is much larger.
MAX_BYTES = 8 * 2**20
# With no `allow-same-origin`, the page's scripts cannot reach the notebook.
_FRAME = (
    '<iframe sandbox="allow-scripts" title="The player of an episode" srcdoc="{page}" '
    'style="width:100%;height:640px;border:1px solid rgba(128,128,128,.3);resize:vertical"></iframe>'
)
# The classes keep notebooks from reading a user's `$` as TeX.
_TEXT = '<pre class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap;line-height:18px">{text}</pre>'


def player_html(link: ScanLink, caption: str) -> str:
    """The caption, and the trajectory's episode with its own agent chosen. What is left out is said."""
    try:
        page, remark = _page(Routes(Dataset(link.scan)), link.position)
    except RLRecordError as error:  # Such as for files that were deleted since the trajectory was read.
        page, remark = None, f"It cannot be played: {error}"
    text = _TEXT.format(text=html.escape(f"{caption}\n{remark}".strip()))
    # In an attribute only these two have a meaning. `html.escape` would also enlarge each `<` and `'`.
    return text + (_FRAME.format(page=page.replace("&", "&amp;").replace('"', "&quot;")) if page else "")


def _page(routes: Routes, row: int) -> tuple[str | None, str]:
    """The page with as many frames as fit, and what to say of those that do not."""
    urls, start = list(routes.urls_of(routes.catalogue.keys[row])), address_of(routes, row)
    frames = sorted((url for url in urls if url.endswith(".png")), key=_frame_number)
    answers: dict[str, bytes] = {}
    size, remark = len(page_with(answers, start)), ""
    for url in [*(url for url in urls if not url.endswith(".png")), *frames]:
        answer = embedded(routes.answer(url))
        if (size := size + bytes_in_page(url, answer)) > MAX_BYTES:
            limit = f"the {show_bytes(MAX_BYTES)} of a notebook's cell. `rlrecord view` plays all of it."
            if not url.endswith(".png"):
                return None, f"Its steps do not fit in {limit}"
            remark = f"Only its first {_frame_number(url):,} frames fit in {limit}"
            break
        answers[url] = answer
    return page_with(answers, start, player_only=True).decode(), remark


def _frame_number(url: str) -> int:
    return int(re.split(r"[/.]", url)[-2])
