"""Reading rendered frames, leaving them unread, and keeping them in copies."""

import pickle
import shutil

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.errors import ConfigError, QueryError
from rlrecord.format.batch import Batch, Part
from rlrecord.format.renders import encode_frame
from rlrecord.jobs.compaction import plan
from rlrecord.recording.rendering import FrameLog, with_frames_reserved
from tests.support.cli import run_cli
from tests.support.footers import validate_footers
from tests.support.reads import columns_read

POLICY_OF = {"a": "first", "b": "second", "c": "second"}
RENDERED = (1, 3)
LENGTH = 6


def picture(episode, env_t, side=4):
    return np.random.default_rng([episode, env_t]).integers(256, size=(side, side, 3), dtype=np.uint8)


def write(writer, side=4):
    """Four episodes of three agents, in halves, with a file for each half. `c` leaves after four steps."""
    writer.describe(run={"renders": {"one_in": 2, "size": None}})
    for episode in range(4):
        frames = FrameLog()
        for env_t in range(LENGTH + 1):
            frames.add(env_t, encode_frame(picture(episode, env_t, side), None))
        for half in (0, 1):
            parts = []
            for agent, policy in POLICY_OF.items():
                end = 4 if agent == "c" else LENGTH
                t = np.arange(3 * half, min(3 * half + 3, end))
                obs = np.column_stack([t, t]).astype(np.float32)
                columns = {"eps_id": np.full(len(t), episode), "t": t, "env_t": t, "obs": obs, "new_obs": obs + 1}
                columns |= {"actions": t % 2, "rewards": t / 2, "terminateds": t == end - 1, "truncateds": t < 0}
                if episode in RENDERED:
                    columns |= frames.take([*t, t[-1] + 1], has_ended=bool(half))
                parts.append(with_frames_reserved(Part(columns, policy, agent), len(t)))
            writer.write_batch(Batch(parts, "MultiAgentBatch", 3, iteration=2 * episode + half))
        if episode < 3:
            writer.flush()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with rlrecord.Writer(path := tmp_path_factory.mktemp("renders") / "run") as writer:
        write(writer)
    return path


def assert_has_frames(data, side=4):
    summary = data.summary()
    assert summary.rendered.any() and summary.rendered.equals(summary.eps_id.isin(RENDERED))
    for position, trajectory in enumerate(data.episodes()):
        t = trajectory["t"].tolist()
        shown = [*t, *[t[-1] + 1] * trajectory.terminated] if trajectory.eps_id in RENDERED else []
        expected = [picture(trajectory.eps_id, env_t, side) for env_t in shown]
        np.testing.assert_array_equal(list(trajectory.rendered_frames()), expected, strict=True)
        np.testing.assert_array_equal(list(data.episode(position).rendered_frames()), expected)


def stored_frames(path):
    table = pd.read_parquet(path)
    return table["_render"].count() + table["_last_render"].count()


@pytest.mark.parametrize(
    "filters", [{}, {"policy_id": "second"}, {"agent_id": "c"}, {"iteration": [2, 7]}, {"where": {"t": [0, 2, 5]}}]
)
def test_any_selection_has_its_frames_and_keeps_them_when_it_is_saved(run, filters, tmp_path):
    data = rlrecord.open(run).filter(**filters)
    assert_has_frames(data)
    assert_has_frames(pickle.loads(pickle.dumps(data)))
    saved = data.save(tmp_path / "saved")
    assert_has_frames(saved)
    assert saved.columns == data.columns and saved.metadata["derived_from"][0]["replaced"] == []
    distinct = {frame.tobytes() for trajectory in data.episodes() for frame in trajectory.rendered_frames()}
    assert stored_frames(tmp_path / "saved") == len(distinct)
    validate_footers(tmp_path / "saved")


def test_a_whole_episode_has_each_frame_once(run):
    data = rlrecord.open(run)
    frames = data.joint(3).rendered_frames()
    np.testing.assert_array_equal(np.stack(frames), [picture(3, env_t) for env_t in range(LENGTH + 1)])
    np.testing.assert_array_equal(frames[::-3][1], frames[-4])
    assert len(data.filter(iteration=6).joint(3).rendered_frames()) == 3
    idle = data.filter(where={"t": [0, 1, 4, 5]}).joint(3).rendered_frames()
    np.testing.assert_array_equal(np.stack(idle), [picture(3, env_t) for env_t in (0, 1, 1, 1, 4, 5, 6)])
    assert not data.joint(0).rendered_frames()
    assert stored_frames(run) == 2 * (LENGTH + 1)


def test_other_programs_see_one_schema_though_the_first_files_have_no_frame(run):
    files = sorted(run.rglob("*.parquet"))
    assert pq.read_table(files[0])["_render"].null_count == LENGTH
    assert len({pq.read_schema(file).remove_metadata() for file in files}) == 1
    counted = duckdb.sql(f"select count(_render) from '{run}/*/*.parquet'").fetchall()[0][0]
    assert counted == pd.read_parquet(run)["_render"].count() == pl.read_parquet(run)["_render"].count() == 2 * LENGTH


