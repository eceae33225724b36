import pytest
from playwright.sync_api import expect

from abbel_cli.core.episode_files import read_episodes
from abbel_cli.core.metrics import as_text
from tests.reporting import real_runs
from tests.reporting.browsing import LAYOUT_FAULTS, aside, browser, page_of, texts  # noqa: F401
from tests.support.colbench import needs_real_tasks
from tests.support.qa import needs_samples, own_cache  # noqa: F401

RUNS = [
    pytest.param(real_runs.qa, "american", marks=needs_samples),
    pytest.param(real_runs.colbench, "empty order", marks=needs_real_tasks),
    (real_runs.tools, "log server"),
]


@pytest.mark.parametrize("play, word", RUNS)
def test_a_real_runs_page(abbel, page_of, charts, tmp_path, play, word):  # noqa: F811
    folders = aside(play, abbel, tmp_path)
    stored = [episode for folder in folders for episode in read_episodes(folder / "episodes.jsonl")]
    page = page_of(*folders)
    count = page.locator("#count")

    def expect_listed(wanted):
        total = sum(map(wanted, stored))
        expect(count).to_have_text(f"1–{total} of {total}")

    def holds_word(episode):
        turns = [text or "" for turn in episode.turns for text in (turn.action, turn.observation, turn.belief)]
        return word in " ".join([*map(as_text, episode.task.values()), *turns]).lower()

    page.fill("#search", word)
    expect_listed(holds_word)
    expect(page.locator("#transcript mark").first).to_be_visible()
    page.fill("#search", "")
    expect_listed(lambda episode: True)
    page.select_option("#has", "cut-off reply")
    expect_listed(lambda episode: any(call.cut_off for call in episode.calls))

    for folder in folders:  # Every call of an episode, exactly as it was stored.
        episode = next(read_episodes(folder / "episodes.jsonl"))
        page.goto(f"{page.url.partition('#')[0]}#view=episodes")
        sources = page.locator("#source option").all_inner_texts()
        page.select_option("#source", next(source for source in sources if episode.mode in source))
        expect(page.locator("#transcript h3")).to_contain_text(episode.mode)
        for head in page.locator(".turn-head").all():
            head.click()
        expect(page.locator(".call")).to_have_count(len(episode.calls))
        for shown, call in zip(page.locator(".call").all(), episode.calls, strict=True):
            if shown.locator(".more").count():
                shown.locator(".more").click()
            assert shown.locator(".message > :first-child > .text").all_text_contents() == [
                message["content"] or "" for message in call.messages
            ]
            raw = [text for name in ("thought", "reply") for text in texts(shown, name).all_text_contents()]
            assert "".join(raw) == call.reply
            assert texts(shown.locator(".reply"), "tool calls").count() == bool(call.tool_calls)
    page.select_option("#beside", index=1)
    expect(page.locator("#transcript h3")).to_have_count(2)
    page.reload()
    page.locator(".turn-head").first.click()
    expect(page.locator(".call").first).to_be_visible()
    for width in (1366, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(LAYOUT_FAULTS) == []
