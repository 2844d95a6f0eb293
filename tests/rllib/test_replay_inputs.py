"""For any config that `replay` accepts, a learner's input for a step is what evaluation gives the module there.

Both sides are real: a spy on the evaluation runner's module, and one on the learner's during `train()`.
"""

import functools

import numpy as np
import pytest
import tree
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.env_to_module.observation_preprocessor import ObservationPreprocessor
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner

import rlrecord
from tests.support.algorithms import built
from tests.support.scripted import (
    LENGTHS,
    STEPS,
    Duet,
    Script,
    evaluation_inputs,
    quick_connectors,  # noqa: F401
    record_script,
    scripted,
    spy_on,
    trained_rows,
)
from tests.support.students import next_batch

pytestmark = pytest.mark.usefixtures("ray_cluster")
slow = pytest.mark.slow


class Halve(ObservationPreprocessor):
    def recompute_output_observation_space(self, input_observation_space, input_action_space):
        return input_observation_space

    def preprocess(self, observation, episode=None):
        return observation / 2


class HalveForLearner(ConnectorV2):
    """The learner's half of `Halve`, as the first release wanted it: it expects the env's own observations."""

    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            self.add_n_batch_items(batch, "obs", episode.get_observations()[:-1] / 2, len(episode), episode)
        return batch


