"""Moto's S3 server on loopback, with a log of its requests and faults to order.

    from tests.support.s3 import s3, s3_server  # noqa: F401

    def test_it(s3):
        rlrecord.Writer(f"{s3.url}/run", storage_options=s3.storage_options)

Every client is made from `storage_options`, or in a subprocess from `environment`. Without them a
client would look for the real service and for the machine's own credentials.
"""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import pytest

KEY = "dummy-key-id"
SECRET = "dummy-secret-value"


class Request(NamedTuple):
    method: str
    path: str
    query: str
    #: The size of the response's body.
    sent: int = 0


@dataclass
class Fault:
    matches: Callable[[Request], bool]
    status: str
    code: str
    message: str
    times: float
    #: Carry the request out first, as when only the reply is lost.
    after: bool
    hits: int = 0


class Server:
    """A WSGI application in front of moto's."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app

        self._moto = create_backend_app("s3")
        self._lock = threading.Lock()
        self._in_flight = 0
        self.endpoint = None
        self.reset()

    def reset(self):
        self.requests = []
        self.faults = []
        self.latency_s = 0
        self.most_in_flight = 0

    def __call__(self, environ, start_response):
        request = Request(environ["REQUEST_METHOD"], environ["PATH_INFO"], environ["QUERY_STRING"])
        with self._lock:
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)
        time.sleep(self.latency_s)
        with self._lock:  # Moto's objects are not safe to share between threads.
            self._in_flight -= 1
            body = self._answer(request, environ, start_response)
            self.requests.append(request._replace(sent=len(body)))
        return [body]

    def _answer(self, request, environ, start_response):
        fault = next((fault for fault in self.faults if fault.hits < fault.times and fault.matches(request)), None)
        if fault is None:
            return b"".join(self._moto(environ, start_response))
        fault.hits += 1
        if fault.after:
            b"".join(self._moto(environ, lambda *_: None))
        else:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        body = f"<Error><Code>{fault.code}</Code><Message>{fault.message}</Message></Error>".encode()
        start_response(fault.status, [("Content-Type", "application/xml"), ("Content-Length", str(len(body)))])
        return b"" if request.method == "HEAD" else body


class Bucket:
    """An empty bucket.

    Attributes:
        url: `s3://<name>`.
        environment: Gives a subprocess, such as the command line, the same options through fsspec's configuration.
    """

    def __init__(self, server):
        import s3fs

        self.server = server
        self.name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.name}"
        self.storage_options = {
            "key": KEY,
            "secret": SECRET,
            "endpoint_url": server.endpoint,
            "client_kwargs": {"region_name": "us-east-1"},
            # No proxy, and no retries by the driver, so that a test sees each fault that it orders.
            "config_kwargs": {"proxies": {}, "retries": {"total_max_attempts": 1}},
        }
        self.environment = {"FSSPEC_S3": json.dumps(self.storage_options)}
        self.fs = s3fs.S3FileSystem(**self.storage_options)
        self.fs.call_s3("create_bucket", Bucket=self.name)

    def files(self):
        self.fs.invalidate_cache()
        return sorted(path.removeprefix(f"{self.name}/") for path in self.fs.find(self.name))

    keys = files

    def fail(self, method, part="", *, times=float("inf"), denied=False, after=False, message="Ordered by the test"):
        """Fail requests whose path has `part` in it, with a server error or as forbidden."""
        status, code = ("403 Forbidden", "AccessDenied") if denied else ("500 Internal Server Error", "InternalError")
        fault = Fault(lambda got: got.method == method and part in got.path, status, code, message, times, after)
        self.server.faults.append(fault)
        return fault

    def heal(self):
        self.server.faults.clear()


@contextlib.contextmanager
def local_s3():
    from werkzeug.serving import WSGIRequestHandler, make_server

    class Quiet(WSGIRequestHandler):
        def log(self, *_):
            pass

    server = Server()
    http = make_server("127.0.0.1", 0, server, threaded=True, request_handler=Quiet)
    server.endpoint = f"http://127.0.0.1:{http.server_port}"
    thread = threading.Thread(target=http.serve_forever, args=(0.05,), daemon=True)
    thread.start()
    try:
        yield server
    finally:
        http.shutdown()
        thread.join()
        http.server_close()


@pytest.fixture(scope="session")
def s3_server():
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    with local_s3() as server:
        yield server


@pytest.fixture
def s3(s3_server):
    bucket = Bucket(s3_server)
    s3_server.reset()
    yield bucket
    s3_server.reset()
