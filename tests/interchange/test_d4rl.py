"""Steps under D4RL's names, in each kind of file, judged against a real env's log."""

import json
import os
import sys
import uuid

import fsspec
import gymnasium as gym
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.building.tasks import TaskRunner
from rlrecord.interchange import arrays as stored_arrays
from rlrecord.interchange.rllib_files import task
from rlrecord.interchange.rllib_files.columns import gather
from rlrecord.interchange.rllib_files.parsing import leaves
from tests.support.cli import run_cli
from tests.support.footers import footer_of, validate_footers
from tests.support.foreign import assert_refused, convert_noting, d4rl_arrays, play, write_hdf5
from tests.support.rllib_json import converted, write_lines

LIMIT = 14
LOGS = play(gym.make("CartPole-v1", max_episode_steps=LIMIT), 12)
LENGTHS = [len(log.rewards) for log in LOGS]
ARRAYS = d4rl_arrays(LOGS)
each_kind = pytest.mark.parametrize("kind", ["hdf5", "npz", "parquet", "steps", "batches"])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(stored_arrays, "_MAX_BLOCK_ROWS", 7)
    for module in (gather, task):
        monkeypatch.setattr(module, "GATHER_BYTES", 1500)


def write(folder, kind, arrays):
    """One file or, for a table, a folder of two that divide an episode."""
    if kind == "hdf5":
        return write_hdf5(folder / "steps.hdf5", arrays)
    if kind == "npz":
        np.savez_compressed(
            folder / "steps.npz", **arrays | {"observations": np.asfortranarray(arrays["observations"])}
        )
        return folder / "steps.npz"
    (folder / "steps").mkdir(parents=True)
    for number, rows in enumerate((slice(5), slice(5, None))):
        columns = {name: array[rows].tolist() for name, array in arrays.items()}
        path, count = folder / f"steps/{number}.json", len(columns["actions"])
        if kind == "parquet":
            pq.write_table(pa.table(columns), path.with_suffix(".parquet"), row_group_size=3)
        else:
            picks = range(count) if kind == "steps" else [slice(row, row + 9) for row in range(0, count, 9)]
            write_lines(path, *({name: values[pick] for name, values in columns.items()} for pick in picks))
    return folder / "steps"


def convert(folder, kind, arrays, **options):
    return convert_noting(write(folder, kind, arrays), folder / "out", **options)


def assert_episodes(data, lengths=LENGTHS):
    found = data.to_numpy()
    assert found["eps_id"].tolist() == [number for number, length in enumerate(lengths) for _ in range(length)]
    assert found["t"].tolist() == [t for length in lengths for t in range(length)]
    assert data.summary()["length"].tolist() == lengths


@each_kind
def test_steps_and_episodes(tmp_path, kind):
    # The last two rows are missing, and with them the last flag.
    arrays = {name: array[:-2] for name, array in ARRAYS.items()}
    arrays |= {"terminals": arrays["terminals"].astype(np.float32), "infos/state/qpos": arrays["observations"][:, :2]}
    arrays |= {name: arrays[name][:, None] for name in ("rewards", "terminals", "timeouts")}
    data, warnings = convert(tmp_path, kind, arrays)
    assert_episodes(data, [*LENGTHS[:-1], LENGTHS[-1] - 2])
    assert (data.summary()["complete"].tolist(), warnings) == ([True] * 11 + [False], [])
    found = data.to_numpy()
    names = {
        "obs": "observations",
        "new_obs": "next_observations",
        "terminateds": "terminals",
        "truncateds": "timeouts",
    }
    for ours, theirs in (names | {"actions": "actions", "rewards": "rewards"}).items():
        np.testing.assert_array_equal(found[ours], ARRAYS[theirs][:-2])
    assert found["terminateds"].dtype == bool and found["terminateds"].any() and found["truncateds"].any()
    np.testing.assert_array_equal([info["state"]["qpos"] for info in found["infos"]], found["obs"][:, :2])
    np.testing.assert_array_equal(data.env_actions(), found["actions"])
    np.testing.assert_array_equal(data.env_observations(), found["obs"])
    validate_footers(tmp_path / "out")
    assert rlrecord.convert(next(tmp_path.glob("steps*")), tmp_path / "out").already_done


