"""What `Dataset.save` makes of a transform's results, and of its mistakes."""

import os
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.marwil import MARWILConfig

import rlrecord
from rlrecord.spaces.documents import space_from_json, space_to_json
from tests.jobs.recordings import record
from tests.jobs.test_save import trajectories, write
from tests.support.algorithms import built
from tests.support.footers import validate_footers
from tests.support.recordings import tiny
from tests.support.same import assert_same
from tests.support.students import small

TORQUE = spaces.Box(-2, 2, (1,))
SENSORS = spaces.Dict(position=spaces.Box(0, 10, (2,)), pair=spaces.Tuple([spaces.Discrete(9), spaces.Discrete(9)]))


def episode(number, **more):
    t = np.arange(4)
    seen = {"position": np.float32(np.stack([t, t + number], 1)), "pair": (t, t + 1)}
    return {
        "eps_id": np.full(3, number),
        "t": t[:3],
        "obs": {"position": seen["position"][:-1], "pair": tuple(rows[:-1] for rows in seen["pair"])},
        "new_obs": {"position": seen["position"][1:], "pair": tuple(rows[1:] for rows in seen["pair"])},
        "actions": np.float32([[0.5], [-0.5], [1.5]]),
        "rewards": np.float32([1, 2, 3]) + number,
        "terminateds": t[:3] == 2,
        "new_infos": [{"hp": np.int16(step)} for step in range(3)],
        **more,
    }


@pytest.fixture
def make(tmp_path):
    """Three episodes whose actions are normalised, with any further columns."""

    def make(transforms=None, **more):
        described = {"observation_space": space_to_json(SENSORS), "action_space": space_to_json(TORQUE)}
        described["transforms"] = {"normalized_actions": True, "clipped_rewards": 9.0, **(transforms or {})}
        with rlrecord.Writer(tmp_path / "run", run="pendulum") as writer:
            writer.describe(policies={"default_policy": described})
            for number in range(3):
                writer.write(episode(number, **more), iteration=number)
        return rlrecord.open(tmp_path / "run")

    return make


def facts(data):
    return data.metadata["policies"]["default_policy"]


def test_columns_are_added_and_replaced_in_any_form(make, tmp_path):
    def transform(one):
        return {
            "rewards": (one["rewards"] * 2).tolist(),
            "value": torch.ones(3, 2, requires_grad=True) * one.eps_id,
            "extra": {"label": ["a", None, "c"], "both": (range(3), np.ones(3, bool))},
            "extra.dotted": np.arange(3, dtype=np.int8),
            "new_infos": [info | {"won": (1, 2)} for info in one["new_infos"]],
        }

    data = make()
    saved = data.save(tmp_path / "copy", transform)
    last, before = list(saved.episodes())[-1], list(data.episodes())[-1]
    assert_same(last["rewards"], np.float32([6, 8, 10]))
    assert_same(last["value"], np.full((3, 2), 2, np.float32))
    assert_same(last["extra"]["both"], (np.arange(3), np.ones(3, bool)))
    assert_same(last["extra"]["dotted"], np.int8([0, 1, 2]))
    assert last["extra"]["label"].tolist() == ["a", None, "c"]
    assert_same(last["new_infos"][1], {"hp": np.int16(1), "won": (1, 2)})
    assert_same(last["obs"], before["obs"])
    assert saved.iterations == [0, 1, 2] and rlrecord.verify(tmp_path / "copy").ok
    assert facts(saved) == facts(data) | {"transforms": {"normalized_actions": True}}
    assert [batch["rewards"][0] for batch in saved.batches()] == [2, 4, 6]
    validate_footers(tmp_path / "copy")


@pytest.mark.parametrize("transform", [lambda one: {}, lambda one: one, lambda one: {"t": one["t"] + 0}])
def test_what_comes_back_unchanged_is_no_change(make, tmp_path, transform):
    data = make()
    saved = data.save(tmp_path / "copy", transform)
    assert_same(trajectories(saved), trajectories(data))
    assert facts(saved) == facts(data) and saved.metadata["derived_from"][0]["replaced"] == []


def test_some_trajectories_change_some_stay_and_some_go(make, tmp_path):
    def transform(one):
        one["rewards"][:] = 0
        one["new_infos"][0]["hp"] = "edited"
        return {"rewards": one["rewards"], "new_infos": one["new_infos"]}

    saved = make().save(tmp_path / "copy", lambda one: [lambda _: None, lambda _: {}, transform][one.eps_id](one))
    assert saved.summary()[["eps_id", "return"]].to_numpy().tolist() == [[1, 9], [2, 0]]
    assert_same([one["new_infos"][0] for one in saved.episodes()], [{"hp": np.int16(0)}, {"hp": "edited"}])


