"""`env_obs` and `new_env_obs` on both API stacks, judged by the envs' own logs."""

import inspect

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest
import tree
from gymnasium import spaces
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.algorithms.sac.sac_torch_policy import SACTorchPolicy
from ray.rllib.connectors.connector import AgentConnector, ConnectorContext
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.evaluation.rollout_worker import RolloutWorker

import rlrecord
from rlrecord import ray_compat
from tests.support.algorithms import built
from tests.support.logging_envs import ComeAndGo, Crowd, Turns, Walk, key_of, read_log
from tests.support.recordings import tiny
from tests.support.sampling import policies, recorded, shared

pytestmark = pytest.mark.usefixtures("ray_cluster")
both_stacks = pytest.mark.parametrize("stack", ["old", "new"])


def filtered(config):
    if not config.enable_env_runner_and_connector_v2:
        return config.env_runners(observation_filter="MeanStdFilter")
    is_multi_agent = config.is_multi_agent
    return with_connectors(config, lambda: MeanStdFilter(multi_agent=is_multi_agent))


def with_connectors(config, make):
    return config.env_runners(env_to_module_connector=lambda *_, **__: make())


def assert_own_observations(data, log):
    """Each row's own observations are those of a step that an env logged, and that step is the row's."""
    logged, rows = read_log(log), data.to_numpy(["t", "rewards"])
    obs, new_obs = (tree.flatten(data.env_observations(new=new))[0] for new in (False, True))
    steps = [logged[key_of(row)] for row in obs]
    assert len(steps) > 20
    assert obs.dtype == np.float32
    assert obs.tolist() == [step["obs"] for step in steps]
    assert new_obs.tolist() == [step["new_obs"] for step in steps]
    assert rows["t"].tolist() == [step["t"] for step in steps]
    assert rows["rewards"].tolist() == [step["rewards"] for step in steps]


@both_stacks
@pytest.mark.parametrize("env", [Walk, ComeAndGo, Turns, Crowd])
def test_a_filter_leaves_the_envs_own_observations_beside_its_own(tmp_path, stack, env):
    config = tiny(stack, env, tmp_path / "log", envs=2)
    data = recorded(filtered(config if env is Walk else shared(config)), tmp_path / "run")
    assert_own_observations(data, tmp_path / "log")
    assert not np.array_equal(data.to_numpy("obs")["obs"], data.env_observations())
    trajectories = list(data.episodes())
    assert sum(map(len, trajectories)) == len(data)
    for trajectory in trajectories:
        assert np.array_equal(trajectory.env_observations(new=True), trajectory["new_env_obs"])
    (policy,) = policies(tmp_path / "run")
    assert policy["transforms"]["observation_filter"] == "MeanStdFilter"
    assert policy["env_observation_space"]["shape"] == [3]


@both_stacks
@pytest.mark.parametrize("nested", [None, "dict"])
def test_nothing_more_is_stored_of_observations_that_can_be_restored(tmp_path, stack, nested):
    config = tiny(stack, Walk, tmp_path / "log", nested=nested, continuous=True)
    if nested and stack == "new":
        with_connectors(config, FlattenObservations)
    data = recorded(config, tmp_path / "run")
    assert not {"env_obs", "new_env_obs", "actions_for_env"} & {name.split(".")[0] for name in data.columns}
    assert policies(tmp_path / "run")[0]["transforms"]["observation_filter"] is None
    assert_own_observations(data, tmp_path / "log")
    if nested:
        assert data.env_observations()["b"].tolist() == (data.to_numpy("t")["t"] % 2).tolist()


class Halving(ConnectorV2):
    """Keeps the shape. It begins at call `start`, and works in place or by replacing the observation."""

    def __init__(self, start=0, in_place=False):
        super().__init__()
        self.calls, self.start, self.in_place = 0, start, in_place

    def __call__(self, *, batch, episodes, **_):
        self.calls += 1
        for episode in self.single_agent_episode_iterator(episodes) if self.calls > self.start else ():
            if self.in_place:
                episode.get_observations(-1)[:] /= 2
            else:
                episode.set_observations(at_indices=-1, new_data=episode.get_observations(-1) / 2)
        return batch


class Idle(ConnectorV2):
    def __call__(self, *, batch, **_):
        return batch


