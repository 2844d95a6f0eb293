"""The sampler on made-up datasets of ten times its budget: its peak memory, and how well it shuffles.

python -m benchmarks.sampler [--budget-mib 192]
"""

import argparse
import tempfile
from typing import Any

import numpy as np

import rlrecord
from benchmarks.measure import added_memory, in_new_process, print_table
from rlrecord.dataset.scan import Scan

TIMES = 10
EPISODE_STEPS = 250
#: The shape and dtype of an observation, and the steps in a written and in a sampled batch.
KINDS = {"vectors": ((48,), np.float32, 1000, 1024), "84x84x4 frames": ((84, 84, 4), np.uint8, 100, 128)}
WINDOW = 16


def write(folder: str, kind: str, size: int) -> None:
    """At least `size` bytes of decoded steps. Each has its number in `id`."""
    shape, dtype, rows, _ = KINDS[kind]
    obs = np.zeros((rows + 1, *shape), dtype)
    obs[:, :4] = np.random.default_rng(0).integers(0, 255, obs[:, :4].shape)
    with rlrecord.Writer(folder) as writer:
        for start in range(0, size // (2 * obs[0].nbytes) + 1, rows):
            ids = np.arange(start, start + rows)
            eps_id, t = np.divmod(ids, EPISODE_STEPS)
            writer.write({"id": ids, "eps_id": eps_id, "t": t, "obs": obs[:-1], "new_obs": obs[1:]})


def one_epoch(folder: str, batch_size: int, options: dict[str, Any]) -> tuple[float, int, np.ndarray]:
    """Seconds, added memory, and the order of the steps."""
    data = rlrecord.open(folder)
    # The first read imports libraries, whose memory is no part of the budget.
    Scan.open(folder).chunks[0].numpy(["id"])
    order = np.full(len(data), -1)

    def run() -> None:
        filled = 0
        for batch in data.sampler(batch_size, **options):
            ids = batch["id"][batch["mask"]] if "mask" in batch else batch["id"]
            order[filled : filled + len(ids)] = ids
            filled += len(ids)

    elapsed, memory = added_memory(run)
    if not np.array_equal(np.sort(order), np.arange(len(data))):
        raise RuntimeError("The epoch did not have each step once")
    return elapsed, memory, order


def shuffling(order: np.ndarray, batch_size: int, group_ends: np.ndarray) -> list[str]:
    batches = order[: len(order) // batch_size * batch_size].reshape(-1, batch_size)

    def distinct(labels: np.ndarray) -> float:
        return float(1 + np.count_nonzero(np.diff(np.sort(labels)), axis=1).mean())

    # For independent draws, the variance of a batch's mean is that of one step over the batch's size.
    worth = order.var() / batches.mean(axis=1).var()
    return [
        f"{distinct(np.searchsorted(group_ends, batches, 'right')):.1f}",
        f"{distinct(batches // EPISODE_STEPS):.0f}",
        f"{worth:.0f}",
        f"{np.corrcoef(order, np.arange(len(order)))[0, 1]:+.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget-mib", type=int, default=192)
    budget = parser.parse_args().budget_mib * 2**20
    rng = np.random.default_rng(0)
    memory_rows, shuffle_rows = [], []
    for kind, (*_, batch_size) in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            write(folder, kind, TIMES * budget)
            group_ends = np.cumsum([chunk.rows for chunk in Scan.open(folder).chunks])
            units = {
                "steps": (batch_size, {}),
                f"windows of {WINDOW}": (batch_size // WINDOW, {"window": WINDOW}),
            }
            orders = {}
            for unit, (size, options) in units.items():
                elapsed, memory, orders[unit] = in_new_process(
                    one_epoch, folder, size, options | {"memory_budget": budget}
                )
                speed = f"{group_ends[-1] / elapsed:,.0f}"
                memory_rows.append([kind, unit, f"{memory / 2**20:.0f} MiB", f"{memory / budget:.2f}", speed])
        groups = np.split(np.arange(group_ends[-1]), group_ends[:-1])
        compared = {
            "one row group at a time": np.concatenate(
                [rng.permutation(groups[i]) for i in rng.permutation(len(groups))]
            ),
            "the sampler": orders["steps"],
            "a perfect shuffle": rng.permutation(group_ends[-1]),
        }
        label = f"{kind}, batches of {batch_size:,}"
        shuffle_rows += [[label, name, *shuffling(order, batch_size, group_ends)] for name, order in compared.items()]
    print_table(
        f"An epoch over {TIMES} times a budget of {budget // 2**20} MiB",
        ["Data", "Unit", "Added peak memory", "Share of the budget", "Steps per second"],
        memory_rows,
    )
    print_table(
        "How well steps are shuffled. A batch is worth n independent steps if its mean age varies as much as theirs",
        ["Data", "Order", "Row groups in a batch", "Episodes in a batch", "Worth", "Correlation with written order"],
        shuffle_rows,
    )


if __name__ == "__main__":
    main()
