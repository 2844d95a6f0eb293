"""`write()` of CUDA tensors against copying each column with `.cpu()` first. It needs a GPU, and no Ray.

python -m benchmarks.gpu
"""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

import rlrecord
from benchmarks.measure import print_table

UPDATES = 30
REPEATS = 3
#: The shape of the observations, and their dtype.
BATCHES = {
    "1,024 vectors": ((1024, 17), torch.float32),
    "65,536 vectors": ((65536, 17), torch.float32),
    "512 frames": ((512, 84, 84, 4), torch.uint8),
}
Record = Callable[[rlrecord.Writer, dict[str, Any]], None]
STAGED = "tensors as they are"
WAYS: dict[str, Record] = {
    "not recording": lambda writer, batch: None,
    "`.cpu()` for each column": lambda writer, batch: writer.write({key: value.cpu() for key, value in batch.items()}),
    STAGED: lambda writer, batch: writer.write(batch),
}


def make_batch(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> dict[str, Any]:
    scalars = ("rewards", "action_logp", "vf_preds", "advantages", "value_targets")
    return {
        "obs": (torch.rand(shape, device=device) * 4).to(dtype),
        "actions": torch.randn(shape[0], 6, device=device),
        "terminateds": torch.rand(shape[0], device=device) < 0.01,
        **{name: torch.randn(shape[0], device=device) for name in scalars},
    }


def train(batch: dict[str, Any], way: str, weights: Any) -> tuple[float, float]:
    """For each update, the seconds spent recording and those in all, up to the last batch being safe."""
    record = WAYS[way]
    with tempfile.TemporaryDirectory() as folder, rlrecord.Writer(folder) as writer:
        record(writer, batch)
        writer.flush()
        weights[0, 0].item()  # Waits for the device.
        blocked, start = 0.0, time.perf_counter()
        for _ in range(UPDATES):
            result = weights
            for _ in range(8):
                result = torch.tanh(result @ weights)
            before = time.perf_counter()
            record(writer, batch)
            blocked += time.perf_counter() - before
        writer.flush(seal=False)
        result[0, 0].item()
        in_all = time.perf_counter() - start
        staged = writer._staging.staged if writer._staging else 0
    if way == STAGED and staged != UPDATES + 1:
        raise SystemExit(f"{staged} of {UPDATES + 1} batches took the fast path, so the times would not be its own.")
    return blocked / UPDATES, in_all / UPDATES


def measure(device: str, width: int) -> list[list[str]]:
    weights, rows = torch.randn(width, width, device=device), []
    for name, form in BATCHES.items():
        batch = make_batch(*form, device)
        for way in WAYS:
            runs = [train(batch, way, weights) for _ in range(REPEATS)]
            rows.append([name, way, *(f"{1000 * min(times):.2f} ms" for times in zip(*runs, strict=True))])
    return rows


def main() -> None:
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        return
    title = f"For each update of a stand-in learner, on {torch.cuda.get_device_name()}"
    print_table(title, ["Batch", "Recording", "Blocked", "In all"], measure("cuda", 4096))


if __name__ == "__main__":
    main()
