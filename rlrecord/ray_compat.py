"""All of Ray's private names that the adapters use, and the ways in which its supported versions differ.

When a new Ray breaks rlrecord, this is the file to mend. `tests/test_layers.py` keeps private names out of the others.
RLlib is imported only where it is needed, because `ray_data` uses this module too.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import ray

_KV_NAMESPACE = b"rlrecord"

#: The newest minor version of Ray that the tests have passed on.
NEWEST_TESTED = (2, 61)
_ALGORITHM = "ray.rllib.algorithms.algorithm:Algorithm"
_CONFIG = "ray.rllib.algorithms.algorithm_config:AlgorithmConfig"
_LEARNER = "ray.rllib.core.learner.learner:Learner"
_LEARNER_GROUP = "ray.rllib.core.learner.learner_group:LearnerGroup"
_SINGLE_AGENT_RUNNER = "ray.rllib.env.single_agent_env_runner:SingleAgentEnvRunner"
_RUNNER_HOOKS = "sample stop ._env_to_module ._module_to_env ._cached_to_module ._weights_seq_no"
#: By use, what the adapter wraps, overrides or reads in each of Ray's classes and modules. `rllib/ray_check.py` looks
#: for it. A name with a dot is an attribute of instances, and `|` separates the names that different versions have.
HOOKS = {
    "config": {
        _CONFIG: "validate ._is_frozen ._learner_class ._learner_connector ._rl_module_spec ._env_to_module_connector "
        "._module_to_env_connector",
    },
    "recording": {
        _ALGORITHM: "step evaluate cleanup reset_config ._storage",
        "ray._private.worker:global_worker": "actors",
        "ray.actor:ActorHandle": "._actor_id",
        "ray.experimental.internal_kv": "_internal_kv_put _internal_kv_get _internal_kv_del",
        "ray.rllib.env.env_runner_group:EnvRunnerGroup": "._worker_manager",
        "ray.rllib.utils.actor_manager:FaultTolerantActorManager": "actors is_actor_healthy",
        "ray.train._internal.storage:StorageContext": ".storage_filesystem .trial_dir_name trial_fs_path",
        "ray.tune:Trainable": "",
    },
    "new runners": {
        _ALGORITHM: "get_state set_state",
        _SINGLE_AGENT_RUNNER: f"{_RUNNER_HOOKS} ._ongoing_episodes|._episodes apply",
        "ray.rllib.env.multi_agent_env_runner:MultiAgentEnvRunner": f"{_RUNNER_HOOKS} ._ongoing_episodes|._episodes",
        "ray.rllib.env.multi_agent_episode:MultiAgentEpisode": "._hanging_actions_end ._hanging_rewards_end "
        "._hanging_extra_model_outputs_end",
        "ray.rllib.core.rl_module.rl_module:RLModule": "_forward_exploration _forward_inference",
    },
    "old runners": {
        _ALGORITHM: "__getstate__ __setstate__",
        _CONFIG: "._disable_action_flattening",
        "ray.rllib.evaluation.rollout_worker:RolloutWorker": "stop apply .async_env",
        "ray.rllib.evaluation.episode_v2:EpisodeV2": "._agent_collectors",
        "ray.rllib.evaluation.collectors.agent_collector:AgentCollector": "build_for_training _cache_in_np "
        "_unflatten_as_buffer_struct .buffers .data_cols_with_dummy_values .shift_before",
        "ray.rllib.env.base_env:BaseEnv": "send_actions poll try_reset",
        "ray.rllib.callbacks.callbacks:RLlibCallback": "on_algorithm_init on_create_policy on_sample_end "
        "on_episode_created on_postprocess_trajectory",
    },
    "learners": {
        _ALGORITHM: "get_state set_state",
        _LEARNER: "update _update _set_slicing_by_batch_id after_gradient_based_update apply",
        _LEARNER_GROUP: "._learner ._workers",
    },
    "new replay": {
        _ALGORITHM: "_get_env_id_and_creator restore_from_path get_module step evaluate cleanup",
        _CONFIG: "build_env_to_module_connector",
        _LEARNER: "update apply compute_losses ._device ._learner_connector",
        _LEARNER_GROUP: "._learner",
        _SINGLE_AGENT_RUNNER: "._env_to_module",
        "ray.data.block:BlockMetadata": "",
        "ray.rllib.connectors.env_to_module:MeanStdFilter": "._update_stats",
        "ray.rllib.offline.offline_data:OfflineData": "sample",
        "ray.rllib.policy.sample_batch:SampleBatch": "",
        "ray.rllib.utils.minibatch_utils:MiniBatchRayDataIterator": ".iter_torch_batches|.iter_batches",
    },
    "old replay": {
        _ALGORITHM: "_get_env_id_and_creator step ._counters",
        _CONFIG: "._disable_preprocessor_api ._disable_action_flattening",
        "ray.rllib.algorithms.marwil:MARWIL": "_training_step_old_api_stack",
        "ray.rllib.algorithms.marwil.marwil_torch_policy:MARWILTorchPolicy": "loss",
        "ray.rllib.callbacks.callbacks:RLlibCallback": "on_algorithm_init on_checkpoint_loaded on_evaluate_start",
        "ray.rllib.models.modelv2:ModelV2": "forward",
        "ray.rllib.policy.sample_batch:MultiAgentBatch": "as_multi_agent",
        "ray.rllib.policy.torch_policy:TorchPolicy": "._loss",
        "ray.rllib.utils.filter:RunningStat": ".num_pushes .mean_array .sum_sq_diff_array|.std_array",
    },
}

# Ray Core and Ray Data


def actor_id(ray_actor: Any) -> str:
    return str(ray_actor._actor_id.hex())


def post(key: str, value: Any) -> None:
    """Put a value into the cluster's key-value store, or with None remove it."""
    from ray.experimental import internal_kv

    if value is None:
        internal_kv._internal_kv_del(key, namespace=_KV_NAMESPACE)
    else:
        internal_kv._internal_kv_put(key, ray.cloudpickle.dumps(value), namespace=_KV_NAMESPACE)


