"""The viewer's page as one text: its styles, its scripts, and the answers that it would have asked a server for."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping

import orjson

from rlrecord.errors import QueryError
from rlrecord.viewer.routes import Answer, Routes
from rlrecord.viewer.server import PAGE_FOLDER


def embedded(answer: Answer) -> bytes:
    """An answer as JSON that may stand inside a `<script>`. A failure is raised, as nobody could ask again later."""
    if answer.status != 200:
        raise QueryError(orjson.loads(answer.body)["error"])
    if answer.media_type == "application/json":
        return _for_script(answer.body)
    return orjson.dumps(_data_url(answer.media_type, answer.body))


def address_of(routes: Routes, row: int) -> str:
    """The page's address for a row of the summary."""
    return f"#episode={routes.catalogue.keys[row]}&agent={routes.catalogue.lane[row]}"


def page_with(answers: Mapping[str, bytes], start: str, *, player_only: bool = False) -> bytes:
    """The whole HTML file. It may load nothing from anywhere.

    Args:
        answers: What `embedded` made of each URL's answer.
        start: The address that it opens at.
    """
    # A module in a `data:` URL has no folder to find its neighbours in, so the import map names them instead.
    modules = {
        f"page/{path.name}": _data_url("text/javascript", path.read_bytes().replace(b' from "./', b' from "page/'))
        for path in sorted(PAGE_FOLDER.glob("*.js"))
    }
    import_map, entry = orjson.dumps({"imports": modules}), b'import "page/main.js";'
    table = {url: orjson.Fragment(answer) for url, answer in answers.items()}
    content = orjson.dumps({"answers": table, "start": start, "player_only": player_only})
    policy = f"default-src 'none'; script-src data: {_hashes([import_map, entry])}; style-src data:; img-src data:"
    html = re.sub(
        rb'(?<=href=")\w+\.css(?=")',
        lambda name: _data_url("text/css", (PAGE_FOLDER / name[0].decode()).read_bytes()).encode(),
        (PAGE_FOLDER / "index.html").read_bytes(),
    )
    html = html.replace(b"<title>", f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n<title>'.encode())
    before, after = html.split(b'<script type="module" src="main.js"></script>')
    scripts = [
        b'<script type="importmap">%s</script>\n<script type="module">%s</script>' % (import_map, entry),
        b'<script type="application/json" id="embedded">%s</script>' % content,
    ]
    return b"\n".join([before, *scripts, after])


def bytes_in_page(url: str, answer: bytes) -> int:
    """How much an embedded answer adds to a page, with its quotes, colon and comma."""
    return len(url) + len(answer) + 4


def _for_script(json: bytes) -> bytes:
    """JSON has `<` only inside its strings. Spelled like this, a dataset's `</script>` cannot end the element."""
    return json.replace(b"<", b"\\u003c")


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _hashes(scripts: Iterable[bytes]) -> str:
    return " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}'" for script in scripts)
