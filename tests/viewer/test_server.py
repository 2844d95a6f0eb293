"""The server and the command, over real connections on loopback."""

import gzip
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import zipfile
from urllib.parse import urlsplit

import pytest

import rlrecord
from rlrecord.viewer.code import opening_code
from rlrecord.viewer.routes import Routes
from rlrecord.viewer.server import PAGE_FOLDER, is_own_host, serving
from tests.support.cli import run_cli
from tests.support.viewing import episode_steps, viewer_of
from tools.local_ray import REPOSITORY


def fetch(address, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=60)
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    response.body = response.read()
    connection.close()
    return response


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    viewer_of(folder := tmp_path_factory.mktemp("run"), episode_steps(3))
    return folder


@pytest.fixture(scope="module")
def address(path):
    with serving(Routes(rlrecord.open(path))) as url:
        yield url


def test_the_pages_files_are_served_under_a_strict_policy(address):
    assert fetch(address, "/").body == (PAGE_FOLDER / "index.html").read_bytes()
    for file in PAGE_FOLDER.iterdir():
        response = fetch(address, f"/{file.name}")
        policy = response.headers["Content-Security-Policy"]
        assert response.body == file.read_bytes() and "default-src 'none'" in policy and "unsafe" not in policy


def test_a_large_answer_is_compressed(tmp_path):
    routes = viewer_of(tmp_path, {"eps_id": list(range(2000)), "t": [0] * 2000}).routes
    with serving(routes) as address:
        response = fetch(address, "/api/overview", **{"Accept-Encoding": "gzip"})
    assert response.headers["Content-Encoding"] == "gzip" and gzip.decompress(response.body) == routes.overview().body


def test_nothing_else_is_served_and_nothing_is_written(address, path):
    (file,) = path.glob("*/*.parquet")
    for url in (
        "/../server.py",
        "/%2e%2e/server.py",
        "/page/main.js",
        f"/{file}",
        "/api/../main.js",
        "/api/episode/..",
    ):
        assert fetch(address, url).status == 404
    assert {fetch(address, "/api/overview", method).status for method in ("POST", "PUT", "DELETE")} == {405}


def test_a_foreign_host_is_refused_but_not_a_tunnel(address):
    for host, status in {
        "localhost:9999": 200,
        "[::1]:1": 200,
        "example.org": 403,
        "localhost.example.org": 403,
        "": 403,
    }.items():
        assert [fetch(address, url, Host=host).status for url in ("/", "/api/overview")] == [status] * 2


@pytest.mark.parametrize(
    ("header", "host", "is_own"),
    [
        ("10.1.2.3:8470", "127.0.0.1", False),
        ("10.1.2.3:8470", "0.0.0.0", True),
        ("example.org", "0.0.0.0", False),
        ("Trainer.lan:80", "trainer.lan", True),
        ("127.0.0.1.example.org", "127.0.0.1", False),
    ],
)
def test_which_hosts_are_the_servers_own(header, host, is_own):
    assert is_own_host(header, host) == is_own


def test_copied_code_has_no_credentials():
    code = opening_code(["memory://me:hunter22@bucket/run?token=0123456789"], {"secret": "swordfish"}, True)
    assert code == "rlrecord.open('memory://bucket/run', storage_options={'secret': ...}, skip_damaged=True)"


def test_the_command_prints_its_address_opens_a_browser_and_ends_on_ctrl_c(path, tmp_path):
    browser = tmp_path / "browser"
    browser.write_text('#!/bin/sh\necho "opened $1"\n')
    browser.chmod(0o755)
    program = (
        "import atexit, sys; from rlrecord.cli.main import main\n"
        "atexit.register(lambda: print(sorted({'ray', 'torch'} & set(sys.modules)))); main()"
    )
    command = [sys.executable, "-c", program, "view", path, "--port", "0", "--phase", "train"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background job would hand down that SIGINT is ignored.
    heeding = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, env=os.environ | {"BROWSER": str(browser)}, **pipes, **heeding) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:") and process.stdout.readline() == f"opened {address}\n"
            overview = json.loads(fetch(address, "/api/overview").body)
            assert overview["code"] == f"import rlrecord\n\ndata = rlrecord.open({str(path)!r}).filter(phase='train')"
            assert fetch(address, f"/api/episode/{overview['table']['episode'][0]}").status == 200
            process.send_signal(signal.SIGINT)
            assert (*process.communicate(timeout=60), process.returncode) == ("[]\n", "", 0)
        finally:
            process.kill()


def test_what_keeps_the_command_from_starting_gets_one_line(path, tmp_path):
    def error_of(*arguments):
        result = run_cli("view", "--no-browser", *arguments)
        assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
        return result.stderr

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in error_of(path, "--port", taken.getsockname()[1])
    assert "holds no recording" in error_of(tmp_path)
    viewer_of(tmp_path, episode_steps(3))
    os.truncate(next(tmp_path.glob("*/*.parquet")), 100)
    assert "is damaged" in error_of(tmp_path)


def test_the_wheel_has_the_pages_files(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        assert {f"rlrecord/viewer/page/{file.name}" for file in PAGE_FOLDER.iterdir()} <= set(archive.namelist())