def posted(key: str | None) -> Any:
    """What `post` has put under a key, or None."""
    from ray.experimental import internal_kv

    pickled = internal_kv._internal_kv_get(key, namespace=_KV_NAMESPACE) if key and ray.is_initialized() else None
    return pickled and ray.cloudpickle.loads(pickled)


def posted_for_this_actor() -> Any:
    return posted(ray.get_runtime_context().get_actor_id()) if ray.is_initialized() else None


def block_metadata(**known: Any) -> Any:
    """Ray Data's `BlockMetadata`, with None for the fields that only some versions require."""
    from ray.data.block import BlockMetadata

    required = {field.name for field in dataclasses.fields(BlockMetadata)} & {"exec_stats", "schema"}
    return BlockMetadata(**known, **dict.fromkeys(required))


# Configs. The `users_` getters give what the user has set, or None where RLlib's default applies.

users_learner_class = attrgetter("_learner_class")
users_learner_connector = attrgetter("_learner_connector")
users_env_to_module_connector = attrgetter("_env_to_module_connector")
users_module_to_env_connector = attrgetter("_module_to_env_connector")
users_module_spec = attrgetter("_rl_module_spec")
is_frozen = attrgetter("_is_frozen")
#: Where a config keeps the user's factories of env-to-module and of module-to-env connectors.
CONNECTOR_SETTINGS = ("_env_to_module_connector", "_module_to_env_connector")


def set_learner_class(config: Any, learner_class: type) -> None:
    config._learner_class = learner_class


def mark_offline(config: Any) -> None:
    """Keep CQL from starting env runners that never sample. Newer versions take it for online, as its base SAC is."""
    if hasattr(config, "_is_online"):
        config._is_online = False


#: The old API stack's settings that turn off the flattening of observations and of actions.
FLATTENING_SETTINGS = ("_disable_preprocessor_api", "_disable_action_flattening")


def flattens_actions(policy_config: Mapping[str, Any]) -> bool:
    return not policy_config.get("_disable_action_flattening")


def env_creator(config: Any) -> Any:
    from ray.rllib.algorithms.algorithm import Algorithm

    return Algorithm._get_env_id_and_creator(config.env, config)[1]


def call_connector_factory(factory: Callable[..., Any], observation_space: Any, action_space: Any) -> Any:
    """Call a config's `env_to_module_connector` as RLlib does, but without making an env.

    Newer versions pass spaces too, and often no env. For older ones, and for a factory that needs an env, something
    with only the spaces stands in.
    """
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

    pair = observation_space, action_space
    env = SimpleNamespace(observation_space=observation_space, action_space=action_space, num_envs=1)
    env.single_observation_space, env.single_action_space, env.unwrapped, env.envs = *pair, env, [env]
    if "spaces" not in inspect.signature(AlgorithmConfig.build_env_to_module_connector).parameters:
        return factory(env)
    spaces = {"__env__": pair, "__env_single__": pair}

    def call(env: Any) -> Any:
        try:
            return factory(env, spaces, None)
        except TypeError as error:
            if "positional argument" not in str(error):
                raise
            return factory(env)

    try:
        return call(None)
    except AttributeError:
        return call(env)


