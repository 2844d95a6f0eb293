"""One URL on two servers is two datasets, whatever chooses the server."""

import hashlib
import shutil

import fsspec
import pytest

import rlrecord
from rlrecord.storage.files.location import Location
from tests.support.clouds import azurite, gcs_emulator, local_gcs  # noqa: F401
from tests.support.numbered import dead_journal, let_die, numbers_by_source, numbers_in, write_numbered
from tests.support.s3 import local_s3


@pytest.fixture(autouse=True)
def spool(tmp_path, monkeypatch):
    monkeypatch.setenv("RLRECORD_SPOOL", str(tmp_path / "spool"))
    return tmp_path / "spool"


@pytest.fixture
def profiles(tmp_path, monkeypatch, s3):
    """The options for a profile with the server of `s3`, and for one with a second address."""
    with local_s3() as second:
        endpoints = {"first": s3.storage_options["endpoint_url"], "second": second.endpoint}
        keys = "aws_access_key_id = dummy\naws_secret_access_key = dummy\nregion = us-east-1\n"
        config = "".join(f"[profile {name}]\nendpoint_url = {url}\n{keys}" for name, url in endpoints.items())
        (tmp_path / "config").write_text(config)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.delenv(name, raising=False)
        yield [{"profile": name, "skip_instance_cache": True} for name in endpoints]


def assert_kept_apart(url, options, other_options, switch=lambda: None):
    journal = dead_journal(url, range(2), storage_options=options)
    switch()
    rlrecord.Writer(url, storage_options=other_options).close()
    assert (journal.exists(), numbers_in(url, other_options)) == (True, [])
    switch()
    assert numbers_in(url, options) == [0, 1]
    rlrecord.Writer(url, storage_options=options).close()
    assert (journal.exists(), numbers_in(url, options)) == (False, [0, 1])


def test_two_s3_profiles(s3, profiles):
    assert_kept_apart(f"{s3.url}/run", *profiles)


def test_a_profile_and_an_option_for_one_server_share_a_spool(s3, profiles):
    dead_journal(f"{s3.url}/run", range(2), storage_options=profiles[0])
    assert numbers_in(f"{s3.url}/run", s3.storage_options) == [0, 1]


@pytest.mark.slow
def test_two_azure_accounts(azurite):  # noqa: F811
    first = azurite.container("first")
    second = azurite.container("second", first.name)
    assert_kept_apart(f"{first.url}/run", first.storage_options, second.storage_options)
    assert (len(first.files()), second.files()) == (2, [])


@pytest.mark.slow
def test_two_gcs_endpoints_from_the_environment(gcs_emulator, monkeypatch):  # noqa: F811
    options = {"token": "anon", "project": "dummy", "skip_instance_cache": True}
    with local_gcs() as second:
        endpoints = [gcs_emulator, second]

        def switch():
            endpoints.reverse()
            monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoints[0])

        for _ in range(2):
            switch()
            fsspec.filesystem("gs", **options).mkdir("twin")
        assert_kept_apart("gs://twin/run", options, options, switch)


def as_the_first_release_spooled(journal, server, url):
    folder = journal.parent.with_name(hashlib.sha256(f"{server} {url}".encode()).hexdigest()[:24])
    if folder != journal.parent:
        shutil.move(journal.parent, folder)
    return folder / journal.name


def test_an_old_spool_that_named_its_server_is_still_the_spool(s3):
    url, options = f"{s3.url}/run", s3.storage_options
    as_the_first_release_spooled(dead_journal(url, range(2), storage_options=options), options["endpoint_url"], url)
    assert numbers_in(url, options) == [0, 1]
    rlrecord.Writer(url, storage_options=options).close()
    assert len(s3.files()) == 2


def test_an_old_spool_that_did_not_is_uploaded_only_when_asked(s3, profiles, spool, caplog):
    url, options = f"{s3.url}/run", profiles[0]
    journal = as_the_first_release_spooled(dead_journal(url, range(2), storage_options=options), "", url)
    assert journal.parent != Location.parse(url, options).journal_folder()
    rlrecord.Writer(url, storage_options=options).close()
    assert (s3.files(), f"rlrecord recover {url}" in caplog.text) == ([], True)
    with pytest.warns(rlrecord.RLRecordWarning, match="shared among all servers"):
        assert numbers_in(url, options) == [0, 1]
    outcomes = [rlrecord.recover(url, storage_options=options, force=force) for force in (False, True)]
    assert [outcome[1:3] for (outcome,) in outcomes] == [("unsure", 0), ("sealed", 10)]
    assert (numbers_in(url, options), list(spool.iterdir())) == ([0, 1], [])


def test_an_old_spool_whose_writer_has_files_on_this_server(s3, profiles):
    url, options = f"{s3.url}/run", profiles[0]
    writer = rlrecord.Writer(url, storage_options=options)
    write_numbered(writer, [0])
    writer.flush()
    write_numbered(writer, [1])
    journal = writer._sealer.current.path
    let_die(writer)
    as_the_first_release_spooled(journal, "", url)
    rlrecord.Writer(url, storage_options=options).close()
    assert (numbers_in(url, options), len(s3.files())) == ([0, 1], 4)


@pytest.mark.parametrize("path", ["", "/exp", "/exp/*", "/ex?", "/*/trial*", "/**"])
def test_a_folder_of_datasets_has_their_spools(s3, profiles, path):
    options = {"storage_options": s3.storage_options}
    dead_journal(f"{s3.url}/exp/trial0", range(2), **options)
    dead_journal(f"{s3.url}/exp/trial1", range(3), source=1, **options)
    dead_journal(f"{s3.url}/exp/trial2", range(4), source=2, storage_options=profiles[1])
    dead_journal(f"{s3.url}/exp/.hidden", range(5), source=3, **options)
    assert numbers_by_source(s3.url + path, s3.storage_options) == {0: [0, 1], 1: [0, 1, 2]}
    assert sorted(outcome.rows for outcome in rlrecord.recover(s3.url + path, **options)) == [10, 15]
    assert len(s3.files()) == 4
