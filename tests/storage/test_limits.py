"""Footers that claim the absurd, most of them with a valid checksum, read in a process with little memory."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.format.objects.values import MAX_DEPTH
from rlrecord.storage.parquet import checksums
from tests.support.numbered import run_python

ROWS = 12345
READ_UNDER_A_CAP = """
    import json, resource, time
    from pathlib import Path
    from rlrecord.dataset.scan import Scan

    def read(file):
        data = rlrecord.open(file)
        return data.to_arrow(), data.to_numpy(), list(Scan.open(file).batches())

    read(Path(path, "honest.parquet"))
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 256 * 2**20, -1))
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20, -1))
    for file in Path(path).iterdir():
        try:
            read(file)
            print(json.dumps([file.stem, "read"]), flush=True)
        except Exception as error:
            print(json.dumps([file.stem, f"{type(error).__name__}: {error}"]), flush=True)
"""


def varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def text(data):
    return varint(len(data)) + data


def framed(body, thrift):
    footer = thrift + len(thrift).to_bytes(4, "little") + b"PAR1"
    return body + (checksums.fill_in(footer, []) if checksums.has_checksum(footer) else footer)


def forged(data, change, rows=ROWS):
    """With a changed footer whose checksum is right. `rows` is stated in Parquet's own metadata too."""
    start = checksums.footer_start(data)
    old = pq.read_metadata(pa.BufferReader(data)).metadata[b"rlrecord"]
    document = json.loads(old)
    document["row_groups"][0][0][4] = rows
    change(document)
    new = json.dumps(document, separators=(",", ":")).replace('"DEEP"', "[" * 100_000 + "]" * 100_000).encode()
    thrift = data[start:-8].replace(b"\x16" + varint(2 * ROWS), b"\x16" + varint(2 * rows))
    return framed(data[:start], thrift.replace(text(old), text(new)))


def deep_parquet_schema(depth, document=None):
    """A Thrift footer by hand: groups of one child each, down to a column of ints."""
    schema = b"\x35\x02\x18\x01a\x15\x02\x00" * depth + b"\x15\x02\x25\x02\x18\x01a\x00"
    keys = b"\x19\x1c\x18" + text(b"rlrecord") + b"\x18" + text(document) + b"\x00" if document else b""
    return framed(b"PAR1", b"\x15\x02\x19\xfc" + varint(depth + 1) + schema + b"\x16\x00\x19\x0c" + keys + b"\x00")


def column(index, *, in_layout=True, **fields):
    def change(document):
        document["columns"][index].update(fields)
        if in_layout:
            document["layouts"][0]["leaves"][index].update(fields)

    return change


def nested(depth):
    def change(document):
        children = document["layouts"][0]["tree"][1]
        for _ in range(depth):
            children[0][1] = ["dict", [["a", children[0][1]]]]

    return change


def entry(index, value):
    return lambda document: document["row_groups"][0][0].__setitem__(index, value)


