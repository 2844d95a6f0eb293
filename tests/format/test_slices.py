"""A large part is stored in slices, each in a row group of its own, and `batches()` gives it back whole."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

import rlrecord
from rlrecord.common.arrays import object_array
from rlrecord.dataset.scan import Scan
from rlrecord.format.batch import Batch, Padding, Part
from rlrecord.storage.files import disk
from rlrecord.storage.parquet.checksums import chunk_range
from tests.support.footers import footer_of, validate_footers
from tests.support.numbered import let_die
from tests.support.same import assert_same
from tests.support.slices import small_row_groups

ROWS = 60


@pytest.fixture
def small():
    with small_row_groups(10_000):
        yield


def steps(rows=ROWS):
    """Episodes of ten steps. The frames are wide, so `new_obs` is stored only where an episode or a slice ends."""
    number = np.arange(rows)
    frames = np.random.default_rng(0).random((rows + 1, 300), np.float32)
    new_obs = np.where((number % 10 == 9)[:, None], -frames[1:], frames[1:])
    columns = {"obs": frames[:-1], "new_obs": new_obs, "rewards": number * 1.0, "eps_id": number // 10}
    return columns | {"t": number % 10, "terminateds": number % 10 == 9, "infos": [{"n": n} for n in range(rows)]}


def padded():
    seq_lens = np.tile([3, 1, 4], 10)
    obs = np.random.default_rng(1).random((30, 4, 200), np.float32)
    columns = {"obs": obs, "state_in": {"h": np.arange(60.0).reshape(30, 2)}, "seq_lens": seq_lens}
    return Part(columns, padding=Padding(4, stacked=True), extras={"max_seq_len": 4})


def write(folder, *parts, **options):
    with rlrecord.Writer(folder, **options) as writer:
        writer.write_batch(Batch(list(parts), env_steps=7, extras={"note": "whole"}))
    return folder


def files(folder):
    return sorted(folder.rglob("*.parquet"))


def only_batch(folder, **options):
    (batch,) = Scan.open(folder, **options).batches()
    return batch


def flip_a_bit(file, group):
    data = bytearray(file.read_bytes())
    data[chunk_range(pq.read_metadata(file).row_group(group).column(0))[1] - 1] ^= 1
    file.write_bytes(data)


def test_a_batch_of_the_real_size(tmp_path):
    obs = np.arange(50_000 * 100, dtype=np.float32).reshape(-1, 100)
    write(tmp_path / "large", Part({"obs": obs}))
    write(tmp_path / "smaller", Part({"obs": obs[:40_000]}))
    (large,), (smaller,) = files(tmp_path / "large"), files(tmp_path / "smaller")
    assert [footer_of(file)["version"] for file in (large, smaller)] == [2, 1]
    assert [pq.read_metadata(file).num_row_groups for file in (large, smaller)] == [3, 1]
    assert_same(only_batch(tmp_path / "large").parts[0].columns, {"obs": obs})


def test_only_the_files_with_slices_have_version_2(tmp_path, small):
    parts = [Part(steps(), "large"), Part({"t": np.arange(2)}, "small"), Part(steps(), "large", "another agent")]
    write(tmp_path, *parts)
    assert {file.parent.name: footer_of(file)["version"] for file in files(tmp_path)} == {
        "policy=large": 2,
        "policy=small": 1,
    }
    validate_footers(tmp_path)
    batch = only_batch(tmp_path)
    assert_same([vars(part) for part in batch.parts], [vars(part) for part in parts])
    assert (batch.env_steps, batch.extras) == (7, {"note": "whole"})
    assert not [problem for problem in rlrecord.verify(tmp_path).problems if problem.kind != "schema"]


def test_a_batch_larger_than_a_file_is_spread_over_several(tmp_path, small):
    write(tmp_path, Part(steps()), max_file_bytes=30_000)
    assert len(files(tmp_path)) == 3
    data = rlrecord.open(tmp_path)
    assert_same(dict(next(data.batches())), steps())
    assert_same(data.to_numpy()["new_obs"], steps()["new_obs"])
    assert data.summary()["return"].tolist() == [sum(range(start, start + 10)) for start in range(0, ROWS, 10)]
    for frame in (pd.read_parquet(tmp_path), pl.read_parquet(tmp_path)):
        assert list(frame["rewards"]) == list(range(ROWS))
        assert set(frame["batch_id"]) == {0}


def test_rows_with_large_infos_among_small_ones(tmp_path, small):
    infos = [{"text": str(row) * 4000} if row < 10 else {} for row in range(1000)]
    write(tmp_path, Part({"infos": infos}))
    metadata = pq.read_metadata(files(tmp_path)[0])
    assert max(metadata.row_group(n).column(0).total_uncompressed_size for n in range(metadata.num_row_groups)) < 20_000
    assert only_batch(tmp_path).parts[0].columns == {"infos": infos}


def test_a_filter_gives_one_batch_of_the_chosen_rows(tmp_path, small):
    agents = object_array(["a"] * 25 + [7] * 10 + ["a"] * 25)
    data = rlrecord.open(write(tmp_path, Part(steps(), agent_id=agents)))
    assert_same(only_batch(tmp_path).parts[0].agent_id, agents)
    for chosen, rows in [
        (data.filter(agent_id=7), range(25, 35)),
        (data.filter(eps_id=[0, 5]), [*range(10), *range(50, 60)]),
    ]:
        (batch,) = chosen.batches()
        assert (batch["rewards"].tolist(), batch["infos"]) == (list(rows), [{"n": row} for row in rows])
        assert_same(batch["new_obs"], steps()["new_obs"][list(rows)])
    (batch,) = data.batches(["t"])
    assert_same(dict(batch), {"t": steps()["t"]})


@pytest.mark.parametrize("group", [0, 2])
def test_without_a_damaged_slice_the_rest_comes_as_plain_steps(tmp_path, small, group):
    (file,) = files(write(tmp_path / "run", padded()))
    rows = np.repeat(np.arange(len(groups := footer_of(file)["row_groups"])), [entries[0][4] for entries in groups])
    flip_a_bit(file, group)
    columns = padded().columns
    expected = {"obs": columns["obs"][np.arange(4) < columns["seq_lens"][:, None]][rows != group]}
    with pytest.warns(rlrecord.RLRecordWarning, match="Skipped"):
        rlrecord.compact(tmp_path / "run", tmp_path / "all", skip_damaged=True)
    for batch in (only_batch(tmp_path / "run", on_damage=lambda _: None), only_batch(tmp_path / "all")):
        assert_same((batch.parts[0].columns, batch.parts[0].padding), (expected, None))


def test_compact_keeps_a_padded_part_and_an_episode_whole(tmp_path, small):
    write(tmp_path / "padded", padded(), max_file_bytes=20_000)
    rlrecord.compact(tmp_path / "padded", tmp_path / "a", file_bytes=1)
    assert_same(vars(only_batch(tmp_path / "a").parts[0]), vars(padded()))
    assert only_batch(tmp_path / "a").env_steps == 7

    frames = list(steps()["obs"])
    values = {"observations": frames, "actions": [1] * 59, "rewards": [0.5] * 59, "len_lookback_buffer": 0}
    episodes = [SingleAgentEpisode(name, **values) for name in "xy"]
    with rlrecord.ParquetWriter(tmp_path / "episodes") as writer:
        for episode in episodes:
            writer.write(episode)
    rlrecord.compact(tmp_path / "episodes", tmp_path / "b", file_bytes=50_000)
    for folder in (tmp_path / "episodes", tmp_path / "b"):
        assert {footer_of(file)["version"] for file in files(folder)} == {2}
        found = list(rlrecord.open(folder).batches())
        assert [(one.id_, len(one)) for one in found] == [("x", 59), ("y", 59)]
        assert_same(np.stack(found[1].get_observations()), steps()["obs"])
    assert len(files(tmp_path / "b")) == 2


def test_compact_makes_version_1_of_plain_steps(tmp_path, small):
    rlrecord.compact(write(tmp_path / "run", Part(steps())), tmp_path / "all")
    assert {footer_of(file)["version"] for file in files(tmp_path / "all")} == {1}
    assert_same(rlrecord.open(tmp_path / "all").to_numpy()["new_obs"], steps()["new_obs"])


def test_a_reader_of_a_journal_reads_and_checks_one_slice_at_a_time(tmp_path, small, monkeypatch):
    writer = rlrecord.Writer(tmp_path)
    writer.write(steps())
    journal = writer._sealer.current.path
    let_die(writer)
    sizes, read_into = [], disk.read_into
    monkeypatch.setattr(
        disk, "read_into", lambda fd, target, at: sizes.append(len(target)) or read_into(fd, target, at)
    )
    assert_same(rlrecord.open(tmp_path).to_numpy()["obs"], steps()["obs"])
    assert max(sizes) < 15_000 < journal.stat().st_size / 5

    data = bytearray(journal.read_bytes())
    data[-20_000] ^= 1
    journal.write_bytes(data)
    with pytest.raises(rlrecord.DamageError, match="fails its checksum"):
        rlrecord.open(tmp_path).to_numpy()


def test_a_dataset_is_pickled_after_its_journal_was_sealed(tmp_path, small):
    with rlrecord.Writer(tmp_path / "run") as writer:
        writer.write(steps())
        early = rlrecord.open(tmp_path / "run")
    assert_same(dict(next(pickle.loads(pickle.dumps(early)).batches())), steps())


def test_a_missing_file_of_a_batch_is_told_of(tmp_path, small):
    files(write(tmp_path, Part(steps()), max_file_bytes=30_000))[1].unlink()
    with pytest.warns(rlrecord.RLRecordWarning, match="has batches that lack"):
        rlrecord.open(tmp_path)
    assert "gap" in {problem.kind for problem in rlrecord.verify(tmp_path).problems}


@pytest.mark.parametrize("digit", b"0136")
def test_a_damaged_version_is_not_taken_for_a_later_one(tmp_path, small, digit):
    (file,) = files(write(tmp_path, Part(steps())))
    file.write_bytes(file.read_bytes().replace(b'{"version":2,', b'{"version":%c,' % digit))
    with pytest.raises(rlrecord.DamageError):
        rlrecord.open(tmp_path)