def test_no_reader_reads_frames_unasked(run, monkeypatch, tmp_path):
    data = rlrecord.open(run)
    one = data.filter(agent_id="a")
    with columns_read(monkeypatch) as read:
        results = [
            data.to_pandas(),
            data.to_polars().collect(),
            data.to_arrow(),
            data.to_numpy(),
            data.head(),
            data.columns,
        ]
        results += [data.to_pandas(order="episode"), data.stats(), data.windows(2), data.joint(1).columns]
        results += [data.episode(3).columns, *(each.columns for each in data.episodes())]
        results += [*data.sampler(8), *data.sampler(8, window=2), *data.sampler(8, n_step=2, gamma=0.9)]
        results += [*data.sampler(8, unit="trajectory"), next(iter(rlrecord.mix([data, one]).sampler(8)))]
        results += [part.columns for batch in data._scan.batches() for part in batch.parts]
        shown = [data._repr_html_()]
        for command in ("info", "schema", "head", "episodes"):
            shown.append((result := run_cli(command, run)).stdout)
            assert result.exit_code == 0
        assert run_cli("export", run, "-f", "csv", "-o", tmp_path / "steps.csv").exit_code == 0
        shown.append((tmp_path / "steps.csv").read_text())
        assert run_cli("export", run, "-f", "rllib-json", "-o", tmp_path / "batches.json").exit_code == 0
    assert "obs" in read and not {"_render", "_last_render"} & set(read)
    names = {name for result in results for name in getattr(result, "column_names", getattr(result, "columns", result))}
    assert not [name for name in names if "render" in name] and not [text for text in shown if "_render" in text]


def test_one_frame_takes_one_row_group_to_read(run, monkeypatch, tmp_path):
    data = rlrecord.open(shutil.copytree(run, tmp_path / "copy"))
    with columns_read(monkeypatch) as read:
        data.summary()
        frames = data.joint(3).rendered_frames()
        assert len(frames) == LENGTH + 1 and "_render" not in read
        frames[2], frames[1]
    assert read.count("_render") == 1


def test_frames_are_read_from_a_journal_and_survive_its_recovery(tmp_path):
    with rlrecord.Writer(tmp_path / "run") as writer:
        write(writer)
        assert_has_frames(rlrecord.open(tmp_path / "run"))
        shutil.copytree(tmp_path / "run", tmp_path / "left")
    rlrecord.recover(tmp_path / "left")
    assert not list((tmp_path / "left").rglob("*.journal"))
    assert_has_frames(rlrecord.open(tmp_path / "left"))


def test_a_transform_sees_frames_only_if_it_asks_and_they_outlive_the_agent_that_held_them(run, tmp_path):
    def brightness(trajectory):
        assert not [name for name in trajectory if "render" in name]
        means = [frame.mean() for frame in trajectory.rendered_frames()[:-1]] or np.zeros(len(trajectory))
        return None if trajectory.agent_id == "a" else {"brightness": means}

    with pytest.warns(match="only some of the agents"):
        saved = rlrecord.open(run).save(tmp_path / "saved", brightness)
    assert_has_frames(saved)
    assert saved.joint(1)["brightness"][2, 0] == picture(1, 2).mean()
    with pytest.raises(ConfigError, match="uses the name '_render' itself"):
        rlrecord.open(run).save(tmp_path / "other", lambda steps: {"_render": ["mine"] * len(steps)})


def test_compact_keeps_frames_in_row_groups_of_the_usual_size(tmp_path, monkeypatch):
    with rlrecord.Writer(tmp_path / "run", run="rendered") as writer:
        write(writer, side=32)
    with rlrecord.Writer(tmp_path / "run", run="plain") as writer:
        writer.write({"eps_id": [9], "t": [0], "rewards": [1.0]}, policy_id="first")
    monkeypatch.setattr(plan, "ROW_GROUP_BYTES", 16_000)
    rlrecord.compact(tmp_path / "run", tmp_path / "compacted")
    data = rlrecord.open(tmp_path / "compacted")
    assert_has_frames(data.filter(run="rendered"), side=32)
    assert not [name for name in data.columns if "render" in name]
    assert stored_frames(tmp_path / "compacted") == 2 * (LENGTH + 1)
    files = [pq.ParquetFile(file) for file in (tmp_path / "compacted").rglob("*.parquet")]
    frames = [file.read_row_group(group)["_render"] for file in files for group in range(file.num_row_groups)]
    assert max(each.nbytes for each in frames) < 2 * 16_000
    assert run_cli("verify", tmp_path / "compacted").exit_code == 0


def test_a_users_columns_of_the_same_names_are_ordinary_ones(tmp_path):
    columns = {"eps_id": [0], "t": [0], "rewards": [1.0], "_render": ["mine"], "_render_id": [7]}
    with rlrecord.Writer(tmp_path / "run") as writer:
        writer.write(columns)
    for data in (rlrecord.open(tmp_path / "run"), rlrecord.open(tmp_path / "run").save(tmp_path / "saved")):
        assert data.to_arrow().select(list(columns)).to_pydict() == columns
        assert "rendered" not in data.summary() and not data.episode(0).rendered_frames()


def test_frames_that_cannot_be_reached_raise(run):
    with pytest.raises(QueryError, match=r"Frame 0 .* choose a policy with filter"):
        rlrecord.open(run / "policy=second").joint(1).rendered_frames()[0]
    trajectory = rlrecord.open(run).episode(1, "t")
    pickled = pickle.dumps(trajectory)
    assert len(pickled) < 5000
    with pytest.raises(QueryError, match="were pickled"):
        pickle.loads(pickled).rendered_frames()
