"""Paths with brackets in them, which a glob would take for a set of characters."""

import uuid

import fsspec
import pytest

import rlrecord
from tests.support.rllib_json import as_lines, steps
from tests.support.s3 import s3, s3_server  # noqa: F401


@pytest.fixture(params=["local", "memory", "s3"])
def place(request, tmp_path):
    """A folder's path or URL, and its storage options."""
    if request.param == "s3":
        bucket = request.getfixturevalue("s3")
        return bucket.url, bucket.storage_options
    return (str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}"), {}


def test_a_folder_with_brackets_is_taken_as_it_is_spelled(place):
    root, options = place
    fs, folder = fsspec.url_to_fs(root, **options)
    # As a pattern, `[old]` matches the folder `o`, and `[1].json` the file `1.json`.
    for eps_id, name in enumerate(["[old]/[1].json", "[old]/1.json", "[old]/more/2.json", "o/1.json"]):
        fs.makedirs(f"{folder}/{name}".rpartition("/")[0], exist_ok=True)
        fs.pipe_file(f"{folder}/{name}", as_lines(steps(eps_id)))
    expected = {
        "[old]/*.json": {0, 1},
        "[old]/**/*.json": {0, 1, 2},
        "[old]/m*": {2},
        "[old]": {0, 1, 2},
        "[old]/[1].json": {0},
        "[no]/*.json": {3},
    }
    for number, (source, eps_ids) in enumerate(expected.items()):
        destination = f"{root}/[new]/{number}"
        rlrecord.convert(f"{root}/{source}", destination, storage_options=options)
        assert set(rlrecord.open(destination, storage_options=options).to_numpy()["eps_id"]) == eps_ids, source
    assert rlrecord.compact(f"{root}/[new]/[01]", f"{root}/[all]", storage_options=options).rows == 15
