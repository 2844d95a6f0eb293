"""`compact(plain_encodings=True)`, whose files are for readers that know only Parquet 1.0's encodings and pages."""

import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.storage.parquet.thrift import Reader
from tests.support.cli import run_cli
from tests.support.footers import validate_footers

OLD_ENCODINGS = {"PLAIN", "RLE", "RLE_DICTIONARY"}
DATA_PAGE, DATA_PAGE_V2 = 0, 3


@pytest.fixture
def source(tmp_path):
    random = np.random.default_rng(0)
    frames = random.integers(0, 256, (21, 32, 32, 3), np.uint8)
    columns = {
        "eps_id": np.arange(20) // 10,
        "t": np.arange(20) % 10,
        "obs": frames[:-1],
        "new_obs": frames[1:],
        "actions": random.random((20, 3), np.float32),
        "rewards": random.random(20),
        "half": random.random(20).astype(np.float16),
        "brain": random.random((20, 2)).astype(ml_dtypes.bfloat16),
        "infos": [{"score": step / 7, "at": [step / 2, 1.5]} for step in range(20)],
    }
    with rlrecord.Writer(tmp_path / "run") as writer:
        writer.write(columns, iteration=1)
    return tmp_path / "run"


def encodings_and_pages(folder):
    """Every encoding that a footer names, and the type in the header of each column's first data page."""
    encodings, pages = set(), set()
    for file in folder.rglob("*.parquet"):
        metadata, data = pq.read_metadata(file), file.read_bytes()
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for column in map(group.column, range(group.num_columns)):
                encodings.update(column.encodings)
                header = Reader(data[column.data_page_offset :])
                next(header.fields())
                pages.add(header.signed())
    return encodings, pages


@pytest.mark.parametrize("where", [[], ["--ray"]])
def test_every_column_is_plain_and_holds_the_same(source, tmp_path, request, where):
    if where:
        request.getfixturevalue("ray_cluster")
    plain, default = tmp_path / "plain", tmp_path / "default"
    result = run_cli("compact", source, plain, "--plain-encodings", "--typed-infos", *where)
    assert result.exit_code == 0, result.stderr
    assert encodings_and_pages(plain) == (OLD_ENCODINGS, {DATA_PAGE})
    assert rlrecord.verify(plain).ok
    validate_footers(plain)

    rlrecord.compact(source, default, typed_infos=True)
    assert encodings_and_pages(default) == (
        OLD_ENCODINGS | {"BYTE_STREAM_SPLIT", "DELTA_BINARY_PACKED"},
        {DATA_PAGE_V2},
    )
    assert pq.read_table(plain).equals(pq.read_table(default))
    assert rlrecord.open(plain).to_arrow().equals(rlrecord.open(source).to_arrow())


def test_the_option_is_true_or_false(source, tmp_path):
    with pytest.raises(rlrecord.ConfigError, match="plain_encodings is 'no'"):
        rlrecord.compact(source, tmp_path / "out", plain_encodings="no")
