"""The overview in a real browser: its table, its charts, the code that it copies, and a run that goes on."""

import numpy as np
import pytest
from playwright.sync_api import expect

import rlrecord
from tests.support.browser import browser, page  # noqa: F401
from tests.support.page import go_to_step, numbers, open_row, table_column, track, viewing, wait_for_step
from tests.support.viewing import run_code

# ruff: noqa: F811

pytestmark = pytest.mark.slow

QUOTED = 'it\'s "quoted"\\'
BROKEN = "two\nlines'); raise SystemExit #"


def write_short_episodes(writer, ids, returns, new_infos=None, **context):
    """Episodes of one step each."""
    columns = {"eps_id": ids, "t": np.zeros(len(ids), int), "rewards": returns, "terminateds": np.ones(len(ids), bool)}
    writer.write(columns if new_infos is None else {**columns, "new_infos": new_infos}, **context)


def shown_ids(page):
    return [int(text) for text in table_column(page, "eps_id")]


def test_the_copied_code_selects_the_rows_that_are_shown(page, tmp_path):
    path = tmp_path / 'it\'s a "run"'
    for first, run in ((0, QUOTED), (6, BROKEN)):
        with rlrecord.Writer(path, run=run) as writer:
            for ids in np.split(np.arange(first, first + 6), 2):
                new_infos = [{BROKEN: [QUOTED, "plain"][i % 2], "seed": 2**60 + int(i)} for i in ids]
                new_infos[0] = {}
                policy_id = [QUOTED, BROKEN][ids[0] % 2]
                write_short_episodes(
                    writer, ids, np.float32(ids / 10), new_infos, iteration=int(ids[0]), policy_id=policy_id
                )
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    cases = [
        ({}, range(12)),
        ({"run": BROKEN, "return": "0.7..1"}, [7, 8, 9, 10]),
        ({"policy_id": QUOTED, "return": ">= 0.2"}, [2, 6, 7, 8]),
        ({"policy_id": BROKEN, "return": "> 0.3 < 1"}, [4, 5, 9]),
        ({"return": "0.7"}, [7]),
        ({"return": "<=0.3"}, [0, 1, 2, 3]),
        ({"iteration": "6", "eps_id": "=7"}, [7]),
        ({"final_info.seed": f"={2**60 + 7}"}, [7]),
        ({"final_info.two": QUOTED, "run": QUOTED}, [2, 4]),
        ({"eps_id": "1"}, [1, 10, 11]),
        ({"eps_id": QUOTED}, []),
        ({"return": "> 100"}, []),
    ]
    with viewing(page, path):
        expect(page.locator(".row.episode")).to_have_count(12)
        for filters, expected in cases:
            for name, text in filters.items():
                control = page.get_by_label(f"Filter by {name}")
                if control.evaluate("control => control.tagName") == "SELECT":
                    control.select_option(value=f"={text}")
                else:
                    control.fill(text)
            assert sorted(shown_ids(page)) == list(expected)
            page.get_by_role("button", name="Copy filter").click()
            expect(page.get_by_role("dialog")).to_contain_text("Copied")
            selected = run_code(page.evaluate("navigator.clipboard.readText()"), "selected")
            assert sorted(selected.summary()["eps_id"]) == list(expected)
            page.keyboard.press("Escape")
            if filters:
                page.get_by_role("button", name="Clear filters").click()

        page.get_by_label("Filter by return").fill("about 3")
        expect(page.locator(".toolbar")).to_contain_text("Not understood")
        expect(page.get_by_role("button", name="Copy filter")).to_be_disabled()


def test_a_table_of_100000_episodes_sorts_scrolls_and_opens(page, tmp_path):
    returns = np.random.default_rng(0).permutation(100_000).astype(float)
    with rlrecord.Writer(tmp_path) as writer:
        for iteration, ids in enumerate(np.split(np.arange(100_000), 10)):
            write_short_episodes(writer, ids, returns[ids], iteration=iteration)
    ranked = np.argsort(-returns).tolist()
    with viewing(page, tmp_path):
        page.get_by_role("button", name="return", exact=True).click()
        assert shown_ids(page)[:5] == ranked[:5]
        assert numbers(page.locator(".shortcuts")) == [99_999, 49_999, 0]
        page.get_by_role("table").evaluate("table => table.scrollTo(0, table.scrollHeight)")
        expect(page.locator(".row.episode a").last).to_have_text(str(ranked[-1]))
        expect(page.locator(".row.episode").last).to_be_in_viewport(ratio=0.9)
        assert page.locator(".row.episode").count() < 50

        open_row(page, -2)
        assert numbers(track(page, "Reward")) == [1]
        page.go_back()
        expect(page.locator(".row.episode a").last).to_have_text(str(ranked[-1]))


