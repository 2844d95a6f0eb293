"""How fast `rlrecord view` shows a large run and a long episode of Atari, and in how much memory. Linux only.

Both go through the real command and a real browser. The run is CartPole, stepped by a vector env and written in
fragments by several writers, as env runners write. Making the two datasets takes a few minutes, so they are kept in
build/workloads.
"""

import compileall
import contextlib
import http.client
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import gymnasium as gym
import numpy as np

import rlrecord
from benchmarks.measure import in_new_process, print_table, seconds
from benchmarks.workloads import CACHE
from tests.support.browser import chromium, watched_page

STEPS, EPISODES, WRITERS, ENVS, FRAGMENT = 10**7, 10**5, 4, 25, 40
ATARI_STEPS, ATARI_BATCH, PLAYED_SECONDS = 20_000, 200, 10
ITERATION_STEPS, FOLLOWED_ITERATIONS, OPENED_EPISODES = 20_000, 4, 10
#: By default Playwright looks in each animation frame, which keeps the browser drawing while the server works.
POLLING_MS = 20


def cartpole_batches(seed: int) -> Iterator[dict[str, Any]]:
    """A fragment of each env in each batch. The time limit makes episodes of about `STEPS / EPISODES` steps."""
    envs = gym.make_vec("CartPole-v1", ENVS, "vector_entry_point", max_episode_steps=STEPS // EPISODES)
    random, (obs, _) = np.random.default_rng(seed), envs.reset(seed=seed)
    eps_id, t, has_ended = random.integers(2**62, size=ENVS), np.zeros(ENVS, int), np.zeros(ENVS, bool)
    while True:
        steps = []
        for _ in range(FRAGMENT):
            lean = 20 * (obs[:, 2] + obs[:, 3] / 2)
            logits = np.stack([-lean, lean], axis=1)
            actions = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
            new_obs, rewards, terminateds, truncateds, _ = envs.step(actions)
            step = {"eps_id": eps_id, "t": t, "obs": obs, "new_obs": new_obs, "actions": actions, "rewards": rewards}
            step |= {"terminateds": terminateds, "truncateds": truncateds, "action_dist_inputs": logits}
            steps.append(step | {"vf_preds": 50 - np.abs(lean), "is_step": ~has_ended})  # The others reset their env.
            obs, t, has_ended = new_obs, np.where(has_ended, 0, t + 1), terminateds | truncateds
            eps_id = np.where(has_ended, random.integers(2**62, size=ENVS), eps_id)
        columns = {name: np.stack([step[name] for step in steps], axis=1) for name in steps[0]}
        is_step = columns.pop("is_step")
        batch = {name: column[is_step] for name, column in columns.items()}
        for name, seen in (("infos", batch["obs"]), ("new_infos", batch["new_obs"])):
            batch[name] = [{"position": round(x, 3), "is_centred": abs(x) < 0.2} for x in seen[:, 0].tolist()]
        yield batch


def write_cartpole(path: Path, steps: int = STEPS, seed: int = 0) -> None:
    env = gym.make("CartPole-v1")
    with contextlib.ExitStack() as stack:
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        writers = [stack.enter_context(rlrecord.Writer(path, run="ppo", **spaces)) for _ in range(WRITERS)]
        for writer in writers:
            policy = {"action_distribution": "TorchCategorical"}
            writer.describe(
                run={"source": "env_runner", "config": {"gamma": 0.99}}, policies={"default_policy": policy}
            )
        sources, written = [cartpole_batches(seed * WRITERS + number) for number in range(WRITERS)], 0
        while written < steps:
            for writer, batches in zip(writers, sources, strict=True):
                writer.write(batch := next(batches), agent_id="agent0", iteration=1 + written // ITERATION_STEPS)
                written += len(batch["t"])


def write_atari(path: Path) -> None:
    """Pong's 84x84x4 stacks. A random player loses within 1,000 steps, so its games are joined into one episode."""
    import ale_py

    gym.register_envs(ale_py)
    env = gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1)), 4)
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    with rlrecord.Writer(path, observation_space=env.observation_space, action_space=env.action_space) as writer:
        for t in np.arange(ATARI_STEPS).reshape(-1, ATARI_BATCH):
            steps = []
            for _ in t:
                new_obs, reward, is_over, _, info = env.step(action := env.action_space.sample())
                new_obs = env.reset()[0] if is_over else new_obs
                steps.append({"obs": obs, "new_obs": new_obs, "actions": action, "rewards": reward, "new_infos": info})
                obs = new_obs
            batch = {name: np.array([step[name] for step in steps]) for name in steps[0]}
            writer.write(batch | {"eps_id": 0 * t, "t": t, "terminateds": t == ATARI_STEPS - 1}, iteration=1)


def prepared(name: str, write: Callable[[Path], None]) -> Path:
    if not (path := CACHE / name).exists():
        shutil.rmtree(draft := CACHE / f"{name}.draft", ignore_errors=True)
        in_new_process(write, draft)
        draft.rename(path)
    return path


