"""The package works when it is installed away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

import rlrecord
from tools.local_ray import REPOSITORY


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """The `bin` folder of a new environment, which borrows the dependencies of this one."""
    folder = tmp_path_factory.mktemp(request.param)
    venv.create(folder / "venv")
    python = folder / "venv/bin/python"
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if request.param == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *offline, REPOSITORY, cwd=folder)
        (source,) = folder.glob("*.whl")
    elif (REPOSITORY / ".git").exists():
        source = f"git+file://{REPOSITORY}"
    else:
        pytest.skip("This copy is not a git checkout.")
    run(python, "-m", "pip", "install", *offline, "--ignore-installed", source, cwd=folder)
    return python.parent


def test_the_package_is_whole_and_its_command_runs(installed, tmp_path):
    (package,) = installed.parent.glob("lib/*/site-packages/rlrecord")
    assert run(installed / "python", "-c", "import rlrecord; print(*rlrecord.__path__)", cwd=tmp_path) == f"{package}\n"
    assert (package / "py.typed").exists()
    assert json.loads((package / "schemas/footer-v1.schema.json").read_text())["properties"]["version"] == {"const": 1}
    with rlrecord.Writer(tmp_path / "run") as writer:
        writer.write({"rewards": [1.0, 2.0, 3.0]})
    for program in ([installed / "rlrecord"], [installed / "python", "-m", "rlrecord"]):
        assert json.loads(run(*program, "info", "run", "--json", cwd=tmp_path))["steps"] == 3


@pytest.mark.slow
def test_the_quickstart_runs(installed, tmp_path):
    shutil.copy(REPOSITORY / "examples/quickstart.py", tmp_path)
    assert "BC" in run(installed / "python", "quickstart.py", cwd=tmp_path)
