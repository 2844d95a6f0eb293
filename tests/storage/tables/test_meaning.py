"""What files said of a table's rows is said again where it is still true, and is called unknown elsewhere."""

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.errors import BatchError, QueryError, RLRecordWarning
from rlrecord.spaces.documents import space_to_json
from tests.storage.tables.ways import BARE, OURS, concat, episode, take, with_column, without, written

OBSERVATIONS, ACTIONS = spaces.Box(-9, 9, (3,)), spaces.Box(10, 20, (2,))
WAYS = ["pandas", "polars", "arrow"]


def record(path, run="first", seed=0, **transforms):
    """Twelve steps as RLlib's env runners describe them. Returns the actions that the env got."""
    rng = np.random.default_rng(seed)
    policy = {"observation_space": space_to_json(OBSERVATIONS), "action_space": space_to_json(ACTIONS)}
    policy["transforms"] = {"normalized_actions": True, "observation_filter": None} | transforms
    actions = rng.uniform(-1, 1, (12, 2)).astype(np.float32)
    with rlrecord.Writer(path, run=run) as writer:
        writer.describe(run={"source": "env_runner", "env": "Steer-v0"}, policies={"default_policy": policy})
        for number in range(3):
            steps = episode(number, 4) | {"obs": rng.random((4, 3), np.float32), "actions": actions[4 * number :][:4]}
            if transforms.get("observation_filter"):
                steps["env_obs"] = steps["obs"] * 9
            writer.write(steps, iteration=number)
    return 15 + 5 * actions if policy["transforms"]["normalized_actions"] else actions


def policy_of(data):
    return data.metadata["policies"]["default_policy"]


@pytest.mark.parametrize("way", OURS)
@pytest.mark.parametrize("dropped", [[], ["batch_id"], ["writer_id", "batch_id", "policy_id"]])
def test_the_meaning_outlasts_edits_of_other_columns(tmp_path, way, dropped):
    for_env, rows = record(tmp_path / "a"), np.array([9, 2, 3, 7, 0])
    table = with_column(take(without(OURS[way](tmp_path / "a"), *dropped), rows), "rewards", rows * 1.5)
    copy = written(tmp_path / "b", table)
    assert np.allclose(copy.env_actions(), for_env[rows])
    assert policy_of(copy) == policy_of(rlrecord.open(tmp_path / "a"))
    assert copy.runs[["run", "env"]].values.tolist() == [["first", "Steer-v0"]]


def test_the_meaning_outlasts_what_drops_a_frames_attrs_and_the_source_itself(tmp_path):
    for_env = record(tmp_path / "a")
    data = rlrecord.open(tmp_path / "a")
    merged = data.to_pandas().merge(data.summary()[["eps_id", "return"]], on="eps_id")
    by_episode = [trajectory.to_pandas() for trajectory in data.episodes()]
    (tmp_path / "a").rename(tmp_path / "gone")
    assert not merged.attrs and np.allclose(written(tmp_path / "b", merged).env_actions(), for_env)
    assert np.allclose(written(tmp_path / "c", *by_episode).env_actions(), for_env)


@pytest.mark.parametrize("way", WAYS)
def test_two_datasets_in_one_table_each_keep_their_own(tmp_path, way):
    for_env = [record(tmp_path / "a"), record(tmp_path / "b", "second", 1, normalized_actions=False)]
    table = concat([OURS[way](tmp_path / "a"), OURS[way](tmp_path / "b")])
    copy = written(tmp_path / "c", take(table, np.arange(24).reshape(2, 12).T.ravel()))
    assert np.allclose([copy.filter(run=run).env_actions() for run in ("first", "second")], for_env)
    assert copy.summary()["length"].tolist() == [4] * 6

    with pytest.warns(RLRecordWarning, match="mixes actions"):
        table = rlrecord.open([tmp_path / "a", tmp_path / "b"]).to_pandas(["actions", "t"])
    with pytest.warns(RLRecordWarning) as caught:
        mixed = written(tmp_path / "d", table)
    assert "several runs" in str(caught[0].message) and "unknown whether" in str(caught[1].message)
    with pytest.raises(QueryError, match="do not say how its actions map"):
        mixed.env_actions()


