"""Where a policy's rows are cut, before anything is known of earlier batches."""

import numpy as np
import pytest

from rlrecord.interchange.rllib_files.columns.fragments import cut_fragments
from rlrecord.interchange.rllib_files.records import PolicyRows


def cut(**columns):
    return cut_fragments("p", PolicyRows(4, {(name,): np.array(rows) for name, rows in columns.items()}))


@pytest.mark.parametrize(
    ("columns", "starts"),
    [
        ({"rewards": [1, 1, 1, 1]}, [0]),
        ({"truncateds": [0, 1, 0, 0]}, [0, 2]),
        ({"eps_id": [7, 7, 7, 8], "agent_index": [0, 1, 1, 1]}, [0, 1, 3]),
        ({"t": [0, 1, 5, 6]}, [0, 2]),
        ({"obs": [0, 1, 2, 9], "new_obs": [1, 2, 3, 10]}, [0, 3]),
        pytest.param({"eps_id": [7] * 4, "t": [0, 1, 2, 3], "terminateds": [0, 1, 1, 1]}, [0], id="n-step"),
    ],
)
def test_any_column_that_shows_a_break_cuts(columns, starts):
    assert [fragment.start for fragment in cut(**columns)] == starts


def test_a_fragment_knows_its_key_and_its_ends():
    fragments = cut(eps_id=[7, 7, 8, 8], t=[3, 4, 0, 1], terminateds=[0, 1, 0, 0])
    assert [(each.key, each.last, each.source_t, each.has_ended) for each in fragments] == [
        (("p", 7, None, None), 1, 3, True),
        (("p", 8, None, None), 3, 0, False),
    ]
