"""What a writer is told of its run and spaces reaches the footers, and holds only for the rows that it is true of."""

import time

import numpy as np
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.dataset.scan import Scan
from rlrecord.spaces.documents import space_from_json
from tests.support.footers import validate_footers
from tests.support.late_device import LateDevice, on_device

TORQUE = spaces.Box(-2, 2, (1,))
SENSES = spaces.Dict({"eye": spaces.Box(0, 1, (2,)), "ears": spaces.Tuple([spaces.Discrete(3, start=1)])})


def footers(path):
    return [source.footer for source in Scan.open(path).sources]


def senses(eye=((0, 1),), ear=(1,)):
    return {"eye": np.array(eye, np.float32), "ears": (np.array(ear),)}


def test_the_run_and_the_spaces_reach_every_policys_footer(tmp_path):
    before = time.time()
    with rlrecord.Writer(tmp_path, run="mine", observation_space=SENSES, action_space=TORQUE) as writer:
        for policy_id in ("eye", 7):  # A Dict space is no mapping from policy ids, whatever its keys.
            writer.write({"obs": senses(), "actions": [[1.5]]}, policy_id=policy_id)
    validate_footers(tmp_path)
    assert len(footers(tmp_path)) == 2
    for footer in footers(tmp_path):
        assert footer.run_id == "mine" and before <= footer.run["started"] / 1e6 <= time.time()
        assert space_from_json(footer.policy["observation_space"]) == SENSES
        assert footer.transforms == {"normalized_actions": False}
    assert rlrecord.open(tmp_path).env_actions().tolist() == [[1.5], [1.5]]


def test_a_mapping_gives_each_policy_its_own_space(tmp_path):
    with rlrecord.Writer(tmp_path, action_space={"arm": TORQUE, 7: spaces.Discrete(2)}) as writer:
        writer.write({"actions": [[1.5]]}, policy_id="arm")
        writer.write({"actions": [1]}, policy_id=7)
        writer.write({"actions": ["left"]}, policy_id="other")
    stated = {footer.policy_id: space_from_json(footer.policy.get("action_space")) for footer in footers(tmp_path)}
    assert stated == {"arm": TORQUE, 7: spaces.Discrete(2), "other": None}


@pytest.mark.parametrize("options", [{"run": 3}, {"run": ""}, {"action_space": 2}, {"observation_space": {"a": (3,)}}])
def test_options_of_other_types_are_refused(tmp_path, options):
    with pytest.raises(rlrecord.ConfigError, match="expected"):
        rlrecord.Writer(tmp_path, **options)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"obs": np.zeros((1, 5))}, "obs.ears.0, obs.eye .* found obs in"),
        ({"new_obs": senses(eye=[[0, 1, 2]])}, r"new_obs.eye to have the shape \(2,\) .* found the shape \(3,\)"),
        ({"obs": senses(ear=[0])}, r"Discrete\(3, start=1\) .* found 0"),
        ({"obs": senses(ear=[1.5])}, "found 1.5"),
        ({"actions": [[1, 3]]}, r"MultiDiscrete\(\[2 3\]\) .* found 3"),
        ({"actions": ["left"]}, "found text"),
    ],
)
def test_rows_that_do_not_fit_are_refused_whole(tmp_path, columns, message):
    with rlrecord.Writer(tmp_path, observation_space=SENSES, action_space=spaces.MultiDiscrete([2, 3])) as writer:
        with pytest.raises(rlrecord.BatchError, match=message):
            writer.write(columns)
        writer.write({"obs": senses(ear=[3]), "actions": [[1, 2]]})
    assert len(rlrecord.open(tmp_path)) == 1


def test_device_tensors_are_checked_without_being_waited_for(tmp_path):
    device = LateDevice(held=True)
    with device.attach(rlrecord.Writer(tmp_path, action_space=spaces.Discrete(2))) as writer:
        writer.write({"actions": on_device([0])})
        writer.write({"actions": on_device([1])})
        writer.write({"actions": on_device([2])})
        assert device.sent == 2
        device.let_through()
        with pytest.raises(rlrecord.WriteError, match="found 2"):
            writer.flush()
        with pytest.raises(rlrecord.BatchError, match="shape"):
            writer.write({"actions": on_device([[0, 1]])})
    assert rlrecord.open(tmp_path).to_numpy()["actions"].tolist() == [0, 1]


def test_a_batch_on_its_way_from_a_device_keeps_the_run_that_it_was_written_in(tmp_path):
    device = LateDevice(held=True)
    with device.attach(rlrecord.Writer(tmp_path, run="a")) as writer:
        writer.write({"x": on_device([0])})
        writer.describe(run={"id": "b"})
        writer.write({"x": on_device([1, 2])})
        device.let_through()
    assert [(footer.run_id, footer.group_rows) for footer in footers(tmp_path)] == [("a", [1]), ("b", [2])]


def test_describing_midway_leaves_earlier_actions_in_their_units(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        box = {"type": "Box", "dtype": "float32", "shape": [1], "low": -2, "high": 2}
        writer.describe(policies={"p": {"action_space": box}})
        writer.write({"actions": [[0.5]]}, policy_id="p")
        writer.describe(policies={"p": {"transforms": {"normalized_actions": True}}})
        writer.write({"actions": [[0.5]]}, policy_id="p")
    assert rlrecord.open(tmp_path).env_actions().tolist() == [[0.5], [1.0]]


def test_what_changes_no_meaning_begins_no_file(tmp_path):
    with rlrecord.Writer(tmp_path, run="a") as writer:
        writer.write({"actions": [0]}, policy_id="p")
        writer.describe(run={"env": "Walk", "best": 1}, policies={"q": {"transforms": {"n_step": 3}}})
        writer.write({"actions": [0]}, policy_id="q")
        writer.describe(run={"best": 2})
        writer.write({"actions": [0]}, policy_id="p")
    assert [(footer.run["env"], footer.group_rows) for footer in footers(tmp_path)] == [("Walk", [2]), ("Walk", [1])]
