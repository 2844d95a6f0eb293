"""Files that RLlib really wrote, from 2019 on."""

import json
import zipfile

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

import rlrecord
from tests.support.rllib_json import SAMPLES, needs_samples

pytestmark = needs_samples
EXPECTED = json.loads((SAMPLES / "expected.json").read_text()) if SAMPLES.is_dir() else {}


def opened(name, folder):
    rlrecord.convert(SAMPLES / name, folder / "out")
    return rlrecord.open(folder / "out")


@pytest.mark.parametrize("name", [name for name, expected in EXPECTED.items() if "obs_sum" in expected])
def test_a_sample_gives_its_known_values_to_every_reader(name, tmp_path):
    expected, data = EXPECTED[name], opened(name, tmp_path)
    columns = data.to_numpy()
    assert list(columns["obs"].shape) == expected["obs_shape"]
    assert columns["obs"].sum(dtype=np.float64) == pytest.approx(expected["obs_sum"], abs=2e-3)
    summary = data.summary()
    assert summary["return"].sum() == pytest.approx(expected["reward_sum"], abs=2e-3)
    assert (len(summary), summary["length"].sum()) == (len(set(columns["eps_id"])), len(data))
    out = tmp_path / "out"
    for frame in (pd.read_parquet(out), pl.read_parquet(out), duckdb.sql(f"from '{out}/*/*.parquet'").df()):
        assert (len(frame), frame["terminateds"].sum()) == (len(data), expected["terminals"])


@pytest.mark.parametrize("name", [name for name, expected in EXPECTED.items() if "error_names" in expected])
def test_a_sample_that_cannot_be_read_says_why(name, tmp_path):
    with pytest.raises(rlrecord.ConversionError, match=f"{name}.*{EXPECTED[name]['error_names']}"):
        rlrecord.convert(SAMPLES / name, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_lines_after_a_bad_one_are_kept_on_request(tmp_path):
    with pytest.warns(rlrecord.RLRecordWarning, match="1 bad line"):
        result = rlrecord.convert(SAMPLES / "cartpole_bad_line.json", tmp_path / "out", skip_bad=True)
    assert (result.steps, result.skipped_lines) == (46, 1)


def test_t_is_not_invented_for_an_episode_that_began_before_the_file(tmp_path):
    columns = opened("cartpole_packed.json", tmp_path).to_numpy()
    began_earlier = columns["eps_id"] == columns["eps_id"][0]
    assert (np.ma.getmaskarray(columns["t"]) == began_earlier).all()
    counted = pd.Series(columns["eps_id"]).groupby(columns["eps_id"]).cumcount()
    assert columns["t"][~began_earlier].tolist() == counted[~began_earlier].tolist()


def test_an_early_era_has_its_last_info_in_new_infos(tmp_path):
    with zipfile.ZipFile(SAMPLES / "pendulum_expert.zip") as archive:
        lines = [json.loads(line) for line in archive.read(archive.namelist()[0]).splitlines()]
    columns = opened("pendulum_expert.zip", tmp_path).to_numpy()
    assert columns["new_infos"].tolist() == [info for line in lines for info in line["infos"]]
    assert columns["new_infos"][199] == {"TimeLimit.truncated": True}
    assert columns["infos"][198:202].tolist() == [{}, {}, None, {}]
