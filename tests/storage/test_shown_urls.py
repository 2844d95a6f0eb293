"""A location shows as a URL that leads to the same place, without credentials."""

import ftplib
import pickle

import pytest
from fsspec.implementations.ftp import FTPFileSystem

from rlrecord.storage.files import location
from rlrecord.storage.files.location import Location

ACCOUNT = "account.dfs.core.windows.net"


@pytest.fixture(autouse=True)
def ftp_does_not_connect(monkeypatch):
    monkeypatch.setattr(FTPFileSystem, "_connect", lambda self: setattr(self, "ftp", ftplib.FTP()))
    monkeypatch.setattr(FTPFileSystem, "cachable", False)


def parse(url):
    if not url.startswith(("abfs", "az")):
        return Location.parse(url)
    pytest.importorskip("adlfs")
    # The driver makes no request until a file is asked for.
    account = "AccountName=account;AccountKey=ZHVtbXk=;BlobEndpoint=http://127.0.0.1/account"
    return Location.parse(url, {"connection_string": account})


@pytest.mark.parametrize(
    ("start", "as_released"),
    [
        (f"abfs://container@{ACCOUNT}", "abfs://container/runs/ppo"),
        (f"abfs://{ACCOUNT}/container", "abfs://container/runs/ppo"),
        ("az://container", "az://container/runs/ppo"),
        ("ftp://127.0.0.1:2121", "ftp://runs/ppo"),
        ("ftp://me@127.0.0.1", "ftp://runs/ppo"),
        ("memory://bucket", "memory://bucket/runs/ppo"),
    ],
)
def test_a_url_keeps_its_account_and_host(monkeypatch, start, as_released):
    run = parse(f"{start}/runs/ppo/")
    copies = [run, pickle.loads(pickle.dumps(run)), Location.from_plain(run.to_plain())]
    assert list(map(str, copies)) == [f"{start}/runs/ppo"] * 3
    for other, url in [(run / "policy=a", f"{start}/runs/ppo/policy=a"), (run.parent.parent, start)]:
        assert str(other) == url
        assert parse(url).path == other.path
    assert str(parse(start) / "runs") == f"{start}/runs"
    # The released version named spools by this spelling.
    monkeypatch.setattr(location, "spool_of", lambda fs, url: url)
    assert run.journal_folder() == as_released


def test_another_container_is_not_shown_as_the_one_that_was_given():
    assert str(parse(f"abfs://logs@{ACCOUNT}/run").at("logs2/run")) == "abfs://logs2/run"


@pytest.mark.parametrize("login", ["me:hunter2", "me:hunter 2", "me@example.org:hunter2", "me:hun@ter2"])
def test_the_host_is_shown_without_a_password(login):
    assert str(parse(f"ftp://{login}@127.0.0.1:2121/run")) == "ftp://127.0.0.1:2121/run"


def test_a_password_that_is_a_number_is_scrubbed():
    place = Location.parse("memory://run", {"pass": 1234, "auth_timeout": 5000, "gss_auth": True})
    assert place.scrub("1234 is wrong, 5000, True") == "*** is wrong, 5000, True"
