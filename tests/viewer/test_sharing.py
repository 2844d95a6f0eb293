"""`view --output` and a notebook's player: what they hold is what the dataset has, and they need no server."""

import json
import pickle
import re
import shutil

import gymnasium as gym
import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from PIL import Image, ImageSequence
from playwright.sync_api import expect

import rlrecord
from rlrecord.viewer.sharing import notebook
from tests.support.browser import browser, page  # noqa: F401
from tests.support.cli import run_cli
from tests.support.page import go_to_step, numbers, open_row, table_column, wait_for_step
from tests.support.viewing import episode_steps
from tests.viewer.test_page_player import MARKUP, assert_shows_step, write_episodes

# ruff: noqa: F811


def write_returns(path, returns, run=None, unfinished=()):
    """An episode of two steps for each return, whose eps_id is its place."""
    with rlrecord.Writer(path, run=run) as writer:
        for eps_id, total in enumerate(returns):
            end = None if eps_id in unfinished else "terminateds"
            writer.write(episode_steps(2, eps_id, end, rewards=[0.0, total], obs=[[0.5], [1.5]]))
    return path


def write_noise(path, length, episodes=1):
    """Frames of 48 KiB, which no compression shrinks."""
    frames = np.random.default_rng(0).integers(256, size=(length, 128, 128, 3), dtype=np.uint8)
    with rlrecord.Writer(path) as writer:
        for eps_id in range(episodes):
            writer.write(episode_steps(length, eps_id, obs=frames))
    return path


def shared_ids(file):
    answers = json.loads(re.search(r'id="embedded">(.*)</script>', file.read_text())[1])["answers"]
    return sorted(int(answer["eps_id"]) for url, answer in answers.items() if re.fullmatch(r"api/episode/\w+", url))


def refusal(*arguments):
    result = run_cli("view", *arguments, env={"COLUMNS": "1000"})
    assert result.exit_code == 1, result.output
    return result.stderr


@pytest.mark.parametrize(
    ("names", "ids", "said"),
    [
        ([], [3, 4, 10], "3 of 12 episodes (best, median, worst)"),
        (["worst"], [4], "1 of 12 episodes (worst)"),
        (["7", "best", "3"], [3, 7], "2 of 12 episodes (7, best, 3)"),
        (["all"], list(range(12)), ": 12 episodes"),
    ],
)
def test_a_page_has_the_chosen_episodes_and_says_so(tmp_path, names, ids, said):
    # The unfinished ones have the least and the greatest return, and count for neither.
    data = write_returns(tmp_path / "data", [-99, 99, 1, 9, 0, 2, 3, 5, 6, 7, 4, 8], unfinished=(0, 1))
    result = run_cli("view", data, "-o", tmp_path / "p.html", *(f"--episode={name}" for name in names))
    assert said in " ".join(result.stdout.split())
    assert shared_ids(tmp_path / "p.html") == ids


def test_a_page_of_episodes_without_rewards_has_the_first_few(tmp_path):
    with rlrecord.Writer(tmp_path / "data") as writer:
        writer.write({"eps_id": np.arange(12), "t": np.zeros(12, int), "obs": np.arange(12)})
    assert "3 of 12 episodes (the first" in run_cli("view", tmp_path / "data", "-o", tmp_path / "p.html").stdout
    assert shared_ids(tmp_path / "p.html") == [0, 1, 2]


def test_an_id_of_several_episodes_is_refused_with_keys_that_work(tmp_path):
    write_returns(tmp_path / "data", [1], run="a"), write_returns(tmp_path / "data", [2], run="b")
    message = refusal(tmp_path / "data", "-o", tmp_path / "p.html", "-e", "0")
    assert "2 episodes have the eps_id '0'" in message
    for key in re.findall(r"[0-9a-f]{16}", message):
        run_cli("view", tmp_path / "data", "-o", tmp_path / "p.html", "-e", key)
        assert f"api/episode/{key}" in (tmp_path / "p.html").read_text()
        assert shared_ids(tmp_path / "p.html") == [0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-o", "{out}/p.mp4"], "neither .html nor .gif"),
        (["-o", "{out}/p.html", "-e", "bets"], "--episode is 'bets'; expected best"),
        (["-o", "{out}/p.gif"], "nothing to animate"),
        (["-o", "{out}/p.gif", "-e", "all"], "shows one episode, but --episode names 2"),
        (["-o", "{out}/p.html", "--phase", "eval"], "no episode to show"),
        (["-o", "{out}/absent/p.html"], "Cannot write"),
        (["-e", "best"], "--episode chooses what --output writes"),
    ],
)
def test_what_cannot_be_written_is_named_and_leaves_nothing(tmp_path, arguments, cause):
    (out := tmp_path / "out").mkdir()
    data = write_returns(tmp_path / "data", [1, 2])
    assert cause in refusal(data, *(argument.format(out=out) for argument in arguments))
    assert list(out.iterdir()) == []


