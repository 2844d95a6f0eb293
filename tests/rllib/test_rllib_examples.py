"""The connector and multi-agent examples in RLlib's wheel, each through record, replay and evaluation.

A script runs until it hands over its config. A student with the same env, connectors and policies then clones it.
"""

import importlib.util
import runpy
import sys
from collections import defaultdict

import numpy as np
import pytest
import tree
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.marwil import MARWILConfig

import rlrecord
from rlrecord.common.hooks import before
from tests.support.algorithms import built

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]
CONNECTORS = [
    "flatten_observations_dict_space",
    "mean_std_filtering",
    "prev_actions_prev_rewards",
    "frame_stacking",
]
# Left out: the examples that need OpenSpiel, a game's binary, or the waterworld that PettingZoo has dropped; and
# shared_encoder_cartpole, whose modules fit only its own algorithm.
SCRIPTS = [
    *((f"connectors.{name}", agents) for name in CONNECTORS for agents in (0, 2)),
    ("connectors.single_agent_observation_preprocessor", 0),
    ("connectors.multi_agent_observation_preprocessor", 2),
    ("multi_agent.custom_heuristic_policy", 2),
    ("multi_agent.different_spaces_for_agents", 2),
    ("multi_agent.multi_agent_cartpole", 2),
    ("multi_agent.multi_agent_pendulum", 2),
    ("multi_agent.rock_paper_scissors_heuristic_vs_learned", 2),
    ("multi_agent.rock_paper_scissors_learned_vs_learned", 2),
    ("multi_agent.two_step_game_with_grouped_agents", 2),
]
STEPS = 128


class HandedOverError(Exception):
    pass


def config_of(script, agents, monkeypatch):
    def hand_over(base_config, *args, **kwargs):
        raise HandedOverError(base_config)

    name = f"ray.rllib.examples.{script}"
    if not (importlib.util.find_spec("ray.rllib.examples.utils") and importlib.util.find_spec(name)):
        pytest.skip("This Ray has other examples.")
    monkeypatch.setattr("ray.rllib.examples.utils.run_rllib_example_script_experiment", hand_over)
    monkeypatch.setattr(sys, "argv", [name, f"--num-agents={agents}"])
    try:
        runpy.run_module(name, run_name="__main__")
    except HandedOverError as handed:
        return handed.args[0]
    except ModuleNotFoundError as error:
        pytest.skip(f"The example needs {error.name}.")
    raise AssertionError(f"{name} ran no experiment.")


def student_of(teacher):
    config = MARWILConfig().training(beta=0.0) if teacher.model_config.get("use_lstm") else BCConfig()
    config.environment(teacher.env, env_config=teacher.env_config, clip_rewards=teacher.clip_rewards)
    config.env_runners(env_to_module_connector=teacher._env_to_module_connector)
    config.training(learner_connector=teacher._learner_connector, train_batch_size_per_learner=STEPS // 2)
    config.rl_module(rl_module_spec=teacher._rl_module_spec, model_config=teacher._model_config)
    if teacher.is_multi_agent:
        names = ("policies", "policy_mapping_fn", "policies_to_train")
        config.multi_agent(**{name: getattr(teacher, name) for name in names})
    config.reporting(min_time_s_per_iteration=0, min_train_timesteps_per_iteration=0)
    return config.evaluation(evaluation_interval=1, evaluation_duration=40, evaluation_duration_unit="timesteps")


def watch(module, method):
    """By module id, the observations that a module is given from now on, each as one row of floats."""
    seen = defaultdict(list)

    def note(batch, **_):
        for module_id, columns in ({"default_policy": batch} if "obs" in batch else batch).items():
            leaves = [np.asarray(leaf, np.float32) for leaf in tree.flatten(columns["obs"])]
            if "state_in" in columns:
                leaves = [leaf.reshape(-1, *leaf.shape[2:]) for leaf in leaves]
            rows = np.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1)
            seen[module_id].extend(rows[np.ravel(columns["loss_mask"])] if "loss_mask" in columns else rows)

    before(module, method, lambda batch, **kwargs: note(getattr(batch, "policy_batches", batch)))
    return seen


@pytest.mark.parametrize(("script", "agents"), SCRIPTS)
def test_an_example_is_recorded_cloned_and_evaluated(tmp_path, monkeypatch, script, agents):
    if script == "connectors.frame_stacking":
        pytest.importorskip("ale_py", reason="It plays Atari, which the extra `bench` installs")
    teacher = config_of(script, agents, monkeypatch)
    student = student_of(teacher.copy()).offline_data(input_=rlrecord.input_from(tmp_path))
    teacher.env_runners(num_env_runners=0, num_envs_per_env_runner=2).debugging(seed=0)
    teacher.training(train_batch_size_per_learner=STEPS, minibatch_size=STEPS, num_epochs=1)
    with built(teacher.offline_data(output=rlrecord.output_to(tmp_path))) as algorithm:
        acted_on = watch(algorithm.env_runner.module, "forward_exploration")
        sampled = algorithm.train()["env_runners"]["num_module_steps_sampled"]
    data = rlrecord.open(tmp_path)
    assert {policy: len(data.filter(policy_id=policy)) for policy in data.policies} == sampled
    assert not rlrecord.verify(tmp_path).problems

    with built(student) as algorithm:
        trained_on = watch(algorithm.learner_group._learner.module, "forward_train")
        assert algorithm.train()["evaluation"]["env_runners"]["num_env_steps_sampled"] >= 40
    assert trained_on.keys() == set(teacher.policies_to_train or teacher.policies)
    for module_id, rows in trained_on.items():
        if "mean_std" in script:  # The teacher's statistics drifted, and the student's are those of all the steps.
            assert np.abs(np.mean(rows, axis=0)).max() < 0.5
            assert np.abs(np.std(rows, axis=0) - 1).max() < 0.5
        else:  # The student's evaluation has the teacher's connectors, and so gives what those gave.
            assert {row.tobytes() for row in rows} <= {row.tobytes() for row in acted_on[module_id]}
