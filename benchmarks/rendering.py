"""What a rendered frame of CartPole costs: CPU time to draw, store and read it, and its bytes on disk."""

import tempfile
import time
from pathlib import Path

import gymnasium as gym

import rlrecord

EPISODES = 20


def play(env: gym.Env, *, renders: bool = False) -> float:
    """The CPU seconds of seeded random episodes, with closing the env."""
    env.action_space.seed(0)
    start = time.process_time()
    for seed in range(EPISODES):
        env.reset(seed=seed)
        is_over = False
        while not is_over:
            is_over = any(env.step(env.action_space.sample())[2:4])
            if renders:
                env.render()
    env.close()
    return time.process_time() - start


def record(folder: Path, **options: int | None) -> tuple[float, int]:
    """The CPU seconds and the bytes of a recording."""
    seconds = play(rlrecord.record_env(gym.make("CartPole-v1", render_mode="rgb_array"), folder, **options))
    return seconds, sum(file.stat().st_size for file in folder.rglob("*.parquet"))


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        record(Path(root, "warm"), render_one_in=EPISODES)
        plain_seconds, plain_bytes = record(Path(root, "plain"))
        drawing = play(gym.make("CartPole-v1", render_mode="rgb_array"), renders=True)
        print(f"render() alone: {1000 * drawing / len(rlrecord.open(Path(root, 'plain'))):.1f} ms")
        for size in (None, 300, 150):
            seconds, stored = record(folder := Path(root, str(size)), render_one_in=1, render_size=size)
            start = time.process_time()
            shapes = [frame.shape for each in rlrecord.open(folder).episodes("t") for frame in each.rendered_frames()]
            reading, frames = time.process_time() - start, len(shapes)
            print(
                f"{shapes[0]}: {1000 * (seconds - plain_seconds) / frames:.1f} ms with render(), "
                f"{(stored - plain_bytes) / frames:,.0f} bytes, {1000 * reading / frames:.1f} ms to read"
            )


if __name__ == "__main__":
    main()