#: The change, and what the error must say.
CLAIMS = {
    "rows that Parquet denies": (entry(4, ROWS * 1000), "disagrees"),
    "negative rows": (entry(4, -1), "count of rows"),
    "rows as text": (entry(4, "many"), "malformed"),
    "a layout that is not there": (entry(3, 10**9), "layout's index"),
    "no agents": (entry(10, 5), "agents"),
    "a huge row": (column(0, shape=[2**20, 2**20]), "is over 2,147,483,647 bytes"),
    "a huge dimension": (column(0, shape=[0, 2**62]), "a dimension"),
    "a negative dimension": (column(0, shape=[2, -1]), "a dimension"),
    "text for a dimension": (column(0, shape=["a", 2**40]), "a dimension"),
    "a list for a dimension": (column(0, shape=[[1], 2**27]), "a dimension"),
    "many dimensions": (column(0, shape=[1] * 10_000), "dimensions"),
    "a wide list": (column(0, shape=[2**28]), "limit for a file of its size"),
    "wide bytes": (column(1, shape=[2**30]), "limit for a file of its size"),
    "another width": (column(1, shape=[2048]), "types that the footer states"),
    "a shape that its layout denies": (column(0, in_layout=False, shape=[3]), "disagrees"),
    "a huge dtype": (column(1, dtype="V2000000000"), "is over"),
    "pointers": (column(1, dtype="O", shape=[128]), "Python objects"),
    "a deep path": (column(0, in_layout=False, path=["a"] * 5000, nesting=["dict"] * 4999), "levels deep"),
    "a deep tree": (nested(70), "levels deep"),
    "deep JSON": (lambda document: document["run"].update(user="DEEP"), "malformed"),
    "no row groups": (lambda document: document.update(row_groups=[]), "without parts"),
    "no columns": (lambda document: document.update(columns=[]), "disagrees"),
}
OTHERS = {
    "a trillion rows": "count of rows",
    "two billion rows": "limit for a file of its size",
    "a few more rows": "",
    "a deep Parquet schema": "nested",
    "a deep foreign schema": "",
    "a footer longer than its file": "does not end in a Parquet footer",
    "a huge footer": "the limit is 134,217,728",
    "a huge Thrift list": "",
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    run, folder = tmp_path_factory.mktemp("run"), tmp_path_factory.mktemp("forged")
    with rlrecord.Writer(run) as writer:
        writer.write({"obs": np.zeros((ROWS, 2), np.float32), "image": np.zeros((ROWS, 1024), np.uint8)})
    data = next(run.rglob("*.parquet")).read_bytes()
    document = pq.read_metadata(pa.BufferReader(data)).metadata[b"rlrecord"]
    files = {name: forged(data, change) for name, (change, _) in CLAIMS.items()} | {
        "honest": forged(data, lambda _: None),
        "a trillion rows": forged(data, lambda _: None, 10**12),
        "two billion rows": forged(data, lambda _: None, 2 * 10**9),
        "a few more rows": forged(data, lambda _: None, ROWS + 5),
        "a deep Parquet schema": deep_parquet_schema(200_000, document),
        "a deep foreign schema": deep_parquet_schema(200_000),
        "a footer longer than its file": data[:-8] + b"\xff\xff\xff\xffPAR1",
        "a huge Thrift list": framed(b"PAR1", b"\x15\x02\x19\xfc" + varint(2**31 - 1) + document),
    }
    for name, content in files.items():
        (folder / f"{name}.parquet").write_bytes(content)
    with (folder / "a huge footer.parquet").open("wb") as sparse:
        sparse.seek(2**30)
        sparse.write((2**30 - 4).to_bytes(4, "little") + b"PAR1")
    yield dict(map(json.loads, run_python(READ_UNDER_A_CAP, folder).splitlines()))
    (folder / "a huge footer.parquet").unlink()


def test_a_forged_footer_with_true_claims_is_read(answers):
    assert answers["honest"] == "read"


@pytest.mark.parametrize("name", [*CLAIMS, *OTHERS])
def test_it_is_refused(answers, name):
    assert answers[name].startswith("DamageError")
    before, cause = answers[name].split(" is damaged: ")
    assert before.endswith(f"{name}.parquet")
    assert (CLAIMS[name][1] if name in CLAIMS else OTHERS[name]) in cause
    assert "checksum" not in cause


def test_the_deepest_nesting_that_can_be_written_is_read(tmp_path):
    obs = np.arange(2)
    for _ in range(MAX_DEPTH):
        obs = {"a": obs}
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"obs": obs})
    assert rlrecord.open(tmp_path).to_arrow("obs")[0].to_pylist() == [0, 1]


def test_a_wide_schema_is_not_taken_for_a_deep_one(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({f"c{number}": np.full((1, 2), number) for number in range(400)})
    assert rlrecord.open(tmp_path).to_numpy("c399")["c399"].tolist() == [[399, 399]]