def test_a_click_on_a_chart_opens_the_nearest_episode(page, tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        for iteration, returns in enumerate([[0.0, 9.0], [4.0, 5.0], [1.0, 10.0]]):
            write_short_episodes(writer, 2 * iteration + np.arange(2), returns, iteration=iteration)
    with viewing(page, tmp_path):
        plot = page.locator(".plot").first
        box = plot.bounding_box()
        plot.click(position={"x": box["width"] - 15, "y": box["height"] - 30})
        expect(page.locator(".heading h2")).to_have_text("Episode 4")


def test_many_curves_look_different_and_the_legend_hides_them(page, tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        for number in range(20):
            whose = {"policy_id": f"p{number // 2}", "phase": ("train", "eval")[number % 2]}
            write_short_episodes(writer, [number], [float(number)], **whose)
    with viewing(page, tmp_path):
        entries, shown = page.locator(".legend button"), page.locator(".legend [aria-pressed=true]")
        expect(entries).to_have_count(20)
        look = "all => all.map(path => getComputedStyle(path)).map(style => style.stroke + style.strokeDasharray)"
        assert len(set(entries.locator("path").evaluate_all(look))) == 20
        entries.first.click()
        expect(shown).to_have_count(19)
        entries.nth(7).dblclick()
        expect(shown).to_have_text(["p3, eval"])
        page.locator(".plot").first.click()
        expect(page.locator(".heading h2")).to_have_text("Episode 7")


def test_following_a_run_keeps_the_sort_the_filter_and_the_scroll(page, tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        write_short_episodes(writer, np.arange(200), np.arange(200.0), iteration=1)
        with viewing(page, tmp_path):
            page.get_by_role("button", name="return", exact=True).click()
            page.get_by_label("Filter by return").fill(">= 50")
            page.get_by_role("table").evaluate("table => table.scrollTo(0, 2000)")
            row = page.get_by_role("link", name="135", exact=True)
            place = row.bounding_box()

            write_short_episodes(writer, np.arange(200, 240), np.arange(200.0, 240), iteration=2)
            expect(page.locator(".count")).to_have_text("190 of 240 episodes", timeout=20_000)
            assert row.bounding_box()["y"] == place["y"]
            assert shown_ids(page) == sorted(shown_ids(page), reverse=True)
            expect(page.get_by_label("Filter by return")).to_be_focused()


def test_an_unfinished_episode_grows_under_the_cursor(page, tmp_path):
    def steps(t):
        return {"eps_id": 0 * t, "t": t, "obs": t * 2.0, "rewards": t * 1.0, "terminateds": t == 9}

    with rlrecord.Writer(tmp_path) as writer:
        writer.write(steps(np.arange(4)))
        with viewing(page, tmp_path):
            open_row(page)
            go_to_step(page, 4)
            expect(page.locator(".heading .ending")).to_have_text("unfinished")
            writer.write(steps(np.arange(4, 10)))
            expect(page.locator(".heading .ending")).to_have_text("terminated", timeout=20_000)
            wait_for_step(page, 4)
            assert numbers(page.locator(".components")) == [8]
            expect(page.locator(".headlines")).to_contain_text("steps 10")


def test_an_empty_dataset_and_an_unknown_episode_get_plain_messages(page, tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        write_short_episodes(writer, [0], [1.0], iteration=1)
        with viewing(page, tmp_path, iteration=2) as url:
            expect(page.get_by_role("status")).to_have_text(page.request.get(f"{url}api/overview").json()["message"])
            write_short_episodes(writer, [1], [1.0], iteration=2)
            expect(page.locator(".row.episode")).to_have_count(1, timeout=20_000)

            key = "0" * 16
            page.goto(f"{url}#episode={key}")
            expect(page.get_by_role("alert")).to_contain_text("The dataset has no such episode")
            assert ["404" in error for error in page.errors] == [True]
            page.errors.clear()