class DoubleRewards(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            self.add_n_batch_items(batch, "rewards", 2 * episode.get_rewards(), len(episode), episode)
        return batch


class AddHistory(ConnectorV2):
    """A connector of a user's, which reads all that an episode has and leaves it as it is. It adds a column, too."""

    def __call__(self, *, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes):
            earlier, obs = episode.get_observations([-2, -1], fill=0.0)
            past = [np.sum(episode.get_actions(-1, fill=0.0)), episode.get_rewards(-1, fill=0.0), episode.t]
            self.add_batch_item(batch, "obs", np.float32(obs - earlier / 2 + past), episode)
            self.add_batch_item(batch, "hint", np.float32(episode.get_infos(-1)["step"]), episode)
        return batch


class ScaleByLargest(ConnectorV2):
    """A connector of a user's with statistics."""

    largest = 1.0

    def __call__(self, *, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes):
            self.largest = 1.01 * max(self.largest, float(episode.get_observations(-1).max()))
            episode.set_observations(at_indices=-1, new_data=episode.get_observations(-1) / self.largest)
        return batch

    def get_state(self, *args, **kwargs):
        return {"largest": self.largest}

    def set_state(self, state):
        self.largest = state["largest"]


class SubtractOthers(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            observations = episode.get_observations(-1)
            for agent, obs in observations.items():
                others = sum(other for name, other in observations.items() if name != agent)
                self.add_batch_item(batch, "obs", np.float32(obs * 2 - others), episode.agent_episodes[agent])
        return batch


def chain(*makers):
    return lambda: [make() for make in makers]


def for_agents(make):
    return functools.partial(make, multi_agent=True)


Previous = functools.partial(PrevActionsPrevRewards, n_prev_actions=2, n_prev_rewards=3)
Stack = functools.partial(FrameStackingEnvToModule, num_frames=4)
StackForLearner = functools.partial(FrameStackingLearner, num_frames=4)
Flatten, Filter = FlattenObservations, MeanStdFilter


def iql():
    return pytest.importorskip("ray.rllib.algorithms.iql", reason="This version of Ray has no IQL.").IQLConfig()


def cql():
    return CQLConfig().training(num_actions=1)


def td_lambda():
    config = MARWILConfig()
    config.lambda_ = 0.5
    return config


def student(make=BCConfig, inbound=None, learner=None, env=Script, recurrent=False, **env_config):
    config = scripted(make(), env, inbound, **env_config).evaluation(evaluation_interval=1, evaluation_duration=1)
    config.training(train_batch_size_per_learner=len(STEPS)).reporting(min_time_s_per_iteration=0)
    if env is Duet:  # When it counts episodes, Ray 2.44 runs connectors twice on the last observation.
        config.evaluation(evaluation_duration=16, evaluation_duration_unit="timesteps")
    if recurrent:
        config.rl_module(model_config={"fcnet_hiddens": [4], "use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3})
    return config if learner is None else config.training(learner_connector=lambda *_: learner())


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, ray_cluster):
    """Gives the folder of a recording of the script, which is made only once for the same arguments."""
    return functools.cache(lambda *args, **options: record_script(tmp_path_factory.mktemp("run"), *args, **options))


def assert_close(found, expected):
    tree.map_structure(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), found, expected)


def assert_same_inputs(trained, evaluated, steps=STEPS):
    """`trained` has each module's train batches, which must hold just these steps."""
    assert trained.keys() == evaluated.keys()
    for module_id, seen in evaluated.items():
        rows = list(trained_rows(trained[module_id]))
        assert {step for step, _ in rows} == set(steps)
        for (episode, t), row in rows:
            assert_close({key: row[key] for key in seen[episode, t]}, seen[episode, t])
            if "new_obs" in row and (episode, t + 1) in seen:
                assert_close(row["new_obs"], seen[episode, t + 1]["obs"])


def check_invariant(algorithm, steps=STEPS):
    """Train and evaluate, and compare what the module got in each. Returns what it got in evaluation."""
    spy_on(learner := algorithm.learner_group._learner)
    for _ in range(2):
        assert algorithm.train()["evaluation"]["env_runners"]["episode_len_mean"] >= min(LENGTHS)
    evaluated = evaluation_inputs(algorithm.eval_env_runner)
    assert_same_inputs(learner.trained, evaluated, steps)
    return evaluated


def case(name, *marks, **options):
    return pytest.param(options, id=name, marks=marks)


CASES = [
    case("nothing"),
    case("nothing, with a dict", slow, obs="dict"),
    case("flattening", inbound=Flatten, obs="dict"),
    case("a filter", inbound=Filter),
    case("flattening, a filter", slow, inbound=chain(Flatten, Filter), obs="dict"),
    case("a preprocessor, a filter", slow, inbound=chain(Halve, Filter)),
    case("a filter, a preprocessor", slow, inbound=chain(Filter, Halve)),
    case("a preprocessor and its learner's half", inbound=Halve, learner=HalveForLearner),
    case("a filter and reward shaping", make=MARWILConfig, inbound=Filter, learner=DoubleRewards),
    case("reward shaping alone", slow, make=MARWILConfig, learner=DoubleRewards),
    case("frames", slow, inbound=Stack, obs="image"),
    case("frames of bytes", slow, inbound=Stack, obs="bytes"),
    case("frames and their learner's half", inbound=Stack, learner=StackForLearner, obs="image"),
    case("a filter, frames, and their half", slow, inbound=chain(Filter, Stack), learner=StackForLearner, obs="image"),
    case("frames and reward shaping", slow, make=MARWILConfig, inbound=Stack, learner=DoubleRewards, obs="bytes"),
    case("frames with TD(lambda)", make=td_lambda, inbound=Stack, learner=StackForLearner, obs="image"),
    case("previous steps", slow, inbound=Previous),
    case("previous steps, flattening", slow, inbound=chain(Previous, Flatten)),
    case("a filter, previous steps", slow, inbound=chain(Filter, Previous, Flatten)),
    case("previous steps, a filter", inbound=chain(Previous, Flatten, Filter)),
    case("a user's history", make=MARWILConfig, inbound=AddHistory),
    case("a user's history with TD(lambda)", slow, make=td_lambda, inbound=AddHistory),
    case("a user's statistics, a filter", slow, inbound=chain(ScaleByLargest, Filter)),
    case("recurrent", slow, make=MARWILConfig, recurrent=True),
    case("recurrent, previous steps", make=MARWILConfig, inbound=chain(Filter, Previous, Flatten), recurrent=True),
    case("recurrent, shaping", slow, make=MARWILConfig, inbound=Filter, learner=DoubleRewards, recurrent=True),
    case("CQL, a filter and history", make=cql, inbound=chain(Filter, AddHistory), steers=True),
    case("CQL and a learner's half", slow, make=cql, inbound=Halve, learner=HalveForLearner, steers=True),
    case("IQL, a filter and history", slow, make=iql, inbound=chain(Filter, AddHistory), steers=True),
    case("agents", slow, env=Duet, obs="dict"),
    case("agents, flattening", slow, env=Duet, inbound=for_agents(Flatten), obs="dict"),
    case("agents, a filter", env=Duet, inbound=for_agents(Filter)),
    case("agents, previous steps", slow, env=Duet, inbound=chain(for_agents(Previous), for_agents(Flatten))),
    case("agents, frames", slow, env=Duet, inbound=for_agents(Stack), learner=for_agents(StackForLearner), obs="image"),
    case("agents, history", slow, make=MARWILConfig, env=Duet, inbound=AddHistory, learner=DoubleRewards),
    case("agents in turns, history", slow, env=Duet, inbound=AddHistory, turns=True),
    case("agents that see each other", env=Duet, inbound=chain(for_agents(Filter), SubtractOthers)),
]


@pytest.mark.parametrize("options", CASES)
@pytest.mark.slow
def test_training_sees_what_evaluation_sees(recorded, options):
    env_config = {key: options[key] for key in ("obs", "steers", "turns") if key in options}
    with built(rlrecord.replay(student(**options), recorded(options.get("env", Script), **env_config))) as algorithm:
        check_invariant(algorithm)


def test_marwil_bootstraps_from_what_evaluation_sees_at_the_end(recorded):
    with built(rlrecord.replay(student(MARWILConfig, chain(Filter, AddHistory)), recorded(Script))) as algorithm:
        seen = check_invariant(algorithm)["default_policy"]
        ends = [batch for batch in algorithm.learner_group._learner.valued["default_policy"] if "actions" not in batch]
    assert len(ends) == 2
    for batch in ends:
        assert_close({key: rows[0] for key, rows in batch.items()}, seen[1, LENGTHS[1]])


@pytest.mark.parametrize("inbound", [None, Filter])
def test_recordings_with_and_without_a_filter_mix(recorded, inbound):
    paths = [recorded(Script), recorded(Script, Filter)]
    with built(rlrecord.replay(student(inbound=inbound), paths)) as algorithm:
        check_invariant(algorithm)


def test_the_recorded_previous_steps_are_made_anew(recorded):
    inbound = chain(Previous, Flatten)
    with built(rlrecord.replay(student(inbound=inbound), recorded(Script, inbound))) as algorithm:
        check_invariant(algorithm)


def test_single_frames_from_a_teacher_that_saw_four_get_a_warning(recorded):
    path = recorded(Script, Stack, obs="image")
    with built(rlrecord.replay(student(inbound=Stack, obs="image"), path)) as algorithm:
        check_invariant(algorithm)
    config = rlrecord.replay(student(obs="image"), path)
    with pytest.warns(rlrecord.RLRecordWarning, match=r"saw 4 frames.*will see 1.*num_frames=4"), built(config):
        pass


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"inbound": Filter}, [1, 2, 3, 4, 6]),
        ({"inbound": AddHistory, "make": MARWILConfig}, [2, 3, 4]),
        ({"inbound": Stack, "learner": StackForLearner, "obs": "image"}, [4]),
    ],
    ids=["no past", "one step", "three steps"],
)
def test_steps_whose_past_a_filter_removed_are_left_out(recorded, options, kept):
    path = recorded(Script, **{key: options[key] for key in options.keys() & {"obs"}})
    config = rlrecord.replay(student(**options), rlrecord.open(path).filter(where={"t": [1, 2, 3, 4, 6]}))
    steps = [step for step in STEPS if step[1] in kept]
    if len(steps) == 9:
        algorithm = config.build_algo()
    else:
        with pytest.warns(rlrecord.RLRecordWarning, match=f"{9 - len(steps)} of the 9 steps .* are left out"):
            algorithm = config.build_algo()
    try:
        check_invariant(algorithm, steps)
    finally:
        algorithm.stop()


