"""Small hand-written runs, in which a step's reward tells its run and its iteration."""

import numpy as np

import rlrecord


def write_run(path, run, iterations, base=0, *, policy=None, columns=None, **context):
    """An episode of two steps in each iteration, whose rewards are `base + iteration`. `run` is an id or a dict."""
    with rlrecord.Writer(path) as writer:
        described = {context.get("policy_id", "default_policy"): policy} if policy else None
        writer.describe(run={"id": run} if isinstance(run, str) else run, policies=described)
        for iteration in iterations:
            writer.write(episode(base + iteration) | (columns or {}), iteration=iteration, **context)


def episode(number):
    return {
        "eps_id": np.full(2, number),
        "t": np.arange(2),
        "actions": np.array([0, number % 2]),
        "rewards": np.full(2, float(number)),
        "terminateds": np.array([False, True]),
    }


def rewards(data):
    return sorted(set(data.to_numpy("rewards")["rewards"].tolist()))
