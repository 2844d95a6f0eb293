"""`replay` shuffles a dataset beyond its budget exactly, unless it is told to stream."""

import os
import pickle

import numpy as np
import pytest
from ray.rllib.algorithms.bc import BCConfig

import rlrecord
from rlrecord.replaying.source import SOURCE_ATTRIBUTE, ReplaySource
from tests.support.algorithms import built
from tests.support.students import next_batch, small
from tests.support.teacher import Lesson, write

pytestmark = pytest.mark.usefixtures("ray_cluster")
ROWS, BATCH, BUDGET = 8000, 40, 20_000


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    path = tmp_path_factory.mktemp("numbered")
    for ids in np.split(np.arange(ROWS), 32):
        write(path, {"obs": np.stack([ids, ids], axis=1).astype(np.float32), "actions": ids % 2}, Lesson)
    return path


def worth(batches):
    ids = np.array([batch["obs"][:, 0] for batch in batches])
    assert sorted(ids.flat) == list(range(ROWS))
    return ids.var() / ids.mean(axis=1).var()


@pytest.mark.parametrize("shuffle", [None, "stream"])
@pytest.mark.parametrize("is_new", [True, False], ids=["new", "old"])
def test_the_options_reach_the_sampler(numbered, tmp_path, is_new, shuffle):
    config = small(BCConfig(), batch=BATCH) if is_new else BCConfig().training(train_batch_size=BATCH)
    config.api_stack(enable_rl_module_and_learner=is_new, enable_env_runner_and_connector_v2=is_new)
    options = {"seed": 0, "memory_budget": BUDGET, "shuffle": shuffle, "scratch_dir": tmp_path / "scratch"}
    with built(config.offline_data(input_=rlrecord.input_from(numbered, **options))) as algorithm:
        draw = (lambda: next_batch(algorithm)) if is_new else algorithm.env_runner.input_reader.next
        found = worth([draw() for _ in range(ROWS // BATCH)])
    assert (found > 0.8 * BATCH) == (tmp_path / "scratch").exists() == (shuffle is None)


@pytest.mark.slow
def test_remote_learners_shuffle_their_shards_exactly(numbered):
    def epoch(learner, handle):
        from rlrecord.rllib.replaying.new_stack.feed import _FEEDS

        return [{"obs": _FEEDS[handle.name].columns()["default_policy"]["obs"].numpy()} for _ in range(100)]

    config = small(BCConfig(), batch=BATCH).learners(num_learners=2)
    with built(rlrecord.replay(config, numbered, seed=0, memory_budget=BUDGET)) as algorithm:
        handle, _ = algorithm.offline_data.sample(BATCH, return_iterator=True)
        shards = algorithm.learner_group.foreach_learner(lambda learner: epoch(learner, handle))
        shards = [result.get() for result in shards]
    ids = np.array([[batch["obs"][:, 0] for batch in shard] for shard in shards])
    assert sorted(ids.flat) == list(range(ROWS))
    # An update has a batch of each learner.
    assert ids.var() / ids.mean(axis=(0, 2)).var() > 0.8 * 2 * BATCH


def test_a_later_replay_keeps_the_options_and_the_folder_is_absolute(numbered):
    config = rlrecord.replay(small(BCConfig()), numbered, shuffle="stream", scratch_dir="scratch")
    source = pickle.loads(pickle.dumps(rlrecord.replay(config, seed=1).input_config[SOURCE_ATTRIBUTE]))
    assert (source.shuffle, source.scratch_dir) == ("stream", os.path.abspath("scratch"))
    with pytest.raises(rlrecord.ConfigError, match="shuffle is False"):
        rlrecord.replay(config, shuffle=False)


def test_a_source_from_an_older_checkpoint_has_the_defaults():
    source = ReplaySource.__new__(ReplaySource)
    source.__setstate__({"origin": ("/runs",), "storage_options": None, "seed": None, "memory_budget": None})
    assert (source.shuffle, source.scratch_dir) == ("exact", None)