@pytest.mark.parametrize(
    ("env", "make", "named"),
    [
        (Walk, lambda: [Idle(), Halving()], "Halving"),
        (Turns, lambda: [Halving(in_place=True), Idle()], "Halving"),
        (Walk, lambda: [MeanStdFilter(), Idle(), Halving()], "MeanStdFilter, Halving"),
        (Walk, lambda: [PrevActionsPrevRewards(n_prev_rewards=1), FlattenObservations()], "PrevActionsPrevRewards"),
        (Walk, lambda: [Idle(), FlattenObservations()], None),
        (Crowd, lambda: [Idle()], None),
    ],
)
def test_the_footer_names_just_the_connectors_that_rewrote(tmp_path, env, make, named):
    config = with_connectors(tiny("new", env, tmp_path / "log"), make)
    data = recorded(config if env is Walk else shared(config), tmp_path / "run")
    assert_own_observations(data, tmp_path / "log")
    (policy,) = policies(tmp_path / "run")
    assert policy["transforms"]["observation_filter"] == named
    assert policy["transforms"]["connectors"] == [type(connector).__name__ for connector in make()]
    assert ("env_obs" in data.columns) == bool(named)


def test_a_connector_that_begins_late_gets_a_file_of_its_own(tmp_path):
    config = with_connectors(tiny("new", Walk, tmp_path / "log", steps=17), lambda: Halving(30))
    with pytest.warns(rlrecord.RLRecordWarning, match="'env_obs', 'new_env_obs'.* differ from those of its earlier"):
        data = recorded(config, tmp_path / "run")
    assert [policy["transforms"]["observation_filter"] for policy in policies(tmp_path / "run")] == [None, "Halving"]
    assert_own_observations(data, tmp_path / "log")
    with pytest.warns(rlrecord.RLRecordWarning, match="mixes observations"):
        trajectories = list(data.episodes())
    for trajectory in trajectories:
        assert (trajectory.env_observations()[:, 1] * 64).tolist() == trajectory["t"].tolist()


class OldHalving(AgentConnector):
    def transform(self, ac_data):
        ac_data.data["new_obs"] = ac_data.data["new_obs"] / 2
        return ac_data


def test_an_agent_connector_of_the_old_stack(tmp_path):
    def add(worker):
        policy = worker.get_policy()
        policy.agent_connectors.prepend(OldHalving(ConnectorContext.from_policy(policy)))

    data = recorded(tiny("old", Walk, tmp_path / "log"), tmp_path / "run", prepare=add)
    assert_own_observations(data, tmp_path / "log")
    assert np.array_equal(data.to_numpy("obs")["obs"] * 2, data.env_observations())
    assert policies(tmp_path / "run")[0]["transforms"]["observation_filter"] == "OldHalving"


class Reusing(Walk):
    """Hands out one array, changed in place."""

    array = None

    def _nested(self):
        self.array = np.zeros(3, np.float32) if self.array is None else self.array
        self.array[:] = self.observe()
        return self.array


@both_stacks
@pytest.mark.parametrize("change", [filtered, lambda config: config])
def test_an_env_that_reuses_its_array(tmp_path, stack, change):
    assert_own_observations(
        recorded(change(tiny(stack, Reusing, tmp_path / "log")), tmp_path / "run"), tmp_path / "log"
    )


class Counting(gym.Env):
    """Its observation at step t is `at(t)`, in the given `space`."""

    action_space = spaces.Discrete(2)

    def __init__(self, config):
        self.observation_space, self.at = config["space"], config["at"]

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.at(0), {}

    def step(self, action):
        self.t += 1
        return self.at(self.t), 0.0, self.t == 7, False, {}


def box(dtype, high=100, size=1):
    return spaces.Box(0, high, (size,), dtype)


DOUBLES = box(np.float64), lambda t: np.array([t + 0.1])
LOSSY = {
    "doubles": (spaces.Dict({"a": DOUBLES[0], "b": spaces.Discrete(8)}), lambda t: {"a": DOUBLES[1](t), "b": t}),
    "large": (spaces.Tuple([box(np.int64, 2**40)]), lambda t: (np.array([2**30 + t]),)),
}
SMALL_INTS = spaces.Tuple([box(np.int64), spaces.MultiDiscrete([8, 2])]), lambda t: (np.array([t]), np.array([t, 1]))
UNSORTED = (
    spaces.Dict([("z", box(np.float32)), ("a", box(np.float32))]),
    lambda t: {"z": np.float32([t]), "a": np.float32([50])},
)
RAM = box(np.uint8, 255, 128), lambda t: np.full(128, t, np.uint8)


