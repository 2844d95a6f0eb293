from collections import OrderedDict

import numpy as np
import pytest
from gymnasium import spaces

from rlrecord.spaces.documents import space_from_json, space_to_json
from rlrecord.spaces.structure import same_space
from tests.spaces.random_spaces import SEEDS, random_space

BOX, CHOICE = spaces.Box(0, 1, (2,)), spaces.Discrete(2)


def test_a_space_is_the_same_after_a_footer_and_differs_from_others():
    for seed in SEEDS:
        space = random_space(seed)
        assert same_space(space, space_from_json(space_to_json(space)), bounds=True)
        assert not same_space(space, random_space(seed + 1), bounds=True)


@pytest.mark.parametrize(
    ("a", "b", "without_bounds", "with_bounds"),
    [
        (BOX, spaces.Box(0, 1, (2,), np.float64), True, True),
        (BOX, spaces.Box(0, 2, (2,)), True, False),
        (BOX, spaces.Box(0, 1, (2,), np.int32), False, False),
        (BOX, spaces.Box(0, 1, (2, 1)), False, False),
        (CHOICE, spaces.Discrete(2, start=1), False, False),
        (spaces.Dict(OrderedDict(z=CHOICE, a=BOX)), spaces.Dict(a=BOX, z=CHOICE), True, True),
    ],
)
def test_what_counts_as_a_difference(a, b, without_bounds, with_bounds):
    assert (same_space(a, b, bounds=False), same_space(a, b, bounds=True)) == (without_bounds, with_bounds)