def test_an_array_that_the_transform_uses_again_is_copied(make, tmp_path):
    scratch = np.zeros(3)

    def transform(one):
        scratch[:] = one.eps_id
        return {"number": scratch}

    assert make().save(tmp_path / "copy", transform).to_numpy()["number"].tolist() == [0] * 3 + [1] * 3 + [2] * 3


def test_no_value_is_rounded_to_fit_its_column(make, tmp_path):
    data = make(count=np.int32([1, 2, 3]))
    halved = data.save(tmp_path / "halved", lambda one: {"count": one["count"] / 2} if one.eps_id else {})
    assert halved.to_numpy()["count"].tolist() == [1, 2, 3, 0.5, 1, 1.5, 0.5, 1, 1.5]
    assert (
        data.save(tmp_path / "same", lambda one: {"rewards": one["rewards"] * 0.1}).to_numpy()["rewards"].dtype == "f"
    )
    with pytest.warns(rlrecord.RLRecordWarning, match="made 'rewards' float64"):
        wider = data.save(tmp_path / "wider", lambda one: {"rewards": [0.1] * 3})
    assert_same(wider.to_numpy()["rewards"], np.full(9, 0.1))


def test_stale_columns_are_left_out_unless_they_are_made_anew(make, tmp_path):
    data = make(**dict.fromkeys(["advantages", "value_targets", "prev_rewards", "vf_preds"], np.ones(3)))

    def transform(one):
        return {**one.columns, "rewards": -one["rewards"], "value_targets": np.zeros(3)} if one.eps_id else {}

    with pytest.warns(rlrecord.RLRecordWarning, match="changed 'rewards', so .* leaves out 'advantages', 'prev_rew"):
        saved = data.save(tmp_path / "copy", transform)
    assert set(data.columns) - set(saved.columns) == {"advantages", "prev_rewards"}
    assert saved.to_numpy()["value_targets"].tolist() == [1] * 3 + [0] * 6
    quiet = dict.fromkeys(["advantages", "value_targets", "prev_rewards"])
    assert "advantages" not in data.save(tmp_path / "quiet", lambda one: {"rewards": [0] * 3, **quiet}).columns


@pytest.mark.parametrize(("scale", "fits"), [(2, True), (-1, False)])
def test_changed_observations_are_not_the_envs(make, tmp_path, scale, fits):
    def scaled(one):
        return {
            "obs": {"position": scale * one["obs"]["position"]},
            "new_obs.position": scale * one["new_obs"]["position"],
        }

    data = make()
    saved = data.save(tmp_path / "copy", scaled)
    expected = data.to_numpy("obs")["obs"]
    assert_same(saved.to_numpy("obs")["obs"], expected | {"position": scale * expected["position"]})
    unbounded = spaces.Dict({**SENSORS, "position": spaces.Box(-np.inf, np.inf, (2,))})
    assert space_from_json(facts(saved)["observation_space"]) == (SENSORS if fits else unbounded)
    assert facts(saved)["env_observation_space"] == space_to_json(SENSORS)
    with pytest.raises(rlrecord.QueryError, match=r"rewritten by save\(scaled #\w{8}\)"):
        saved.env_observations()


def test_observations_take_another_form_and_the_envs_copy_goes(make, tmp_path):
    data = make({"observation_filter": "Mine"}, env_obs=np.ones(3), new_env_obs=np.ones(3))
    with pytest.warns(rlrecord.RLRecordWarning, match="leaves out 'env_obs', 'new_env_obs'"):
        saved = data.save(tmp_path / "flat", lambda one: {key: one[key]["position"] for key in ("obs", "new_obs")})
    assert saved.to_numpy("obs")["obs"].shape == (9, 2) and not any("obs." in name for name in saved.columns)
    assert facts(saved)["transforms"]["observation_filter"].startswith("Mine, save(<lambda> #")
    assert space_from_json(facts(saved)["observation_space"]) == spaces.Box(-np.inf, np.inf, (2,))


def test_leaving_a_column_out_changes_no_other(make, tmp_path):
    data = make(advantages=np.ones(3))
    saved = data.save(tmp_path / "copy", lambda one: {"new_obs": None, "rewards": None})
    assert facts(saved) == facts(data) and "advantages" in saved.columns and "rewards" not in saved.columns
    assert_same(saved.env_observations(), data.env_observations())