def assert_counts(data, at):
    for new in (False, True):
        expected = tree.map_structure(lambda *rows: np.stack(rows), *(at(t + new) for t in data.to_numpy("t")["t"]))
        found = data.env_observations(new=new)
        assert tree.map_structure(lambda a: (a.dtype, a.tolist()), found) == tree.map_structure(
            lambda a: (a.dtype, a.tolist()), expected
        )


@pytest.mark.parametrize(
    ("stack", "case", "named"),
    [
        *[("new", case, "FlattenObservations") for case in LOSSY.values()],
        *[("old", case, "ObsPreprocessorConnector") for case in (*LOSSY.values(), UNSORTED, RAM)],
        ("old", DOUBLES, "Float32Cast"),
        ("new", UNSORTED, None),
        ("new", SMALL_INTS, None),
        ("old", SMALL_INTS, None),
    ],
)
def test_rounding_to_float32_is_a_rewrite(tmp_path, stack, case, named):
    config = tiny(stack, Counting, space=case[0], at=case[1]).env_runners(preprocessor_pref="rllib")
    data = recorded(with_connectors(config, FlattenObservations) if stack == "new" else config, tmp_path)
    assert_counts(data, case[1])
    assert policies(tmp_path)[0]["transforms"]["observation_filter"] == named
    assert any(name.startswith("env_obs") for name in data.columns) == bool(named)


class Listing(gym.Env):
    """Gives a list for a Tuple, which Gymnasium allows."""

    observation_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 9, (2,))])
    action_space = spaces.Discrete(2)

    def __init__(self, config=None):
        self.t = 0

    def reset(self, **_):
        self.t = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.t += 1
        return [self.t % 3, np.full(2, self.t, np.float32)], 1.0, self.t == 5, False, {}


@both_stacks
@pytest.mark.parametrize("is_filtered", [False, True])
def test_a_list_for_a_tuple_comes_back_as_a_tuple(tmp_path, stack, is_filtered):
    config = tiny(stack, Listing, tmp_path / "log")
    if stack == "new":
        with_connectors(config, lambda: [FlattenObservations(), *([MeanStdFilter()] if is_filtered else [])])
    elif is_filtered:
        filtered(config)
    data = recorded(config, tmp_path / "run")
    (choice, vector), t = data.env_observations(), data.to_numpy("t")["t"]
    assert (choice.tolist(), vector[:, 1].tolist()) == ((t % 3).tolist(), t.tolist())
    assert ("env_obs.0" in data.columns) == is_filtered


def test_keys_that_flattening_removes_are_kept(tmp_path):
    space, at = UNSORTED
    if "keys_to_remove" not in inspect.signature(FlattenObservations).parameters:
        pytest.skip("This Ray cannot remove keys.")
    config = tiny("new", Counting, space=space, at=at)
    data = recorded(with_connectors(config, lambda: FlattenObservations(space, keys_to_remove=["z"])), tmp_path)
    assert data.to_numpy("obs")["obs"].shape == (60, 1)
    assert_counts(data, at)
    assert policies(tmp_path)[0]["transforms"]["observation_filter"] == "FlattenObservations"


class Uneven(ComeAndGo):
    """The joiner's observations have a fourth number."""

    def __init__(self, config=None):
        super().__init__(config)
        self.observation_spaces["joiner"] = spaces.Box(-9, 9, (4,), np.float32)
        self.observation_space = spaces.Dict(self.observation_spaces)

    def observe(self, index=0):
        return np.append(super().observe(index), np.float32([7] * (index == 2)))


class Cutting(ConnectorV2):
    def recompute_output_observation_space(self, space, _):
        return spaces.Dict(dict.fromkeys(space, space["stayer"]))

    def __call__(self, *, batch, episodes, **_):
        for episode in self.single_agent_episode_iterator(episodes):
            episode.set_observations(at_indices=-1, new_data=episode.get_observations(-1)[:3])
        return batch


