"""An episode in a real browser: what is shown at a step is what the dataset has."""

import json
import re

import numpy as np
import pytest
from gymnasium import spaces
from playwright.sync_api import expect

import rlrecord
from tests.support.browser import browser, page, watched_page  # noqa: F401
from tests.support.page import (
    assert_shows_frame,
    go_to_step,
    infos,
    numbers,
    open_row,
    screen_pixels,
    table_column,
    track,
    viewing,
    wait_for_step,
)

# ruff: noqa: F811

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
GAMMA = 0.5


def write_episodes(path):
    """Three episodes with returns that rise, which end in the three ways. Returns the columns of each."""
    random, episodes = np.random.default_rng(0), []
    with rlrecord.Writer(path, run=MARKUP, action_space=spaces.Discrete(3)) as writer:
        writer.describe(run={"config": {"gamma": GAMMA}})
        for eps_id, length in enumerate((5, 8, 12)):
            t, actions = np.arange(length), random.integers(3, size=length)
            logits = np.log(random.dirichlet(np.ones(3), length))
            camera = random.integers(256, size=(length, 12, 16, 3), dtype=np.uint8)
            columns = {
                "obs": {"camera": camera, "speed": random.normal(size=(length, 2))},
                "actions": actions,
                "action_dist_inputs": logits,
                "action_logp": logits[t, actions],
                "vf_preds": random.normal(size=length),
                "rewards": eps_id + t / 4,
                "terminateds": (t == length - 1) & (eps_id == 0),
                "truncateds": (t == length - 1) & (eps_id == 1),
                "eps_id": np.full(length, eps_id),
                "t": t,
                "new_infos": [
                    {"__proto__": 2**60 + step, MARKUP: MARKUP, "turn": "a\u202eb"} for step in range(length)
                ],
            }
            writer.write(columns, iteration=eps_id, policy_id="<b>policy</b>")
            episodes.append(columns)
    return episodes


def assert_shows_step(player, columns, step):
    rewards = columns["rewards"]
    realised = sum(reward * GAMMA**delay for delay, reward in enumerate(rewards[step:]))
    assert_shows_frame(player.locator(".frame"), columns["obs"]["camera"][step])
    assert numbers(player.locator(".components")) == columns["obs"]["speed"][step].tolist()
    assert numbers(track(player, "Reward")) == [rewards[step]]
    assert numbers(track(player, "Running sum")) == [rewards[: step + 1].sum()]
    assert numbers(track(player, "Value")) == pytest.approx([columns["vf_preds"][step], realised])
    assert numbers(player.locator(".probabilities")) == pytest.approx(np.exp(columns["action_dist_inputs"][step]))
    assert player.locator(".taken .value").text_content() == str(columns["actions"][step])
    assert player.locator("[aria-current=true] > :first-child").text_content() == str(columns["actions"][step])
    assert infos(player, "new_infos") == {"__proto__": str(2**60 + step), MARKUP: MARKUP, "turn": r"a\u202eb"}


def test_the_worst_episode_shows_the_datasets_values(page, tmp_path):
    episodes = write_episodes(tmp_path)
    with viewing(page, tmp_path):
        expect(page.locator(".row.episode")).to_have_count(3)
        assert table_column(page, "end") == ["terminated", "truncated", "unfinished"]
        assert table_column(page, f"final_info.{MARKUP}")[0] == MARKUP
        page.get_by_role("link", name="Worst").click()
        wait_for_step(page, 0)
        assert_shows_step(page, episodes[0], 0)
        for key in ("ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft"):
            page.keyboard.press(key)
        wait_for_step(page, 2)
        assert_shows_step(page, episodes[0], 2)
        assert page.locator(".track data").first.text_content() == "0.5"
        assert MARKUP in page.locator(".heading").text_content()
        assert page.locator("body img, body script").count() == 0


@pytest.mark.slow
def test_two_episodes_share_a_cursor_and_each_view_has_its_url(page, tmp_path):
    episodes = write_episodes(tmp_path)
    with viewing(page, tmp_path):
        page.get_by_label("Filter by length").fill("< 10")
        open_row(page, 0)
        go_to_step(page, 3)
        page.get_by_role("link", name="Compare").click()
        open_row(page, 1)
        go_to_step(page, 4)
        page.wait_for_url(re.compile("step=4"))
        page.reload()
        wait_for_step(page, 4)
        left, right = page.locator(".player").all()
        assert_shows_step(left, episodes[0], 4)
        assert_shows_step(right, episodes[1], 4)
        read_axis = "canvas => canvas.getContext('2d').getImageData(0, 0, 40, canvas.height).data.join()"
        assert len({canvas.evaluate(read_axis) for canvas in track(page, "Running sum").locator("canvas").all()}) == 1

        go_to_step(page, 7)
        assert left.locator(".status").text_content() == "After the last action, which was at step 4terminated"
        assert left.locator(".age").text_content() == "from step 4"
        assert numbers(track(left, "Reward")) == [None]
        assert_shows_step(right, episodes[1], 7)

        page.go_back()
        expect(page.get_by_label("Filter by length")).to_have_value("< 10")
        page.go_back()
        wait_for_step(page, 3)
        assert_shows_step(page, episodes[0], 3)
        page.go_forward()
        expect(page.locator(".row.episode")).to_have_count(2)


