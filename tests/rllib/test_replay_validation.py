"""`replay(validation=...)` reports the algorithm's own loss on held-out steps, and changes nothing by it."""

import random

import numpy as np
import pytest
import torch
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.offline.estimators import ImportanceSampling
from ray.tune.stopper import TrialPlateauStopper

import rlrecord
from rlrecord.replaying import held_out
from tests.release.test_checkpoints import CHECKPOINTED, names_in
from tests.support.algorithms import built
from tests.support.scripted import quick_connectors  # noqa: F401
from tests.support.stacks import both_stacks, is_new, offline, surprise, weights_of
from tests.support.students import outputs, recurrent_bc
from tests.support.teacher import Lesson, MemoryLesson, SteeringLesson, WideLesson, play, teach, write

pytestmark = pytest.mark.usefixtures("ray_cluster")

#: 90 steps, so that batches of 40 leave a short one.
HELD = play(Lesson, 9, seed=1, mistakes=0.5)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Steps to train on, and `HELD`."""
    folder = tmp_path_factory.mktemp("lessons")
    return teach(folder / "train", Lesson, 12), write(folder / "held", HELD, Lesson)


@pytest.fixture(scope="module")
def steering(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steering")
    return [teach(folder / str(seed), SteeringLesson, 8, seed=seed, mistakes=0.5) for seed in (0, 1)]


def validated(config, paths, **options):
    return built(rlrecord.replay(config, paths[0], validation=paths[1], **options))


def values_of(algorithm, obs):
    obs = torch.as_tensor(obs)
    with torch.no_grad():
        if is_new(algorithm):
            return algorithm.get_module().compute_values({"obs": obs}).numpy()
        algorithm.get_policy().model({"obs": obs})
        return algorithm.get_policy().model.value_function().numpy()


@both_stacks
def test_bcs_loss_is_the_mean_surprise_also_after_a_restore(stack, paths, tmp_path):
    config = offline(stack).offline_data(input_=rlrecord.input_from(paths[0], validation=paths[1]))
    with built(config) as algorithm:
        for _ in range(2):
            result = algorithm.train()
            of_policy = {"loss": pytest.approx(surprise(algorithm, HELD).mean(), rel=1e-5), "steps": 90}
            assert result["validation"] == of_policy | {"policies": {"default_policy": of_policy}}
            assert result["validation/loss"] == result["validation/policies/default_policy/loss"] == of_policy["loss"]
        algorithm.save(str(tmp_path))
    assert {module for module, _ in names_in(tmp_path)} == {CHECKPOINTED}
    restored = Algorithm.from_checkpoint(str(tmp_path))
    assert restored.train()["validation/loss"] == pytest.approx(surprise(restored, HELD).mean(), rel=1e-5)
    restored.stop()


@both_stacks
def test_marwils_loss_by_hand_with_truncated_episodes(stack, paths, tmp_path):
    steps = HELD | {"terminateds": np.zeros(90, bool), "truncateds": HELD["terminateds"]}
    averaging = {"moving_average_sqd_adv_norm_start": 4.0, "moving_average_sqd_adv_norm_update_rate": 0.0}
    config = offline(stack, MARWILConfig, gamma=0.5, beta=0.7, vf_coeff=0.3, **averaging)
    with validated(config, [paths[0], write(tmp_path, steps, Lesson)]) as algorithm:
        found = algorithm.train()["validation/loss"]
        returns, after = np.zeros(90), values_of(algorithm, steps["new_obs"])
        for row in reversed(range(90)):
            returns[row] = steps["rewards"][row] + 0.5 * (after[row] if steps["truncateds"][row] else returns[row + 1])
        advantages = returns - values_of(algorithm, steps["obs"])
        losses = np.exp(0.7 * advantages / 2) * surprise(algorithm, steps) + 0.3 * 0.5 * advantages**2
    assert found == pytest.approx(losses.mean(), rel=1e-4)


def test_iqls_loss_by_hand(steering):
    iql = pytest.importorskip("ray.rllib.algorithms.iql", reason="This version of Ray has no IQL.")
    steps = play(SteeringLesson, 8, seed=1, mistakes=0.5)
    obs, new_obs, rewards = (torch.as_tensor(steps[key]) for key in ("obs", "new_obs", "rewards"))
    pairs = {"obs": obs, "actions": torch.as_tensor((steps["actions"] - 15) / 5)}
    config = offline("new", iql.IQLConfig, gamma=0.5, expectile=0.8, beta=0.1, twin_q=False)
    with validated(config, steering) as algorithm:
        found, module = algorithm.train()["validation/loss"], algorithm.get_module()
    with torch.no_grad():
        advantages = module.forward_target(pairs) - module.compute_values({"obs": obs})
        target = rewards + 0.5 * torch.as_tensor(~steps["terminateds"]) * module.compute_values({"obs": new_obs})
        inputs = module.forward_train(pairs | {"new_obs": new_obs})["action_dist_inputs"]
        actor = -torch.exp(0.1 * advantages) * module.get_train_action_dist_cls().from_logits(inputs).logp(
            pairs["actions"]
        )
        value = torch.where(advantages > 0, 0.8, 0.2) * advantages**2
        losses = value + actor + (target - module.compute_q_values(pairs)) ** 2
    assert found == pytest.approx(float(losses.mean()), rel=1e-4)


class Noisy(TorchRLModule):
    def setup(self):
        layers = torch.nn.Linear(2, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 2)
        self.layers = torch.nn.Sequential(*layers)

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.layers(batch["obs"])}


class RewardCounter(ConnectorV2):
    """Scales rewards by how many episodes it has seen, which it keeps deep inside."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = type("Count", (), {"episodes": 0})()

    def __call__(self, *, batch, episodes, **kwargs):
        self.seen.episodes += len(episodes)
        for episode in episodes:
            rewards = episode.get_rewards() * np.random.uniform(1, 2) / self.seen.episodes
            episode.set_rewards(new_data=rewards, at_indices=slice(0, len(episode)))
        return batch

    def get_state(self, *args, **kwargs):
        return {"episodes": self.seen.episodes}

    def set_state(self, state):
        self.seen.episodes = state["episodes"]