class AddNoise(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            episode.set_observations(at_indices=-1, new_data=episode.get_observations(-1) + np.random.rand())
        return batch


class AskModule(ConnectorV2):
    def __call__(self, *, batch, episodes, rl_module, **kwargs):
        last_bias = list(rl_module.get_state().values())[-1]
        self.add_batch_item(batch, "hint", last_bias, episodes[0])
        return batch


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learner": HalveForLearner}, "no env-to-module connector does the same. Change observations in an env-to"),
        ({"inbound": Filter, "learner": HalveForLearner}, r"observations that .*\(MeanStdFilter\) give it in evalu"),
        ({"inbound": AddNoise}, "to give the same for the same steps.*get_state"),
        ({"inbound": AskModule}, "whatever the module's weights.*in the module itself"),
        ({"inbound": SubtractOthers, "env": Duet, "turns": True}, "take turns.*wrapper of the env"),
        ({"inbound": chain(Stack, Halve), "obs": "image"}, "stacking must come after"),
    ],
    ids=["a learner connector alone", "halves that differ", "noise", "the module", "turns", "frames first"],
)
def test_what_cannot_be_had_is_refused(recorded, options, message):
    path = recorded(options.get("env", Script), **{key: options[key] for key in options.keys() & {"turns", "obs"}})
    with pytest.raises(rlrecord.ConfigError, match=message):
        rlrecord.replay(student(**options), path).build_algo()


