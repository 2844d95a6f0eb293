"""The page's files and the dataset's answers over HTTP, and nothing else."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import re
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from zlib_ng import zlib_ng

from rlrecord.errors import ConfigError
from rlrecord.viewer.routes import Answer, Routes, failure

PAGE_FOLDER = Path(__file__).parent / "page"
LOOPBACK = "127.0.0.1"
#: Without a port, the first free one of these is taken, so that a link or a tunnel still works the next time.
USUAL_PORTS = range(8470, 8490)

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data: blob:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    # Other sites cannot embed a frame either.
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::\d+)?")
#: Answers of more bytes are compressed, since a tunnel may be slow.
_LEAST_COMPRESSED = 2**15
_GZIP_FORMAT = 16 + zlib_ng.MAX_WBITS
_SHUTDOWN_SECONDS = 1

_log = logging.getLogger(__name__)


def application(routes: Routes, host: str = LOOPBACK) -> Starlette:
    """`host` is what the server listens on."""
    files = {path.name: path for path in PAGE_FOLDER.glob("*") if path.suffix in _MEDIA_TYPES}

    # Few threads, since the allocator keeps memory for each. Catching up with a run must not hold up a frame.
    for_dataset, for_episodes = ThreadPoolExecutor(1, "rlrecord-dataset"), ThreadPoolExecutor(2, "rlrecord-episode")

    async def respond(request: Request) -> Response:
        url = request.path_params["url"] or "index.html"
        if not is_own_host(request.headers.get("host", ""), host):
            return _response(failure(403, "This viewer answers only to its own address. Open the one that it printed."))
        if url in files:
            return _response(Answer(200, _MEDIA_TYPES[files[url].suffix], files[url].read_bytes()))
        threads = for_episodes if url.startswith("api/episode/") else for_dataset
        takes_gzip = "gzip" in request.headers.get("accept-encoding", "")
        return await asyncio.wrap_future(threads.submit(lambda: _response(_answer(routes, url), takes_gzip)))

    return Starlette(routes=[Route("/{url:path}", respond)])


def _answer(routes: Routes, url: str) -> Answer:
    try:
        return routes.answer(url)
    except Exception as error:  # Its text might have a driver's credentials, so only the terminal gets that.
        _log.exception("Cannot answer %r", url)
        return failure(500, f"Unexpected {type(error).__name__}. The terminal that runs the viewer shows where.")


def _response(answer: Answer, takes_gzip: bool = False) -> Response:
    status, media_type, body = answer
    if takes_gzip and media_type != "image/png" and len(body) > _LEAST_COMPRESSED:
        return Response(
            zlib_ng.compress(body, 1, _GZIP_FORMAT), status, _HEADERS | {"Content-Encoding": "gzip"}, media_type
        )
    return Response(body, status, _HEADERS, media_type)


def is_own_host(header: str, host: str) -> bool:
    """Whether a `Host` header names this server, and not a site whose name was made to resolve to it.

    The port may be any, as a tunnel's is.
    """
    if not (match := _HOST.fullmatch(header.lower())):
        return False
    name = match[1] or match[2]
    if name == host.lower() or is_loopback(name):
        return True
    return not is_loopback(host) and (_address(name) is not None or name == socket.gethostname().lower())


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


def listen(host: str, port: int | None) -> socket.socket:
    """A socket that takes connections from now on. Port 0 is any free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for number in (*USUAL_PORTS, 0) if port is None else (port,):
        try:
            listener = socket.create_server((host, number), family=family)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise ConfigError(
                    f"Cannot listen on {host}, port {number}: {error.strerror}. Check --host and --port."
                ) from error
        else:
            # Connections inherit this. Without it, each answer's body waits 40 ms for its headers to be acknowledged.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return listener
    raise ConfigError(f"Port {port} of {host} is in use. Choose another with --port, or leave that out for a free one.")


def address_of(listener: socket.socket) -> str:
    """The URL of the page on this machine."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/"


@contextlib.contextmanager
def serving(routes: Routes, host: str = LOOPBACK, port: int | None = 0) -> Iterator[str]:
    """Serve on another thread within this block, which gets the page's address."""
    config = uvicorn.Config(
        application(routes, host),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    with listen(host, port) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), name="rlrecord-viewer", daemon=True)
        address = address_of(listener)
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
