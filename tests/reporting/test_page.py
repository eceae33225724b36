import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from abbel_cli.core.records import Turn
from abbel_cli.runs.folder import Run
from tests.reporting.folders import episode, scored, write_eval, write_run
from tests.support.scripted import act, believe, play

MARKUP = "</script><img src=x onerror='window.ran=1'><script>window.ran=1</script><!-- {{ 7*7 }} &amp; 中 🙂"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as launched:
        yield launched


def aside(function, *args):
    """In another thread, since playwright runs an event loop in this one."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(function, *args).result()


@pytest.fixture
def page_of(abbel, browser, tmp_path):
    """Writes a report, and opens a lone copy of its page offline. It may ask for nothing, and must raise nothing."""
    context, trouble = browser.new_context(offline=True), []

    def open_(*args):
        result = aside(abbel, "report", *args, "--out", "out")
        assert result.code == 0, result.err
        alone = shutil.copy(tmp_path / "out" / "report.html", tmp_path / "alone.html")
        page = context.new_page()
        page.on("request", lambda r: r.url.startswith(("data:", "blob:", alone.as_uri())) or trouble.append(r.url))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.goto(alone.as_uri())
        return page

    yield open_
    context.close()
    assert not trouble


def test_the_page_holds_its_tables_and_figures(page_of, tmp_path):
    page = page_of(write_run(tmp_path / "run", {0: scored(1, 0, 0, 0, turns=1), 5: scored(1, 1, 1, 1, turns=1)}))
    expect(page.locator("#results table").first).to_contain_text("25.0% ± 25.0%")
    expect(page.locator("td.clear").first).to_have_text("+0.750 ± 0.250")
    widths = page.eval_on_selector_all("figure img", "images => images.map(image => image.naturalWidth)")
    assert len(widths) == len(list((tmp_path / "out" / "figures").glob("*.png"))) > 0 and min(widths) > 500


def test_filters_and_paging(page_of, charts, tmp_path):
    run = write_run(tmp_path / "run", {0: scored(*[0] * 70)[::-1], 20: scored(1, 0, None, 1)})
    Run(run).log_step({"step": 1}, scored(1, 1))
    page = page_of(run)
    count, title = page.locator("#count"), page.locator("#transcript h3")
    expect(count).to_have_text("1–50 of 76")
    page.click("#next")
    expect(title).to_contain_text("Task 50 · step 0")
    page.locator("#list button").first.press("ArrowDown")
    expect(title).to_contain_text("Task 51")
    page.select_option("#step", "20")
    page.select_option("#outcome", "success")
    expect(count).to_have_text("1–2 of 2")
    page.fill("#search", "3")
    expect(title).to_contain_text("Task 3 · step 20")
    page.select_option("#source", "run · training")
    expect(count).to_have_text("0 episodes")
    page.fill("#search", "")
    expect(count).to_have_text("1–2 of 2")
    expect(title).to_contain_text("step 1 · run · training")


def test_beliefs_show_their_changes_beside_the_truth(page_of, charts, tmp_path):
    script = [act("123"), believe("2 is in; 1 is unknown"), "no tags", believe("2 is in; 1 is out"), act("472")]
    played = aside(play, script)
    rows = page_of(write_eval(tmp_path / "eval", [played])).locator("#transcript tbody tr")
    first = played.turns[0]
    expect(rows.nth(0).locator(".text")).to_have_text([first.action, first.observation, first.belief, first.truth])
    expect(rows.nth(1).locator("del")).to_have_text(["unknown"])
    expect(rows.nth(1).locator("ins")).to_have_text(["out"])
    expect(rows.nth(1)).to_contain_text("no tags")


def test_marked_changes_spell_out_both_beliefs(page_of, charts, tmp_path):
    rng = random.Random(0)
    beliefs = ["".join(rng.choices(["ab", "c", " ", "\n", ",", "🙂"], k=rng.randint(0, 12))) for _ in range(60)]
    turns = [Turn(action="a", observation="o", belief=belief) for belief in beliefs]
    page = page_of(write_eval(tmp_path / "eval", [episode(0, 1).model_copy(update={"turns": turns})]))
    expect(page.locator("#transcript tbody tr")).to_have_count(60)
    without = (
        "(cells, mark) => cells.map(c => [...c.childNodes].map(n => n.nodeName === mark ? '' : n.textContent).join(''))"
    )
    assert page.eval_on_selector_all("#transcript td:nth-child(4) .text", without, "DEL") == beliefs
    assert page.eval_on_selector_all("#transcript td:nth-child(4) .text", without, "INS")[1:] == beliefs[:-1]


def test_markup_stays_text(page_of, charts, tmp_path):
    turn = Turn(action=MARKUP, observation=MARKUP, belief=MARKUP, truth=MARKUP)
    played = episode(0, 1, env=MARKUP, task={MARKUP: MARKUP}, metrics={MARKUP: 1.0})
    played.turns = [turn, turn]
    page = page_of(write_eval(tmp_path / "<img src=x>", [played], variant={"kind": MARKUP}))
    expect(page.locator("#transcript .text")).to_have_text([MARKUP] * 8)
    expect(page.locator("h1")).to_have_text("<img src=x>")
    expect(page.locator("#results")).to_contain_text(MARKUP)
    assert page.evaluate("window.ran") is None and page.locator("img:not(figure > img)").count() == 0


def test_past_its_limit_the_page_keeps_the_first_tasks_of_every_step_and_says_so(page_of, charts, tmp_path):
    run = write_run(tmp_path / "run", {step: scored(*[1] * 96)[::-1] for step in (0, 1)})
    page = page_of(run, "--transcript-mb", "0.003")
    expect(page.locator(".note")).to_contain_text("64 of 192 episodes")
    expect(page.locator("#results")).to_contain_text("episodes 96")
    page.select_option("#step", "0")
    expect(page.locator("#count")).to_have_text("1–32 of 32")
    expect(page.locator("#transcript h3")).to_contain_text("Task 0 ")


def test_ten_thousand_episodes_are_all_there_and_only_a_page_of_them_is_laid_out(page_of, charts, tmp_path):
    page = page_of(write_eval(tmp_path / "eval", scored(*[1] * 10_000, turns=1)))
    expect(page.locator("#count")).to_have_text("1–50 of 10,000")
    assert page.locator("main *").count() < 1000
    page.fill("#search", "9999")
    expect(page.locator("#transcript .task")).to_have_text("secret 9999")
