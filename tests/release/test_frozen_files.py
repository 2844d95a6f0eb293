"""Data that a release has written opens, whole, in every later one."""

import shutil

import pytest

import rlrecord
from rlrecord.dataset.dataset import scan_of
from tests.release import frozen
from tests.support.cli import run_cli
from tests.support.footers import validate_footers
from tests.support.same import assert_same


@pytest.fixture(params=[frozen.FOLDER, frozen.SLICED_FOLDER], ids=lambda folder: folder.name)
def version(request):
    return request.param


@pytest.fixture(params=["sealed", "journalled", "recovered"])
def data(request, tmp_path, version):
    if request.param != "recovered":
        return rlrecord.open(version / request.param)
    folder = shutil.copytree(version / "journalled", tmp_path / "run")
    assert run_cli("recover", folder, "--force").exit_code == 0
    assert not (folder / "_journal").exists()
    return rlrecord.open(folder)


def test_every_batch(data):
    for found, expected in zip(scan_of(data).batches(), frozen.batches(), strict=True):
        for name in ("kind", "env_steps", "phase", "iteration", "extras"):
            assert getattr(found, name) == getattr(expected, name)
        assert_same([vars(part) for part in found.parts], [vars(part) for part in expected.parts])


def test_queries(data):
    walker = data.filter(policy_id="walker")
    assert len(data) == 11
    summary = walker.summary()[["eps_id", "length", "return", "complete"]]
    assert summary.values.tolist() == [[frozen.EPISODE, 5, 10, True]]
    assert walker.metadata["policies"] == {"walker": frozen.SPACES}
    assert (walker.metadata["env"], walker.metadata["user"]) == ("Walk", {"note": "frozen"})


def test_episodes(version):
    single, multi = rlrecord.open(version / "episodes").batches()
    assert (single.id_, single.is_terminated, list(single.get_rewards())) == ("single", True, [0.5])
    assert [list(obs) for obs in single.get_observations()] == [[0, 0], [1, 1]]
    assert list(single.get_infos()) == [{"start": 1}, {"won": True}]
    assert (multi.id_, multi.is_terminated, len(multi), multi.module_for("b")) == ("multi", True, 2, "team")
    assert multi.get_observations() == {"a": [0.0, 1.0, 2.0], "b": [10.0, 11.0]}
    assert multi.get_rewards() == {"a": [2.0, 3.0], "b": [4.0]}


def test_the_schema_still_takes_their_footers(version):
    validate_footers(version)


def test_a_journal_with_pages():
    assert_same(rlrecord.open(frozen.SLICED_FOLDER / "pages").to_numpy()["obs"], frozen.frames())
