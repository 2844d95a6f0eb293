"""Files that have only filtered observations: alone, under evaluation, and mixed with others."""

import numpy as np
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.dataset.scan import Scan
from rlrecord.replaying.checks import stored_form

SPACES = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)


def recording(path, *files):
    """A scan with a file for each pair of a run and a filter."""
    for run, name in files:
        with rlrecord.Writer(path) as writer:
            policy = {"transforms": {"observation_filter": name}}
            writer.describe(run={"id": run} if run else {}, policies={"default_policy": policy})
            writer.write({"obs": np.ones((2, 2), np.float32), "actions": [0, 1]})
    return Scan.open(path)


def test_raw_files_of_several_runs_pass_in_silence(tmp_path):
    scan = recording(tmp_path, ("a", None), ("b", "NoFilter"))
    assert stored_form(scan, *SPACES, evaluates=True).observation_space == SPACES[0]


def test_one_filtered_run_is_refused_only_under_evaluation(tmp_path):
    scan = recording(tmp_path, ("a", "MeanStdFilter"), ("a", "MeanStdFilter"))
    with pytest.warns(rlrecord.RLRecordWarning, match=r"went through 'MeanStdFilter'.*not in the dataset\.$"):
        stored_form(scan, *SPACES)
    with pytest.raises(rlrecord.ConfigError, match=r"only what 'MeanStdFilter' made of them.*'env_obs'"):
        stored_form(scan, *SPACES, evaluates=True)


@pytest.mark.parametrize("evaluates", [False, True])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (None, r"some as the env gave them \(run 'b'\)"),
        ("Squash", r"some that went through 'Squash' \(run 'b'\)"),
        ("MeanStdFilter", "runs 'a', 'b', each with its own statistics"),
    ],
)
def test_a_mix_that_cannot_be_right(tmp_path, other, message, evaluates):
    scan = recording(tmp_path, ("a", "MeanStdFilter"), ("b", other))
    with pytest.raises(rlrecord.ConfigError, match=message):
        stored_form(scan, *SPACES, evaluates=evaluates)


def test_runs_whose_filter_may_have_been_the_same_get_a_warning(tmp_path):
    with pytest.warns(rlrecord.RLRecordWarning, match="runs whose filters differed"):
        stored_form(recording(tmp_path, ("a", "Squash"), ("b", "Squash")), *SPACES)