@each_kind
def test_without_timeouts_the_limit_is_asked_for(tmp_path, kind):
    source = write(tmp_path, kind, d4rl_arrays(LOGS, ["timeouts", "next_observations"]))
    data, warnings = convert_noting(source, tmp_path / "unknown")
    assert "--max-episode-steps" in warnings[0] and "truncateds" not in data.to_numpy()
    with pytest.raises(rlrecord.QueryError, match="without 'truncateds'"):
        data.sampler(4, n_step=2, gamma=1)
    assert_refused(source, "give the env's time limit", derive_new_obs=True)
    with pytest.raises(rlrecord.ConfigError, match="already exists"):
        rlrecord.convert(source, tmp_path / "unknown", max_episode_steps=LIMIT)
    data, _ = convert_noting(source, tmp_path / "counted", max_episode_steps=LIMIT)
    assert_episodes(data)
    assert data.to_numpy()["truncateds"].tolist() == ARRAYS["timeouts"].tolist()


@each_kind
def test_next_observations_show_resets_that_no_flag_does(tmp_path, kind):
    data, warnings = convert(tmp_path, kind, d4rl_arrays(LOGS, ["timeouts"]))
    assert_episodes(data)
    assert data.summary()["complete"].tolist() == [log.terminations[-1] for log in LOGS]
    assert f"In {sum(not log.terminations[-1] for log in LOGS[:-1])} rows without an end flag" in warnings[1]


@each_kind
def test_a_missing_last_observation_is_not_invented(tmp_path, kind):
    source = write(tmp_path, kind, d4rl_arrays(LOGS, ["next_observations"]))
    data, (warning,) = convert_noting(source, tmp_path / "all")
    assert_episodes(data)
    assert "new_obs" not in data.to_numpy() and "--derive-new-obs" in warning
    with pytest.raises(rlrecord.QueryError, match="n_step needs 'new_obs'"):
        data.sampler(4, n_step=2, gamma=1)

    data, (warning,) = convert_noting(source, tmp_path / "derived", derive_new_obs=True)
    assert_episodes(data, [len(log.rewards) - (not log.terminations[-1]) for log in LOGS])
    assert data.summary()["complete"].tolist() == [log.terminations[-1] for log in LOGS]
    found, is_kept = data.to_numpy(), ARRAYS["terminals"] | ~ARRAYS["timeouts"]
    known = found["has_new_obs"]
    assert (known == ~found["terminateds"]).all() and f"last step of {(~is_kept).sum()} episodes" in warning
    np.testing.assert_array_equal(found["new_obs"][known], ARRAYS["next_observations"][is_kept][known])
    # Wherever an n-step target bootstraps, it does so from an observation that the env gave.
    (batch,) = data.sampler(len(known), n_step=3, gamma=0.5)
    given = {row.astype(np.float32).tobytes() for row in ARRAYS["next_observations"]}
    assert {row.astype(np.float32).tobytes() for row in batch["new_obs"][batch["discount"] > 0]} <= given


@each_kind
def test_terminals_that_are_no_resets(tmp_path, kind):
    near_goal = np.tile(np.arange(10) >= 6, 2)
    arrays = {"observations": np.arange(20.0)[:, None], "actions": np.zeros(20, int), "rewards": near_goal * 1.0}
    source = write(tmp_path, kind, arrays | {"terminals": near_goal, "timeouts": np.arange(20) % 10 == 9})
    _, warnings = convert_noting(source, tmp_path / "split")
    assert "in 6 rows" in warnings[0] and "--no-terminals-reset" in warnings[0]
    with pytest.warns(rlrecord.RLRecordWarning, match="last observation"):
        data = converted(source, terminals_reset=False, derive_new_obs=True)
    assert_episodes(data, [10, 10])
    assert data.summary()["return"].tolist() == [4, 4]
    (batch,) = data.sampler(20, n_step=3, gamma=1)
    assert batch["rewards"].max() == 1  # A target still stops at a terminal.


@each_kind
def test_dones_beside_timeouts_and_own_ids(tmp_path, kind):
    arrays = d4rl_arrays(LOGS, ["terminals"]) | {"dones": ARRAYS["terminals"] | ARRAYS["timeouts"]}
    source = write(tmp_path, kind, arrays | {"eps_id": np.repeat(np.arange(12) + 100, LENGTHS)})
    summary = converted(source).summary()
    assert (summary["eps_id"].tolist(), summary["length"].tolist()) == (list(range(100, 112)), LENGTHS)
    assert summary["terminated"].tolist() == [not log.truncations[-1] for log in LOGS]
    assert_refused(source, "has its own eps_id", terminals_reset=False)


