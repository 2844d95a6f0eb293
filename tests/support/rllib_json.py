"""Source files for conversion: made-up steps, and RLlib's real samples where they are at hand."""

import json

import numpy as np
import pytest

import rlrecord
from tools.local_ray import REPOSITORY

SAMPLES = REPOSITORY.parent / "shared" / "rllib-json"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="RLlib's sample files are not beside the repository")


def steps(eps_id=1, start=0, stop=3, *, ends=True, without=(), **others):
    """A line's columns for the steps from `start` to `stop`. The observation is `[eps_id, t]`."""
    t = range(start, stop)
    columns = {
        "type": "SampleBatch",
        "obs": [[float(eps_id), float(step)] for step in t],
        "new_obs": [[float(eps_id), step + 1.0] for step in t],
        "actions": [step % 2 for step in t],
        "rewards": [step + 0.5 for step in t],
        "terminateds": [ends and step == stop - 1 for step in t],
        "eps_id": [eps_id] * len(t),
        "t": list(t),
        **others,
    }
    return {name: rows for name, rows in columns.items() if name not in without}


def one_by_one(columns):
    """The same steps, each as a record of scalars without a type."""
    columns = {name: rows for name, rows in columns.items() if name != "type"}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def as_lines(*records):
    return "".join((record if isinstance(record, str) else json.dumps(record)) + "\n" for record in records).encode()


def write_lines(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(as_lines(*records))
    return path


def converted(source, **options):
    destination = source.parent / f"{source.name}.out"
    rlrecord.convert(source, destination, **options)
    return rlrecord.open(destination)


def convert_lines(folder, *records, **options):
    """The columns of a dataset converted from these lines."""
    return converted(write_lines(folder / "source.json", *records), **options).to_numpy()


def write_with_rllib(folder, batches, compress=("obs", "new_obs"), **options):
    from ray.rllib.offline import JsonWriter

    writer = JsonWriter(str(folder), compress_columns=list(compress), **options)
    for batch in batches:
        writer.write(batch)
    writer.cur_file.close()
    return folder


def read_with_rllib(folder):
    from ray.rllib.offline import JsonReader

    return list(JsonReader(sorted(map(str, folder.iterdir()))).read_all_files())


def sample_batch(eps_id=1, start=0, stop=3, **others):
    from ray.rllib.policy.sample_batch import SampleBatch

    columns = {name: np.array(rows) for name, rows in steps(eps_id, start, stop, without=["type"]).items()}
    floats = {name: columns[name].astype(np.float32) for name in ("obs", "new_obs", "rewards")}
    return SampleBatch(columns | floats | others)
