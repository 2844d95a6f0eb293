"""Taking an env's frames."""

import random

import gymnasium as gym
import numpy as np
import pytest

from rlrecord.errors import ConfigError
from rlrecord.format.renders import pixels_of, png_of
from rlrecord.recording.rendering import Camera, VectorCamera

NOISE = np.random.default_rng(0).integers(256, size=(6, 9, 4))


class Showing(gym.Env):
    render_mode = "rgb_array"
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, shown=NOISE):
        self.shown = shown

    def render(self):
        return self.shown(self) if callable(self.shown) else self.shown


def pixels(stored):
    return pixels_of(png_of(stored))


@pytest.mark.parametrize("shown", [NOISE, NOISE[:, :, :3], NOISE[::-1, ::2, :3].astype(np.uint8), NOISE[:, :, 0]])
def test_frames_are_lossless(shown):
    np.testing.assert_array_equal(pixels(Camera(Showing(shown), None).frame()), shown.astype(np.uint8), strict=True)


@pytest.mark.parametrize(("size", "shape"), [(3, (2, 3)), (1, (1, 1)), (9, (6, 9)), (100, (6, 9))])
def test_frames_are_scaled_down_to_the_mean_of_their_pixels_and_never_up(size, shape):
    found = pixels(Camera(Showing(NOISE[:, :, :3]), size).frame())
    means = NOISE[:, :, :3].reshape(shape[0], -1, shape[1], 9 // shape[1], 3).mean(axis=(1, 3))
    np.testing.assert_allclose(found, means, atol=1)


@pytest.mark.parametrize(
    ("shown", "message"),
    [
        (None, "gave None"),
        ("+--+", "gave '\\+--\\+'"),
        ([NOISE], "gave \\[array"),
        (NOISE / 255, "gave float64\\[6, 9, 4\\]"),
        (NOISE + 200, "from 0 to 255"),
        (NOISE.transpose(2, 0, 1), "gave int64\\[4, 6, 9\\]"),
        (lambda _: __import__("no_pygame"), "raised ModuleNotFoundError: No module named 'no_pygame'"),
    ],
)
def test_what_is_no_image_is_refused(shown, message):
    with pytest.raises(ConfigError, match=f"render\\(\\) of Showing .*{message}"):
        Camera(Showing(shown), None).frame()


@pytest.mark.parametrize(("name", "mode"), [("CartPole-v1", None), ("CartPole-v1", "human"), ("FrozenLake-v1", "ansi")])
def test_other_modes_are_refused_before_any_reset(name, mode):
    with pytest.raises(ConfigError, match=f"is {mode!r}. Make the env with render_mode='rgb_array'"):
        Camera(gym.make(name, render_mode=mode), None)


def test_the_frames_that_an_env_collects_for_its_user_stay_there(monkeypatch):
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    env = gym.make("CartPole-v1", render_mode="rgb_array_list")
    camera = Camera(env, None)
    env.reset(seed=0)
    frames = [camera.frame()]
    env.step(1)
    frames.append(camera.frame())
    np.testing.assert_array_equal(list(map(pixels, frames)), env.render())


def test_random_streams_go_on_as_if_nothing_had_been_rendered():
    def draw(env):
        return env.np_random.random(), env.legacy.rand(), env.builtin.random(), np.random.rand(), random.random()

    def draws(renders):
        env = Showing(lambda env: (draw(env), NOISE)[1])
        env.reset(seed=1)
        env.legacy, env.builtin = np.random.RandomState(2), random.Random(3)
        np.random.seed(4)
        random.seed(5)
        for _ in range(renders):
            Camera(gym.Wrapper(env), None).frame()
        return draw(env)

    assert draws(renders=2) == draws(renders=0)


def test_only_the_wanted_sub_envs_render():
    env = gym.vector.SyncVectorEnv([lambda: Showing(None), Showing])
    (frame,) = VectorCamera(env, None).frames([1])
    np.testing.assert_array_equal(pixels(frame), NOISE)