def stop_updating(mean_std_filter: Any) -> None:
    mean_std_filter._update_stats = False


# Algorithms

step_counters = attrgetter("_counters")
local_learner = attrgetter("learner_group._learner")
learner_actors = attrgetter("learner_group._workers")
#: The empty file that Tune puts into an experiment's folder, by which a node tells that it reaches the same storage.
EXPERIMENT_MARKER = ".validate_storage_marker"
#: How long RLlib lets remote learners end by themselves before it kills them.
LEARNER_SHUTDOWN_S = 5.0


def trainable_of_this_process() -> Any:
    """The Ray actor of Tune's trial, if this is its process: an algorithm, or a function or class that builds one."""
    from ray._private.worker import global_worker
    from ray.tune import Trainable

    return next((one for one in global_worker.actors.values() if isinstance(one, Trainable) and one._storage), None)


def trial_storage(trainable: Any = None) -> Any:
    """The `StorageContext` of the trial that a trainable, or else this process, runs for. None outside of Tune.

    Tune gives a new one each time that it reuses the Ray actor.
    """
    return getattr(trainable, "_storage", None) or getattr(trainable_of_this_process(), "_storage", None)


def has_checkpoint(storage: Any) -> bool:
    """Whether the trial with this `StorageContext`, if any, has saved a checkpoint."""
    return bool(getattr(storage, "current_checkpoint_index", -1) >= 0)


def runner_actors(group: Any, *, healthy_only: bool) -> list[Any]:
    manager = group._worker_manager
    return [actor for index, actor in manager.actors().items() if not healthy_only or manager.is_actor_healthy(index)]


def replace_old_stack_training_step(algorithm: Any, training_step: Callable[[], Any]) -> None:
    algorithm._training_step_old_api_stack = training_step


def marwil_takes_several_policies() -> bool:
    """Whether `MultiAgentBatch` takes the `as_multi_agent(module_id=...)` call of MARWIL's old training step."""
    from ray.rllib.policy.sample_batch import MultiAgentBatch

    return "module_id" in inspect.signature(MultiAgentBatch.as_multi_agent).parameters


# Env runners and modules

env_to_module_pipeline = attrgetter("_env_to_module")
env_to_module_connectors = attrgetter("_env_to_module.connectors")
module_to_env_connectors = attrgetter("_module_to_env.connectors")
#: The batch that a runner has ready for its module's next call, if any.
next_module_input = attrgetter("_cached_to_module")
weights_seq_no = attrgetter("_weights_seq_no")
#: What a module overrides if it behaves differently when it explores.
FORWARD_MODES = ("_forward_exploration", "_forward_inference")
#: Gymnasium's vector envs pass each sub-env's own info through this method, and then each dict inside it.
ADD_INFO = "_add_info"


def set_running_statistics(statistics: Any, count: float, mean: Any, variance: Any) -> None:
    """Overwrite a `RunningStat`. Older versions call its sum of squared differences `std_array`."""
    squares = "sum_sq_diff_array" if hasattr(statistics, "sum_sq_diff_array") else "std_array"
    statistics.num_pushes, statistics.mean_array = count, np.array(mean, np.float64)
    setattr(statistics, squares, np.array(np.asarray(variance, np.float64) * (count - 1)))


def ongoing_episodes(runner: Any) -> list[Any]:
    """The runner's own list, with an episode for each sub-env. Older versions call it `_episodes`."""
    episodes: list[Any] = getattr(runner, "_ongoing_episodes", None) or runner._episodes
    return episodes


def set_agent_collectors(episode: Any, collectors: dict[Any, Any]) -> None:
    """Give a new episode of the old API stack the dict that it is to keep its `AgentCollector`s in."""
    episode._agent_collectors = collectors


def buffered_arrays(collector: Any, buffer: str) -> list[Any]:
    """An array for each leaf of one of an `AgentCollector`'s buffers, in the dtypes that its batches have."""
    arrays: dict[str, list[Any]] = {}
    collector._cache_in_np(arrays, buffer)
    return arrays[buffer]


def nested_as_buffer(collector: Any, arrays: list[Any], buffer: str) -> Any:
    return collector._unflatten_as_buffer_struct(arrays, buffer)