def rewritten(path, copy, change=lambda columns: columns, without=(), run=None, **transforms):
    """A copy of a recording of one agent, with other columns and other things said of them."""
    data = rlrecord.open(path)
    columns = data.to_numpy([key for key in data.columns if key in KEYS])
    columns = {key: rows for key, rows in columns.items() if key not in without}
    spaces_ = {name: rlrecord.spaces.documents.space_to_json(getattr(Script(), name)) for name in SPACES}
    with rlrecord.Writer(copy) as writer:
        writer.describe(run=run or {}, policies={"default_policy": {**spaces_, "transforms": transforms}})
        writer.write(change(columns))
    return copy


KEYS = {"obs", "new_obs", "actions", "rewards", "terminateds", "truncateds", "eps_id", "t"}
SPACES = ("observation_space", "action_space")


@pytest.mark.parametrize(
    ("inbound", "options", "message"),
    [
        (Previous, {"without": ["rewards"]}, "lacks the column 'rewards'"),
        (Previous, {"clipped_rewards": True}, "recorded with clip_rewards"),
        (Previous, {"n_step": 3}, "sums over n_step"),
        (
            Previous,
            {"without": ["t", "eps_id", "terminateds", "new_obs"]},
            "Expected the column 't', which an env-to-module",
        ),
        (Previous, {"change": lambda columns: columns | {"t": columns["t"] * 2 + 1}}, "all 12 .* must be left out"),
        (AddHistory, {}, "Expected the columns 'infos'"),
        (Filter, {"observation_filter": "MeanStdFilter"}, "Expected the env's own observations"),
        (chain(Halve, Filter), {"observation_filter": "Halve"}, "has only what 'Halve' made of them"),
    ],
)
def test_a_dataset_that_lacks_what_the_connectors_read_is_refused(recorded, tmp_path, inbound, options, message):
    config = rlrecord.replay(student(inbound=inbound), rewritten(recorded(Script), tmp_path, **options))
    with pytest.raises(rlrecord.ConfigError, match=message):
        config.build_algo()


