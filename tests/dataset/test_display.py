"""A dataset's spaces, its one line, and its HTML."""

import inspect
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.dataset.chunk import Chunk
from rlrecord.spaces.documents import space_to_json

TORQUE = spaces.Box(-2, 2, (1,))
NESTED = spaces.Dict(speed=spaces.Box(0, np.inf, (2,)), gear=spaces.Tuple([spaces.Discrete(3, start=1)]))


def described(path, run="one", source=None, **policies):
    """A step for each policy, whose description is as given, with spaces in place of their JSON."""
    with rlrecord.Writer(path, run=run) as writer:
        for policy_id, facts in policies.items():
            facts = {key: space_to_json(value) if key.endswith("space") else value for key, value in facts.items()}
            writer.describe(run={"source": source}, policies={policy_id: facts})
            writer.write({"rewards": [1.0]}, policy_id=policy_id)
    return rlrecord.open(path)


def test_the_spaces_are_the_envs(tmp_path):
    transforms = {"normalized_actions": True, "observation_filter": "Shrink"}
    facts = {"observation_space": TORQUE, "env_observation_space": NESTED, "action_space": TORQUE}
    data = described(tmp_path, main=facts | {"transforms": transforms})
    for selected in (data, data.filter(iteration=9)):
        assert (selected.observation_space, selected.action_space) == (NESTED, TORQUE)
    assert repr(data).endswith("policy 'main', env actions Box(float32[1], -2 to 2)>")


def test_spaces_that_differ_are_named_with_the_filter_that_chooses_one(tmp_path):
    alike = {"observation_space": NESTED}
    data = described(tmp_path, a=alike | {"action_space": TORQUE}, b=alike | {"action_space": spaces.Discrete(2)})
    assert data.observation_space == NESTED and "env actions" not in repr(data)
    with pytest.raises(rlrecord.QueryError, match=r"Box.* policy 'a'.*; Discrete\(2\) for policy 'b'.*\(policy_id="):
        _ = data.action_space
    assert data.filter(policy_id="b").action_space == data.filter(where={"policy_id": "b"}).action_space
    data = described(tmp_path, "two", a={"action_space": spaces.Box(-1, 1, (1,))}).filter(policy_id="a")
    with pytest.raises(rlrecord.QueryError, match=r"in run 'one'; .* in run 'two'\. Choose one with filter\(run="):
        _ = data.action_space
    with pytest.raises(rlrecord.QueryError, match=r"not known for policy 'a' in run 'two'.* with filter\(run="):
        _ = data.observation_space


@pytest.mark.parametrize(
    ("facts", "source", "message"),
    [
        ({}, None, "the files state none.* given observation_space="),
        ({"observation_space": spaces.Sequence(TORQUE)}, None, r"is Sequence\(Box.*cannot be rebuilt"),
        ({"observation_space": TORQUE, "transforms": {"observation_filter": "Shrink"}}, None, "only the policy's, Box"),
        ({"observation_space": TORQUE}, "learner", "only the policy's, Box"),
    ],
)
def test_a_space_that_is_not_known_is_not_guessed(tmp_path, facts, source, message):
    data = described(tmp_path, source=source, main=facts)
    with pytest.raises(rlrecord.QueryError, match=message):
        _ = data.observation_space
    assert not hasattr(data, "observation_space") and "head" in dict(inspect.getmembers(data))


class Page(HTMLParser):
    def __init__(self, data):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(data._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_html_has_users_text_as_text_and_reads_no_row(tmp_path, monkeypatch):
    evil = "<script>alert('&')</script>"
    with rlrecord.Writer(tmp_path / "<img>", run=evil, action_space=TORQUE) as writer:
        writer.describe(run={"env": f"env {evil}"})
        steps = {f"column {evil}": np.ones((1200, 2), np.float32)}
        writer.write(steps, policy_id=f"policy {evil}", agent_id=f"agent {evil}", phase="eval", iteration=4)
    monkeypatch.setattr(Chunk, "_read", None)
    page = Page(rlrecord.open(tmp_path / "<img>"))
    assert page.tags == {"div", "strong", "table", "thead", "tbody", "tr", "th", "td", "details", "summary"}
    expected = {evil, f"env {evil}", f"policy {evil}", f"[agent {evil}]", f"column {evil}", "float32[2]", "1,200", "4"}
    assert expected | {"Box(float32[1], -2 to 2)"} <= set(page.texts)


def test_the_html_stays_short_and_shows_an_empty_selection(tmp_path):
    data = described(tmp_path, **{f"p{number}": {} for number in range(15)})
    assert "and 3 more" in Page(data).texts
    assert any(text.startswith("0 steps") for text in Page(data.filter(iteration=9)).texts)


def test_showing_a_dataset_imports_neither_gymnasium_nor_pandas(tmp_path):
    described(tmp_path, main={"action_space": TORQUE})
    script = "import sys, rlrecord; d = rlrecord.open(sys.argv[1]); repr(d), d._repr_html_(); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True)
    assert {"gymnasium", "pandas"}.isdisjoint(imported.stdout.split())


def test_help_lists_every_method_under_the_one_class():
    assert rlrecord.Dataset.__mro__ == (rlrecord.Dataset, object)
    assert {"to_numpy", "head", "episode", "summary"} <= vars(rlrecord.Dataset).keys()
