"""Rows whose files mean different things by a column are never put side by side in silence."""

import warnings

import numpy as np
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.spaces.documents import space_to_json

WIDER, TORQUE, UNIT = (space_to_json(spaces.Box(-bound, bound, (1,))) for bound in (3, 2, 1))
READERS = {
    "sampler": lambda data, columns: data.sampler(2, columns=columns),
    "windows": lambda data, columns: data.windows(2, columns=columns),
    "episodes": lambda data, columns: data.episodes(columns),
    "to_numpy": lambda data, columns: data.to_numpy(columns),
    "to_pandas": lambda data, columns: data.to_pandas(columns),
    "to_arrow": lambda data, columns: data.to_arrow(columns),
    "to_polars": lambda data, columns: data.to_polars(columns),
}


def policy(space=TORQUE, **transforms):
    return {"action_space": space, "transforms": {"normalized_actions": True, **transforms}}


def two_runs(folder, *policies):
    for run, described in zip("ab", policies, strict=True):
        with rlrecord.Writer(folder, run=run) as writer:
            writer.describe(policies={"default_policy": described})
            writer.write({"obs": np.zeros((1, 3)), "actions": np.zeros((1, 1)), "rewards": [1.0], "t": [0]})
    return rlrecord.open(folder)


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_raw_and_filtered_observations_warn_in_every_reader_of_them(tmp_path, read):
    data = two_runs(tmp_path, policy(), policy(observation_filter="MeanStdFilter"))
    with pytest.warns(rlrecord.RLRecordWarning, match=r"env gave them \(run 'a'\); through MeanStdFilter") as caught:
        read(data, None)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        read(data, ["actions", "t"])
        read(data.filter(run="b"), None)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (policy(observation_filter="MeanStdFilter"), policy(observation_filter="MeanStdFilter"), "statistics of 'b'"),
        (policy(), policy(normalized_actions=False), None),  # The sampler converts these.
        (policy(), policy(WIDER, normalized_actions=False), "normalised from -2.0 to 2.0 .* in the env's units"),
        (policy(normalized_actions=False), policy(WIDER, normalized_actions=False), "action spaces: .* from -3 to 3"),
        (policy(), {}, "in unstated units"),
        (policy(), policy(clipped_rewards=True), "rewards: as the env gave them .* as their sign"),
        (policy(), policy(n_step=3), "n_step=1 .* n_step=3"),
        (policy(), policy(), None),
        ({}, {}, None),
        (policy(UNIT), policy(UNIT, normalized_actions=False), None),
        (policy(observation_filter="Crop"), policy(observation_filter="Crop"), None),
    ],
)
def test_only_a_real_disagreement_warns(tmp_path, recwarn, first, second, message):
    data = two_runs(tmp_path, first, second)
    if message:
        with pytest.warns(rlrecord.RLRecordWarning, match=message):
            data.sampler(2)
    else:
        data.sampler(2)
        assert not recwarn.list