def test_wide_observations_are_replaced_in_some_trajectories(tmp_path):
    frames = np.arange(5, dtype=np.uint8).repeat(1024).reshape(5, 1024)
    batches = [{"eps_id": [n] * 4, "t": range(4), "obs": frames[:-1], "new_obs": frames[1:]} for n in range(2)]
    data = write(tmp_path / "run", *batches)
    saved = data.save(tmp_path / "a", lambda one: {key: 9 - one[key] for key in ("obs", "new_obs") if one.eps_id})
    assert saved.to_numpy()["new_obs"][:, 0].tolist() == [1, 2, 3, 4, 8, 7, 6, 5]
    saved = data.save(tmp_path / "b", lambda one: {"obs": one["obs"][:, :2], "new_obs": one["new_obs"].copy()})
    assert np.array_equal(saved.to_numpy()["new_obs"], np.tile(frames[1:], (2, 1)))


def test_changed_actions_have_unknown_units_unless_they_are_the_envs(make, tmp_path):
    data = make(action_logp=np.zeros(3))
    with pytest.warns(rlrecord.RLRecordWarning) as caught:
        saved = data.save(tmp_path / "clipped", lambda one: {"actions": one["actions"].clip(-1, 1)})
    assert ["leaves out 'action_logp'" in str(caught[0].message), "cannot say" in str(caught[1].message)] == [True] * 2
    with pytest.raises(rlrecord.QueryError, match="do not say how its actions map"):
        saved.env_actions()
    assert_same(saved.env_observations(), data.env_observations())
    saved = data.save(tmp_path / "envs", lambda one: {"actions": one.env_actions(), "action_logp": None})
    assert saved.to_numpy()["actions"][:3].tolist() == saved.env_actions()[:3].tolist() == [[1], [-1], [2]]
    assert facts(saved)["action_space"] == space_to_json(TORQUE)


@pytest.mark.parametrize(("action", "fits"), [(1, True), (2, False)])
def test_a_discrete_space_stays_while_the_actions_are_in_it(tmp_path, action, fits):
    data = write(tmp_path / "run", {"actions": [0, 1]}, action_space=spaces.Discrete(2))
    saved = data.save(tmp_path / "copy", lambda one: {"actions": [action] * 2})
    assert ("action_space" in facts(saved)) == fits


def test_other_end_flags_do_not_join_episodes_without_ids(tmp_path):
    data = write(tmp_path / "run", {"terminateds": [False, True, False, True]})
    with pytest.warns(rlrecord.RLRecordWarning, match="With other flags"):
        saved = data.save(tmp_path / "copy", lambda one: {"terminateds": [False, False]})
    assert [len(one) for one in saved.episodes()] == [2, 2]


def test_policies_and_runs_keep_their_own_columns_and_shapes(tmp_path):
    write(tmp_path / "run", {"obs": np.ones((2, 3))}, run="narrow")
    data = write(tmp_path / "run", {"obs": np.ones((2, 4))}, run="wide")
    saved = data.save(tmp_path / "copy", lambda one: {"size": one["obs"].sum(axis=1)})
    assert saved.to_numpy("size")["size"].tolist() == [3, 3, 4, 4]
    data = rlrecord.open(record(tmp_path / "policies"))
    saved = data.save(tmp_path / "some", lambda one: {"mark": one["t"]} if one.policy_id == "a" else {})
    assert ["mark" in saved.filter(policy_id=policy).columns for policy in "ab"] == [True, False]


def test_dropping_some_agents_of_an_episode_is_told_of(tmp_path):
    data = rlrecord.open(record(tmp_path / "run"))
    assert len(data.save(tmp_path / "episodes", lambda one: {} if one.eps_id else None).summary()) == 8
    with pytest.warns(rlrecord.RLRecordWarning, match="only some of the agents of 3 episodes"):
        assert data.save(tmp_path / "agents", lambda one: None if one.agent_id == "a0" else {}).agents == [
            "a1",
            "b0",
            "b1",
        ]


def forgets(one):
    one["rewards"][:] = 0


def edits_rewards(one):
    return forgets(one) or {}


def edits_infos(one):
    one["new_infos"][1]["hp"] = 5
    return {"rewards": one["rewards"]}


def adds_in_place(one):
    one.columns["bonus"] = np.ones(3)
    return {}


