"""Copies of a live folder that were made again without deleting, as by `rsync -a` or `aws s3 sync`."""

import itertools
import json
import pickle
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest

import rlrecord
from rlrecord.format.batch import Batch, Part
from tests.storage.steps import contents
from tests.support.numbered import leftovers, numbers_in, write_numbered


def batch_of(number, policies):
    return Batch([Part({"x": np.arange(10) + 100 * number + 10 * "abc".index(policy)}, policy) for policy in policies])


def mirror(tmp_path, policies_by_batch, copied_after):
    """A finished dataset with its journal as it was after some batches."""
    with rlrecord.Writer(tmp_path / "live") as writer:
        for number, policies in enumerate(policies_by_batch):
            writer.write_batch(batch_of(number, policies))
            if number + 1 == copied_after:
                shutil.copytree(tmp_path / "live", tmp_path / "mirror")
    return shutil.copytree(tmp_path / "live", tmp_path / "mirror", dirs_exist_ok=True)


def whole_batches(data, policies_by_batch):
    """The numbers of the batches in a dataset, after checking that each is there once, with all of its values."""
    frame = data.to_pandas()
    numbers = sorted(set(frame["batch_id"]))
    parts = (part for number in numbers for part in batch_of(number, policies_by_batch[number]).parts)
    assert sorted(frame["x"]) == sorted(value for part in parts for value in part.columns["x"])
    return numbers


def statuses(path, **options):
    return [(outcome.status, outcome.rows) for outcome in rlrecord.recover(path, **options)]


def test_a_stale_journal_hides_nothing(tmp_path):
    folder = mirror(tmp_path, ["a"] * 100, copied_after=10)
    for path in (folder, folder / "policy=a", f"{folder}/*/*.parquet", [folder, *folder.glob("*/*.parquet")]):
        assert whole_batches(rlrecord.open(path), ["a"] * 100) == list(range(100))
    report = rlrecord.verify(folder)
    assert (report.rows, report.problems) == (1000, [])
    assert ["left over" in note.message for note in report.notes] == [True]
    rlrecord.compact(folder, tmp_path / "merged")
    assert len(pd.read_parquet(tmp_path / "merged")) == 1000
    assert (statuses(folder), leftovers(folder)) == ([("sealed", 1000)], [])
    assert contents(folder) == contents(tmp_path / "live")