# Batches and episodes. Files keep attributes under these names, so a renamed one must be translated here.

#: A `SampleBatch`'s attributes, with the values that a new one has.
SAMPLE_BATCH_ATTRIBUTES = {
    "time_major": None,
    "max_seq_len": None,
    "zero_padded": False,
    "_is_training": False,
    "num_grad_updates": None,
    "_slice_seq_lens_in_B": False,
}
#: What a `MultiAgentEpisode` holds beside its agents' episodes. Older versions lack some.
MULTI_AGENT_EPISODE_ATTRIBUTES = (
    *("id_", "env_t_started", "env_t", "is_terminated", "is_truncated", "_len_lookback_buffers"),
    *("agent_t_started", "_agent_to_module_mapping"),
    *("_hanging_actions_end", "_hanging_extra_model_outputs_end", "_hanging_rewards_end", "_hanging_rewards_begin"),
)
#: By agent, the action, model outputs and reward of a step that still waits for its observation.
hanging_step = attrgetter("_hanging_actions_end", "_hanging_extra_model_outputs_end", "_hanging_rewards_end")


def custom_data(episode: Any) -> dict[str, Any]:
    """An episode's `custom_data`. In older versions, which lack it, this is an empty dict that nothing keeps."""
    return getattr(episode, "custom_data", {})


def remember_last_observation(episode: Any) -> None:
    """Set what a multi-agent episode repeats for an agent that ends without an observation."""
    episode._last_added_observation, episode._last_added_infos = episode.observations[-1], episode.infos[-1]


# Learners

learner_device = attrgetter("_device")
learner_connector = attrgetter("_learner_connector")


def learner_batches_itself() -> bool:
    """Whether a learner asks its data iterator for columns. In older versions it asks for finished batches."""
    from ray.rllib.utils.minibatch_utils import MiniBatchRayDataIterator

    return "minibatch_size" in inspect.signature(MiniBatchRayDataIterator).parameters


def sample_batches(by_module: Mapping[Any, Any]) -> dict[Any, Any]:
    """Each module's columns of tensors as the `SampleBatch` that its loss gets."""
    from ray.rllib.policy.sample_batch import SampleBatch

    return {key: SampleBatch(rows, _zero_padded="seq_lens" in rows) for key, rows in by_module.items()}


def policy_loss(policy: Any, batch: Any) -> Any:
    """The loss or losses of a torch policy of the old API stack. One that a template built, as CQL's, hides them."""
    loss = getattr(policy, "_loss", None)
    arguments = policy.model, policy.dist_class, batch
    return policy.loss(*arguments) if loss is None else loss(policy, *arguments)


class LearnerIterator:
    """Stands where a learner expects a Ray Data iterator, with the method that each version calls."""

    def columns(self) -> dict[Any, Any]:
        """The next batch of each module, as tensors."""
        raise NotImplementedError

    def batch(self) -> Any:
        """The same, as a `MultiAgentBatch`."""
        from ray.rllib.policy.sample_batch import MultiAgentBatch

        batches = sample_batches(self.columns())
        return MultiAgentBatch(batches, sum(map(len, batches.values())))

    def iter_torch_batches(self, **options: Any) -> Iterator[dict[Any, Any]]:
        while True:
            yield self.columns()

    def iter_batches(self, *, _finalize_fn: Callable[[Any], Any], **options: Any) -> Iterator[Any]:
        while True:
            yield _finalize_fn({"batch": [self.batch()]})


class ObservedLearner:
    """Goes before a `Learner` among a class's bases, and tells the learner's `_rlrecord_recorder` of each update."""

    _rlrecord_recorder: Any

    def _set_slicing_by_batch_id(self, batch: Any, *, value: bool) -> Any:
        # Once for each update, RLlib calls this with the whole batch, on the thread that will learn from it.
        batch = super()._set_slicing_by_batch_id(batch, value=value)  # type: ignore[misc]
        if value:
            self._rlrecord_recorder.expect(batch)
        return batch

    def _update(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._rlrecord_recorder.before_gradient_step(batch)
        return super()._update(batch, *args, **kwargs)  # type: ignore[misc]

    def after_gradient_based_update(self, **kwargs: Any) -> None:
        self._rlrecord_recorder.end_update()
        super().after_gradient_based_update(**kwargs)  # type: ignore[misc]

    def shutdown(self) -> None:
        try:
            getattr(super(), "shutdown", lambda: None)()  # Ray 2.44 has none.
        finally:
            self._rlrecord_recorder.close()
