import itertools
import json
import shutil
import time
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.storage import folder_view
from tests.storage.steps import restore, states_during
from tests.support.footers import footer_of
from tests.support.numbered import numbered, numbers_by_source, numbers_in, start_python, write_numbered


@pytest.fixture
def runs(tmp_path):
    """`x` has two sealed batches and one in a live journal; `y` has four sealed."""
    with rlrecord.Writer(tmp_path / "y") as writer:
        write_numbered(writer, range(4), source=1)
    with rlrecord.Writer(tmp_path / "x") as writer:
        write_numbered(writer, range(2))
        writer.flush()
        writer.write_batch(numbered(2))
        yield tmp_path


@pytest.mark.parametrize(
    ("paths", "rows"),
    [
        (["x"], 15),
        (["x/"], 15),
        (["."], 35),
        (["*"], 35),
        (["x", "y"], 35),
        (["x", "x", "x/policy=a", "x/../x"], 15),
        (["x/*"], 15),
        (["x/policy=a"], 9),
        (["*/policy=b"], 14),
        (["x/policy=a", "x/policy=b"], 15),
        (["x/*/*.parquet"], 15),
        (["**/*.parquet"], 35),
        (["x/**"], 15),
    ],
)
def test_folders_lists_and_globs_give_each_row_once(runs, paths, rows):
    assert len(rlrecord.open([f"{runs}/{path}" for path in paths])) == rows


def test_one_file_a_path_object_and_a_file_url(runs):
    (file,) = runs.glob("y/policy=b/*")
    assert len(rlrecord.open(file)) == 8
    assert len(rlrecord.open([file, runs / "y"])) == len(rlrecord.open(f"file://{runs}/y")) == 20


def test_links_double_nothing(runs):
    (runs / "latest").symlink_to(runs / "x")
    (runs / "y" / "up").symlink_to(runs)
    assert numbers_by_source(runs) == {0: [0, 1, 2], 1: [0, 1, 2, 3]}


def test_a_policy_that_is_only_in_the_journal_yet(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write_batch(numbered(0))
        assert len(rlrecord.open(tmp_path / "policy=b")) == 2
        for pattern in ("*", "policy=*", "*/*.parquet"):
            assert len(rlrecord.open(f"{tmp_path}/{pattern}")) == 5


@pytest.mark.parametrize("name", ["run[1]", "_run", ".run", "a b%20=c", "what?x=1"])
def test_odd_folder_names(tmp_path, name):
    with rlrecord.Writer(tmp_path / name, max_file_bytes=1) as writer:
        write_numbered(writer, range(2))
    assert numbers_in(tmp_path / name) == [0, 1]


@pytest.mark.parametrize("scheme", ["", "memory://"])
@pytest.mark.parametrize(("pattern", "rows"), [("*", 25), ("[x]", 15), ("*/policy=b", 10), ("**/*.parquet", 25)])
def test_a_glob_under_a_folder_with_brackets(tmp_path, scheme, pattern, rows):
    with rlrecord.Writer(f"{scheme}{tmp_path}/l/x") as writer:  # What the brackets would match.
        write_numbered(writer, range(7), source=2)
    top = f"{scheme}{tmp_path}/[old]"
    with rlrecord.Writer(f"{top}/y") as writer:
        write_numbered(writer, range(2), source=1)
    with rlrecord.Writer(f"{top}/x") as writer:
        write_numbered(writer, range(3))
        writer.flush()
        assert len(rlrecord.open(f"{top}/{pattern}")) == rows
        writer.write_batch(numbered(3))
        assert len(rlrecord.open(f"{top}/x/policy=*")) == 20
        assert [recovery.status for recovery in rlrecord.recover(f"{top}/*")] == ["live"]


@pytest.mark.parametrize("pattern", ["*/*.parquet", "policy=*", "*"])
def test_a_glob_never_shows_half_a_seal(tmp_path, pattern):
    with rlrecord.Writer(tmp_path / "run") as writer:
        writer.write_batch(numbered(0))
        writer.flush()
        writer.write_batch(numbered(1))
        states = states_during(tmp_path / "run", writer.flush)
    for number, state in enumerate(states):
        assert numbers_in(f"{restore(state, tmp_path / str(number))}/{pattern}") == [0, 1]


@pytest.mark.parametrize("step", range(8))
def test_seals_during_a_listing_leave_no_hole(tmp_path, monkeypatch, step):
    real, calls = folder_view.visible_entries, []

    def entries(folder):
        found = real(folder)
        calls.append(folder)
        if len(calls) == step + 1:
            for number in (2, 3):
                writer.flush()
                writer.write_batch(numbered(number))
        return found

    with rlrecord.Writer(tmp_path) as writer:
        writer.write_batch(numbered(0))
        writer.flush()
        writer.write_batch(numbered(1))
        monkeypatch.setattr(folder_view, "visible_entries", entries)
        assert numbers_in(tmp_path) in ([0, 1], [0, 1, 2], [0, 1, 2, 3])
        assert len(calls) > step


def test_a_new_dataset_is_moved_in_during_a_listing(tmp_path, monkeypatch):
    with rlrecord.Writer(tmp_path / "new", max_file_bytes=1) as writer:
        write_numbered(writer, range(2))
    late = {file: file.read_bytes() for file in tmp_path.glob("new/*/*-000001.parquet")}
    for file in late:
        file.unlink()
    real = folder_view._walk

    def walk_then_finish(*arguments):  # Its marker comes and goes between two looks at `_journal`.
        walked = list(real(*arguments))
        for file, content in late.items():
            file.write_bytes(content)
        return walked

    monkeypatch.setattr(folder_view, "_walk", walk_then_finish)
    assert (len(late), numbers_in(tmp_path / "new")) == (2, [0, 1])


def test_a_snapshot_outlives_the_journal_that_it_saw(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"x": [1, 2]})
        data = rlrecord.open(tmp_path)
        writer.write({"x": [3]})
    assert data.to_numpy()["x"].tolist() == [1, 2]


