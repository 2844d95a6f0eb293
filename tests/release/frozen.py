"""The batches in the frozen datasets, built without RLlib or randomness.

`python -m tests.release.frozen` wrote `format-v1` and `format-v2`, each once. Neither these values nor those files may
change: every later release has to read the one as the other. A new format version adds a folder.
"""

import shutil
import tempfile
from collections import OrderedDict
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import rlrecord
from rlrecord.common.arrays import object_array
from rlrecord.format.batch import Batch, Padding, Part
from tests.support.slices import small_row_groups

FOLDER = Path(__file__).parent / "format-v1"
#: The same batches, with their parts in slices.
SLICED_FOLDER = FOLDER.with_name("format-v2")
EPISODE = 2**62 + 1
SPACES = {
    "observation_space": {"type": "Box", "dtype": "float32", "shape": [2], "low": "-inf", "high": [1.0, "inf"]},
    "action_space": {"type": "Discrete", "n": 2, "start": 0},
    "transforms": {"n_step": 1},
}
EVERY_NOTE = {
    "plain": [1, 2.5, "é", None, True],
    "scalars": {"f": np.float32(0.1), "i": np.uint8(7), "nan": np.float32("nan"), "text": np.str_("x")},
    "keys": {1: "a", (2, 3): OrderedDict(z=1, a=2)},
    "collections": ((1, 2), {3}, frozenset({4})),
    "arrays": [np.eye(2, dtype=np.float32), np.arange(300, dtype=np.int16), object_array([None, [1]])],
    "numbers": [float("inf"), 2**80, 1 + 2j],
    "bytes": [b"\xff", bytearray(b"\0"), np.bytes_(b"b"), "\ud800"],
}


def steps(first, count, actions, rewards):
    t = np.arange(first, first + count)
    return {
        "obs": np.stack([t, -t], axis=1).astype(np.float32),
        "actions": (t % 2).astype(actions),
        "rewards": t.astype(rewards),
        "terminateds": t == 4,
        "eps_id": np.full(count, EPISODE),
        "t": t,
        "new_infos": [EVERY_NOTE if step == 4 else {} for step in t],
    }


def batches():
    frames = (np.arange(4 * 1024) % 251).astype(np.uint8).reshape(4, 32, 32)
    camera = {
        "obs": (frames[:-1], {"half": np.ones((3, 2), ml_dtypes.bfloat16)}),
        "new_obs": (frames[1:], {"half": np.zeros((3, 2), ml_dtypes.bfloat16)}),
        "hits": object_array([np.arange(n, dtype=np.int8) for n in range(3)]),
        "word": np.array(["a", "bb", ""]),
        "phase": np.array([1j, 2j, 3j], np.complex64),
    }
    padded = {
        "rewards": np.array([[1, 2, -9], [3, 0, 0]], np.float32),
        "state_in": {"h": np.eye(2, dtype=np.float32)},
        "seq_lens": np.array([2, 1], np.int32),
    }
    both = [Part(steps(3, 2, "int64", "float32"), "walker", "w"), Part(camera, "red/eye", object_array([0, 1, 0]))]
    return [
        Batch([Part(steps(0, 3, "int32", "int64"), "walker", "w")], iteration=1),
        Batch([*both, Part({"t": np.arange(0)}, "idle")], "MultiAgentBatch", env_steps=3, iteration=2),
        Batch([Part(padded, 7, padding=Padding(3, stacked=True), extras={"max_seq_len": 3})], phase="eval"),
    ]


def episodes():
    """RLlib's episodes keep their state in extras, which are part of the format too."""
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    single = SingleAgentEpisode("single")
    single.add_env_reset(np.zeros(2, np.float32), {"start": 1})
    single.add_env_step(np.ones(2, np.float32), 1, 0.5, {"won": True}, terminated=True)
    multi = MultiAgentEpisode("multi", agent_module_ids={"a": "team", "b": "team"})
    multi.add_env_reset(observations={"a": 0.0})
    multi.add_env_step({"a": 1.0, "b": 10.0}, {"a": 0}, {"a": 2.0})
    multi.add_env_step({"a": 2.0, "b": 11.0}, {"a": 1, "b": 0}, {"a": 3.0, "b": 4.0}, terminateds={"__all__": True})
    return single, multi


def freeze(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.chdir(scratch)
        with rlrecord.Writer("run", metadata={"note": "frozen"}) as writer:
            # A journal names its machine and its folder; this one belongs to none.
            writer._intake.description.update(host="example", boot="example", dataset="run")
            writer.describe(run={"env": "Walk"}, policies={"walker": SPACES})
            for batch in batches():
                writer.write_batch(batch)
            shutil.copytree("run", folder / "journalled")
        shutil.copytree("run", folder / "sealed")
    with rlrecord.ParquetWriter(folder / "episodes") as writer:
        for episode in episodes():
            writer.write(episode)


def frames():
    """Enough of them, and plain enough, for a journal to hold two pages."""
    return np.repeat(np.arange(100, dtype=np.uint8), 2**16).reshape(100, 256, 256)


def freeze_pages(folder):
    with tempfile.TemporaryDirectory() as scratch, rlrecord.Writer(scratch) as writer:
        writer._intake.description.update(host="example", boot="example", dataset="run")
        writer.write({"obs": frames()})
        shutil.copytree(scratch, folder)


if __name__ == "__main__":
    with small_row_groups(4):
        freeze(SLICED_FOLDER)
    freeze_pages(SLICED_FOLDER / "pages")
