"""A reader written from docs/format.md with pyarrow alone, and the JSON Schema's own tests."""

import base64
import copy
import json
import zlib

import numpy as np
import pyarrow.parquet as pq
import pytest

import rlrecord
from tests.support.footers import VALIDATOR, footer_of

FRAMES = np.random.default_rng(0).integers(0, 255, (5, 20, 20, 3), np.uint8)
BATCH = {
    "obs": {"camera": FRAMES[:-1], "grid": np.arange(24, dtype=np.int16).reshape(4, 2, 3)},
    "new_obs": {"camera": FRAMES[1:]},
    "actions": np.array([3, 1, 4, 1], np.int32),
    "seq_lens": np.array([3, 1]),
    "state_in_0": np.array([[1, 2], [3, 4]], np.float32),
    "infos": [{}, {"x": np.float32(0.5)}, {"key": b"\xff"}, {"pair": (1, 2)}],
}


@pytest.fixture
def file(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(BATCH, policy_id="red/1", agent_id=7, iteration=2)
    (path,) = (tmp_path / "policy=red%2F1").iterdir()
    return path


def test_arrays(file):
    footer, table = footer_of(file), pq.read_table(file, partitioning=None).to_pydict()
    columns = {column["name"]: column for column in footer["columns"]}
    (part,) = footer["row_groups"][0]
    assert part[:9] == [0, 0, 1, 0, 4, "columns", None, "train", 2]
    assert part[10] == [7]
    rebuilt = {}
    for leaf in footer["layouts"][part[3]]["leaves"]:
        column, rows = columns[leaf["name"]], table[leaf["name"]]
        if leaf["kind"] != "array":
            continue
        if column["follows"]:
            rows = [table[column["follows"]][i + 1] if row is None else row for i, row in enumerate(rows)]
        if column["per"] == "sequence":
            rows = [row for row in rows if row is not None]
        flat = (
            np.frombuffer(b"".join(rows), leaf["dtype"])
            if column["encoding"] == "bytes"
            else np.array(rows, leaf["dtype"])
        )
        rebuilt[leaf["name"]] = flat.reshape(len(rows), *leaf.get("shape", []))
    expected = {f"{key}.{inner}": array for key in ("obs", "new_obs") for inner, array in BATCH[key].items()}
    np.testing.assert_equal(rebuilt, expected | {key: BATCH[key] for key in ("actions", "seq_lens", "state_in_0")})
    assert rebuilt["actions"].dtype == np.int32


def test_infos_and_their_notes(file):
    table = pq.read_table(file, partitioning=None).to_pydict()
    assert list(map(json.loads, table["infos"])) == [{}, {"x": 0.5}, {"key": None}, {"pair": [1, 2]}]
    notes = [note and json.loads(note) for note in table["_types.infos"]]
    assert notes == [
        None,
        {"x": "float32"},
        {"key": ["bytes", base64.b64encode(b"\xff").decode()]},
        {"pair": ["tuple", None]},
    ]


def test_checksums(file):
    data, stated = file.read_bytes(), footer_of(file)["crc32"]
    footer = data[-8 - int.from_bytes(data[-8:-4], "little") :]
    at = footer.rindex(b'"crc32":{"footer":"') + 19
    assert f"{zlib.crc32(footer[:at] + footer[at + 8 :]):08x}" == stated["footer"]
    group = pq.read_metadata(file).row_group(0)
    chunks = [group.column(index) for index in range(group.num_columns)]
    starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
    crcs = [
        zlib.crc32(data[start : start + chunk.total_compressed_size])
        for start, chunk in zip(starts, chunks, strict=True)
    ]
    assert "".join(f"{crc:08x}" for crc in crcs) == stated["chunks"]
    assert pq.read_table(file, partitioning=None, page_checksum_verification=True).num_rows == 4


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["version"], 2),
        (["policy_id"], None),
        (["segment"], "../x"),
        (["columns", 0, "encoding"], "pickle"),
        (["columns", 0, "shape"], [-2]),
        (["layouts", 0, "tree"], ["set", []]),
        (["layouts", 0, "leaves", 0, "per"], "episode"),
        (["row_groups", 0, 0, 4], -1),
        (["row_groups", 0, 0, 7], "test"),
        (["policy", "action_space"], {"type": "Box"}),
        (["policy", "transforms"], {"n_step": 0}),
        (["crc32", "footer"], "xyz"),
        (["unknown"], 1),
    ],
)
def test_the_schema_refuses(file, path, value):
    footer = footer_of(file)
    VALIDATOR.validate(footer)
    node = changed = copy.deepcopy(footer)
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value
    assert not VALIDATOR.is_valid(changed)
