"""An encoding lives in its codec: nothing else names one, and a new one needs only its line in the table."""

import ast
import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.format.codecs import CODECS, codec_for
from rlrecord.format.codecs.arrays import unrepeated_rows
from rlrecord.format.codecs.base import Codec, fill_absent
from rlrecord.format.columns import are_exact_as_floats
from rlrecord.format.layout import Form
from tests.support.same import assert_same
from tools.local_ray import REPOSITORY

PACKAGE = REPOSITORY / "rlrecord"


def branches_on_encodings(source, *, makes_forms=False):
    """The comparisons that ask for a column's encoding, or for a kind of leaf that has an encoding's name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.Match):
            code = ast.unparse(node)
            inner = list(ast.walk(node))
            names = {item.value for item in inner if isinstance(item, ast.Constant)} & set(CODECS)
            asks_column = any(isinstance(item, ast.Attribute) and item.attr == "encoding" for item in inner)
            asks_form = names and "form.kind" in code and not makes_forms
            if (asks_column and not code.endswith("in CODECS")) or asks_form or names & {"scalar", "fixed_list"}:
                yield code


def test_only_codecs_compare_with_an_encodings_name():
    branches = [
        f"{path.relative_to(PACKAGE)}: {code}"
        for path in PACKAGE.rglob("*.py")
        if path.parent != PACKAGE / "format/codecs"
        for code in branches_on_encodings(path.read_text(), makes_forms=path == PACKAGE / "format/leaves.py")
    ]
    assert branches == []


@pytest.mark.parametrize(
    "code",
    ["c.encoding == 'json'", "c.encoding in _LISTS", "leaf.form.kind != 'text'", "match c.encoding:\n case _: pass"],
)
def test_such_a_comparison_would_be_found(code):
    assert list(branches_on_encodings(code))


def test_the_specification_has_every_encoding():
    schema = (REPOSITORY / "schemas/footer-v1.schema.json").read_text()
    listed, _ = json.JSONDecoder().raw_decode(schema.partition('"encoding": ')[2])
    assert set(listed["enum"]) == set(CODECS)
    page = (REPOSITORY / "docs/format.md").read_text().partition("### Encodings")[2].partition("###")[0]
    assert [name for name in CODECS if f"| `{name}` |" not in page] == []


@pytest.mark.parametrize(
    ("form", "encoding"),
    [
        (Form("array", "float32"), "scalar"),
        (Form("array", "uint8", (1023,)), "fixed_list"),
        (Form("array", "uint8", (1024,)), "bytes"),
        (Form("array", "<c8"), "bytes"),
        (Form("array", "<c8", (0,)), "list"),
        (Form("array", "float32", (4,), per="sequence"), "list"),
        (Form("ragged", "uint8", (-1, 2048)), "list"),
        (Form("text", "<U3"), "text"),
        (Form("json", "object", (2,)), "json"),
    ],
)
def test_which_codec_takes_a_leaf(form, encoding):
    assert codec_for(form) is CODECS[encoding]


class BitsCodec(Codec):
    """Eight bools in a row, such as an action mask, as one byte."""

    name = "bits"

    def takes(self, form):
        return form.is_array and (form.dtype, form.shape) == ("bool", (8,))

    def encode(self, leaf, rows, followed, report):
        return (np.packbits(rows),)

    def column_for(self, leaf, plain):
        return replace(plain, stored="uint8")

    def arrow_type(self, column):
        return pa.uint8()

    def assemble(self, column, leaves, present):
        packed = np.frombuffer(b"".join(buffers[0] for _, _, buffers in leaves), np.uint8)
        return [pa.array(fill_absent(packed, present), mask=None if present is None else ~present)]

    def flat_values(self, column, array):
        return np.unpackbits(array.to_numpy()).view(bool)


def test_a_new_codec_needs_only_its_line_in_the_table(tmp_path, monkeypatch):
    monkeypatch.setitem(CODECS, BitsCodec.name, BitsCodec())
    masks = np.eye(8, dtype=bool)[:3]
    batches = [{"t": np.arange(3), "packed_mask": masks}, {"t": np.arange(1)}]

    def assert_reads_back():
        data = rlrecord.open(tmp_path)
        assert_same([dict(batch) for batch in data.batches()], batches)
        assert data.to_numpy()["packed_mask"].tolist() == [*masks.tolist(), [None] * 8]
        assert data.to_pandas()["packed_mask"][1].tolist() == masks[1].tolist()

    with rlrecord.Writer(tmp_path) as writer:
        for batch in batches:
            writer.write(batch)
        assert_reads_back()
    assert_reads_back()
    [file] = tmp_path.rglob("*.parquet")
    assert pq.ParquetFile(file).read()["packed_mask"].to_pylist() == [128, 64, 32, None]


@pytest.mark.parametrize("width", [1024, 2**16])
def test_only_rows_that_the_next_obs_lacks_are_kept(width):
    frames = np.random.default_rng(0).integers(0, 255, (41, width), np.uint8)
    new_obs = frames[1:].copy()
    new_obs[[0, 16], -1] += 1
    assert np.flatnonzero(unrepeated_rows(new_obs, frames[:-1])).tolist() == [0, 16, 39]


def test_which_ints_are_exact_as_floats():
    assert are_exact_as_floats([np.array([-(2**53), 2**53]), np.empty(0, np.int64)])
    for too_large in (np.array([2**53 + 1]), np.array([-(2**63)]), np.array([2**64 - 1], np.uint64)):
        assert not are_exact_as_floats([np.zeros(1, np.int64), too_large])
