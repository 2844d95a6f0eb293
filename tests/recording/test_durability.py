"""What `record_env` keeps when its process ends, forks or cannot write."""

import errno
import os
import signal
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest

import rlrecord
from rlrecord import BatchError, WriteError, record_env
from rlrecord.recording.envs import recorder
from rlrecord.storage.journal.appending import Journal
from tests.recording.envs import Thrifty, play

PROLOGUE = """
import os, sys, time, gymnasium as gym, rlrecord
from rlrecord.recording.envs import recorder
def steps(env, count):
    env.reset()
    for _ in range(count):
        env.step(env.action_space.sample())
    return env
def recorded(name):
    return rlrecord.record_env(gym.make("Pendulum-v1", max_episode_steps=10**6), f"{sys.argv[1]}/{name}")
"""


def run(program, folder):
    return subprocess.run([sys.executable, "-c", PROLOGUE + program, folder], capture_output=True, text=True)


def test_a_kill_loses_no_more_than_the_limits_of_steps_and_seconds(tmp_path):
    program = """
idle = steps(recorded("idle"), 7)
if timer := idle._recorder._timer:
    timer.join()
recorder.MAX_AGE_S = 1000
busy = steps(recorded("busy"), 2999)
os.kill(os.getpid(), 9)
"""
    result = run(program, tmp_path)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert rlrecord.open(tmp_path / "idle").to_numpy()["t"].tolist() == list(range(7))
    assert rlrecord.open(tmp_path / "busy").to_numpy()["t"].tolist() == list(range(2000))


def test_an_exit_without_close_loses_nothing_in_any_process_and_imports_little(tmp_path):
    program = """
import multiprocessing, threading
recorder.MAX_AGE_S = 1000
steps(recorded("dropped"), 3)
forked = steps(recorded("forked"), 4)
child = multiprocessing.get_context("fork").Process(target=steps, args=(forked, 5))
child.start()
child.join()
workers = steps(gym.vector.AsyncVectorEnv([lambda: recorded("workers")] * 2, context="fork"), 6)
print(sorted({"ray", "torch", "pettingzoo"} & set(sys.modules)))

from pettingzoo.classic import tictactoe_v3
game = rlrecord.record_env(tictactoe_v3.env(), f"{sys.argv[1]}/game")
game.reset()
game.step(0)

def late(env):
    steps(env, 1)
    has_begun.set()
    threading.main_thread().join()
    env.step([0])
has_begun = threading.Event()
threading.Thread(target=late, args=[recorded("late")]).start()
has_begun.wait()
"""
    result = run(program, tmp_path)
    assert result.returncode == 0 and result.stdout.startswith("[]\n") and "rlrecord" not in result.stderr, (
        result.stderr
    )
    lengths = {"dropped": [3], "forked": [4, 5], "workers": [6, 6], "game": [1], "late": [2]}
    assert {name: sorted(rlrecord.open(tmp_path / name).summary().length) for name in lengths} == lengths
    assert not list(tmp_path.rglob("*.journal"))

    play(record_env(gym.make("Pendulum-v1"), tmp_path / "workers"), 1).close()
    data = rlrecord.open(tmp_path / "workers")
    assert data.runs.steps.tolist() == [12, 1] and data.summary().eps_id.is_unique


@pytest.fixture
def disk(monkeypatch):
    """While this event is set, no journal takes a record."""
    append, is_full = Journal.append, threading.Event()

    def append_unless_full(self, record):
        if is_full.is_set():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        append(self, record)

    monkeypatch.setattr(Journal, "append", append_unless_full)
    return is_full


