"""Damage is reported, never read as data."""

import contextlib
import random

import numpy as np
import pytest

import rlrecord
from rlrecord.format.layout import CONTEXT_COLUMNS
from rlrecord.jobs.verification.verify import verify
from rlrecord.storage import file_plan
from rlrecord.storage.parquet import checksums
from tests.support.numbered import dead_journal, numbered, numbers_in, write_numbered

#: Every how many bytes a bit is flipped.
STRIDES = [13, pytest.param(1, marks=pytest.mark.slow)]


@contextlib.contextmanager
def flipped(file, offset, bit=0):
    whole = file.read_bytes()
    changed = bytearray(whole)
    changed[offset] ^= 1 << bit
    file.write_bytes(changed)
    yield
    file.write_bytes(whole)


def offsets_that_pass(folder, file, stride):
    """Each flip gives the right data or an error that names the file."""
    rng, passed = random.Random(0), set()
    context = rlrecord.open(folder).to_arrow(CONTEXT_COLUMNS)
    size = file.stat().st_size
    for offset in sorted({*range(0, size, stride), *range(32), *range(size - 12, size)}):
        with flipped(file, offset, rng.randrange(8)):
            try:
                assert rlrecord.open(folder).to_arrow(CONTEXT_COLUMNS) == context
                assert numbers_in(folder) == [0, 1], offset
                passed.add(offset)
            except rlrecord.DamageError as error:
                assert str(file) in str(error)
    return passed


@pytest.fixture
def sealed(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        write_numbered(writer, range(2))
    return next(tmp_path.glob("policy=a/*"))


@pytest.mark.parametrize("stride", STRIDES)
def test_flips_throughout_a_file(tmp_path, sealed, stride):
    # Only the magic number at the start is never read.
    assert offsets_that_pass(tmp_path, sealed, stride) == {0, 1, 2, 3}
    with flipped(sealed, 0):
        assert str(sealed) in verify(tmp_path).problems[0].message


@pytest.mark.parametrize("stride", STRIDES)
def test_flips_throughout_a_journal(tmp_path, stride):
    assert offsets_that_pass(tmp_path, dead_journal(tmp_path, range(2)), stride) == set()


@pytest.mark.parametrize("bit", range(8))
def test_a_flip_in_the_version_is_not_taken_for_a_newer_format(tmp_path, sealed, bit):
    offset = sealed.read_bytes().index(b'{"version":1') + len(b'{"version":')
    with flipped(sealed, offset, bit), pytest.raises(rlrecord.DamageError):
        rlrecord.open(tmp_path)


@pytest.mark.parametrize("size", [0, 3, 8, 12, 1000, -1])
def test_a_file_that_was_cut_short(tmp_path, sealed, size):
    sealed.write_bytes(sealed.read_bytes()[:size])
    with pytest.raises(rlrecord.DamageError, match=sealed.name):
        rlrecord.open(tmp_path)


@pytest.mark.parametrize(
    ("place", "kept"), [("page", [1, 2, 3, 4, 5]), ("footer", [3, 4, 5]), ("journal", [0, 1, 2, 3, 5])]
)
def test_skip_damaged_reads_the_rest(tmp_path, monkeypatch, place, kept):
    monkeypatch.setattr(file_plan, "ROW_GROUP_BYTES", 1)
    with rlrecord.Writer(tmp_path) as writer:
        for number in range(6):
            writer.write({"x": np.full(20, 1000 + number)})
            if number == 2:
                writer.flush()
        file = next(tmp_path.glob("_journal/*" if place == "journal" else "policy=*/*"))
        data = file.read_bytes()
        offsets = {"page": 30, "footer": checksums.footer_start(data) + 50, "journal": data.find(np.full(2, 1004).data)}
        with flipped(file, offsets[place]):
            with pytest.raises(rlrecord.DamageError, match=f"{file.name}.*skip_damaged=True"):
                rlrecord.open(tmp_path).to_arrow()
            with pytest.warns(rlrecord.RLRecordWarning, match=file.name):
                rest = rlrecord.open(tmp_path, skip_damaged=True)
            assert rest.to_numpy()["x"].tolist() == np.repeat(np.add(kept, 1000), 20).tolist()


def test_a_damaged_journal_is_never_sealed_as_data(tmp_path):
    writer = rlrecord.Writer(tmp_path)
    writer.write_batch(numbered(0))
    with flipped(next(tmp_path.glob("_journal/*")), -1), pytest.raises(rlrecord.WriteError, match="fails its checksum"):
        writer.close()
    assert not list(tmp_path.rglob("*.parquet"))