@pytest.mark.parametrize("way", WAYS)
def test_changed_actions_have_unknown_units_until_the_writer_states_them(tmp_path, way):
    for_env = record(tmp_path / "a")
    table = OURS[way](tmp_path / "a")
    edited = with_column(table, "actions", for_env)
    with pytest.warns(
        RLRecordWarning, match=r"'actions' .* are not as they were read.*give the writer its action_space"
    ):
        copy = written(tmp_path / "b", edited)
    with pytest.raises(QueryError, match="do not say how its actions map"):
        copy.env_actions()
    assert copy.observation_space == OBSERVATIONS and copy.env_observations().shape == (12, 3)

    assert np.array_equal(written(tmp_path / "c", edited, options={"action_space": ACTIONS}).env_actions(), for_env)
    with pytest.raises(BatchError, match=r"are normalised to \[-1, 1\]. Write its env_actions\(\)"):
        written(tmp_path / "d", table, options={"action_space": ACTIONS})


@pytest.mark.parametrize("edit", [lambda a: -a, lambda a: a * 2, lambda a: a[::-1], lambda a: a.reshape(2, 1)])
def test_a_change_in_place_to_one_row_is_noticed(tmp_path, edit):
    record(tmp_path / "a")
    frame = rlrecord.open(tmp_path / "a").to_pandas()
    frame.at[5, "actions"] = edit(frame.at[5, "actions"])
    with pytest.warns(RLRecordWarning, match="not as they were read"):
        assert "normalized_actions" not in policy_of(written(tmp_path / "b", frame, iteration=0))["transforms"]


def test_filtered_observations(tmp_path):
    record(tmp_path / "a", observation_filter="MeanStdFilter")
    frame = rlrecord.open(tmp_path / "a").to_pandas()
    raw = np.stack(frame["env_obs"])
    assert np.array_equal(written(tmp_path / "b", frame).env_observations(), raw)
    with pytest.raises(QueryError, match="rewritten by MeanStdFilter"):
        written(tmp_path / "c", frame.drop(columns="env_obs")).env_observations()
    with pytest.raises(BatchError, match="still has the old 'env_obs'"):
        written(tmp_path / "d", frame.assign(obs=frame["obs"] * 2))

    restored = frame.assign(obs=frame["env_obs"]).drop(columns="env_obs")
    with pytest.warns(RLRecordWarning, match="its observation_space"), pytest.raises(QueryError, match="by unknown"):
        written(tmp_path / "e", restored).env_observations()
    copy = written(tmp_path / "f", restored, options={"observation_space": OBSERVATIONS})
    assert np.array_equal(copy.env_observations(), raw)


def test_new_rewards_are_not_called_clipped(tmp_path):
    record(tmp_path / "a", clipped_rewards=True)
    frame = rlrecord.open(tmp_path / "a").to_pandas()
    assert policy_of(written(tmp_path / "b", frame))["transforms"]["clipped_rewards"]
    assert "clipped_rewards" not in policy_of(written(tmp_path / "c", frame.assign(rewards=7.0)))["transforms"]


@pytest.mark.parametrize("way", [*WAYS, *BARE])
def test_in_another_process_the_meaning_is_unknown_and_said_to_be(tmp_path, way, forget):
    record(tmp_path / "a")
    table = (OURS | BARE)[way](tmp_path / "a")
    forget()
    with pytest.warns(RLRecordWarning, match="'obs' and 'actions' .* that this process has not read"):
        copy = written(tmp_path / "b", table)
    for method in (copy.env_actions, copy.env_observations):
        with pytest.raises(QueryError, match=r"do not say how|rewritten by unknown"):
            method()
    assert np.array_equal(copy.to_numpy()["actions"], rlrecord.open(tmp_path / "a").to_numpy()["actions"])


def test_a_recording_and_its_saved_copy_are_told_apart_by_their_values(tmp_path):
    for_env = record(tmp_path / "a")
    data = rlrecord.open(tmp_path / "a")
    with pytest.warns(RLRecordWarning, match="cannot say whether"):
        saved = data.save(tmp_path / "saved", lambda trajectory: {"actions": trajectory["actions"] * 3})
    original, changed = data.to_polars().collect(), saved.to_polars().collect()
    assert np.allclose(written(tmp_path / "b", original).env_actions(), for_env)
    with pytest.raises(QueryError, match="do not say how its actions map"):
        written(tmp_path / "c", changed).env_actions()