@each_kind
def test_doubtful_and_bad_flags(tmp_path, kind):
    for name in ("none", "rolled", "halves"):
        (tmp_path / name).mkdir()
    _, (warning,) = convert(tmp_path / "none", kind, d4rl_arrays(LOGS, ["terminals", "timeouts"]))
    assert f"Nothing marks the episodes of {sum(LENGTHS)} steps" in warning
    rolled = ARRAYS | {"next_observations": np.roll(ARRAYS["observations"], -1, 0)}
    _, (warning,) = convert(tmp_path / "rolled", kind, rolled)
    assert "the next episode's first observation" in warning
    assert_refused(
        write(tmp_path / "halves", kind, ARRAYS | {"timeouts": ARRAYS["timeouts"] / 2}), "timeouts holds 0.5"
    )


def test_metadata_and_several_files(tmp_path):
    extras = {"metadata/algorithm": "SAC", "metadata/iteration": 7, "metadata/policy/weight": np.ones((3, 3))}
    write_hdf5(tmp_path / "medium.hdf5", ARRAYS | extras | {"infos/name": ["é"] * sum(LENGTHS)})
    write_hdf5(tmp_path / "expert.h5", ARRAYS)
    url = f"memory://{uuid.uuid4().hex}/medium.hdf5"
    fsspec.filesystem("memory").put(str(tmp_path / "medium.hdf5"), url)
    data, (warning,) = convert_noting([url, tmp_path / "expert.h5"], tmp_path / "out", infos_with="new_obs")
    assert warning.endswith("left out: metadata/policy/weight.")
    assert_episodes(data.filter(run="expert"))
    assert data.filter(run="medium").to_numpy()["new_infos"][0] == {"name": "é"}
    facts = {(run := footer_of(file)["run"])["id"]: run["d4rl"] for file in tmp_path.glob("out/*/*.parquet")}
    assert facts == {"expert": {}, "medium": {"metadata/algorithm": "SAC", "metadata/iteration": 7}}


def test_the_command_takes_the_options(tmp_path):
    source = write_hdf5(tmp_path / "a.hdf5", d4rl_arrays(LOGS[:1], ["timeouts", "next_observations"]))
    options = ("--max-episode-steps", 4, "--no-terminals-reset", "--derive-new-obs", "--json")
    result = run_cli("convert", source, tmp_path / "out", *options)
    assert json.loads(result.stdout)["steps"] == len(rlrecord.open(tmp_path / "out").to_numpy()["new_obs"]) < LENGTHS[0]
    assert rlrecord.open(tmp_path / "out").summary()["length"].max() == 3


def test_folders_of_tables_get_ids_of_their_own_in_any_number_of_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(TaskRunner, "count_cpus", lambda self: 2)
    for name in "ab":
        write(tmp_path / "in" / name, "parquet", {name: array[:-2] for name, array in ARRAYS.items()})
    assert_episodes(converted(tmp_path / "in"), [*LENGTHS[:-1], LENGTHS[-1] - 2] * 2)


def test_no_t_is_counted_past_a_bad_line_and_a_null_flag_is_refused(tmp_path):
    rows = [{"observations": n, "actions": 0, "terminals": n % 4 == 3, "timeouts": False} for n in range(12)]
    source = write_lines(tmp_path / "a.json", *rows[:5], "broken", *rows[6:])
    data, _ = convert_noting(source, tmp_path / "out", skip_bad=True)
    assert data.to_numpy()["t"].tolist() == [0, 1, 2, 3, 0, None, None, 0, 1, 2, 3]
    assert data.summary()["complete"].tolist() == [True, False, False, True]
    rows[3]["terminals"] = None
    assert_refused(write_lines(source, *rows), "line 4 on: only some steps have terminals")


def test_timeouts_alone_end_episodes(tmp_path):
    rows = [{"rewards": 1.0, "timeouts": n % 4 == 3} for n in range(12)]
    assert_episodes(convert_noting(write_lines(tmp_path / "a.json", *rows), tmp_path / "out")[0], [4, 4, 4])


def test_beside_rllibs_names_timeouts_is_the_users_own(tmp_path):
    source = write_lines(tmp_path / "a.json", {"obs": 0, "rewards": 1.0, "terminateds": True, "timeouts": 3})
    assert converted(source).to_numpy()["timeouts"].tolist() == [3]
    with pytest.raises(rlrecord.ConfigError, match="derive_new_obs can only be set for steps under D4RL's names"):
        rlrecord.convert(source, tmp_path / "other", derive_new_obs=True)


