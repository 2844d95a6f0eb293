"""What `info` and `schema` show can be had without the command line."""

import subprocess
import sys

import pytest

import rlrecord
from rlrecord.dataset.overview import overview_of
from rlrecord.dataset.policy_text import space_text, transforms_text
from rlrecord.report.schema import schema_of
from tests.support.hunt import write_hunt

BOX = {"type": "Box", "dtype": "float32", "shape": [2], "low": -1.0, "high": 1 / 3}
DISCRETE = {"type": "Discrete", "n": 3}


def test_the_facts_follow_the_selection(tmp_path):
    write_hunt(tmp_path).close()
    prey = rlrecord.open(tmp_path).filter(policy_id="prey")
    assert [(policy["policy_id"], policy["steps"]) for policy in overview_of(prey)["policies"]] == [("prey", 2)]
    (schema,) = schema_of(prey, with_infos=False)
    assert (schema["columns"][0]["name"], schema["columns"][0]["shape"]) == ("obs.position", [3])
    assert "info_keys" not in schema


@pytest.mark.parametrize(
    ("space", "text"),
    [
        (None, None),
        (BOX, "Box(float32[2], -1 to 0.333333)"),
        (BOX | {"low": [0, 1]}, "Box(float32[2])"),
        ({"type": "Tuple", "spaces": [DISCRETE, DISCRETE]}, "Tuple(Discrete(3), Discrete(3))"),
        ({"type": "Dict", "spaces": [["a", {"type": "MultiDiscrete", "nvec": [2]}]]}, "Dict(a: MultiDiscrete([2]))"),
        ({"type": "Other", "repr": "Text(5)"}, "Text(5)"),
    ],
)
def test_a_space_on_one_line(space, text):
    assert space_text(space) == text


def test_only_transforms_that_change_steps_are_named():
    assert transforms_text({"normalize_actions": True, "clip_rewards": None, "n_step": 1}) == "normalize_actions"
    assert transforms_text({"n_step": 3}) == "n_step=3"


def test_the_facts_need_no_command_line_and_no_plotting():
    script = "import sys, rlrecord.dataset.overview, rlrecord.report.schema; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert {"typer", "rich", "pandas", "matplotlib"}.isdisjoint(imported.split())