class HalveInPlace(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            episode.set_observations(at_indices=-1, new_data=episode.get_observations(-1) / 2)
        return batch


@pytest.mark.parametrize(
    ("inbound", "footer", "message"),
    [
        (Halve, {"observation_filter": "Halve"}, "went through 'Halve' before they were recorded"),
        (HalveInPlace, {"run": {"api_stack": "new", "source": "env_runner"}}, "does not say whether"),
    ],
)
def test_what_the_first_release_recorded_through_a_connector_is_not_transformed_twice(
    recorded, tmp_path, inbound, footer, message
):
    path = rewritten(
        recorded(Script), tmp_path, lambda c: c | {key: c[key] / 2 for key in ("obs", "new_obs")}, **footer
    )
    with (
        pytest.warns(rlrecord.RLRecordWarning, match=message),
        built(rlrecord.replay(student(inbound=inbound), path)) as algorithm,
    ):
        check_invariant(algorithm)


@pytest.mark.filterwarnings("ignore::rlrecord.RLRecordWarning")  # That the trajectories are guessed.
@slow
def test_transitions_in_no_order_keep_their_own_new_obs(recorded, tmp_path):
    def shuffled(columns):
        return {key: rows[np.random.default_rng(0).permutation(len(STEPS))] for key, rows in columns.items()}

    path = rewritten(recorded(Script), tmp_path, shuffled, without=["eps_id", "t"])
    config = student(inbound=Filter).training(learner_class=BCConfig().get_default_learner_class())
    with built(rlrecord.replay(config, path)) as algorithm:
        check_invariant(algorithm)
        assert "new_obs" in algorithm.learner_group._learner.trained["default_policy"][0]


@slow
def test_agents_that_see_each_other_need_all_their_steps(recorded):
    config = student(inbound=SubtractOthers, env=Duet).multi_agent(policies_to_train=["ann"])
    with built(rlrecord.replay(config, recorded(Duet))) as algorithm:
        spy_on(learner := algorithm.learner_group._learner)
        algorithm.train()
        assert_same_inputs(
            {"ann": learner.trained["ann"]}, {"ann": evaluation_inputs(algorithm.eval_env_runner)["ann"]}
        )
    with pytest.raises(rlrecord.ConfigError, match=r"the steps of all their agents.*policies_to_train"):
        rlrecord.replay(config, rlrecord.open(recorded(Duet)).filter(policy_id="ann")).build_algo()


@slow
def test_rllibs_example_of_agents_that_see_each_other_and_leave_early(tmp_path):
    """Its recording holds what the connectors gave the teacher's modules, beside the env's own observations."""
    examples = "ray.rllib.examples"
    connectors = pytest.importorskip(f"{examples}.connectors.classes.add_other_agents_row_index_to_xy_pos")
    envs = pytest.importorskip(f"{examples}.envs.classes.multi_agent.double_row_corridor_env")

    def configured(config):
        inbound = chain(connectors.AddOtherAgentsRowIndexToXYPos, for_agents(Flatten))
        config.environment(envs.DoubleRowCorridorEnv, env_config={"length": 3}).debugging(seed=0)
        config.env_runners(num_env_runners=0, env_to_module_connector=lambda *_: inbound())
        config.multi_agent(policies={"agent_0", "agent_1"}, policy_mapping_fn=lambda agent, *_, **__: agent)
        return config.rl_module(model_config={"fcnet_hiddens": [4]})

    with built(rlrecord.record(configured(PPOConfig()), tmp_path)) as algorithm:
        for _ in range(4):
            algorithm.env_runner.sample(num_timesteps=50)
    for agent in ("agent_0", "agent_1"):
        steps = rlrecord.open(tmp_path).filter(policy_id=agent).to_numpy(["obs", "actions"])
        config = configured(BCConfig()).training(train_batch_size_per_learner=len(steps["obs"]))
        with built(rlrecord.replay(config, tmp_path)) as algorithm:
            batch = next_batch(algorithm, agent)
        found, expected = (sorted(np.column_stack([c["obs"], c["actions"]]).tolist()) for c in (batch, steps))
        assert found == expected