class Server(NamedTuple):
    """A running `rlrecord view`, and when it was started."""

    address: str
    pid: int
    started: float

    def get(self, url: str) -> bytes:
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.address).netloc)) as connection:
            connection.request("GET", f"/{url}")
            response = connection.getresponse()
            body = response.read()
        assert response.status == 200, body
        return body

    @property
    def peak(self) -> str:
        kibibytes = int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0])
        return f"{kibibytes * 1024 / 1e6:.0f} MB"


@contextlib.contextmanager
def viewing(path: Path) -> Iterator[Server]:
    command, started = [sys.executable, "-m", "rlrecord", "view", path, "--no-browser", "--port=0"], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process.stdout.readline().strip(), process.pid, started)
        finally:
            process.terminate()


@contextlib.contextmanager
def linked_copy(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        yield shutil.copytree(path, Path(folder, "run"), copy_function=os.link)


def show_episode(page: Any, server: Server, key: str, step: int = 0) -> None:
    page.goto(f"{server.address}#episode={key}&step={step}")
    page.wait_for_function("step => document.querySelector('.transport .step')?.textContent === step", arg=f"{step:,}")


def shown_step(page: Any) -> int:
    return int(re.findall(r"\d+", page.text_content(".transport .step").replace(",", ""))[0])


def large_run(page: Any, original: Path) -> Iterator[tuple[str, str, str]]:
    """Rows of the table. The run goes on in a copy of links."""
    with linked_copy(original) as path, viewing(path) as server:
        page.goto(server.address)
        page.wait_for_function("() => document.querySelector('.row.episode')", polling=POLLING_MS)
        usable = time.perf_counter() - server.started
        keys = json.loads(server.get("api/overview"))["table"]["episode"]
        size = f"{len(rlrecord.open(path)):,} steps in {len(keys):,} episodes"
        yield f"From the command to a usable overview of {size}", f"{usable:.2f} s", "3 s"
        times = []
        for number, key in enumerate(keys[:: len(keys) // OPENED_EPISODES]):
            times.append(seconds(partial(show_episode, page, server, key, number)))
        yield "Opening an episode, median and worst", f"{statistics.median(times):.2f}, {max(times):.2f} s", "0.5 s"
        page.goto("about:blank")
        yield "A poll that finds nothing new", f"{poll(server):.2f} s", ""
        times = []
        for seed in range(1, 1 + FOLLOWED_ITERATIONS):
            write_cartpole(path, ITERATION_STEPS, seed)
            times.append(poll(server))
            earlier, keys = keys, json.loads(server.get("api/overview"))["table"]["episode"]
            assert set(keys) > set(earlier)
        yield f"A poll that finds {ITERATION_STEPS:,} new steps", f"{statistics.median(times):.2f} s", ""
        yield "The server's peak memory", server.peak, "500 MB"


def poll(server: Server) -> float:
    """The seconds of a poll that comes after the server's rest."""
    time.sleep(3)
    return seconds(partial(server.get, "api/version"))


def long_episode(page: Any, path: Path) -> Iterator[tuple[str, str, str]]:
    with viewing(path) as server:
        (key,) = json.loads(server.get("api/overview"))["table"]["episode"]
        opening = seconds(partial(show_episode, page, server, key))
        yield f"Opening {ATARI_STEPS:,} steps of Pong", f"{opening:.2f} s", "0.5 s"
        jump = seconds(partial(show_episode, page, server, key, ATARI_STEPS // 3))
        yield "Jumping into it", f"{jump:.2f} s", ""
        page.click("button.play")
        first, started = shown_step(page), time.perf_counter()
        page.wait_for_timeout(PLAYED_SECONDS * 1000)
        rate = (shown_step(page) - first) / (time.perf_counter() - started)
        yield "Playing it at a speed of 30", f"{rate:.1f} frames/s", "30"
        yield "Frames that the page has fetched by then", f"{sum(url.endswith('.png') for url in page.urls):,}", ""
        page.goto("about:blank")
        urls = [f"api/episode/{key}/0/image/0/{step}.png" for step in range(0, ATARI_STEPS, 10)]
        serving = seconds(lambda: list(map(server.get, urls)))
        yield "Serving each tenth frame, to the end", f"{len(urls) / serving:.0f} frames/s", ""
        yield "The server's peak memory", server.peak, "500 MB"


def main() -> None:
    run, atari = prepared("viewed-cartpole", write_cartpole), prepared("viewed-pong", write_atari)
    compileall.compile_dir(Path(rlrecord.__file__).parent, quiet=1)  # As pip does when it installs the package.
    with chromium() as browser:
        for title, measure, path in (("A large run", large_run, run), ("A long episode", long_episode, atari)):
            with watched_page(browser) as page:
                print_table(title, ["", "Measured", "Target"], measure(page, path))


if __name__ == "__main__":
    main()