MISTAKES = [
    (forgets, "None for each of the 3 trajectories.*edits a trajectory in place"),
    (edits_rewards, "changed 'rewards' in place"),
    (edits_infos, "changed 'new_infos' in place"),
    (adds_in_place, "changed 'bonus' in place"),
    (lambda one: one["rewards"], "is of type ndarray"),
    (lambda one: {"rewards": one["rewards"][1:]}, r"episode 0 \(run 'pendulum'.*has 2 rows, but the trajectory has 3"),
    (lambda one: {"rewards": 1.0}, "single float"),
    (lambda one: {"rewards": one["rewards"] - one["actions"]}, r"one number for each step.*\(3, 3\)"),
    (lambda one: {"eps_id": one["eps_id"] + 1}, "'eps_id' says whose steps"),
    (lambda one: {"t": None}, "'t' says whose steps"),
    (lambda one: {"iteration": [1] * 3}, "name 'iteration' itself"),
    (lambda one: {"run": ["x"] * 3}, "name 'run' itself"),
    (lambda one: {3: [1] * 3}, "3 cannot be a column's name"),
    (lambda one: {"obs.position": -one["obs"]["position"]}, "but not 'new_obs.position'"),
    (lambda one: {"obs.position": None}, "but not 'new_obs.position'"),
    (lambda one: {"new_infos.hp": [1] * 3}, "return a list of them all"),
    (lambda one: {"new_infos": {"hp": [1] * 3}}, "return a list of them all"),
    (lambda one: {"rewards.shaped": [1] * 3}, "inside 'rewards'"),
    (lambda one: {"x": [1] * 3, "x.y": [1] * 3}, "also the column that this is in"),
    (lambda one: {"x": {"y": [1] * 3}, "x.y": [2] * 3}, "'x.y' twice"),
    (lambda one: {"x": [1] * 3} if one.eps_id else {}, "'x' for the episode 1 .* but not for the episode 0"),
    (lambda one: {"x": [1] * 3 if one.eps_id else None}, "gave None for 'x' in the episode 0"),
    (lambda one: {"x": np.ones((3, one.eps_id + 1))}, r"float64\[1\] for the episode 0 .* float64\[2\]"),
    (lambda one: {"actions": ["left"] * 3} if one.eps_id else {}, "is text for the episode 1 .* left as they were"),
]


@pytest.mark.parametrize(("transform", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_mistakes_are_refused_and_leave_nothing(make, tmp_path, transform, message):
    with pytest.raises(rlrecord.ConfigError, match=message):
        make().save(tmp_path / "new" / "copy", transform)
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize("ray", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_error_names_the_trajectory_and_keeps_its_cause(make, tmp_path, request, ray):
    if ray:
        request.getfixturevalue("ray_cluster")
    with pytest.raises(rlrecord.ConfigError, match="raised ZeroDivisionError for the episode 2") as caught:
        make().save(tmp_path / "copy", lambda one: {"x": [1 / (one.eps_id - 2)] * 3}, ray=ray)
    assert isinstance(caught.value.__cause__, ZeroDivisionError) and os.listdir(tmp_path) == ["run"]


@pytest.mark.slow
def test_on_ray(tmp_path, ray_cluster):
    data = rlrecord.open(record(tmp_path / "run", episodes=range(6))).filter(where={"t": lambda t: t != 3})
    for name, transform in (("plain", None), ("changed", lambda one: {"x": one["obs"] + 1} if one.eps_id else None)):
        here, on_ray = (data.save(tmp_path / f"{name}-{ray}", transform, ray=ray) for ray in (False, True))
        assert_same(trajectories(on_ray), trajectories(here))
    with pytest.raises(rlrecord.ConfigError, match="does not pickle"):
        data.save(tmp_path / "locked", lambda one, lock=threading.Lock(): {}, ray=True)  # noqa: B008
    assert not list(tmp_path.glob("*locked*"))


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["old", "new"])
def test_a_real_recording_is_relabelled_and_replayed(tmp_path, ray_cluster, stack):
    with built(rlrecord.record(tiny(stack, "CartPole-v1", steps=100, envs=2), tmp_path / "run")) as algorithm:
        algorithm.train()
        algorithm.train()
    data = rlrecord.open(tmp_path / "run").filter(complete=True)
    stale = dict.fromkeys(["advantages", "value_targets", "prev_rewards"])
    saved = data.save(tmp_path / "copy", lambda one: {"rewards": -one["rewards"], **stale})
    assert sorted(saved.summary()["return"]) == sorted(-data.summary()["length"])
    assert rlrecord.verify(tmp_path / "copy").ok and len(saved) == sum(batch.count for batch in saved.batches())
    with built(rlrecord.replay(small(MARWILConfig(), batch=32), saved)) as algorithm:
        assert np.isfinite(algorithm.train()["learners"]["default_policy"]["total_loss"])
    halves = saved.save(tmp_path / "halves", lambda one: {key: one[key][:, :2] for key in ("obs", "new_obs")})
    with (
        pytest.warns(rlrecord.RLRecordWarning, match=r"went through 'save\(<lambda> #\w+\)'"),
        built(rlrecord.replay(small(BCConfig(), batch=32), halves)) as algorithm,
    ):
        assert np.isfinite(algorithm.train()["learners"]["default_policy"]["total_loss"])
