"""An export appears whole or not at all, and replaces nothing but another."""

import os
import signal
import subprocess
import sys

import h5py
import pytest

from rlrecord.interchange.exporting import hdf5
from tests.interchange.exporting.played import IMAGE, Noise, export, recorded
from tests.support.s3 import s3, s3_server  # noqa: F401

OUTPUTS = {"minari": "name-v0", "d3rlpy": "name.h5"}
each_format = pytest.mark.parametrize("file_format", OUTPUTS)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def out(tmp_path):
    recorded(tmp_path / "run", Noise(IMAGE), 8)
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@each_format
def test_only_overwrite_replaces_an_export(tmp_path, out, file_format):
    output = out / OUTPUTS[file_format]
    export(tmp_path / "run", file_format, output)
    first = contents(out)
    recorded(tmp_path / "other", episodes=1)
    assert "add --overwrite" in export(tmp_path / "other", file_format, output, fails=True)
    assert contents(out) == first
    export(tmp_path / "other", file_format, output, "--overwrite")
    assert contents(out) != first and contents(out).keys() == first.keys()


@each_format
@pytest.mark.parametrize("other", ["text", "hdf5", "folder", "dataset", "an export with notes"])
def test_overwrite_destroys_nothing_else(tmp_path, out, file_format, other):
    output = out / "name-v0"
    if other == "text":
        output.write_text("mine")
    elif other == "hdf5":
        h5py.File(output, "w").close()
    elif other == "folder":
        (output / "data").mkdir(parents=True)
        h5py.File(output / "data/main_data.hdf5", "w").close()
        (output / "data/metadata.json").write_text("{}")
    elif other == "dataset":
        recorded(output)
    else:
        export(tmp_path / "run", "minari", output)
        (output / "data/notes.txt").write_text("mine")
    before = contents(out)
    assert "Choose another name." in export(tmp_path / "run", file_format, output, "--overwrite", fails=True)
    assert contents(out) == before


@pytest.mark.slow
@each_format
def test_a_full_disk_is_reported_and_the_earlier_export_stays(tmp_path, out, file_format):
    output = out / OUTPUTS[file_format]
    export(tmp_path / "run", file_format, output)
    before = contents(out)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    script = f"{limit}; from rlrecord.cli.main import main; main()"
    command = [sys.executable, "-c", script, "export", tmp_path / "run", "-f", file_format, "-o", output, "--overwrite"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert result.stderr.startswith(f"error: Cannot write {output}: File too large") and contents(out) == before


@each_format
def test_ctrl_c_inside_hdf5_leaves_nothing(tmp_path, out, file_format, monkeypatch, ctrl_c):
    write = hdf5._ErrorKeepingFile.write

    def interrupted(file, data):
        if file.tell() > 20_000:
            os.kill(os.getpid(), signal.SIGINT)
        return write(file, data)

    monkeypatch.setattr(hdf5._ErrorKeepingFile, "write", interrupted)
    assert "Interrupted" in export(tmp_path / "run", file_format, out / OUTPUTS[file_format], fails=130)
    assert contents(out) == {}


@pytest.mark.slow
@each_format
def test_a_url_gets_the_same_files_and_keeps_them_if_an_upload_fails(tmp_path, out, file_format, s3, monkeypatch):  # noqa: F811
    monkeypatch.setattr("rlrecord.storage.files.store.RETRY_PAUSES_S", ())
    monkeypatch.setitem(sys.modules["fsspec"].config.conf, "s3", s3.storage_options)
    url = f"{s3.url}/{OUTPUTS[file_format]}"
    export(tmp_path / "run", file_format, out / OUTPUTS[file_format])
    local = {name: content for name, content in contents(out).items() if content}

    def uploaded():
        return {name: s3.fs.cat_file(f"{s3.name}/{name}") for name in s3.files()}

    export(tmp_path / "run", file_format, url)
    assert uploaded() == local
    recorded(tmp_path / "other", episodes=1)
    assert "add --overwrite" in export(tmp_path / "other", file_format, url, fails=True)
    s3.fail("PUT", ".tmp" if file_format == "minari" else ".h5", denied=True)
    assert "Cannot write" in export(tmp_path / "other", file_format, url, "--overwrite", fails=True)
    assert uploaded() == local
    s3.heal()
    export(tmp_path / "other", file_format, url, "--overwrite")
    assert uploaded() != local and uploaded().keys() == local.keys()


@pytest.mark.parametrize("name", ["name", "name-v0/data", "na.me-v0"])
def test_a_folder_whose_name_is_no_id_is_refused(tmp_path, out, name):
    assert "as in -o out/cartpole-v0" in export(tmp_path / "run", "minari", out / name, fails=True)
    assert contents(out) == {}


@each_format
def test_a_missing_h5py_is_named(tmp_path, out, file_format, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert "rlrecord[hdf5]" in export(tmp_path / "run", file_format, out / OUTPUTS[file_format], fails=True)


def test_exports_need_neither_their_library_nor_ray_nor_torch(tmp_path, out):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["minari", "d3rlpy", "ray", "torch"]))
from rlrecord.cli.main import build_app
for file_format, name in {OUTPUTS}.items():
    build_app()(["export", "run", "-f", file_format, "-o", "out/" + name], standalone_mode=False)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    assert sorted(path.name for path in out.iterdir()) == sorted(OUTPUTS.values())
