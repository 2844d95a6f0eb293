import json
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

from rlrecord.spaces.documents import space_from_json, space_to_json
from tests.support.footers import VALIDATOR

SPACES = [
    spaces.Box(np.array([-np.inf, 0.1], np.float32), np.array([np.inf, 2.0], np.float32)),
    spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
    spaces.Box(0, 255, (84, 84, 4), np.uint8),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(4),
    spaces.Dict({"b": spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary([2, 2])]), "a": spaces.Box(0, 1, ())}),
]


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_round_trip(space):
    document = json.loads(json.dumps(space_to_json(space), allow_nan=False))
    VALIDATOR.evolve(schema=VALIDATOR.schema["$defs"]["space"]).validate(document)
    assert space_from_json(document) == space


def test_a_space_that_cannot_be_rebuilt():
    document = space_to_json(spaces.Tuple([spaces.Sequence(spaces.Discrete(2))]))
    assert document["spaces"][0]["repr"].startswith("Sequence(")
    assert space_from_json(document) is None


def test_text_is_rebuilt_from_a_type_that_released_readers_know():
    space = spaces.Dict(say=spaces.Text(5, min_length=0, charset="ab é"))
    document = json.loads(json.dumps(space_to_json(space)))
    VALIDATOR.evolve(schema=VALIDATOR.schema["$defs"]["space"]).validate(document)
    assert (document["spaces"][0][1]["type"], space_from_json(document)) == ("Other", space)


def test_bounds_and_opening_a_dataset_need_no_gymnasium():
    script = "import sys, rlrecord.spaces.bounds; rlrecord.open; assert 'gymnasium' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