def test_eight_processes_write_while_one_reads(tmp_path):
    code = """
        import time
        with rlrecord.Writer(path, max_file_bytes=5000) as writer:
            print(flush=True)
            sys.stdin.read()
            for number in range(25):
                writer.write_batch(numbered(number, int(sys.argv[2])))
                time.sleep(0.04)
    """
    writers = [start_python(code, tmp_path, source, stdin=-1) for source in range(8)]
    seen = [{}]
    try:
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:
            writer.stdin.close()
        while any(writer.poll() is None for writer in writers):
            seen.append(numbers_by_source(tmp_path))
            time.sleep(0.02)
    finally:
        for writer in writers:
            writer.kill()
    assert [(writer.wait(), writer.stderr.read()) for writer in writers] == [(0, "")] * 8
    seen.append(numbers_by_source(tmp_path))
    for before, after in itertools.pairwise(seen):
        assert all(numbers == list(range(len(numbers))) for numbers in after.values())
        assert all(len(after[source]) >= len(numbers) for source, numbers in before.items())
    assert seen[-1] == {source: list(range(25)) for source in range(8)}
    assert any(view not in (seen[0], seen[-1]) for view in seen)
    assert len(pd.read_parquet(tmp_path / "policy=a")) == 8 * 25 * 3
    assert not (tmp_path / "_journal").exists()


@pytest.mark.parametrize(
    ("path", "words"), [("missing", "does not exist"), ("", "holds no recording"), ("no*", "Nothing matches")]
)
def test_nothing_there(tmp_path, path, words):
    with pytest.raises(rlrecord.DatasetNotFoundError, match=words) as caught:
        rlrecord.open(tmp_path / path)
    assert str(tmp_path / path) in str(caught.value)


def test_one_missing_path_in_a_list_is_not_passed_over(runs):
    with pytest.raises(rlrecord.DatasetNotFoundError, match="typo"):
        rlrecord.open([runs / "x", runs / "typo"])


@pytest.mark.parametrize("path", [[], "", None, 3, "a\0b", Path("s3://bucket/run")])
def test_not_a_path(path):
    with pytest.raises(rlrecord.ConfigError, match=r"path|URL"):
        rlrecord.open(path)


@pytest.mark.parametrize("path", ["", "output.JSON", "*.JSON"])
def test_json_is_to_be_converted(tmp_path, path):
    (tmp_path / "output.JSON").write_text("{}")
    with pytest.raises(rlrecord.DatasetNotFoundError, match="rlrecord convert"):
        rlrecord.open(tmp_path / path)


def test_a_foreign_parquet_file(runs):
    pd.DataFrame({"x": [1]}).to_parquet(runs / "y" / "other.parquet")
    with pytest.raises(rlrecord.FormatError, match=r"other\.parquet is a Parquet file that rlrecord did not write"):
        rlrecord.open(runs / "y")


def test_a_newer_format_version(runs):
    (file,) = runs.glob("y/policy=a/*")
    pq.write_table(
        pq.read_table(file).replace_schema_metadata({"rlrecord": json.dumps(footer_of(file) | {"version": 3})}), file
    )
    for options in ({}, {"skip_damaged": True}):
        with pytest.raises(rlrecord.VersionError, match=rf"{file.name} has format version 3.*Upgrade"):
            rlrecord.open(runs / "y", **options)


def test_a_file_that_is_deleted_after_opening(runs):
    data = rlrecord.open(runs / "y" / "policy=a")
    shutil.rmtree(runs / "y")
    with pytest.raises(rlrecord.ReadError, match=r"Cannot read .*policy=a.*No such file"):
        data.to_arrow()


@pytest.mark.parametrize("name", ["policy=ppo,seed=1", "policy=ppo/data"])
def test_a_run_that_is_named_like_a_policys_folder(tmp_path, name):
    with rlrecord.Writer(tmp_path / name) as writer:
        for number in range(2):
            writer.flush()
            writer.write_batch(numbered(number))
            for path in (tmp_path / name, tmp_path / name.partition("/")[0], tmp_path, tmp_path / "*"):
                assert numbers_in(path) == list(range(number + 1))


def test_a_broken_link_and_a_lone_journal_are_named(runs):
    (runs / "y" / "policy=a" / "0.parquet").symlink_to(runs / "gone")
    with pytest.raises(rlrecord.ReadError, match=r"0\.parquet: it is a link to a file that is missing"):
        rlrecord.open(runs / "y")
    with pytest.raises(rlrecord.ConfigError, match="is a journal"):
        rlrecord.open(next(runs.glob("x/_journal/*")))
