"""The sampler on data beyond its budget: its time against streaming, its peak memory, and how well it shuffles.

python -m benchmarks.sampler [--only sizes|layouts|transitions|pong|million] [--budget-mib 192] [--keep FOLDER]
"""

import argparse
import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rlrecord
from benchmarks import workloads
from benchmarks.measure import added_memory, in_new_process, print_table
from rlrecord.dataset.scan import Scan

EPISODE_STEPS = 250
WINDOW = 16
PONG_STEPS = 1_000_000
#: TorchRL's memory map takes 56 KB for each step of Pong.
PEER_STEPS = 40_000
PONG_BATCH = 256


class Kind(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    #: How much of an observation's first dimension is noise. The rest is zeros.
    noisy: int
    written_steps: int
    batch_size: int


KINDS = {
    "vectors": Kind((48,), np.float32, 4, 1000, 1024),
    "frames": Kind((84, 84, 4), np.uint8, 4, 100, 128),
    "frames of noise": Kind((84, 84, 4), np.uint8, 84, 100, 128),
}
#: What is stacked, as an env gives it.
UNSTACKED_KINDS = {"vectors": KINDS["vectors"], "single frames": Kind((84, 84), np.uint8, 4, 200, 128)}
TRANSITIONS = {"n_step=3": {"n_step": 3, "gamma": 0.99}, "frame_stack=4": {"frame_stack": 4}}
TRANSITIONS["both"] = TRANSITIONS["n_step=3"] | TRANSITIONS["frame_stack=4"]


class Run(NamedTuple):
    """Times are pairs of seconds: on the clock, and of CPU."""

    first_batch: np.ndarray
    epoch: np.ndarray
    memory: int
    in_memory: bool
    #: A batch is worth n independent steps if its mean age varies as much as theirs does.
    worth: float
    perfect_worth: float


def write(folder: Path, kind: str, size: int, envs: int = 1, with_rewards: bool = False) -> None:
    """At least `size` bytes of decoded steps, time-major if there are several envs. Each has its number in `id`."""
    shape, dtype, noisy, rows, _ = (KINDS | UNSTACKED_KINDS)[kind]
    rows = max(rows // envs, 4) * envs
    obs, rng = np.zeros((rows + envs, *shape), dtype), np.random.default_rng(0)
    with rlrecord.Writer(folder) as writer:
        for start in range(0, size // (2 * obs[0].nbytes) + 1, rows):
            obs[:envs] = obs[-envs:]
            obs[envs:, :noisy] = rng.integers(0, 255, obs[envs:, :noisy].shape, np.uint8)
            ids = np.arange(start, start + rows)
            episode, t = np.divmod(ids // envs, EPISODE_STEPS)
            eps_id = episode * envs + ids % envs
            steps = {"id": ids, "eps_id": eps_id, "t": t, "obs": obs[:-envs], "new_obs": obs[envs:]}
            if with_rewards:
                steps |= {"rewards": rng.random(rows, np.float32), "terminateds": t == EPISODE_STEPS - 1}
            writer.write(steps)


def write_pong(folder: Path, steps: int) -> None:
    """Real rollouts, repeated."""
    workloads.prepare(["Pong"])
    names = ("obs", "new_obs", "actions", "rewards", "terminateds")
    batches = itertools.cycle([{n: batch["default_policy"][n] for n in names} for batch in workloads.load("Pong")])
    with rlrecord.Writer(folder) as writer:
        start = 0
        while start < steps:
            batch = next(batches)
            writer.write(batch | {"id": start + np.arange(len(batch["obs"]))})
            start += len(batch["obs"])


def clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def worth(batches: list[np.ndarray]) -> float:
    """For independent draws, the variance of a batch's mean is that of one step over the batch's size."""
    return float(np.concatenate(batches).var() / np.var([ids.mean() for ids in batches[:-1]]))


def sample(folder: Path, batch_size: int, options: dict[str, Any]) -> Run:
    """The time to the first batch, and then that of a whole epoch."""
    data = rlrecord.open(folder)
    # The first read imports libraries, whose memory is no part of the budget.
    Scan.open(folder).chunks[0].numpy(["id"])
    # The steps in order, and where each window or trajectory ends among them. Both are in memory before the run.
    order, unit_ends = np.full(len(data), -1), np.full(len(data), -1)
    step_bounds, unit_bounds, times, in_memory = [0], [0], [], []

    def run() -> None:
        times.append(clocks())
        sampler = data.sampler(batch_size, **options)
        next(iter(sampler))
        times.append(clocks())
        for batch in sampler:
            ids = batch["id"][batch["mask"]] if "mask" in batch else batch["id"]
            order[step_bounds[-1] : step_bounds[-1] + len(ids)] = ids
            if (lengths := batch["mask"].sum(1) if "mask" in batch else batch.get("lengths")) is not None:
                unit_ends[unit_bounds[-1] : unit_bounds[-1] + len(lengths)] = step_bounds[-1] + np.cumsum(lengths)
                unit_bounds.append(unit_bounds[-1] + len(lengths))
            step_bounds.append(step_bounds[-1] + len(ids))
        times.append(clocks())
        in_memory.append(sampler.in_memory)

    _, memory = added_memory(run)
    if not np.array_equal(np.sort(order), np.arange(len(data))):
        raise RuntimeError("The epoch did not have each step once")
    rng = np.random.default_rng(0)
    if unit_bounds[-1]:
        units = np.split(order, unit_ends[: unit_bounds[-1] - 1])
        drawn = np.split(rng.permutation(len(units)), unit_bounds[1:-1])
        perfect = [np.concatenate([units[number] for number in numbers]) for numbers in drawn]
    else:
        perfect = np.split(rng.permutation(order), step_bounds[1:-1])
    worths = worth(np.split(order, step_bounds[1:-1])), worth(perfect)
    return Run(times[1] - times[0], times[2] - times[1], memory, in_memory[0], *worths)


def units_of(kind: str) -> dict[str, tuple[int, dict[str, Any]]]:
    size = KINDS[kind].batch_size
    windows = {f"windows of {WINDOW}": (size // WINDOW, {"window": WINDOW})}
    return {"steps": (size, {}), **windows, "trajectories": (size, {"unit": "trajectory"})}


def ratio(times: np.ndarray, limit: np.ndarray) -> str:
    return "{:.2f}x ({:.2f}x)".format(*times / limit)


def against_streaming(folder: Path, size: int, options: dict[str, Any]) -> list[str]:
    stream, exact = (in_new_process(sample, folder, size, options | {"shuffle": way}) for way in ("stream", "exact"))
    return [
        f"{stream.epoch[0]:.1f} s",
        ratio(exact.first_batch, stream.epoch),
        ratio(exact.epoch, stream.epoch),
        "memory" if exact.in_memory else "scratch",
        *(f"{run.memory / options['memory_budget']:.2f}" for run in (stream, exact)),
        *(f"{value:,.1f}" for value in (stream.worth, exact.worth, exact.perfect_worth)),
    ]


COMPARED = ["A stream's epoch", "Preparing", "An epoch", "Held in", "Stream's share of the budget", "Share"]
COMPARED += ["Stream's worth", "Worth", "Perfect worth"]
Written = Callable[..., Path]


def sizes(written: Written, budget: int) -> None:
    rows = (
        [
            kind,
            f"{times}x",
            unit,
            *against_streaming(written(write, kind, times * budget), size, options | {"memory_budget": budget}),
        ]
        for kind in KINDS
        for times in (1, 10)
        for unit, (size, options) in units_of(kind).items()
    )
    title = f"A budget of {budget // 2**20} MiB. Times are over a stream's epoch, with CPU time in brackets"
    print_table(title, ["Data", "Size", "Unit", *COMPARED], rows)


def layouts(written: Written, budget: int) -> None:
    def row(kind: str, envs: int, unit: str, times: int) -> list[Any]:
        size, options = units_of(kind)[unit]
        by_episode, time_major = (
            in_new_process(sample, written(write, kind, times * budget, *n), size, options | {"memory_budget": budget})
            for n in ((), (envs,))
        )
        total, limit = (run.first_batch + run.epoch for run in (time_major, by_episode))
        return [kind, f"{envs:,}", unit, f"{times}x", ratio(total, limit), f"{time_major.memory / budget:.2f}"]

    cases = [("frames", 200, "trajectories"), *(("vectors", 4096, unit) for unit in list(units_of("vectors"))[1:])]
    print_table(
        "Time-major steps: preparing and an epoch, over the same for steps that were written by episode",
        ["Data", "Envs", "Unit", "Size", "Time", "Share of the budget"],
        (row(*case, times) for case in cases for times in (1, 10)),
    )


def rates(folder: Path, batch_size: int, options: dict[str, Any]) -> tuple[np.ndarray, int]:
    """Bytes for each second on the clock and of CPU, in the first epoch with all that precedes it and in the second.

    Also the added memory.
    """
    data, times, sizes = rlrecord.open(folder), [], []
    # This imports libraries, which takes time and memory that are not the sampler's.
    list(data.filter(eps_id=0).sampler(batch_size, columns="id", n_step=2, gamma=1))

    def run() -> None:
        times.append(clocks())
        sampler = data.sampler(batch_size, **options)
        for _ in range(2):
            sizes.append([sum(column.nbytes for batch in sampler for column in batch.values())])
            times.append(clocks())

    _, memory = added_memory(run)
    return np.array(sizes) / np.diff(times, axis=0), memory


def transitions(written: Written, budget: int) -> None:
    def rows(kind: str, envs: int, times: int, shuffle: str) -> Iterator[list[str]]:
        folder, size = written(write, kind, times * budget, envs, True), UNSTACKED_KINDS[kind].batch_size
        # The smaller dataset is held decoded, which for frames takes a larger budget.
        limit = budget if times > 1 else 2**30
        options = {"memory_budget": limit, "shuffle": shuffle}
        plain, plain_memory = in_new_process(rates, folder, size, options)
        data = [kind if envs == 1 else f"{kind}, time-major from {envs} envs", shuffle if times > 1 else "in memory"]
        for name, made in TRANSITIONS.items():
            found, memory = in_new_process(rates, folder, size, options | made)
            plain_rates = "{:,.0f}, {:,.0f}".format(*plain[:, 0] / 1e6)
            yield [
                *data,
                plain_rates,
                name,
                *map(ratio, found, plain),
                f"{memory / limit:.2f} ({plain_memory / limit:.2f})",
            ]

    ways = [(1, "exact"), (3, "exact"), (3, "stream")]
    cases = [(kind, envs, *way) for kind in UNSTACKED_KINDS for envs in (1, 64) for way in ways]
    print_table(
        f"Bytes a second over the plain sampler's (by CPU time), in memory and at three times {budget // 2**20} MiB",
        ["Data", "Held", "Plain MB/s", "With", "First epoch", "Second epoch", "Share of the budget (plain)"],
        itertools.chain.from_iterable(itertools.starmap(rows, cases)),
    )


def torchrl(folder: Path, is_compressed: bool) -> Run:
    """As `sample`, through one of TorchRL's storages, which is filled from the same dataset."""
    import torch
    from tensordict import TensorDict
    from torchrl.data import CompressedListStorage, LazyMemmapStorage, ReplayBuffer, SamplerWithoutReplacement

    scan, batches, times = Scan.open(folder), [], []

    def run() -> None:
        times.append(clocks())
        storage = CompressedListStorage(scan.rows) if is_compressed else LazyMemmapStorage(scan.rows)
        buffer = ReplayBuffer(storage=storage, sampler=SamplerWithoutReplacement(), batch_size=PONG_BATCH)
        for chunk in scan.chunks:
            columns = {name: torch.tensor(rows) for name, rows in chunk.numpy(scan.step_names).items()}
            buffer.extend(TensorDict(columns, [chunk.rows]))
        times.append(clocks())
        for batch in buffer:
            batches.append((torch.stack(batch) if isinstance(batch, list) else batch)["id"].numpy().ravel().copy())
        times.append(clocks())

    _, memory = added_memory(run)
    return Run(times[1] - times[0], times[2] - times[1], memory, is_compressed, worth(batches), 0)


def pong_table(written: Written, steps: int, others: list[tuple[Any, ...]]) -> None:
    """Both ways of shuffling with the default budget, and then the other cases."""

    def row(name: str, work: Callable[..., Run], *arguments: Any) -> list[str]:
        run = in_new_process(work, written(write_pong, steps), *arguments)
        first, epoch = ("{:.1f} s ({:.1f} s)".format(*times) for times in (run.first_batch, run.epoch))
        held = "memory" if run.in_memory else "files"
        return [f"{steps:,}", name, first, epoch, f"{run.memory / 2**20:,.0f} MiB", held, f"{run.worth:.0f}"]

    cases = [*((way, sample, PONG_BATCH, {"shuffle": way}) for way in ("stream", "exact")), *others]
    print_table(
        f"Pong in batches of {PONG_BATCH}, with CPU time in brackets",
        ["Steps", "Sampler", "First batch", "An epoch", "Added peak memory", "Held in", "Worth"],
        itertools.starmap(row, cases),
    )


def pong(written: Written, budget: int) -> None:
    others = [
        (f"exact, in {budget // 2**20} MiB", sample, PONG_BATCH, {"memory_budget": budget}),
        ("TorchRL memory map", torchrl, False),
        ("TorchRL compressed", torchrl, True),
    ]
    pong_table(written, PEER_STEPS, others)


def million(written: Written, budget: int) -> None:
    pong_table(written, PONG_STEPS, [])


def main() -> None:
    tables = {table.__name__: table for table in (sizes, layouts, transitions, pong, million)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables)
    parser.add_argument("--budget-mib", type=int, default=192)
    parser.add_argument("--keep", help="A folder in which the datasets stay for the next run")
    arguments = parser.parse_args()
    with contextlib.nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory() as root:
        Path(root).mkdir(parents=True, exist_ok=True)

        def written(writer: Callable[..., None], *settings: Any) -> Path:
            folder = Path(root, "-".join(map(str, [writer.__name__, *settings])))
            if not folder.exists():
                # A run that is interrupted must not leave a part of a dataset for the next to measure.
                with tempfile.TemporaryDirectory(dir=root) as draft:
                    in_new_process(writer, Path(draft, "data"), *settings)
                    Path(draft, "data").rename(folder)
            return folder

        for name in [arguments.only] if arguments.only else tables:
            tables[name](written, arguments.budget_mib * 2**20)


if __name__ == "__main__":
    main()
