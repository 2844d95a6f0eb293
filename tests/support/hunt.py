"""A small hand-written run whose every value can be worked out on paper."""

import numpy as np

import rlrecord

#: Neighbours that a float cannot tell apart.
IDS = [2**62 + 1, 2**62 + 2, 2**62 + 3]


def steps(eps_id, first, stop, end=None, *, width=2, joined=0, final=None):
    """Step t has the reward t + 1, and observations filled with t."""
    t = np.arange(first, stop)
    is_last = (t == stop - 1) & (end is not None)
    return {
        "obs": {"position": np.repeat(t[:, None], width, 1).astype(np.float32), "alive": t % 2 == 0},
        "actions": t % 3,
        "rewards": (t + 1).astype(np.float32),
        "terminateds": is_last & (end == "terminated"),
        "truncateds": is_last & (end == "truncated"),
        "eps_id": np.full(len(t), eps_id),
        "t": t,
        "env_t": t + joined,
        "infos": [{} for _ in t],
        "new_infos": [
            {"speed": step / 2, **(final or {} if last else {})} for step, last in zip(t.tolist(), is_last, strict=True)
        ],
    }


def write_hunt(path):
    """Returns the writer, still open, with the last batches in its journal.

    episode  agent  policy  steps  end         iterations
    IDS[0]   0      hunter  5      terminated  1 and 2, in two files
    IDS[0]   1      prey    2      terminated  1; it joins at the env's step 1
    IDS[1]   0      hunter  3      truncated   2, in evaluation
    IDS[2]   0      hunter  2      none        3
    """
    writer = rlrecord.Writer(path, metadata={"seed": 7})
    hunter, prey = {"policy_id": "hunter", "agent_id": 0}, {"policy_id": "prey", "agent_id": 1}
    writer.write(steps(IDS[0], 0, 3), **hunter, iteration=1)
    lost = {"outcome": {"score": -1, "result": "lost"}}
    writer.write(steps(IDS[0], 0, 2, "terminated", width=3, joined=1, final=lost), **prey, iteration=1)
    writer.flush()
    won = {"outcome": {"score": 2**60 + 1, "result": "won"}}
    writer.write(steps(IDS[0], 3, 5, "terminated", final=won), **hunter, iteration=2)
    writer.write(steps(IDS[1], 0, 3, "truncated", final={"late": True}), **hunter, phase="eval", iteration=2)
    writer.write(steps(IDS[2], 0, 2), **hunter, iteration=3)
    return writer


def written(path, *batches, **context):
    """A dataset with these batches, each in a file of its own."""
    with rlrecord.Writer(path) as writer:
        for batch in batches:
            writer.write(batch, **context)
            writer.flush()
    return rlrecord.open(path)
