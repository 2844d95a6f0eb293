"""Windows reads everything, and is refused before anything is written. A process without POSIX stands in for it."""

import errno
import json
import ntpath
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

import rlrecord
from rlrecord.storage.files import location
from rlrecord.storage.files.location import Location
from tests.release import frozen
from tests.storage.steps import contents

# Libraries choose their calls by the system's name, so they are imported before those calls go.
WITHOUT_POSIX = """
import concurrent.futures.thread, json, mmap, os, signal, sys
import fsspec, pandas, pyarrow.parquet, rich.progress, typer.testing
for module, names in [
    (os, "fork register_at_fork pread preadv pwrite readv writev fdatasync getuid sched_getaffinity sysconf uname"),
    (os, "O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK posix_fadvise statvfs"),
    (mmap, "MAP_PRIVATE MAP_SHARED MAP_ANONYMOUS PROT_READ PROT_WRITE"),
    (signal, "SIGPIPE SIGKILL SIGHUP SIGALRM"),
]:
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))

def refuse_descriptors(event, arguments):
    # On Windows, `os.open` gives a file in text mode, and fails for a folder.
    if event == "open" and arguments[1] is None and sys._getframe(1).f_globals["__name__"].startswith("rlrecord"):
        raise AssertionError(f"os.open{arguments}")
sys.addaudithook(refuse_descriptors)
import rlrecord
"""
READ = """
import pickle
from tests.support.cli import run_cli
path = sys.argv[1]
data = rlrecord.open(path)
walker = data.filter(policy_id="walker")
names = ("info", "schema", "head", "episodes", "verify")
commands = [run_cli(name, path + "/policy=walker", "--json") for name in names]
print(json.dumps({
    "rows": [len(data), len(rlrecord.open(path + "/policy=w*")), len(data.to_arrow("policy_id"))],
    "obs": pickle.loads(pickle.dumps(walker)).to_numpy()["obs"].tolist(),
    "frames": int(data.filter(policy_id="red/eye").to_numpy()["obs"][0].sum()),
    "return": walker.summary()["return"].tolist(),
    "episodes": [len(episode) for episode in walker.episodes()],
    "sampled": sorted(int(t) for batch in walker.sampler(2, columns=["t"]) for t in batch["t"]),
    "problems": [problem.kind for problem in rlrecord.verify(path).problems],
    "errors": [result.stderr for result in commands if result.stderr or not json.loads(result.stdout)],
    "csv": run_cli("export", path, "--policy", "walker", "-c", "t").stdout.split(),
}))
"""
WRITE = """
folder = sys.argv[1]
for call in (
    lambda: rlrecord.Writer(folder + "/new/run"),
    lambda: rlrecord.Writer("memory://run"),
    lambda: rlrecord.convert(folder + "/old.json", folder + "/new/run"),
    lambda: rlrecord.compact(folder + "/run", folder + "/new/run"),
    lambda: rlrecord.recover(folder + "/run", force=True),
):
    try:
        call()
    except rlrecord.WriteError as error:
        print(error)
"""


def run_without_posix(code, path):
    result = subprocess.run([sys.executable, "-c", WITHOUT_POSIX + code, path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize("name", ["sealed", "journalled"])
def test_reading_needs_no_posix(name):
    assert json.loads(run_without_posix(READ, frozen.FOLDER / name)) == {
        "rows": [11, 5, 11],
        "obs": [[t, -t] for t in range(5)],
        "frames": sum(number % 251 for number in range(3 * 1024)),
        "return": [10],
        "episodes": [5],
        "sampled": [0, 1, 2, 3, 4],
        "problems": ["join"],  # The halves in the frozen camera's new_obs are not those of its next obs.
        "errors": [],
        "csv": ['"t"', "0", "1", "2", "3", "4"],
    }


def test_writing_is_refused_before_anything_is_made(tmp_path, monkeypatch):
    monkeypatch.setenv("RLRECORD_SPOOL", str(tmp_path / "spool"))
    shutil.copytree(frozen.FOLDER / "journalled", tmp_path / "run")
    (tmp_path / "old.json").write_text('{"type": "SampleBatch", "obs": [0], "rewards": [1.0], "terminateds": [true]}')
    before = contents(tmp_path)
    errors = run_without_posix(WRITE, tmp_path).splitlines()
    assert ["on Windows, rlrecord only reads" in error for error in errors] == [True] * 5
    assert contents(tmp_path) == before


@pytest.fixture
def windows_paths(monkeypatch):
    monkeypatch.setattr(location, "os", types.SimpleNamespace(**vars(os) | {"path": ntpath, "sep": "\\"}))


@pytest.mark.parametrize(
    ("given", "path", "parent"),
    [
        ("C:\\runs\\ppo\\", "C:/runs/ppo", "C:/runs"),
        (r"C:\runs\*\policy=a", "C:/runs/*/policy=a", "C:/runs/*"),
        ("C://runs", "C:/runs", "C:/"),
        ("C:\\", "C:/", "C:/"),
        (r"\\server\share\ppo", "//server/share/ppo", "//server/share"),
        ("\\\\server\\share\\", "//server/share", "//server/share"),
        (r"\\?\C:\runs\ppo", "C:/runs/ppo", "C:/runs"),
        (r"\\?\UNC\server\share\ppo", "//server/share/ppo", "//server/share"),
    ],
)
def test_a_windows_path_has_forward_slashes(windows_paths, given, path, parent):
    found = Location.parse(given)
    assert (found.path, found.parent.path) == (path, parent)
    assert found.at(ntpath.join(path, "file")) == found / "file"
    assert (found / "file").parent == found


def test_a_glob_is_not_an_invalid_name(monkeypatch):
    def stat(path, **options):
        if "*" in str(path):
            error = OSError(errno.EINVAL, "The filename, directory name, or volume label syntax is incorrect")
            error.winerror = 123
            raise error
        return real(path, **options)

    real = os.stat
    monkeypatch.setattr(os, "stat", stat)
    monkeypatch.setattr(Path, "exists", lambda path: os.path.exists(path))  # pathlib knows this error on Windows.
    monkeypatch.setattr(location, "os", types.SimpleNamespace(**vars(os) | {"sep": "\\"}))
    assert len(rlrecord.open(frozen.FOLDER / "sea*" / "policy=w*")) == 5


def test_elsewhere_a_backslash_is_part_of_a_name(tmp_path):
    with rlrecord.Writer(tmp_path / "a\\b") as writer:
        writer.write({"rewards": [1.0]})
    assert [path.name for path in tmp_path.iterdir()] == ["a\\b"]
    assert len(rlrecord.open(tmp_path)) == 1