def test_agents_of_one_policy_whose_own_spaces_differ(tmp_path):
    data = recorded(shared(with_connectors(tiny("new", Uneven, tmp_path / "log"), Cutting)), tmp_path / "run")
    for agent_id, size in {"stayer": 3, "joiner": 4}.items():
        assert data.filter(agent_id=agent_id).env_observations().shape[1] == size
        assert_own_observations(data.filter(agent_id=agent_id), tmp_path / "log")
    assert data.to_numpy("obs")["obs"].shape == (len(data), 3)
    assert len(data.to_pandas()) == len(data)
    assert sum(len(trajectory.env_observations()) for trajectory in data.episodes()) == len(data)


def test_frame_stacking_is_mentioned_and_rewrites_nothing(tmp_path):
    space, at = spaces.Box(0, 9, (2, 2, 1), np.float32), lambda t: np.full((2, 2, 1), t, np.float32)
    model = {"conv_filters": [[2, 2, 1]]}
    config = tiny("new", Counting, space=space, at=at, model=model)
    data = recorded(with_connectors(config, lambda: FrameStackingEnvToModule(num_frames=3)), tmp_path)
    transforms = policies(tmp_path)[0]["transforms"]
    assert (transforms["frame_stack"], transforms["observation_filter"]) == (3, None)
    assert "env_obs" not in data.columns
    assert_counts(data, at)


def test_n_step_moves_the_envs_next_observation_as_it_moves_new_obs(tmp_path):
    sac = SACConfig().training(n_step=3)
    config = tiny("old", Walk, config=sac, continuous=True).env_runners(batch_mode="complete_episodes")
    config.env_runners(rollout_fragment_length=20).framework("torch")
    config = rlrecord.record(filtered(config), tmp_path)
    worker = RolloutWorker(env_creator=Walk, default_policy_class=SACTorchPolicy, config=config)
    worker.sample()
    worker.stop()
    trajectories = list(rlrecord.open(tmp_path).episodes())
    assert len(trajectories) > 2
    for trajectory in trajectories:
        expected = np.minimum(trajectory["t"] + 3, len(trajectory))
        assert (trajectory.env_observations(new=True)[:, 1] * 64).tolist() == expected.tolist()


@pytest.mark.slow
@both_stacks
def test_evaluation_has_the_same_schema(tmp_path, stack):
    config = filtered(tiny(stack, Walk, tmp_path / "log")).evaluation(evaluation_interval=1, evaluation_duration=2)
    with built(rlrecord.record(config, tmp_path / "run")) as algorithm:
        algorithm.train()
        algorithm.train()
    data = rlrecord.open(tmp_path / "run")
    assert len(data.filter(phase="eval")) > 0
    assert_own_observations(data, tmp_path / "log")
    first, *others = (pq.read_schema(file).remove_metadata() for file in (tmp_path / "run").rglob("*.parquet"))
    assert others == [first] * len(others)


@pytest.mark.slow
def test_a_learners_batches_are_the_envs_only_without_connectors(tmp_path):
    for name, change in {"raw": lambda config: config, "filtered": filtered}.items():
        with built(rlrecord.record(change(tiny("new", Walk)), tmp_path / name, source="learner")) as algorithm:
            algorithm.train()
    assert set((rlrecord.open(tmp_path / "raw").env_observations()[:, 1] * 64).tolist()) <= set(range(8))
    with pytest.raises(rlrecord.QueryError, match="a learner's batches"):
        rlrecord.open(tmp_path / "filtered").env_observations()


@pytest.mark.slow
def test_a_filtered_policy_that_is_added_later(tmp_path):
    with built(rlrecord.record(shared(tiny("old", Turns, tmp_path / "log")), tmp_path / "run")) as algorithm:
        algorithm.env_runner.sample()
        policy_class, mapping = type(algorithm.get_policy("shared")), lambda *_, **__: "late"
        algorithm.add_policy(
            "late", policy_class, config={"observation_filter": "MeanStdFilter"}, policy_mapping_fn=mapping
        )
        for _ in range(3):
            algorithm.env_runner.sample()
    data = rlrecord.open(tmp_path / "run")
    assert "env_obs" in data.filter(policy_id="late").columns
    assert_own_observations(data, tmp_path / "log")


def test_an_ordinary_env_is_not_wrapped_after_the_first_sample(tmp_path):
    def check(runner):
        runner.sample()
        assert runner.env.step.__self__ is runner.env
        assert type(ray_compat.env_to_module_connectors(runner)) is list

    assert len(recorded(tiny("new", Walk), tmp_path, prepare=check)) == 80
