"""A new format is one module and one line in a table."""

import subprocess
import sys

import pytest

import rlrecord
from rlrecord.interchange.formats import EXPORT_FORMATS, SOURCE_FORMATS, ExportFormat
from tests.support.cli import run_cli
from tests.support.rllib_json import steps, write_lines

TOY = "tests.interchange.toy_format"


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A folder in the toy format. RLlib's format would pass over a `metadata.json`, and refuse these lines."""
    monkeypatch.setattr("rlrecord.jobs.convert.SOURCE_FORMATS", {"toy": TOY, **SOURCE_FORMATS})
    (tmp_path / "a.toy").mkdir()
    (tmp_path / "a.toy" / "metadata.json").write_text("1 2\n3\n")
    (tmp_path / "a.toy" / "more.json").write_text("4\n")
    return tmp_path / "a.toy"


@pytest.mark.parametrize("ray", [False, True])
def test_a_source_format_gets_all_that_convert_does(source, tmp_path, ray, request):
    if ray:
        request.getfixturevalue("ray_cluster")
    calls = []
    with pytest.warns(rlrecord.RLRecordWarning, match="It is a toy"):
        done = rlrecord.convert(source, tmp_path / "out", ray=ray, progress=lambda *call: calls.append(call))
    assert (done, calls[-1]) == (rlrecord.Conversion(steps=4, files=2), (8, 8))
    assert sorted(rlrecord.open(tmp_path / "out").to_numpy()["rewards"]) == [1, 2, 3, 4]
    assert rlrecord.convert(source, tmp_path / "out").already_done


def test_a_source_without_steps_and_a_mix_of_formats_are_refused(source, tmp_path):
    lines = write_lines(tmp_path / "a.json", steps(1))
    with pytest.raises(rlrecord.ConfigError, match="different formats, rllib and toy"):
        rlrecord.convert([source, lines], tmp_path / "out")
    (tmp_path / "empty.toy").touch()
    with pytest.raises(rlrecord.ConversionError, match=r"no step in .*empty\.toy"):
        rlrecord.convert(tmp_path / "empty.toy", tmp_path / "out")
    assert rlrecord.convert(lines, tmp_path / "out").steps == 3


def test_an_export_format_gets_all_that_export_does(tmp_path, monkeypatch):
    monkeypatch.setitem(EXPORT_FORMATS, "toy", ExportFormat(f"{TOY}:write_rows", (".toy",)))
    monkeypatch.setitem(
        EXPORT_FORMATS, "count", ExportFormat(f"{TOY}:write_count", writes_batches="a number to a file")
    )
    # The command reads its choices as it is imported. Setting the entry first makes the test's end restore it.
    monkeypatch.setitem(sys.modules, "rlrecord.cli.commands.export", None)
    monkeypatch.delitem(sys.modules, "rlrecord.cli.commands.export")
    run = tmp_path / "run"
    with rlrecord.Writer(run) as writer:
        writer.write({"rewards": [1.0, 2.0]})
    assert run_cli("export", run, "-c", "rewards", "-f", "toy").stdout == "1.0 2.0\n"
    run_cli("export", run, "-c", "rewards", "-o", tmp_path / "a.toy")
    run_cli("export", run, "-f", "count", "-o", tmp_path / "count")
    assert [(tmp_path / name).read_text() for name in ("a.toy", "count")] == ["1.0 2.0\n", "2"]
    assert "--format count writes a number to a file. Name it" in run_cli("export", run, "-f", "count").stderr
    assert "--overwrite" in run_cli("export", run, "-f", "count", "-o", tmp_path / "count").stderr
    refusal = run_cli("export", run, "-o", "a.txt").stderr
    assert "nor .toy. Add --format csv|jsonl|rllib-json|minari|d3rlpy|toy|count." in refusal


def test_help_imports_no_format():
    command = [sys.executable, "-X", "importtime", "-m", "rlrecord", "--help"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in report.splitlines()}
    assert "rlrecord.interchange.formats" in imported
    assert imported.isdisjoint({"pyarrow", "fsspec", "rlrecord.interchange.protocols"})