@pytest.mark.parametrize(("name", "remedy"), [("p.html", "Choose a shorter one"), ("p.gif", "a shorter episode")])
def test_a_file_above_the_cap_does_not_replace_the_earlier_one(tmp_path, name, remedy):
    data, file = write_noise(tmp_path / "data", 30), tmp_path / name
    file.write_text("earlier")
    message = refusal(data, "-o", file, "--max-mib", 1)
    assert "larger than 1.0 MiB" in message and remedy in message
    assert file.read_text() == "earlier"
    assert run_cli("view", data, "-o", file, "--max-mib", 3).exit_code == 0
    assert 2**20 < file.stat().st_size <= 3 * 2**20


def gif_frames(file):
    with Image.open(file) as gif:
        return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]


def test_a_gif_has_each_observation_and_the_last_one(tmp_path):
    random = np.random.default_rng(0)
    # Each frame has its own 256 colours.
    frames = np.stack([random.integers(256, size=(256, 3))[random.integers(256, size=(40, 60))] for _ in range(4)])
    frames = frames.astype(np.uint8)
    with rlrecord.Writer(tmp_path / "data") as writer:
        writer.write(episode_steps(3, obs=frames[:-1], new_obs=frames[1:]))
    assert "4 frames of obs" in run_cli("view", tmp_path / "data", "-o", tmp_path / "e.gif").stdout
    assert np.array_equal(gif_frames(tmp_path / "e.gif"), frames.repeat(4, axis=1).repeat(4, axis=2))


def test_a_gif_is_of_the_best_rendered_episode_and_has_the_envs_own_frames(tmp_path):
    env = rlrecord.record_env(gym.make("CartPole-v1", render_mode="rgb_array"), tmp_path / "data", render_one_in=2)
    films = []
    for wiggles in (0, 12, 4):  # The longest is not rendered.
        env.reset(seed=0)
        frames, has_ended = [env.render()], False
        while not has_ended:
            has_ended = env.step(len(frames) % 2 if len(frames) <= wiggles else 0)[2]
            frames.append(env.render())
        films.append(frames)
    env.close()
    assert len(films[0]) < len(films[2]) < len(films[1])
    assert "(best-rendered)" in run_cli("view", tmp_path / "data", "-o", tmp_path / "e.gif").stdout
    assert np.array_equal(gif_frames(tmp_path / "e.gif"), films[2])
    assert "nothing to animate" in refusal(tmp_path / "data", "-o", tmp_path / "e.gif", "-e", "best")


def test_a_notebook_says_what_its_player_lacks(tmp_path, monkeypatch):
    episode = rlrecord.open(write_noise(tmp_path / "data", 30)).episode(0)
    monkeypatch.setattr(notebook, "MAX_BYTES", 2**20)
    shown = DisplayFormatter().format(episode)[0]["text/html"]
    assert shown.count("data:image/png") == int(re.search(r"Only its first (\d+) frames fit", shown)[1]) > 5
    assert len(shown) < 1.02 * 2**20
    assert DisplayFormatter().format(pickle.loads(pickle.dumps(episode)))[0] == {"text/plain": repr(episode)}
    shutil.rmtree(tmp_path / "data")
    assert "It cannot be played" in episode._repr_html_() and "iframe" not in episode._repr_html_()


@pytest.mark.slow
def test_a_shared_page_shows_the_datasets_values_without_it(page, tmp_path):
    episodes = write_episodes(tmp_path / "data")
    with rlrecord.Writer(tmp_path / "data") as writer:
        writer.write(episode_steps(1, 3, new_infos=[{"note": "</script><!--<script>alert(3)</script>"}]))
    run_cli("view", tmp_path / "data", "-o", tmp_path / "p.html")
    shutil.rmtree(tmp_path / "data")
    page.goto((tmp_path / "p.html").as_uri())
    expect(page.locator(".row.episode")).to_have_count(4)
    assert "</script><!--<script>alert(3)</script>" in table_column(page, "final_info.note")
    open_row(page, table_column(page, "eps_id").index("1"))
    go_to_step(page, 6)
    assert_shows_step(page, episodes[1], 6)
    assert MARKUP in page.locator(".heading").text_content()
    page.reload()
    wait_for_step(page, 6)
    assert {url.partition(":")[0] for url in page.urls} <= {"file", "data"}


@pytest.mark.slow
def test_a_page_of_some_episodes_says_so_and_offers_only_true_ranks(page, tmp_path):
    data = write_returns(tmp_path / "data", np.arange(15.0))
    run_cli("view", data, "-o", tmp_path / "p.html", "-e", "median", "-e", "worst", "-e", "1", "-e", "2")
    page.goto((tmp_path / "p.html").as_uri())
    expect(page.locator(".count")).to_have_text("4 of 15 episodes")
    assert page.locator(".shortcuts a").all_text_contents() == ["Median7", "Worst0"]
    page.get_by_label("Filter by return").fill("> 0")
    assert numbers(page.locator(".shortcuts")) == []


@pytest.mark.slow
def test_a_trajectory_plays_in_a_notebooks_cell(page, tmp_path):
    episodes = write_episodes(tmp_path)
    trajectory = rlrecord.open(tmp_path).filter(min_return=5).episode(1, "rewards")
    page.set_content(DisplayFormatter().format(trajectory)[0]["text/html"])
    assert page.locator("pre").text_content() == repr(trajectory)
    player = page.frame_locator("iframe")
    wait_for_step(player, 0)
    go_to_step(player, 9)
    assert_shows_step(player, episodes[2], 9)
