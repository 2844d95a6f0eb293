"""`record_env`, which gives each kind of env its wrapper."""

import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import gymnasium

from rlrecord.errors import ConfigError
from rlrecord.format.batch import DEFAULT_POLICY, PHASES, Id
from rlrecord.recording.envs.single import RecordedEnv
from rlrecord.recording.envs.vector import RecordedVectorEnv
from rlrecord.recording.options import RecordOptions
from rlrecord.storage.files.location import PathLike


def record_env(
    env: Any,
    path: PathLike,
    *,
    policy_id: Id | Mapping[Any, Id] | Callable[[Any], Id] | None = None,
    phase: str = "train",
    columns: str | Collection[str] | None = None,
    one_in: int = 1,
    render_one_in: int | None = None,
    render_size: int | None = None,
    **writer_options: Any,
) -> Any:
    """Wrap an env, so that its steps are stored as `record` stores those of RLlib.

    Steps are gathered, and written after 1,000 steps, 16 MiB or one second. `close()` and a normal exit write the rest.

    Args:
        env: A Gymnasium `Env` or `VectorEnv`, or a PettingZoo `ParallelEnv` or `AECEnv`.
        path: A folder or an fsspec URL. Any number of envs and processes may share it.
        policy_id: The policy that the rows are stored under. For PettingZoo it may also be a dict by agent, or a
            function of the agent, which is called at its first action in each episode. By default it is
            `"default_policy"`, or each agent's own name if the agents' spaces differ.
        phase: `"train"` or `"eval"`.
        columns: The columns or leaves to store, such as `["obs.camera", "actions"]`. By default all.
        one_in: Store one episode in this many, beginning with the first.
        render_one_in: Keep the frames of `render()` for one in this many of the stored episodes.
        render_size: Scale those frames down until their longer side has this many pixels.
        writer_options: Those of `Writer`, such as `run`, `metadata` and `storage_options`.

    Returns:
        A wrapper of the env's own kind, with three more methods. `attach(**values)` adds columns to the next step,
        `set_iteration(number)` labels the steps from here on, and `flush()` makes those so far survive the machine.

    Raises:
        ConfigError: The env is of another kind or cannot render, or an argument cannot work.
        WriteError: The path cannot be written to.

    Example:
        >>> import gymnasium as gym
        >>> env = rlrecord.record_env(gym.make("CartPole-v1"), "runs/left")
        >>> obs, info = env.reset(seed=0)
        >>> is_over = False
        >>> while not is_over:
        ...     env.attach(action_logp=0.0)
        ...     obs, reward, terminated, truncated, info = env.step(0)
        ...     is_over = terminated or truncated
        >>> env.close()
        >>> rlrecord.open("runs/left").summary()[["length", "terminated"]]
           length  terminated
        0      11        True
    """
    if phase not in PHASES:
        raise ConfigError(f"phase is {phase!r}; expected 'train' or 'eval'.")
    if spaces := [name for name in ("observation_space", "action_space") if name in writer_options]:
        raise ConfigError(f"record_env takes no {spaces[0]}, as it stores the env's own. Wrap the env to change that.")
    rendering = {"render_one_in": render_one_in, "render_size": render_size}
    options = RecordOptions.checked(path, writer_options, phases=phase, columns=columns, one_in=one_in, **rendering)
    if isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        wrapper = RecordedEnv if isinstance(env, gymnasium.Env) else RecordedVectorEnv
        return wrapper(env, options, DEFAULT_POLICY if policy_id is None else policy_id)
    pettingzoo = sys.modules.get("pettingzoo")  # Whoever has one of its envs has imported it.
    if pettingzoo and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv):
        from rlrecord.recording.envs.multi_agent import RecordedAECEnv, RecordedParallelEnv

        return (RecordedAECEnv if isinstance(env, pettingzoo.AECEnv) else RecordedParallelEnv)(env, options, policy_id)
    if any(base.__name__ == "VecEnv" for base in type(env).__mro__):
        raise ConfigError(
            f"env is a {type(env).__name__} of Stable-Baselines3, which hides part of what its envs say. Wrap each of "
            "those instead, as in make_vec_env(id, n_envs, wrapper_class=lambda env: rlrecord.record_env(env, path))."
        )
    raise ConfigError(
        f"env is a {type(env).__name__}; expected a Gymnasium Env or VectorEnv, as from gymnasium.make(id), or a "
        "PettingZoo ParallelEnv or AECEnv."
    )