@pytest.mark.slow
def test_a_continuous_action_stands_against_its_gaussian_in_the_envs_units(page, tmp_path):
    means, actions = np.array([[-1.0], [1.0]]), np.array([[-1.5], [1.25]])
    with rlrecord.Writer(tmp_path, action_space=spaces.Box(-2, 2, (1,))) as writer:
        logp = -(((actions - means)[:, 0] / 0.25) ** 2) / 2 - np.log(0.25 * np.sqrt(2 * np.pi))
        inputs = np.hstack([means, np.log([[0.25], [0.25]])])
        writer.write({"actions": actions, "action_dist_inputs": inputs, "action_logp": logp, "rewards": [0, 0]})
    with viewing(page, tmp_path):
        open_row(page)
        for step in range(2):
            go_to_step(page, step)
            assert numbers(page.locator(".taken")) == pytest.approx([means[step, 0], 0.25, actions[step, 0]])
            pixels = screen_pixels(page.locator(".density canvas")).astype(int)
            values = np.interp(np.arange(pixels.shape[1]), [12, pixels.shape[1] - 12], [-3, 3])
            peak = np.ptp(pixels[:7], axis=2).sum(axis=0).argmax()  # The curve has a colour, and the pin is black.
            pin = (pixels.max(axis=2) < 90).sum(axis=0).argmax()
            assert [values[peak], values[pin]] == pytest.approx([means[step, 0], actions[step, 0]], abs=0.1)


@pytest.mark.slow
def test_a_long_episode_keeps_its_spike_and_each_frame_under_its_number(page, tmp_path):
    t = np.arange(20_000)
    frames = np.zeros((len(t), 8, 8, 3), np.uint8)
    frames[..., 0], frames[..., 1] = (t // 256)[:, None, None], (t % 256)[:, None, None]
    with rlrecord.Writer(tmp_path) as writer:
        spike = np.float32(t == 12_345)
        writer.write({"obs": frames, "rewards": spike, "vf_preds": spike, "t": t, "eps_id": 0 * t})
    # Frames arrive late and out of order.
    page.add_init_script("""
        const [prompt, pause] = [fetch, (ms) => new Promise((resolve) => setTimeout(resolve, ms))];
        let count = 0;
        window.fetch = async (url) => (await pause((count++ * 37) % 90), prompt(url));
    """)
    with viewing(page, tmp_path):
        open_row(page)
        for title in ("Reward", "Value"):
            pixels = screen_pixels(track(page, title).locator("canvas")).astype(int)[10:30]
            columns = np.flatnonzero((np.ptp(pixels, axis=2) > 40).all(axis=0))
            assert (columns.mean() - 44) / (pixels.shape[1] - 60) == pytest.approx(12_345 / 20_000, abs=0.005)

        page.evaluate("""() => {
            window.seen = [];
            new MutationObserver(() => {
                const [high, low] = document.querySelector(".frame").getContext("2d").getImageData(0, 0, 1, 1).data;
                seen.push([Number(document.querySelector(".step").textContent.replace(",", "")), 256 * high + low]);
            }).observe(document.body, {subtree: true, childList: true, characterData: true});
        }""")
        page.keyboard.press("Space")
        page.wait_for_function("() => seen.at(-1)?.[0] >= 45")
        page.keyboard.press("Space")
        played = sorted({step for step, _ in page.evaluate("seen")})
        assert played[:45] in (list(range(45)), list(range(1, 46)))
        assert len([url for url in page.urls if url.endswith(".png")]) < played[-1] + 30

        box = track(page, "Reward").locator(".scrub-area").bounding_box()
        page.mouse.move(box["x"] + 5, box["y"] + 5)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] + 5, box["y"] + 5, steps=30)
        page.mouse.up()
        wait_for_step(page, 20_000)
        assert all(frame == min(step, 19_999) for step, frame in page.evaluate("seen"))


