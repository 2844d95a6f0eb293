import gzip
import io
import json
import uuid
import zipfile

import fsspec
import numpy as np
import pytest

import rlrecord
from rlrecord.interchange.rllib_files.parsing.packed import pack
from tests.support.cli import run_cli
from tests.support.rllib_json import as_lines, convert_lines, converted, steps, write_lines
from tests.support.s3 import SECRET, s3, s3_server  # noqa: F401

LINES = as_lines(steps(1), steps(2))
IDS = [1, 1, 1, 2, 2, 2]


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def ids(data):
    return data.to_numpy()["eps_id"].tolist()


FORMS = {
    "bom.json": b"\xef\xbb\xbf" + LINES,
    "utf16.json": LINES.decode().replace("\n", "\r\n").encode("utf-16"),
    "crlf.json": LINES.replace(b"\n", b"\r\n"),
    "blank.json": b"\n \t\n" + LINES.replace(b"\n", b"\n\r\n"),
    "unended.json": LINES.rstrip(),
    "UPPER.JSON": LINES,
    "[1].jsonl": LINES,
    "a.json.GZ": gzip.compress(LINES),
    "misnamed.json": gzip.compress(LINES),
    "a.ZIP": zipped(**{"x/1.json": as_lines(steps(1)), "x/2.json.gz": gzip.compress(as_lines(steps(2)))}),
    "mac.zip": zipped(**{"../a.json": LINES, "__MACOSX/._a.json": b"\0\5", "README.txt": b"hello"}),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("given", ["file", "folder"])
def test_the_form_of_a_file_changes_nothing_and_nothing_is_extracted(tmp_path, name, given):
    file = tmp_path / "in" / name
    file.parent.mkdir()
    file.write_bytes(FORMS[name])
    rlrecord.convert(file if given == "file" else file.parent, tmp_path / "out")
    assert ids(rlrecord.open(tmp_path / "out")) == IDS
    assert [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".parquet"] == [file]
    assert file.read_bytes() == FORMS[name]


def test_each_file_is_read_once_and_tunes_own_are_passed_over(tmp_path):
    first = write_lines(tmp_path / "run/trial/output-1.json", steps(1))
    write_lines(tmp_path / "run/trial/output-2.json", steps(2))
    for name in ("params.json", "result.json", ".hidden.json", "notes.txt"):
        write_lines(first.parent / name, {"lr": 0.1})
    (first.parent / "output-1.zip").write_bytes(zipped(**{first.name: first.read_bytes()}))
    (tmp_path / "link").symlink_to(first.parent)
    rlrecord.convert([first, tmp_path / "run", tmp_path / "link", f"{tmp_path}/run/**/*.json"], tmp_path / "out")
    assert ids(rlrecord.open(tmp_path / "out")) == IDS


@pytest.mark.parametrize(
    ("name", "cause"), [("no", "does not exist"), ("*.x", "Nothing matches"), (".", "holds no file")]
)
def test_a_source_without_files(tmp_path, name, cause):
    with pytest.raises(rlrecord.DatasetNotFoundError, match=cause):
        rlrecord.convert(tmp_path / name, tmp_path / "out")


@pytest.mark.parametrize("content", [b"", b"\n", LINES[:20], as_lines(steps(1, 0, 0))])
def test_a_source_without_steps(tmp_path, content):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(rlrecord.ConversionError, match=r"no step in .*a\.json"):
        converted(tmp_path / "a.json")
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_a_last_line_cut_anywhere_is_skipped_with_a_warning(tmp_path):
    last = json.dumps(steps(3, infos=[{"é": {}}] * 3), ensure_ascii=False).encode()
    cuts = [last[:size] for size in range(1, len(last))] + [b"\0" * 9, last[:9] + b"\0" * 9]
    for number, cut in enumerate(cuts):
        (tmp_path / f"{number}.json").write_bytes(LINES + cut)
    with pytest.warns(rlrecord.RLRecordWarning, match=rf"{len(cuts)} last lines cut short.*/0\.json, line 3"):
        result = rlrecord.convert(tmp_path, tmp_path / "out")
    assert (result.steps, result.cut_short) == (6 * len(cuts), len(cuts))


@pytest.mark.parametrize("damaged", [gzip.compress(LINES * 9)[:-9], zipped(a=LINES)[:-9], zipped(a=LINES), b"PAR1...."])
def test_a_damaged_archive_or_table_stops_it_or_is_skipped(tmp_path, damaged):
    write_lines(tmp_path / "in/a.json", steps(7))
    (tmp_path / "in/b.gz").write_bytes(damaged)
    with pytest.raises(rlrecord.ConversionError, match=r"b\.gz"):
        converted(tmp_path / "in")
    with pytest.warns(rlrecord.RLRecordWarning, match="1 damaged file"):
        assert ids(converted(tmp_path / "in", skip_bad=True))[:3] == [7, 7, 7]


def test_a_line_past_the_limit_is_refused(tmp_path):
    with pytest.raises(rlrecord.ConversionError, match="line 2: it is longer than the limit of 1,000 bytes"):
        convert_lines(tmp_path, steps(1), steps(3, 0, 100), steps(2), max_line_bytes=1000)
    with pytest.warns(rlrecord.RLRecordWarning, match="1 bad line"):
        columns = convert_lines(tmp_path, steps(1), steps(3, 0, 100), steps(2), max_line_bytes=1000, skip_bad=True)
    assert columns["eps_id"].tolist() == IDS


@pytest.mark.parametrize("per_row", [False, True])
def test_a_line_that_unpacks_past_the_limit_is_refused(tmp_path, per_row):
    obs = np.zeros((3, 10_000), np.uint8)
    with pytest.raises(rlrecord.ConversionError, match="line 1: it unpacks to more than the limit of 20,000 bytes"):
        convert_lines(tmp_path, steps(obs=list(map(pack, obs)) if per_row else pack(obs)), max_line_bytes=10_000)


def test_a_line_of_many_megabytes(tmp_path):
    frames = np.zeros((1301, 84, 84, 4), np.uint8)
    frames[:, 0, 0, 0] = np.arange(1301) % 251
    line = steps(1, 0, 1300, obs=pack(frames[:-1]), new_obs=pack(frames[1:]), padding=["x" * 14_000] * 1300)
    columns = convert_lines(tmp_path, line)
    assert np.array_equal(columns["obs"], frames[:-1]) and np.array_equal(columns["new_obs"], frames[1:])
    assert len(set(columns["batch_id"])) > 1


def test_urls_in_memory():
    root = f"memory://{uuid.uuid4().hex}"
    fs = fsspec.filesystem("memory")
    fs.pipe_file(f"{root}/in/a.zip", FORMS["a.ZIP"])
    assert rlrecord.convert(f"{root}/in", f"{root}/out").steps == 6
    assert rlrecord.convert(f"{root}/in/*.zip", f"{root}/out").already_done
    assert ids(rlrecord.open(f"{root}/out")) == IDS
    assert all(name.endswith(".parquet") and "/." not in name for name in fs.find(f"{root}/out"))
    fs.rm(root, recursive=True)


def test_export_to_s3(s3, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.storage_options["endpoint_url"])  # Even if the options get lost.
    rlrecord.convert(write_lines(tmp_path / "a.json", steps(1)), tmp_path / "run")
    options = [
        f"--storage-option={key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in s3.storage_options.items()
    ]
    result = run_cli("export", tmp_path / "run", "-f", "rllib-json", "-o", f"{s3.url}/back.json", *options)
    assert result.exit_code == 0, result.stderr
    assert json.loads(s3.fs.cat_file(f"{s3.name}/back.json"))["rewards"] == [0.5, 1.5, 2.5]


def test_urls_on_s3(s3):  # noqa: F811
    options = {"storage_options": s3.storage_options}
    s3.fs.pipe_file(f"{s3.name}/in/a.zip", FORMS["a.ZIP"])
    s3.fs.pipe_file(f"{s3.name}/in/b.json.gz", gzip.compress(as_lines(steps(3))))
    s3.fail("GET", "b.json.gz", denied=True, message=SECRET)
    with pytest.raises(rlrecord.ReadError, match=r"b\.json\.gz") as caught:
        rlrecord.convert(f"{s3.url}/in", f"{s3.url}/out", **options)
    assert SECRET not in str(caught.value)
    assert s3.keys() == ["in/a.zip", "in/b.json.gz"]
    s3.heal()
    rlrecord.convert(f"{s3.url}/in", f"{s3.url}/out", **options)
    assert rlrecord.convert(f"{s3.url}/in", f"{s3.url}/out", **options).already_done
    assert ids(rlrecord.open(f"{s3.url}/out", **options)) == [*IDS, 3, 3, 3]
    assert all(key.startswith(("in/", "out/policy=default_policy/")) for key in s3.keys())  # noqa: SIM118


@pytest.mark.parametrize(
    ("archive", "content", "extracted"),
    [
        ("a.json.gz", gzip.compress(LINES), "a.json"),
        ("data.zip", zipped(**{"run/a.json": LINES}), "run/a.json"),
        ("data.zip", zipped(**{"a.json": LINES}), "data/a.json"),
    ],
    ids=["gzip", "folder in the zip", "folder named after the zip"],
)
@pytest.mark.parametrize("is_copy", [True, False])
def test_a_file_beside_its_archive_counts_once_if_it_is_a_copy(tmp_path, archive, content, extracted, is_copy):
    lines = [steps(1), steps(2 if is_copy else 3)]
    assert len(as_lines(*lines)) == len(LINES)
    write_lines(tmp_path / "json" / extracted, *lines)
    (tmp_path / "json" / archive).write_bytes(content)
    assert sorted(ids(converted(tmp_path / "json"))) == sorted(IDS if is_copy else [*IDS, 1, 1, 1, 3, 3, 3])
