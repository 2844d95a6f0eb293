"""Minari itself loads what we export, and nothing changes on the way there and back."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.recording.rows import stack_rows
from tests.interchange.exporting.played import IMAGE, VECTOR, Noise, assert_same, export, play, recorded

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore:`.*` is set to None", "ignore:env_spec is None")

FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")
EVERY_KIND = spaces.Dict(
    z=IMAGE,
    pair=spaces.Tuple((spaces.Discrete(3, start=-1), spaces.Box(-np.inf, np.inf, (2, 2), np.float64))),
    bits=spaces.MultiBinary(3),
    say=spaces.Text(6, charset="ab é=<"),
)
ACTIONS = spaces.Tuple((spaces.MultiDiscrete([2, 3]), spaces.Dict(push=VECTOR)))


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    return tmp_path / "root"


def loaded(tmp_path, source="run"):
    said = export(tmp_path / source, "minari", tmp_path / "out/name-v0")
    return said, minari.MinariDataset(tmp_path / "out/name-v0/data")


def assert_true_to_log(dataset, log):
    assert (dataset.total_episodes, dataset.total_steps) == (len(log), sum(len(each["actions"]) for each in log))
    for episode, logged in zip(dataset, log, strict=True):
        for name in FIELDS:
            assert_same(getattr(episode, name), stack_rows(logged[name]))


def seeded(columns):
    seed = np.full(len(columns["t"]), columns["eps_id"][0], np.uint64)
    return columns | {"reset_seed": seed, "has_reset_seed": np.ones(len(seed), bool)}


def test_minari_loads_it_by_id_recovers_the_env_and_scores_it(tmp_path, root):
    env = gym.make("CartPole-v1", max_episode_steps=15)
    run = {"env_spec": env.spec.to_json(), "ref_min_score": 10.0, "ref_max_score": 20.0}
    log = recorded(tmp_path / "run", env, 4, run=run, edit=seeded)
    assert export(tmp_path / "run", "minari", root / "lab/poles/random-v2") == ""
    assert list(minari.list_local_datasets()) == ["lab/poles/random-v2"]
    assert minari.namespace.list_local_namespaces() == ["lab", "lab/poles"]
    dataset = minari.load_dataset("lab/poles/random-v2")
    assert_true_to_log(dataset, log)
    assert dataset[0].infos == {} and "EpisodeData" in repr(dataset[0])
    assert minari.get_normalized_score(dataset, np.array([15.0])) == 0.5
    again = dataset.recover_environment()
    assert again.spec.max_episode_steps == 15
    for episode, metadata in zip(dataset, dataset.storage.get_episode_metadata(range(4)), strict=True):
        replayed = [again.reset(seed=metadata["seed"])[0], *(again.step(action)[0] for action in episode.actions)]
        assert_same(episode.observations, np.array(replayed))
    assert "namespace" in export(tmp_path / "run", "minari", root / "x/random-v2", fails=True)


def test_every_kind_of_space_is_exact_and_images_are_lossless(tmp_path):
    log = recorded(tmp_path / "run", Noise(EVERY_KIND, ACTIONS))
    said, dataset = loaded(tmp_path)
    assert (said, dataset.id) == ("", "name-v0")
    assert (dataset.observation_space, dataset.action_space) == (EVERY_KIND, ACTIONS)
    assert_true_to_log(dataset, log)


def test_minigrids_mission_becomes_text(tmp_path):
    pytest.importorskip("minigrid")
    log = recorded(tmp_path / "run", gym.make("MiniGrid-Fetch-5x5-N2-v0", max_steps=3), 3)
    said, dataset = loaded(tmp_path)
    assert "which only fits the values" in said
    assert all(episode["observations"][0]["mission"] in dataset.observation_space["mission"] for episode in log)
    assert_true_to_log(dataset, log)


def test_a_key_that_minari_cannot_read_back_is_refused(tmp_path):
    recorded(tmp_path / "run", Noise(spaces.Dict({"arm/left": VECTOR})))
    assert "'arm/left'" in export(tmp_path / "run", "minari", tmp_path / "name-v0", fails=True)


def varied_info(t):
    info = {"speed": np.float32(t / 2), "at": {"xy": np.array([t, -t], np.int16), "room": f"é{t}"}}
    return info | ({"outcome": {"score": t, "why": "won"}} if t == 3 else {})


def with_outputs(columns):
    t = columns["t"]
    return seeded(columns) | {"action_logp": -t.astype(np.float32), "memory": (t + 1, {"cell": columns["obs"]})}


def test_infos_and_further_columns_have_a_row_for_each_observation(tmp_path):
    recorded(tmp_path / "run", Noise(info=varied_info), edit=with_outputs)
    said, dataset = loaded(tmp_path)
    infos, is_last = dataset[0].infos, np.array([False, False, False, True])
    assert said == ""
    assert_same(infos["speed"], np.array([0, 0.5, 1, 1.5], np.float32))
    assert_same(infos["at"], {"xy": np.int16([[t, -t] for t in range(4)]), "room": ["é0", "é1", "é2", "é3"]})
    assert_same(infos["outcome"], {"score": np.array([0, 0, 0, 3]), "why": ["", "", "", "won"]})
    assert_same(infos["rlrecord_present"], {"outcome": {"score": is_last, "why": is_last}})
    assert_same(infos["rlrecord_columns"]["action_logp"], np.float32([0, 0, -1, -2]))


def test_infos_that_fit_no_array_are_kept_as_json_and_reported(tmp_path):
    def info(t):
        return {"path": list(range(t)), "mixed": t or "start", "a/b": t, 5: t, "maybe": t or None, "nul": "a\0"}

    recorded(tmp_path / "run", Noise(info=info))
    said, dataset = loaded(tmp_path)
    infos = dataset[0].infos
    assert "JSON text: 'infos.path', 'infos.mixed', 'infos.nul'" in said and "missing value in 'infos.maybe'" in said
    assert "'infos.a/b to a_b', 'infos.5 to 5'" in said and infos["a_b"].tolist() == infos["5"].tolist() == [0, 1, 2, 3]
    for key in ("path", "mixed", "nul"):
        assert list(map(json.loads, infos[key])) == [info(t)[key] for t in range(4)]


def test_infos_written_as_columns_and_keys_that_never_recur(tmp_path):
    def edit(columns):
        return columns | {"infos": [{}] * len(columns["t"]), "new_infos": [{"by": {str(t): t}} for t in columns["t"]]}

    recorded(tmp_path / "many", gym.make("Pendulum-v1"), 1, edit=edit)
    said, dataset = loaded(tmp_path, "many")
    assert "JSON text: 'infos.by'" in said and json.loads(dataset[0].infos["by"][200]) == {"199": 199}
    recorded(
        tmp_path / "a/run",
        edit=lambda columns: columns | {"infos": {"t": columns["t"]}, "new_infos": {"t": columns["t"] + 1}},
    )
    assert_same(loaded(tmp_path / "a")[1][0].infos, {"t": np.arange(4)})


def test_ours_to_minari_and_back_is_exact(tmp_path):
    run = {"env_spec": gym.spec("CartPole-v1").to_json(), "ref_min_score": -1.5, "ref_max_score": 2.0}
    recorded(tmp_path / "run", Noise(EVERY_KIND, ACTIONS, varied_info), 3, run=run, edit=with_outputs)
    loaded(tmp_path)
    rlrecord.convert(tmp_path / "out/name-v0", tmp_path / "back")
    first, back = rlrecord.open(tmp_path / "run"), rlrecord.open(tmp_path / "back")
    assert (back.observation_space, back.action_space) == (EVERY_KIND, ACTIONS)
    assert {key: back.metadata[key] for key in run} == run
    for before, after in zip(first.episodes(), back.episodes(), strict=True):
        for name, rows in before.items():
            if name.endswith("infos"):
                np.testing.assert_equal(list(after[name]), list(rows))
            else:
                assert_same(after[name], rows)


@pytest.mark.parametrize("is_long", [False, True])
def test_minari_to_ours_and_back_is_exact(tmp_path, root, is_long):
    if is_long:
        env, t = gym.make("Pendulum-v1"), np.arange(40_000)
        random = np.random.default_rng(0)
        observations, actions = random.uniform(-1, 1, (40_001, 3)), random.uniform(-2, 2, (40_000, 1))
        arrays = (observations.astype(np.float32), actions.astype(np.float32), t / 7, t < 0, t == t[-1])
        buffers = [dict(zip(FIELDS, arrays, strict=True)) | {"infos": {"t": np.arange(40_001)}, "seed": 2**64 - 1}]
        described = {"env": env}
    else:
        env = Noise(EVERY_KIND, ACTIONS, lambda t: varied_info(t % 3))
        buffers = [
            {name: stack_rows(episode[name]) for name in (*FIELDS, "infos")} | {"seed": seed, "options": options}
            for episode, seed, options in zip(
                play(env, 2), (5, None), ({"level": {"name": "a", "n": 2}}, None), strict=True
            )
        ]
        described = {"observation_space": EVERY_KIND, "action_space": ACTIONS}
    original = minari.create_dataset_from_buffers(
        "name-v0",
        [minari.data_collector.EpisodeBuffer(**buffer) for buffer in buffers],
        **described,
        **{"algorithm_name": "random", "author": "Ada", "ref_min_score": -1.0, "ref_max_score": 4.0},
        jpeg_encoding=False,
    )
    rlrecord.convert(root / "name-v0", tmp_path / "run")
    said, copy = loaded(tmp_path)
    assert said == ""
    assert copy.storage.metadata | {"dataset_size": 0} == original.storage.metadata | {"dataset_size": 0}
    numbers = range(len(buffers))
    assert list(copy.storage.get_episode_metadata(numbers)) == list(original.storage.get_episode_metadata(numbers))
    for after, before in zip(copy, original, strict=True):
        for name in (*FIELDS, "infos"):
            assert_same(getattr(after, name), getattr(before, name))


def test_overwrite_spares_an_export_that_minari_has_added_to(tmp_path):
    recorded(tmp_path / "run")
    _, dataset = loaded(tmp_path)
    first = dataset[0]
    buffer = minari.data_collector.EpisodeBuffer(**{name: getattr(first, name) for name in FIELDS})
    dataset.update_dataset_from_buffer([buffer])
    said = export(tmp_path / "run", "minari", tmp_path / "out/name-v0", "--overwrite", fails=True)
    assert "holds something other than" in said
    assert minari.MinariDataset(tmp_path / "out/name-v0/data").total_episodes == 3


def test_edited_rewards_leave_no_stale_statistics_or_scores(tmp_path):
    def with_statistics(columns):
        statistics = {"rewards_sum": columns["rewards"].sum(), "rewards_max": columns["rewards"].max()}
        return columns | {"episode_metadata": [statistics] + [{}] * (len(columns["t"]) - 1)}

    recorded(tmp_path / "run", edit=with_statistics, run={"ref_min_score": 0.0, "ref_max_score": 9.0})
    frame = rlrecord.open(tmp_path / "run").to_pandas()
    for name, table in (("same", frame.assign(note=1)), ("edited", frame.assign(rewards=2.0))):
        with rlrecord.Writer(tmp_path / name) as writer:
            writer.write(table)
    assert rlrecord.open(tmp_path / "same").metadata["ref_max_score"] == 9.0
    _, dataset = loaded(tmp_path, "edited")
    statistics = [(each["rewards_sum"], each["rewards_max"]) for each in dataset.storage.get_episode_metadata([0, 1])]
    assert statistics == [(6.0, 2.0), (8.0, 2.0)] and "ref_max_score" not in dataset.storage.metadata


def test_a_stand_in_for_a_last_observation_stays_marked(tmp_path):
    recorded(tmp_path / "run", episodes=1, edit=lambda steps: {k: v for k, v in steps.items() if k != "new_obs"})
    loaded(tmp_path)
    rlrecord.convert(tmp_path / "out/name-v0", tmp_path / "back")
    data = rlrecord.open(tmp_path / "back")
    assert data.to_numpy()["has_new_obs"].tolist() == [True, True, False]
    with pytest.warns(rlrecord.RLRecordWarning, match="The one before it is repeated"):
        assert data.to_tensordict()["has_new_obs"].tolist() == [True, True, False]


def test_dones_at_a_timeout_is_no_termination(tmp_path):
    def with_dones(columns):
        columns["dones"] = columns.pop("terminateds") | columns["truncateds"]
        return columns

    log = recorded(tmp_path / "run", edit=with_dones)
    assert rlrecord.open(tmp_path / "run").summary()["terminated"].tolist() == [True, False]
    assert_true_to_log(loaded(tmp_path)[1], log)


def test_observations_that_were_edited_in_a_table_go_out_as_stored(tmp_path):
    log = recorded(tmp_path / "run")
    frame = rlrecord.open(tmp_path / "run").to_pandas()
    with pytest.warns(rlrecord.RLRecordWarning, match="not as they were read"), rlrecord.Writer(tmp_path / "b") as out:
        out.write(frame.assign(obs=frame["obs"] * 2, new_obs=frame["new_obs"] * 2))
    said, dataset = loaded(tmp_path, "b")
    assert "came from a table in which it was changed" in said
    assert_same(dataset[0].observations, 2 * stack_rows(log[0]["observations"]))


def test_a_namespace_is_not_taken_for_a_dataset(tmp_path, root):
    recorded(tmp_path / "run")
    export(tmp_path / "run", "minari", root / "lab/random-v0")
    with pytest.raises(rlrecord.ConversionError, match=r"is a namespace of Minari's.*/lab/\*"):
        rlrecord.convert(root / "lab", tmp_path / "back")
    assert rlrecord.convert(root / "lab/*", tmp_path / "back").steps == 7
