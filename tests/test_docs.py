"""Runs every python and bash block of the README and the docs, a page at a time."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tools.local_ray import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
#: Their examples train several algorithms.
SLOW_PAGES = {"tutorial", "replay", "observations", "fine-tuning"}


def blocks(page):
    text = page.read_text()
    for match in re.finditer(r"^```(python|bash)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        yield match[1], match[2], text.count("\n", 0, match.start(2))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] if page.stem in SLOW_PAGES else [])
        for page in PAGES
        if any(blocks(page))
    ],
)
def test_examples_run(page, tmp_path, monkeypatch, request):
    if re.search(r"^(from|import) ray\b|to_ray\(|--ray", "".join(code for _, code, _ in blocks(page)), re.MULTILINE):
        request.getfixturevalue("ray_cluster")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    namespace = {"__name__": "__main__"}
    for language, code, line in blocks(page):
        if language == "python":
            exec(compile("\n" * line + code, str(page), "exec"), namespace)
        else:
            result = subprocess.run(["bash", "-euo", "pipefail", "-c", code], capture_output=True, text=True)
            assert result.returncode == 0, f"{page.name}, line {line}:\n{result.stdout}{result.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
