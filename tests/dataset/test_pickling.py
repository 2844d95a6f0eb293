"""A pickled `Dataset` is a stored format, since RLlib's checkpoints hold one. See `dataset/plain_scan.py`."""

import io
import pickle
import re
import shutil
import uuid

import fsspec
import numpy as np
import pytest

import rlrecord
from rlrecord.dataset.dataset import scan_of
from tests.support.same import assert_same

FILTERS = {
    "none": lambda data: data,
    "policy": lambda data: data.filter(policy_id=7),
    "agent": lambda data: data.filter(agent_id="b"),
    "phase": lambda data: data.filter(phase="eval"),
    "iteration": lambda data: data.filter(iteration=[1, -1]),
    "eps_id": lambda data: data.filter(eps_id=[1, 4, 10]),
    "where": lambda data: data.filter(where={"rewards": lambda rewards: rewards > 0.5}),
    "complete": lambda data: data.filter(complete=True),
    "return": lambda data: data.filter(min_return=2),
    "final_info": lambda data: data.filter(final_info={"won": True}),
    "train": lambda data: data.split(0.3, seed=1)[0],
    "validation": lambda data: data.split(0.3, seed=1)[1],
    "chained": lambda data: data.filter(agent_id="a", complete=True).split(0.3)[0].filter(where={"t": [0, 2]}),
}
each_filter = pytest.mark.parametrize("narrow", FILTERS.values(), ids=list(FILTERS))


