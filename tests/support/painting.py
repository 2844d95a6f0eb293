"""Envs that render, and that log each frame, which is the truth that stored frames are judged against."""

from pathlib import Path
from typing import ClassVar

import numpy as np

from tests.support.logging_envs import ComeAndGo, Crowd, Turns, Walk, key_of


class _Painting:
    """Paints noise into one buffer, which widens at step 4. Options: `render_mode`, and what `render` is to `give`."""

    metadata: ClassVar = {"render_modes": ["rgb_array", "human"]}

    def __init__(self, config=None):
        super().__init__(config)
        self.render_mode = self.config.get("render_mode", "rgb_array")
        self.canvas = np.zeros((6, 10, 3), np.uint8)

    def render(self):
        if "give" in self.config:
            return self.config["give"]
        token = key_of(self.observe())[0]
        self.canvas[:] = np.random.default_rng([token, self.env_t]).integers(256, size=self.canvas.shape)
        frame = self.canvas[:, : 8 if self.env_t < 4 else 10]
        if "log" in self.config:
            Path(self.config["log"]).mkdir(exist_ok=True)
            np.save(Path(self.config["log"], f"{token}-{self.env_t}.npy"), frame)
        return frame


class PaintedWalk(_Painting, Walk):
    pass


class PaintedCrowd(_Painting, Crowd):
    pass


class PaintedTurns(_Painting, Turns):
    pass


class PaintedComeAndGo(_Painting, ComeAndGo):
    pass


def assert_frames_are_logged(frames, log, token, env_steps):
    assert len(frames) == len(env_steps)
    for frame, env_t in zip(frames, env_steps, strict=True):
        np.testing.assert_array_equal(frame, np.load(Path(log, f"{token}-{env_t}.npy")), strict=True)


def assert_true_to_frames(data, log):
    """Each rendered trajectory has the frame of each observation, and that of its end. Returns the summary."""
    summary = data.summary()
    assert summary["rendered"].any()
    for trajectory, is_rendered in zip(data.episodes(), summary["rendered"], strict=True):
        tokens, env_steps, *_ = zip(*map(key_of, trajectory["obs"]), strict=True)
        if trajectory.terminated or trajectory.truncated:
            is_joint = "new_infos" in trajectory.columns and "__common__" in trajectory["new_infos"][-1]
            env_steps += (trajectory["new_infos"][-1]["__common__"]["clock"] if is_joint else env_steps[-1] + 1,)
        assert_frames_are_logged(trajectory.rendered_frames(), log, tokens[0], env_steps if is_rendered else ())
    return summary