def iql_config():
    return offline("new", pytest.importorskip("ray.rllib.algorithms.iql").IQLConfig)


FAST_AVERAGE = {"moving_average_sqd_adv_norm_update_rate": 0.5}
CONFIGS = {
    "marwil": lambda: offline("new", MARWILConfig, **FAST_AVERAGE),
    "cql": lambda: offline("new", CQLConfig, num_actions=2, bc_iters=2),
    "iql": iql_config,
    "dropout": lambda: offline("new").rl_module(rl_module_spec=RLModuleSpec(module_class=Noisy)),
    "connectors": lambda: offline("new", MARWILConfig, learner_connector=lambda *_: RewardCounter()).env_runners(
        env_to_module_connector=lambda *_: MeanStdFilter()
    ),
    "old marwil": lambda: offline("old", MARWILConfig, **FAST_AVERAGE).env_runners(observation_filter="MeanStdFilter"),
    "old cql": lambda: offline("old", CQLConfig, num_actions=2, bc_iters=6),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_training_is_the_same_with_and_without_it(name, paths, steering):
    train, held = steering if "ql" in name else paths

    def run(validation):
        with built(rlrecord.replay(CONFIGS[name](), train, validation=validation)) as algorithm:
            results = [algorithm.train() for _ in range(3)]
            learners = [result["learners"] if is_new(algorithm) else result["info"]["learner"] for result in results]
            metrics = [
                {key: value for key, value in of_all["default_policy"].items() if "throughput" not in key}
                for of_all in learners
            ]
            draws = random.random(), np.random.random(), float(torch.rand(1))
            return weights_of(algorithm), metrics, draws, [result.get("validation/loss") for result in results]

    *plain, no_losses = run(None)
    *with_it, losses = run(held)
    np.testing.assert_equal(with_it, plain)
    assert no_losses == [None] * 3 and np.isfinite(losses).all() and len(set(losses)) == 3


@both_stacks
def test_a_loss_that_samples_depends_only_on_the_weights(stack, steering):
    with validated(offline(stack, CQLConfig, num_actions=2), steering) as algorithm:
        loss = algorithm.train()["validation/loss"]
        torch.rand(5)
        again = (
            algorithm.offline_data.validate() if stack == "new" else algorithm.env_runner.rlrecord_validation_results()
        )
    assert again["validation/loss"] == loss


def test_dropout_is_off(paths):
    with validated(CONFIGS["dropout"](), paths) as algorithm:
        found, module = algorithm.train()["validation/loss"], algorithm.get_module()
        assert module.layers.training
        module.eval()
        assert found == pytest.approx(surprise(algorithm, HELD).mean(), rel=1e-5)


@both_stacks
def test_held_out_steps_are_filtered_with_trainings_statistics(stack, paths, tmp_path):
    config, seen = offline(stack), play(Lesson, 12)["obs"]
    if stack == "new":
        config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    else:
        config.env_runners(observation_filter="MeanStdFilter")
    shifted = HELD | {key: HELD[key] / 2 + np.float32([0.5, 0]) for key in ("obs", "new_obs")}
    held, scratch = write(tmp_path / "held", shifted, Lesson), tmp_path / "scratch"
    with validated(config, [paths[0], held], scratch_dir=scratch) as algorithm:
        found = algorithm.train()["validation/loss"]
        filtered = HELD | {"obs": (shifted["obs"] - seen.mean(axis=0)) / seen.std(axis=0, ddof=1)}
        assert found == pytest.approx(surprise(algorithm, filtered).mean(), rel=1e-4)
    assert not list(scratch.glob("*"))


@both_stacks
def test_a_recurrent_loss_leaves_out_the_padding(stack, tmp_path):
    steps = play(MemoryLesson, 11, seed=1, mistakes=0.5)
    lessons = teach(tmp_path / "train", MemoryLesson, 10), write(tmp_path / "held", steps, MemoryLesson)
    lstm = {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 8}
    with validated(recurrent_bc(batch=20) if stack == "new" else offline("old", batch=20, model=lstm), lessons) as bc:
        found = bc.train()["validation"]
        if stack == "new":
            logits = torch.as_tensor(outputs(bc.get_module(), steps["obs"].reshape(11, 5, 2))).reshape(55, 2)
        else:
            model = bc.get_policy().model
            logits, _ = model({"obs": torch.as_tensor(steps["obs"])}, [torch.zeros(11, 8)] * 2, torch.full((11,), 5))
    expected = torch.nn.functional.cross_entropy(logits, torch.as_tensor(steps["actions"])).item()
    assert (found["loss"], found["steps"]) == (pytest.approx(expected, rel=1e-4), 55)


@both_stacks
def test_each_policy_has_its_own_loss_and_a_mix_counts_by_weight(stack, tmp_path):
    easy, wide = play(Lesson, 2, seed=2), play(WideLesson, 3, seed=1, mistakes=0.5)
    teach(teach(tmp_path / "train", Lesson, 4, policy_id="v1"), WideLesson, 4, policy_id="wide")
    for name, steps in (("hard", HELD), ("easy", easy)):
        write(write(tmp_path / name, steps, Lesson, policy_id="v2"), wide, WideLesson, policy_id="wide")
    held = rlrecord.mix([tmp_path / "hard", tmp_path / "easy"], weights=[1, 3])
    policies = {"student": ["v1", "v2"], "other": "wide"}
    with validated(offline(stack), [tmp_path / "train", held], policies=policies) as algorithm:
        found = algorithm.train()["validation"]
        student = (
            0.25 * surprise(algorithm, HELD, "student").mean() + 0.75 * surprise(algorithm, easy, "student").mean()
        )
        other = surprise(algorithm, wide, "other").mean()
    assert found["policies"]["student"] == {"loss": pytest.approx(student, rel=1e-5), "steps": 110}
    assert found["loss"] == pytest.approx(student + other, rel=1e-5)


@pytest.mark.parametrize("kind", ["new", "old", "connectors"])
def test_a_large_set_is_sampled_the_same_whatever_the_seed(kind, paths, monkeypatch):
    monkeypatch.setattr(held_out, "VALIDATION_STEPS", 30)
    config = offline("old" if kind == "old" else "new", lr=0.0)
    if kind == "connectors":
        config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    found = []
    for seed in (1, 2):
        with validated(config.copy(), paths, seed=seed) as algorithm:
            found += [algorithm.train()["validation"] for _ in range(2)]
    assert found[0]["steps"] == 30 and found == found[:1] * 4


@both_stacks
def test_overlap_gets_a_warning_and_a_split_none(stack, paths):
    data = rlrecord.open(paths[0])
    first = data.filter(eps_id=list(range(8)))
    with validated(offline(stack), [first, data.filter(eps_id=[8, 9])]):
        pass
    overlapping = rlrecord.replay(offline(stack), first, validation=data.filter(eps_id=[7, 8]))
    with pytest.warns(rlrecord.RLRecordWarning, match="10 of the 20 validation steps"), built(overlapping):
        pass


@both_stacks
def test_held_out_data_that_does_not_fit_is_refused_at_build(stack, paths, tmp_path):
    def refusal(held, make=BCConfig):
        with pytest.raises(rlrecord.ConfigError) as caught:
            rlrecord.replay(offline(stack, make), paths[0], validation=held).build_algo()
        return str(caught.value)

    assert "to validate on, found 0.1" in refusal(0.1)
    assert "The validation data needs steps" in refusal(rlrecord.open(paths[1]).filter(phase="eval"))
    assert "(3,)" in refusal(teach(tmp_path / "wide", WideLesson, 1))
    bare = write(tmp_path / "bare", {key: HELD[key] for key in ("obs", "actions")}, Lesson)
    assert "'rewards', which MARWIL needs" in refusal(bare, MARWILConfig)
    with pytest.warns(rlrecord.RLRecordWarning, match="went through 'Squash'"):
        squashed = write(tmp_path / "squashed", HELD, Lesson, transforms={"observation_filter": "Squash"})
        assert "observations of one kind" in refusal(squashed)


def test_a_loss_that_could_not_be_reported_is_refused(paths):
    config = rlrecord.replay(offline("new"), paths[0], validation=paths[1]).callbacks(on_algorithm_init=lambda **_: 0)
    with pytest.raises(rlrecord.ConfigError, match="reports the validation loss, was replaced"):
        config.build_algo()
    by_hand = {rlrecord.input_from(paths[0], validation=paths[1]): 1.0}
    with pytest.raises(rlrecord.ConfigError, match="the input was set by hand"):
        offline("old").environment(Lesson).offline_data(input_=by_hand).build_algo()


def test_an_online_algorithm_has_no_held_out_loss(tmp_path):
    acting = {"action_logp": np.zeros(90), "action_dist_inputs": np.zeros((90, 2)), "vf_preds": np.zeros(90)}
    both = [write(tmp_path / name, HELD | acting, Lesson) for name in "ab"]
    config = offline("old", PPOConfig, minibatch_size=8).offline_data(postprocess_inputs=True)
    with pytest.raises(rlrecord.ConfigError, match="BC, MARWIL or CQL in torch for validation, found PPOConfig"):
        rlrecord.replay(config, both[0], validation=both[1]).build_algo()


@pytest.mark.parametrize(
    ("stack", "settings"),
    [
        ("new", {"offline_evaluation_interval": 1}),
        ("new", {"num_offline_eval_runners": 1}),
        ("new", {"off_policy_estimation_methods": {"is": {"type": ImportanceSampling}}, "evaluation_interval": 1}),
        ("old", {"offline_evaluation_interval": 1}),
    ],
)
def test_rllibs_own_offline_evaluation_is_refused_by_naming_ours(stack, settings, paths):
    config, name = offline(stack), next(iter(settings))
    if not hasattr(config, name):
        pytest.skip("This version of Ray has no such setting.")
    config.offline_data(input_=rlrecord.input_from(paths[0])).evaluation(**settings)
    with pytest.raises(rlrecord.ConfigError, match=rf"without {name}.*validation=held_out.*rlrecord\.evaluate"):
        config.build_algo()


@pytest.mark.slow
def test_remote_learners_train_the_same_and_report_the_loss(paths):
    def run(validation):
        config = offline("new").rl_module(rl_module_spec=RLModuleSpec(module_class=Noisy)).learners(num_learners=2)
        with built(rlrecord.replay(config, paths[0], validation=validation)) as algorithm:
            loss = [algorithm.train().get("validation/loss") for _ in range(2)][-1]
            module = algorithm.get_module().eval()
            logits = module.layers(torch.as_tensor(HELD["obs"]))
            return weights_of(algorithm), loss, torch.nn.functional.cross_entropy(logits, torch.tensor(HELD["actions"]))

    weights, loss, expected = run(paths[1])
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_array_equal(weights, run(None)[0])


@pytest.mark.slow
@both_stacks
def test_tune_stops_on_it(stack, paths, tmp_path):
    config = offline(stack, lr=0.0).offline_data(input_=rlrecord.input_from(paths[0], validation=paths[1]))
    stop = TrialPlateauStopper("validation/loss", num_results=3, grace_period=1)
    best = (
        tune.Tuner(
            "BC",
            param_space=config,
            tune_config=tune.TuneConfig(metric="validation/loss", mode="min"),
            run_config=tune.RunConfig(stop=stop, storage_path=str(tmp_path), verbose=0),
        )
        .fit()
        .get_best_result()
    )
    assert best.metrics["training_iteration"] == 3 and best.metrics["validation"]["steps"] == 90