def write_episodes(writer, episodes):
    """A batch for each episode, in which two agents take turns. Few of them have a multiple of 8 rows."""
    for episode in episodes:
        rng = np.random.default_rng(episode)
        t = np.arange(2 * (3 + episode % 5)) // 2
        columns = {
            "eps_id": np.full(len(t), episode),
            "t": t,
            "obs": rng.random((len(t), 3)),
            "rewards": rng.random(len(t)),
            "terminateds": (t == t[-1]) & (episode % 4 > 0),
            "new_infos": [{"won": episode % 3 == 0}] * len(t),
        }
        policy_id, phase = 7 if episode % 2 else "main", "eval" if episode % 5 == 4 else "train"
        agents = ["a", "b"] * (len(t) // 2)
        writer.write(columns, policy_id=policy_id, agent_id=agents, phase=phase, iteration=episode // 3)


def write_sealed(path):
    """Two files for each policy, in which each batch is a row group of its own."""
    with pytest.MonkeyPatch.context() as patch, rlrecord.Writer(path) as writer:
        patch.setattr("rlrecord.storage.file_plan.ROW_GROUP_BYTES", 1)
        write_episodes(writer, range(6))
        writer.flush()
        write_episodes(writer, range(6, 12))


@pytest.fixture(scope="module")
def sealed(tmp_path_factory):
    path = tmp_path_factory.mktemp("sealed")
    write_sealed(path)
    return rlrecord.open(path)


def content(data):
    return repr(data), data.to_numpy(), data.summary().to_csv()


def reloaded(data):
    return pickle.loads(pickle.dumps(data))


def flip_bit(file, offset):
    with file.open("r+b") as opened:
        opened.seek(offset)
        byte = opened.read(1)[0]
        opened.seek(offset)
        opened.write(bytes([byte ^ 1]))


@each_filter
def test_sealed_files_give_the_same_rows(sealed, narrow):
    data = narrow(sealed)
    assert data is sealed or 0 < len(data) < len(sealed)
    assert_same(content(reloaded(data)), content(data))


def test_an_empty_selection_stays_empty(sealed):
    assert len(reloaded(sealed.filter(eps_id=99))) == len(reloaded(sealed.filter(iteration=99))) == 0


@pytest.mark.parametrize("used", [False, True])
def test_an_unpickled_dataset_can_be_pickled_and_filtered_again(sealed, used):
    data = FILTERS["where"](sealed)
    clone = reloaded(data)
    assert not used or len(clone) == len(data)
    assert_same(content(reloaded(FILTERS["return"](reloaded(clone)))), content(FILTERS["return"](data)))


@each_filter
def test_a_journal_gives_the_same_rows_after_it_was_extended_and_sealed(tmp_path, narrow):
    with rlrecord.Writer(tmp_path) as writer:
        write_episodes(writer, range(4))
        writer.flush()
        write_episodes(writer, range(4, 12))
        data = narrow(rlrecord.open(tmp_path))
        assert any(source.is_journal for source in scan_of(data).sources)
        expected, pickled = content(data), pickle.dumps(data)
        write_episodes(writer, range(12, 15))
        assert_same(content(pickle.loads(pickled)), expected)
        pickled_later = pickle.dumps(data)
    assert not list(tmp_path.rglob("*.journal"))
    for each in (pickled, pickled_later, pickle.dumps(data)):
        assert_same(content(pickle.loads(each)), expected)


def test_a_damaged_row_group_stays_skipped_or_still_raises(tmp_path):
    write_sealed(tmp_path)
    file = scan_of(tmp_path).sources[0]
    chunk = file.metadata.row_group(1).column(list(file.footer.columns).index("rewards"))
    flip_bit(tmp_path / file.location.path, chunk.data_page_offset + 30)
    with pytest.warns(rlrecord.RLRecordWarning, match="row group 1"):
        intact = rlrecord.open(tmp_path, skip_damaged=True)
    assert set(intact.summary()["eps_id"]) == set(range(12)) - {3}
    for data in (intact, FILTERS["where"](intact), FILTERS["chained"](intact)):
        assert_same(content(reloaded(data)), content(data))
    with pytest.raises(rlrecord.DamageError, match="row group 1"):
        reloaded(rlrecord.open(tmp_path)).to_numpy()


@pytest.mark.parametrize("episode", [3, 11], ids=["middle", "last"])
@pytest.mark.parametrize("place", ["frame", "head", "body"])
def test_a_damaged_journal_record_stays_skipped_or_still_raises(tmp_path, episode, place):
    live, copy = tmp_path / "live", tmp_path / "copy"
    with rlrecord.Writer(live) as writer:
        write_episodes(writer, range(episode))
        (original,) = live.rglob("*.journal")
        start = original.stat().st_size
        write_episodes(writer, [episode])
        end = original.stat().st_size
        write_episodes(writer, range(episode + 1, 12))
        journal = copy / original.relative_to(live)
        journal.parent.mkdir(parents=True)
        journal.write_bytes(original.read_bytes())
    flip_bit(journal, {"frame": start + 5, "head": start + 40, "body": end - 5}[place])
    with pytest.warns(rlrecord.RLRecordWarning, match="fails its checksum"):
        intact = rlrecord.open(copy, skip_damaged=True)
    assert set(intact.summary()["eps_id"]) == set(range(12)) - {episode}
    for data in (intact, FILTERS["where"](intact), FILTERS["chained"](intact)):
        assert_same(content(reloaded(data)), content(data))
    with pytest.raises(rlrecord.DamageError, match="fails its checksum"):
        reloaded(rlrecord.open(copy)).to_numpy()


@pytest.mark.parametrize("name", ["none", "where", "chained"])
def test_a_dataset_at_a_url_gives_the_same_rows(tmp_path, monkeypatch, request, name):
    monkeypatch.setenv("RLRECORD_SPOOL", str(tmp_path))
    url = f"memory://pickling-{uuid.uuid4().hex}"
    request.addfinalizer(lambda: fsspec.filesystem("memory").rm(url, recursive=True))
    with rlrecord.Writer(url) as writer:
        write_episodes(writer, range(6))
        writer.flush()
        write_episodes(writer, range(6, 12))
        data = FILTERS[name](rlrecord.open(url))
        assert {source.is_journal for source in scan_of(data).sources} == {False, True}
        expected, pickled = content(data), pickle.dumps(data)
    assert_same(content(pickle.loads(pickled)), expected)


def test_a_pickle_names_nothing_but_the_dataset(tmp_path):
    named = set()

    class Listener(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    with rlrecord.Writer(tmp_path) as writer:
        write_episodes(writer, range(6))
        writer.flush()
        write_episodes(writer, range(6, 12))
        data = rlrecord.open(tmp_path)
    for narrow in FILTERS.values():
        Listener(io.BytesIO(pickle.dumps(narrow(data)))).load()
    assert named == {("rlrecord.dataset.dataset", "Dataset")}


@pytest.mark.parametrize("loaded_before", [False, True], ids=["first_load", "footer_cached"])
def test_a_file_that_has_gone_is_named_when_rows_are_read(tmp_path, loaded_before):
    write_sealed(tmp_path)
    pickled = pickle.dumps(rlrecord.open(tmp_path))
    if loaded_before:
        assert len(pickle.loads(pickled))
    file = max(tmp_path.rglob("*.parquet"))
    file.unlink()
    data = pickle.loads(pickled)  # A config must load without its data.
    with pytest.raises(rlrecord.ReadError, match=re.escape(str(file))):
        data.to_numpy()


@pytest.mark.parametrize("conditions", [{"policy_id": "kept"}, {"iteration": 2}, {"eps_id": 2}], ids=str)
def test_a_file_without_wanted_rows_may_be_deleted(tmp_path, conditions):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"eps_id": [1], "t": [0]}, policy_id="gone", iteration=1)
        writer.write({"eps_id": [2, 2], "t": [0, 1]}, policy_id="kept", iteration=2)
    pickled = pickle.dumps(rlrecord.open(tmp_path).filter(**conditions))
    shutil.rmtree(tmp_path / "policy=gone")
    assert pickle.loads(pickled).to_numpy()["t"].tolist() == [0, 1]
    shutil.rmtree(tmp_path / "policy=kept")
    assert len(pickle.loads(pickled)) == 2