def test_a_failed_write_is_raised_before_the_env_steps_and_loses_nothing(disk, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_STEPS", 3)
    env = play(record_env(gym.make("Pendulum-v1"), tmp_path), 6)
    disk.set()
    for call in (lambda: env.step([0]), env.reset, env.flush):
        with pytest.raises(WriteError, match="No space"):
            call()
    disk.clear()
    env.step([0])
    disk.set()
    with pytest.raises(WriteError, match="No space"):
        env.close()
    disk.clear()
    env.close()
    (steps,) = rlrecord.open(tmp_path).episodes()
    assert steps["t"].tolist() == list(range(7)) and np.array_equal(steps["obs"][1:], steps["new_obs"][:-1])


def test_a_failure_in_the_background_is_raised_by_the_next_step(disk, tmp_path, monkeypatch):
    env = play(record_env(gym.make("Pendulum-v1"), tmp_path), 1)
    env.flush()
    env.step([0])
    disk.set()
    timer = env._recorder._timer
    timer.cancel()
    timer.function()
    disk.clear()
    with pytest.raises(WriteError, match="No space"):
        env.step([0])
    env.close()
    assert len(rlrecord.open(tmp_path)) == 2


def test_steps_that_cannot_be_stored_are_counted_in_the_error(tmp_path):
    env = play(record_env(gym.make("Pendulum-v1"), tmp_path, strict=True), 2)
    env.attach(thing=object())
    env.step([0])
    with pytest.raises(BatchError, match=r"thing holds an object.* 1 step"):
        env.close()
    assert len(rlrecord.open(tmp_path)) == 2 and not list(tmp_path.rglob("*.journal"))


def test_ctrl_c_during_a_write_neither_loses_nor_doubles_a_step(tmp_path, monkeypatch, ctrl_c):
    env = play(record_env(gym.make("Pendulum-v1"), tmp_path), 1)
    env.flush()
    env.step([0])
    append = Journal.append

    def append_and_interrupt(self, record):
        monkeypatch.undo()
        append(self, record)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Journal, "append", append_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        env.flush()
    env.close()
    assert rlrecord.open(tmp_path).to_numpy()["t"].tolist() == [0, 1]


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("place", ["obs", "infos"])
def test_large_values_are_written_by_their_bytes(place, is_vector, tmp_path, monkeypatch):
    class Camera(Thrifty):
        observation_space = gym.spaces.Box(0, 255, (2**16 if place == "obs" else 1,), np.uint8)

        def reset(self, *, seed=None, options=None):
            info = {"depth": np.zeros(2**16, np.uint8)} if place == "infos" else {}
            return np.zeros(self.observation_space.shape, np.uint8), info

        def step(self, action):
            obs, info = self.reset()
            return obs, 0.0, False, False, info

    monkeypatch.setattr(recorder, "MAX_BYTES", 4 * 2**16)
    env = record_env(gym.vector.SyncVectorEnv([Camera]) if is_vector else Camera(), tmp_path)
    env.reset()
    for _ in range(9):
        env.step(env.action_space.sample())
    assert len(rlrecord.open(tmp_path)) >= 5
    env.close()


@pytest.mark.slow
def test_a_pool_that_ends_its_exiting_workers_loses_nothing(tmp_path):
    script = """
import multiprocessing, sys, gymnasium, rlrecord
def work(path):
    env = rlrecord.record_env(gymnasium.make("Pendulum-v1"), path)
    env.reset(seed=0)
    for _ in range(200):
        env.step([0.0])
for _ in range(6):  # The signal comes at another moment each time.
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(work, [sys.argv[1]] * 4)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)
    assert len(rlrecord.open(tmp_path)) == 6 * 4 * 200


@pytest.mark.slow
@pytest.mark.parametrize("obstacle", ["another thread gets the signal", "the exit is swallowed"])
def test_a_worker_ends_on_sigterm_whatever_happens(tmp_path, obstacle):
    script = """
import contextlib, multiprocessing, signal, sys, threading, time, gymnasium, rlrecord
from rlrecord.recording.envs import sigterm
def work(path, obstacle):
    env = rlrecord.record_env(gymnasium.make("Pendulum-v1"), path)
    env.reset(seed=0)
    env.step([0.0])
    threading.Timer(0.2, signal.raise_signal, [signal.SIGTERM]).start()
    if "swallowed" in obstacle:
        sigterm.GRACE_S = 2
        with contextlib.suppress(SystemExit):
            threading.Event().wait()
    threading.Event().wait()
worker = multiprocessing.get_context("fork").Process(target=work, args=sys.argv[1:], daemon=True)
worker.start()
worker.join(20)
worker.kill()
print(worker.exitcode)
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path, obstacle], capture_output=True, text=True)
    assert result.stdout == "143\n", result.stderr
    assert len(rlrecord.open(tmp_path)) == 1
