"""Other stores of trajectories, each given the same six columns in the form that suits it best.

Building that form is not timed. Every `read` and `draws` returns a count of rows, which is checked.
"""

import itertools
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import rlrecord

COLUMNS = ("obs", "new_obs", "actions", "rewards", "terminateds", "truncateds")
DRAW_ROWS = 1024


def steps_of(batches: list[Any]) -> list[dict[str, Any]]:
    return [{name: own[name] for name in COLUMNS} for batch in batches for own in batch.policy_batches.values()]


def fragments_of(batches: list[Any]) -> list[dict[str, Any]]:
    """Each run of one agent's consecutive steps, with one more observation than actions."""
    fragments = []
    for own in (own for batch in batches for own in batch.policy_batches.values()):
        changes = (np.diff(own["eps_id"]) != 0) | (np.diff(own["agent_index"]) != 0) | (np.diff(own["t"]) != 1)
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(changes) + 1), len(own)]):
            fragment = {name: own[name][start:stop] for name in COLUMNS}
            if fragments:  # RLlib's actions drift between int32 and int64, which Minari refuses.
                fragment["actions"] = fragment["actions"].astype(fragments[0]["actions"].dtype)
            fragments.append(fragment | {"obs": np.concatenate([fragment["obs"], fragment["new_obs"][-1:]])})
    return fragments


class RLRecord:
    name = "rlrecord"

    def __init__(self, batches: list[Any]) -> None:
        self.steps = steps_of(batches)

    def write(self, folder: Path) -> None:
        with rlrecord.Writer(folder) as writer:
            for steps in self.steps:
                writer.write(steps)

    def read(self, folder: Path) -> int:
        return len(rlrecord.open(folder).to_numpy(COLUMNS)["rewards"])

    def draws(self, folder: Path) -> Any:
        return (len(draw["rewards"]) for draw in rlrecord.open(folder).sampler(DRAW_ROWS, columns=COLUMNS, epochs=None))


class MemoryCopy(RLRecord):
    """The limit: nothing is encoded, checked or kept."""

    name = "A copy in memory"

    def write(self, folder: Path) -> None:
        self.arrays = {name: np.concatenate([steps[name] for steps in self.steps]) for name in COLUMNS}

    def read(self, folder: Path) -> int:
        return len({name: array.copy() for name, array in self.arrays.items()}["rewards"])

    def draws(self, folder: Path) -> Any:
        rng = np.random.default_rng(0)
        while True:
            rows = rng.integers(0, len(self.arrays["rewards"]), DRAW_ROWS)
            yield len({name: array.take(rows, axis=0) for name, array in self.arrays.items()}["rewards"])


class TorchRL:
    name = "TorchRL memory map"

    def __init__(self, batches: list[Any]) -> None:
        import torch
        from tensordict import TensorDict

        steps = steps_of(batches)
        dtypes = {name: array.dtype for name, array in steps[0].items()}
        self.steps = [
            TensorDict(
                {name: torch.from_numpy(own[name].astype(dtypes[name])) for name in COLUMNS}, [len(own["rewards"])]
            )
            for own in steps
        ]

    def write(self, folder: Path) -> None:
        from torchrl.data import LazyMemmapStorage, ReplayBuffer, SamplerWithoutReplacement

        storage = LazyMemmapStorage(sum(map(len, self.steps)), scratch_dir=folder, existsok=True)
        self.buffer = ReplayBuffer(storage=storage, sampler=SamplerWithoutReplacement(), batch_size=DRAW_ROWS)
        for steps in self.steps:
            self.buffer.extend(steps)

    def read(self, folder: Path) -> int:
        return len(self.buffer[:].clone())

    def draws(self, folder: Path) -> Any:
        while True:
            yield len(self.buffer.sample())


class MinariHDF5:
    """Lossless, so without its default JPEG encoding. It draws whole fragments, not single steps."""

    name = "Minari HDF5"
    format = "hdf5"

    def __init__(self, batches: list[Any]) -> None:
        from gymnasium.spaces import Box
        from minari.data_collector import EpisodeBuffer

        def space_of(array: Any) -> Box:
            bound = 255 if array.dtype.kind in "iu" else np.inf
            return Box(0 if array.dtype.kind in "iu" else -bound, bound, array.shape[1:], array.dtype)

        fragments = fragments_of(batches)
        self.spaces = space_of(fragments[0]["obs"]), space_of(fragments[0]["actions"])
        self.episodes = [
            EpisodeBuffer(
                None, None, None, own["obs"], own["actions"], own["rewards"], own["terminateds"], own["truncateds"], {}
            )
            for own in fragments
        ]

    def write(self, folder: Path) -> None:
        from minari.dataset.minari_storage import MinariStorage

        self.storage = MinariStorage.new(folder, *self.spaces, data_format=self.format, jpeg_encoding=False)
        self.storage.update_episodes(self.episodes)

    def read(self, folder: Path) -> int:
        return sum(len(episode["rewards"]) for episode in self.storage.get_episodes(range(len(self.episodes))))

    def draws(self, folder: Path) -> Any:
        rng = np.random.default_rng(0)
        while True:
            for episode in self.storage.get_episodes(rng.permutation(len(self.episodes)).tolist()):
                yield len(episode["rewards"])


class MinariParquet(MinariHDF5):
    name = "Minari Parquet"
    format = "parquet"


class RLlibRecorder:
    """The new API stack's columnar recorder at its best: one write at the end, on a running cluster."""

    name = "RLlib new-stack recorder"

    def __init__(self, batches: list[Any]) -> None:
        from ray.rllib.env.single_agent_episode import SingleAgentEpisode

        self.episodes = [
            SingleAgentEpisode(
                observations=list(own["obs"]),
                actions=list(own["actions"]),
                rewards=list(own["rewards"]),
                terminated=bool(own["terminateds"][-1]),
                len_lookback_buffer=0,
            )
            for own in fragments_of(batches)
        ]

    def write(self, folder: Path) -> None:
        import ray.data
        from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner

        ray.data.DataContext.get_current().enable_progress_bars = False
        runner = SimpleNamespace(_samples=[], output_compress_columns=["obs", "new_obs"])
        OfflineSingleAgentEnvRunner._map_episodes_to_data(runner, self.episodes)
        ray.data.from_items(runner._samples, override_num_blocks=1).write_parquet(str(folder))

    def read(self, folder: Path) -> int:
        return sum(self._batches(folder))

    def draws(self, folder: Path) -> Any:
        while True:  # Whole passes, since one that is still running when Ray stops ends the process.
            yield sum(self._batches(folder, local_shuffle_buffer_size=4 * DRAW_ROWS))

    def _batches(self, folder: Path, **options: Any) -> Any:
        import ray.data
        from ray.rllib.utils.compression import unpack

        for batch in ray.data.read_parquet(str(folder)).iter_batches(batch_size=DRAW_ROWS, **options):
            observations = [np.stack(list(map(unpack, batch[name]))) for name in ("obs", "new_obs")]
            yield len(observations[0])


STORES = [RLRecord, MemoryCopy, TorchRL, MinariHDF5, MinariParquet, RLlibRecorder]