def test_what_the_first_release_made_of_a_table_is_not_done_already(tmp_path, monkeypatch):
    source = write(tmp_path, "parquet", ARRAYS)
    with monkeypatch.context() as first_release:
        first_release.setattr(leaves, "renames", lambda names: {})
        convert_noting(source, tmp_path / "out")
    with pytest.raises(rlrecord.ConfigError, match="a release that did not know D4RL's column names"):
        rlrecord.convert(source, tmp_path / "out")


@pytest.mark.parametrize("kind", ["hdf5", "npz"])
def test_broken_files_are_named(tmp_path, kind):
    source = write(tmp_path, kind, ARRAYS)
    os.truncate(source, source.stat().st_size // 2)
    assert_refused(source, "it is damaged, cut short or of another format")
    assert_refused(write(tmp_path, kind, ARRAYS | {"terminals": ARRAYS["terminals"][1:]}), "rows but terminals has")
    assert_refused(write(tmp_path, kind, {name: array[:0] for name, array in ARRAYS.items()}), "no step")


def test_foreign_files_are_named(tmp_path):
    dump = {"columns": ["observations"], "num_episodes": 1, "version": "2.1", "observations_0": np.zeros((3, 2))}
    assert_refused(write_hdf5(tmp_path / "dump.h5", dump), "a dump of d3rlpy's")
    assert_refused(write_hdf5(tmp_path / "model.h5", {"layers/0": [1.0]}), "neither D4RL's nor Minari's.*found layers")
    np.savez(tmp_path / "objects.npz", **ARRAYS, infos=np.array([{}] * sum(LENGTHS)))
    assert_refused(tmp_path / "objects.npz", "infos.npy is a pickle, which was not run")
    (tmp_path / "steps.csv").write_text("observations,actions,rewards,terminals\n0,1,1.0,True\n")
    assert_refused(tmp_path / "steps.csv", "CSV is not read")
    assert_refused((tmp_path / "model.h5").rename(tmp_path / "model"), "it is HDF5")


@pytest.mark.parametrize("way", ["link", "soft link", "virtual", "external"])
def test_other_files_are_never_read(tmp_path, way):
    other, rows = str(write_hdf5(tmp_path / "other.hdf5", ARRAYS)), sum(LENGTHS)
    with h5py.File(write_hdf5(tmp_path / "a.hdf5", ARRAYS), "a") as file:
        if way == "virtual":
            layout = h5py.VirtualLayout((rows,), float)
            layout[:] = h5py.VirtualSource(other, "rewards", (rows,))
            file.create_virtual_dataset("infos/x", layout)
        elif way == "external":
            file.create_dataset("infos/x", (rows,), np.uint8, external=other)
        else:
            file["infos/x"] = h5py.ExternalLink(other, "rewards") if way == "link" else h5py.SoftLink("/elsewhere")
    assert_refused(tmp_path / "a.hdf5", "/infos/x (is a link|takes its values from other files)")


def test_a_missing_h5py_is_named(tmp_path, monkeypatch):
    source = write_hdf5(tmp_path / "a.hdf5", ARRAYS)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(rlrecord.ConfigError, match=r"needs h5py.*rlrecord\[hdf5\]"):
        rlrecord.convert(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_the_limit_counts_beside_timeouts_that_are_never_set(tmp_path):
    arrays = d4rl_arrays(LOGS, ["next_observations"]) | {"timeouts": np.zeros(sum(LENGTHS), bool)}
    data, warnings = convert(tmp_path, "hdf5", arrays, max_episode_steps=LIMIT)
    assert_episodes(data)
    assert not any("--max-episode-steps" in warning for warning in warnings)


@pytest.mark.parametrize(("absent", "evidence"), [("timeouts", "env went on"), ("next_observations", "own timeouts")])
def test_a_limit_that_the_source_contradicts_is_doubted(tmp_path, absent, evidence):
    _, warnings = convert(tmp_path, "hdf5", d4rl_arrays(LOGS, [absent]), max_episode_steps=LIMIT - 1)
    cut = sum(length == LIMIT for length in LENGTHS)
    assert any(f"--max-episode-steps ended {cut} episode" in warning and evidence in warning for warning in warnings)
