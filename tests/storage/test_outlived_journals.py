"""A `Dataset` goes on from the sealed files when a journal that it saw is gone, however a file system says so."""

import errno
import os
import pickle
import shutil

import numpy as np
import pytest

import rlrecord
from rlrecord.dataset.scan import Scan
from rlrecord.format.batch import Batch, Part
from rlrecord.storage.files import disk
from tests.support.numbered import numbers_in, run_python, write_numbered
from tests.support.same import assert_same


class Unstorable:
    def __repr__(self):
        return "<unstorable>"


def varied(number):
    """A batch with every kind of column. From the fourth on, several have other types, shapes or names."""
    is_late = number >= 3
    frames = np.arange(4 * 1024, dtype=np.int16).reshape(4, 32, 32) + number
    columns = {
        "obs": frames[:3],
        "new_obs": frames[1:],
        "rewards": np.full(3, 0.5) if is_late else np.arange(3),
        "wider": np.ones((3, 3), np.float32) if is_late else np.arange(6, dtype=np.uint8).reshape(3, 2),
        "ragged": [np.arange(row + number) for row in range(3)],
        "text": ["x", None, str(number)],
        "infos": [{}, {"at": np.float32(number), "pair": (1, 2)}, {"env": Unstorable()}],
        "seq_lens": np.array([2, 1]),
        "state_in_0": np.full((2, 2), number, np.float32),
        **({"late": np.ones((3, 2))} if is_late else {}),
    }
    parts = [Part(columns, "a", [7, "scout", 7], extras={"number": number}), Part({"x": [number] * (number % 2)}, "b")]
    return Batch(parts, iteration=number)


@pytest.mark.filterwarnings("ignore::rlrecord.RLRecordWarning")
@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_the_snapshot_is_the_same_although_the_files_have_more_and_other_types(tmp_path, monkeypatch, scheme):
    monkeypatch.setenv("RLRECORD_SPOOL", str(tmp_path / "spool"))
    with rlrecord.Writer(path := f"{scheme}{tmp_path}/run") as writer:
        for number in range(3):
            writer.write_batch(varied(number))
        data, scan = rlrecord.open(path), Scan.open(path)
        table, batches = data.to_arrow(), [batch.parts for batch in scan.batches()]
        for number in range(3, 6):
            writer.write_batch(varied(number))
    assert not list(tmp_path.rglob("*.journal"))
    assert table["iteration"].to_pylist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 1]
    for view in (data, pickle.loads(pickle.dumps(data))):
        assert view.to_arrow().equals(table)
        for name in ("new_obs", "state_in_0", "infos"):
            assert view.to_arrow([name]).equals(table.select([name]))
    for view in (scan, pickle.loads(pickle.dumps(scan))):
        assert_same([list(map(vars, batch.parts)) for batch in view.batches()], [list(map(vars, b)) for b in batches])


@pytest.fixture
def go_stale(monkeypatch):
    """Makes the next reads of journals fail as on NFS and gcsfuse, where their names may still be cached."""

    def inject(times=float("inf"), before=lambda: None):
        real, left = disk.read_into, [times]

        def read_into(fd, target, offset):
            if left[0] and os.pread(fd, 4, 0) == b"RLRJ" and os.fstat(fd).st_nlink:
                left[0] -= 1
                before()
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            real(fd, target, offset)

        monkeypatch.setattr(disk, "read_into", read_into)

    return inject


@pytest.fixture
def seen_live(tmp_path):
    """A journal of two batches, and the files into which another machine is going to seal it with a third."""
    with rlrecord.Writer(tmp_path / "elsewhere") as writer:
        write_numbered(writer, range(2))
        shutil.copytree(tmp_path / "elsewhere", tmp_path / "run")
        write_numbered(writer, [2])
    return tmp_path / "run", lambda: shutil.copytree(tmp_path / "elsewhere", tmp_path / "run", dirs_exist_ok=True)


def test_estale_after_opening(seen_live, go_stale):
    folder, seal = seen_live
    data = rlrecord.open(folder)
    seal()
    go_stale()
    assert data.to_pandas()["number"].tolist() == [0, 0, 0, 1, 1, 1, 0, 0, 1, 1]


def test_estale_while_opening(seen_live, go_stale):
    folder, seal = seen_live
    go_stale(before=seal)
    assert numbers_in(folder) == [0, 1, 2]


def test_estale_for_a_journal_that_was_only_replaced(seen_live, go_stale):
    folder, _ = seen_live
    go_stale(times=1)
    assert numbers_in(folder) == [0, 1]


def test_a_journal_that_is_gone_without_its_files_is_an_error(seen_live, go_stale):
    folder, _ = seen_live
    data = rlrecord.open(folder)
    other = shutil.copytree(folder, folder.with_name("other"))
    go_stale()
    with pytest.raises(rlrecord.ReadError, match=r"has gone since the dataset was opened.*batch 0"):
        data.to_arrow()
    with pytest.raises(rlrecord.ReadError, match=os.strerror(errno.ESTALE)):
        rlrecord.open(other)


def test_datasets_hold_no_descriptors(tmp_path):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        datasets = [rlrecord.open(path) for _ in range(4)]
        print([sorted(set(data.to_pandas(["source"])["source"])) == list(range(40)) for data in datasets])
    """
    writers = [rlrecord.Writer(tmp_path) for _ in range(40)]
    try:
        for source, writer in enumerate(writers):
            write_numbered(writer, [0], source)
        assert run_python(code, tmp_path).strip() == str([True] * 4)
    finally:
        for writer in writers:
            writer.close()