@pytest.mark.parametrize(
    ("policies_by_batch", "copied_after", "missing", "expected", "is_known_to_lack"),
    [
        (["ab"] * 6, 6, "a", range(6), False),
        (["ab"] * 6, 2, "b", range(2), True),
        (["ab", "ab", "a", "a", "a", "a"], 2, "b", range(6), False),
        (["a", "b"] * 3, 2, "b", [0, 1, 2, 4], True),
        (["a", "a", "a", "b", "b", "b"], 2, "a", [0, 1, 3, 4, 5], True),
        (["abc", "abc", "ab", "bc", "a"], 2, "c", range(2), True),
    ],
)
def test_only_some_of_a_segments_files(tmp_path, policies_by_batch, copied_after, missing, expected, is_known_to_lack):
    folder = mirror(tmp_path, policies_by_batch, copied_after)
    shutil.rmtree(folder / f"policy={missing}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = rlrecord.open(folder)
    assert ["lacks batches" in str(warning.message) for warning in caught] == [True] * is_known_to_lack
    assert rlrecord.verify(folder).ok != is_known_to_lack
    for view in (data, pickle.loads(pickle.dumps(data))):
        assert whole_batches(view, policies_by_batch) == list(expected)
    assert len(list(data.batches())) == len(expected)

    beyond = {file.read_bytes() for file in folder.rglob("*.parquet")} if copied_after < 6 else set()
    statuses(folder)
    assert not list(folder.rglob("*.journal"))
    assert whole_batches(rlrecord.open(folder), policies_by_batch) == list(expected)
    assert beyond <= set(contents(folder).values())
    shutil.copytree(tmp_path / "live", folder, dirs_exist_ok=True)
    assert whole_batches(rlrecord.open(folder), policies_by_batch) == list(range(len(policies_by_batch)))


@pytest.mark.filterwarnings("ignore::rlrecord.RLRecordWarning")
@pytest.mark.parametrize("seed", range(8))
def test_no_choice_of_files_tears_or_doubles_a_batch(tmp_path, seed):
    random = np.random.default_rng(seed)
    policies_by_batch = list(random.choice(["a", "b", "c", "ab", "ba", "bc"], 6))
    copied_after = random.integers(1, 7)
    folder = mirror(tmp_path, policies_by_batch, copied_after)
    files = sorted(folder.glob("*/*.parquet"))
    for is_there in itertools.product([False, True], repeat=len(files)):
        for file, keep in zip(files, is_there, strict=True):
            shutil.copy(tmp_path / "live" / file.relative_to(folder), file) if keep else file.unlink(missing_ok=True)
        numbers = whole_batches(rlrecord.open(folder), policies_by_batch)
        assert numbers[:copied_after] == list(range(copied_after))
    assert numbers == list(range(6))


def test_a_half_copied_file_is_told_of_and_kept(tmp_path):
    folder = mirror(tmp_path, ["a"] * 5, copied_after=2)
    (file,) = folder.rglob("*.parquet")
    file.write_bytes(half := file.read_bytes()[:-100])
    with pytest.warns(rlrecord.RLRecordWarning, match="copy it again"):
        assert len(rlrecord.open(folder)) == 20
    before = contents(folder)
    rlrecord.Writer(folder).close()
    assert contents(folder) == before
    assert statuses(folder) == [("salvaged", 20)]
    assert [file.read_bytes() for file in folder.rglob("*.damaged")] == [half]


def test_some_files_and_no_journal(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        write_numbered(writer, range(2))
        writer.flush()
        write_numbered(writer, range(2, 4))
    max(tmp_path.glob("policy=b/*")).unlink()
    with pytest.warns(rlrecord.RLRecordWarning, match="lack some of their policies"):
        rlrecord.open(tmp_path)
    assert len(rlrecord.open(tmp_path / "policy=a")) == len(rlrecord.open(f"{tmp_path}/*=a/*")) == 12


def test_a_marker_that_was_copied_during_an_upload(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        write_numbered(writer, range(2))
        writer.flush()
        write_numbered(writer, range(2, 4))
    a, b = (max(tmp_path.glob(f"policy={policy}/*")) for policy in "ab")
    (tmp_path / "_journal").mkdir()
    (tmp_path / "_journal" / f"{a.stem}.upload").write_text(f'["policy=a/{a.name}", "policy=b/{b.name}"]')
    assert numbers_in(tmp_path) == [0, 1, 2, 3]
    b.unlink()
    assert numbers_in(tmp_path) == [0, 1]


def test_a_stale_journal_without_its_files_before_a_later_segment(tmp_path):
    with rlrecord.Writer(tmp_path / "live") as writer:
        write_numbered(writer, range(2))
        folder = shutil.copytree(tmp_path / "live", tmp_path / "mirror")
        write_numbered(writer, [2])
        writer.flush()
        write_numbered(writer, [3])
    shutil.copytree(tmp_path / "live", folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*0.parquet"))
    with pytest.warns(rlrecord.RLRecordWarning, match="ends before its writer's next segment"):
        assert numbers_in(folder) == [0, 1, 3]


def test_a_marker_that_was_copied_while_compact_published(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        write_numbered(writer, range(2))
    names = [str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*.parquet")]
    marker = tmp_path / "_journal" / "0123456789ab.unfinished"
    marker.parent.mkdir()
    marker.write_text(json.dumps([*names, "policy=c/late.parquet"]))
    assert statuses(tmp_path) == []
    with pytest.raises(rlrecord.DatasetNotFoundError, match="is unfinished"):
        rlrecord.open(tmp_path)
    marker.write_text(json.dumps(names))
    assert numbers_in(tmp_path) == [0, 1]
    assert (statuses(tmp_path), leftovers(tmp_path)) == ([("cleared", 0)], [])


def test_a_file_that_a_later_copy_replaces_is_not_called_damaged(tmp_path):
    with rlrecord.Writer(tmp_path / "live") as writer:
        write_numbered(writer, range(2))
        rlrecord.recover(folder := shutil.copytree(tmp_path / "live", tmp_path / "mirror"))
        write_numbered(writer, range(2, 9))
    data = rlrecord.open(folder)
    shutil.copytree(tmp_path / "live", folder, dirs_exist_ok=True)
    with pytest.raises(rlrecord.ReadError, match="Open the dataset again"):
        data.to_arrow()
    assert numbers_in(folder) == list(range(9))


def test_a_mirror_on_s3(tmp_path, s3):
    folder, options = mirror(tmp_path, ["ab"] * 20, copied_after=3), {"storage_options": s3.storage_options}
    (journal,) = folder.rglob("*.journal")
    for name in ("done", "dead"):
        s3.fs.put_file(str(journal), f"{s3.name}/{name}/_journal/{journal.name}")
    for file in folder.rglob("*.parquet"):
        s3.fs.put_file(str(file), f"{s3.name}/done/{file.relative_to(folder)}")
    assert [len(rlrecord.open(f"{s3.url}/{name}", **options)) for name in ("dead", "done")] == [60, 400]
    assert statuses(s3.url, **options) == [("unsure", 0), ("sealed", 400)]
    assert statuses(s3.url, force=True, **options) == [("sealed", 60)]
    assert all(name.endswith(".parquet") for name in s3.files())
    assert [len(rlrecord.open(f"{s3.url}/{name}", **options)) for name in ("dead", "done")] == [60, 400]