def test_a_users_own_rows_take_nothing_from_what_was_read(tmp_path):
    record(tmp_path / "a")
    rlrecord.open(tmp_path / "a").to_pandas()
    copy = written(tmp_path / "b", pd.DataFrame({"actions": list(np.float32([[0, 1], [-1, 0]] * 6))}))
    assert copy.runs["run"].tolist() == ["unnamed"] and not copy.metadata["policies"].get("default_policy")


def test_a_dict_of_a_frames_normalised_columns_gets_a_warning(tmp_path):
    record(tmp_path / "a")
    with pytest.warns(RLRecordWarning, match="Write the table itself"):
        written(tmp_path / "b", dict(rlrecord.open(tmp_path / "a").to_pandas(["obs", "actions"])))


def two_writers(path, runs=(None, None), source=None):
    for reward, run in enumerate(runs):
        with rlrecord.Writer(path, run=run) as writer:
            writer.describe(run={"source": source})
            writer.write(episode(0, 6, reward))
    return rlrecord.open(path)


def returns_of(data):
    return sorted(data.summary()[["length", "return"]].values.tolist())


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize("options", [{}, {"run": "edited"}])
@pytest.mark.parametrize(("runs", "source"), [("ab", None), ("aa", "env_runner"), ((None, None), None)])
def test_episodes_with_equal_ids_stay_apart(tmp_path, runs, source, options, is_known, forget):
    frame = two_writers(tmp_path / "a", runs, source).to_pandas()
    if not is_known:
        forget()
    assert returns_of(written(tmp_path / "b", frame.sort_values("t"), options=options)) == [[6, 0], [6, 6]]
    if runs[0] or not is_known:  # Where the second sets in just as the first stops, even `t` would not tell.
        assert returns_of(written(tmp_path / "c", frame[:3], frame[9:], options=options)) == [[3, 0], [3, 3]]


def test_an_episode_that_another_writer_continued_stays_whole(tmp_path):
    steps = pd.DataFrame(episode(0, 6))
    written(tmp_path / "a", steps[:3])
    copy = written(tmp_path / "b", written(tmp_path / "a", steps[3:]).to_pandas())
    assert returns_of(copy) == [[6, 6]] and "dataset" not in copy.summary()


def test_the_column_run(tmp_path):
    data = two_writers(tmp_path / "a", "ab")
    frame = data.to_pandas(["run", "eps_id", "t", "rewards"]).sort_values("t", kind="stable")
    copy = written(tmp_path / "b", frame.replace({"run": {"b": "renamed"}}))
    assert copy.summary()[["run", "return"]].values.tolist() == [["a", 0], ["renamed", 6]]
    assert returns_of(written(tmp_path / "c", frame, options={"run": "one"})) == [[6, 0], [6, 6]]
    with pytest.warns(RLRecordWarning, match="rows of several runs or datasets, and does not say which"):
        written(tmp_path / "d", frame.drop(columns="run"))

    own = written(tmp_path / "e", {"run": [3, 4]}, options={"run": "named"})
    copy = written(tmp_path / "f", own.to_pandas())
    assert copy.runs["run"].tolist() == ["named"] and copy.to_numpy("run")["run"].tolist() == [3, 4]


def test_a_learners_batches_stay_batches(tmp_path):
    with rlrecord.Writer(tmp_path / "a") as writer:
        writer.describe(run={"source": "learner"})
        for steps in (slice(0, 2), slice(2, 4)):
            writer.write({name: rows[steps] for name, rows in episode(0, 4).items()}, iteration=1)
    copy = written(tmp_path / "b", rlrecord.open(tmp_path / "a").to_pandas())
    assert copy.to_pandas()["batch_id"].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("feature", [0, 7, 16])
def test_an_edit_of_any_one_feature_is_noticed(tmp_path, feature):
    obs = np.random.default_rng(0).random((4, 17), np.float32)
    with rlrecord.Writer(tmp_path / "a", observation_space=spaces.Box(0, 1, (17,))) as writer:
        writer.write(episode(0, 4) | {"obs": obs})
    frame = rlrecord.open(tmp_path / "a").to_pandas()
    with pytest.warns(RLRecordWarning, match="'obs' .* not as they were read"):
        written(tmp_path / "b", frame.assign(obs=list(obs * (np.arange(17) != feature))))