@pytest.mark.slow
def test_lanes_show_who_acted_in_a_game_of_turns(page, tmp_path):
    from pettingzoo.classic import tictactoe_v3

    env = rlrecord.record_env(tictactoe_v3.env(render_mode="rgb_array"), tmp_path, render_one_in=1)
    env.reset(seed=0)
    moves, log, boards = iter([4, 0, 2, 1, 6]), [], []
    for agent in env.agent_iter():
        is_over = env.last()[2]
        if not is_over:
            log.append((agent, next(moves)))
            boards.append(env.render())
        env.step(None if is_over else log[-1][1])
    env.close()

    with viewing(page, tmp_path):
        open_row(page)
        agents = page.locator(".lane .agent").all_text_contents()
        assert agents == ["player_1", "player_2"]
        for step, (actor, move) in enumerate(log):
            go_to_step(page, step)
            states = dict.fromkeys(agents, "not joined") | {agent: "waits" for agent, _ in log[:step]} | {actor: "acts"}
            assert page.locator(".lane .state").all_text_contents() == list(states.values())
            assert page.locator(".status b").text_content() == actor
            assert page.locator(".taken .value").text_content() == str(move)
            read_row = "canvas => [...canvas.getContext('2d').getImageData(0, canvas.height / 6, canvas.width, 1).data]"
            shown = np.reshape(page.get_by_role("img", name="Rendered").evaluate(read_row), (-1, 4))[:, :3]
            assert np.array_equal(shown, boards[step][len(boards[step]) // 6])

        for agent, lane in zip(agents, page.locator(".lane canvas").all(), strict=True):
            pixels = screen_pixels(lane).astype(int)
            centres = (44 + (np.arange(len(log)) + 0.5) * (pixels.shape[1] - 60) / (len(log) + 1)).astype(int) + 5
            assert (np.ptp(pixels[6, centres], axis=1) > 100).tolist() == [actor == agent for actor, _ in log]

        go_to_step(page, 2)
        page.get_by_role("button", name="player_2").click()
        expect(page.locator(".status")).to_have_text("player_2Waits since its action at step 1")
        go_to_step(page, len(log))
        assert page.locator(".lane .state").all_text_contents() == ["done", "done"]
        assert numbers(track(page, "Running sum")) == [1, -1]
        expect(page.locator(".observation details dl")).to_be_hidden()

        page.get_by_role("link", name="Episodes").click()
        page.get_by_role("link", name="Worst").click()
        expect(page.locator(".status")).to_contain_text("player_2Step 1")


@pytest.mark.slow
def test_a_step_that_is_missing_shows_no_other_steps_values(page, tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        t = np.array([0, 1, 5, 6])
        writer.write({"obs": t * 1.5, "rewards": [1.0, np.nan, np.inf, 2.0], "t": t, "eps_id": 0 * t})
    with viewing(page, tmp_path):
        open_row(page)
        expect(page.locator(".heading")).to_contain_text(re.compile("incomplete.*partial return.*steps shown 4"))
        go_to_step(page, 1)
        assert track(page, "Reward").locator("data").text_content() == "NaN"
        go_to_step(page, 3)
        assert page.locator(".status").text_content() == "This step is not in the data"
        assert set(numbers(page.locator(".player-body"))) == {None}
        go_to_step(page, 5)
        assert numbers(page.locator(".components")) == [7.5]
        page.locator(".components button").click()
        page.keyboard.press("Space")
        wait_for_step(page, 7)


@pytest.mark.slow
def test_a_page_with_its_answers_asks_for_none_and_says_what_it_lacks(page, tmp_path):
    episodes = write_episodes(tmp_path)
    with viewing(page, tmp_path) as url:
        key = page.request.get(f"{url}api/overview").json()["table"]["episode"][0]
        paths = [f"api/episode/{key}{rest}" for rest in ("", "/0/steps/0", "/0/infos/0")]
        answers = {path: page.request.get(url + path).json() for path in paths}
        embedded = json.dumps({"answers": answers, "start": f"#episode={key}&step=2", "player_only": True})
        script = '<script type="application/json" id="embedded">' + embedded.replace("<", r"\u003c") + "</script>"
        html = page.request.get(url).text().replace("</body>", f"{script}</body>")
        page.route("**/saved.html", lambda route: route.fulfill(body=html, content_type="text/html"))
        page.goto("about:blank")
        page.urls.clear()
        page.goto(f"{url}saved.html")
        wait_for_step(page, 2)
        assert numbers(page.locator(".components")) == episodes[0]["obs"]["speed"][2].tolist()
        expect(page.locator(".picture")).to_contain_text("not included when the page was saved")
        expect(page.locator(".frame")).to_be_hidden()
        expect(page.locator("#masthead")).to_be_hidden()
        assert not [asked for asked in page.urls if "api/" in asked]


@pytest.mark.slow
def test_the_page_fits_a_phone_and_follows_the_dark_setting(browser, tmp_path):
    episodes = write_episodes(tmp_path)
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
    with watched_page(browser, **phone) as page, viewing(page, tmp_path):
        expect(page.locator(".row.episode")).to_have_count(3)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        open_row(page)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert screen_pixels(page.locator(".tracks")).mean() < 60
        assert page.locator(".probabilities").bounding_box()["y"] < page.locator(".tracks").bounding_box()["y"]
        assert_shows_step(page, episodes[0], 0)
