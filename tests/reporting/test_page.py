# ruff: noqa: F811
import random

import pytest
from playwright.sync_api import expect

from abbel_cli.core.records import Call, Pair, Turn
from abbel_cli.runs.folder import Run
from tests.reporting.browsing import LAYOUT_FAULTS, aside, browser, page_of, texts  # noqa: F401
from tests.reporting.folders import episode, scored, write_eval, write_run
from tests.support.scripted import act, believe, play

MARKUP = "</script><img src=x onerror='window.ran=1'><script>window.ran=1</script><!-- {{ 7*7 }} &amp; 中 🙂"


def with_turns(*turns, index=0, calls=(), **fields):
    return episode(index, 1, **fields).model_copy(update={"turns": list(turns), "calls": list(calls)})


def call(kind="action", turn=0, reply="abc", **fields):
    return Call(kind=kind, turn=turn, reply=reply, prompt_tokens=10, reply_tokens=3, **fields)


def title(page):
    return page.locator("#transcript h3")


@pytest.fixture
def run(tmp_path):
    folder = write_run(tmp_path / "run", {0: scored(*[0] * 70)[::-1], 20: scored(1, 0, None, 1)})
    Run(folder).log_step({"step": 1}, [episode(9, 1), episode(9, 0)])
    return folder


def test_the_page_leads_with_its_headline_and_two_figures(page_of, tmp_path):
    steps = {0: scored(1, 0, 0, 0, turns=1), 5: scored(1, 1, 1, 1, turns=2)}
    page = page_of(write_run(tmp_path / "run", steps, warm_start_steps=3), at="")
    expect(page.locator("#headline")).to_contain_text("run at step 5 (success 100.0%) beats run at step 0 (25.0%)")
    expect(page.locator("#results table").first).to_contain_text("25.0% ± 25.0%")
    expect(page.locator("td.clear").first).to_have_text("+0.750 ± 0.250")
    expect(page.locator("#results")).to_contain_text("Step 0 is the model after its warm start")
    expect(page.locator("figure:visible")).to_have_count(2)
    widths = page.eval_on_selector_all("figure img", "images => images.map(image => image.naturalWidth)")
    assert len(widths) == len(list((tmp_path / "out" / "figures").glob("*.png"))) and min(widths) > 500
    page.get_by_text("More figures").click()
    expect(page.locator("figure:visible")).to_have_count(len(widths) - 2)


def test_a_wide_table_keeps_its_row_names(page_of, charts, run):
    page = page_of(run, at="")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.eval_on_selector(".sheet .scroll", "box => (box.scrollLeft = 5000, box.scrollLeft)") > 300
    name = page.locator("tbody th").first
    name.scroll_into_view_if_needed()
    expect(name).to_have_text("run step 0")
    assert name.bounding_box()["x"] > 0 and page.eval_on_selector(".sheet .scroll", "box => box.scrollLeft") > 300
    assert page.evaluate(LAYOUT_FAULTS) == []


def test_filters_and_paging(page_of, charts, run):
    page = page_of(run)
    count = page.locator("#count")
    expect(count).to_have_text("1–50 of 76")
    page.click("#next")
    expect(title(page)).to_contain_text("Task 50 · step 0")
    page.select_option("#step", "20")
    expect(page.locator("#notices")).to_contain_text("not among these")
    page.select_option("#outcome", "success")
    expect(count).to_have_text("1–2 of 2")
    page.fill("#search", "#3")
    expect(title(page)).to_contain_text("Task 3 · step 20")
    page.select_option("#source", "run · training")
    expect(count).to_have_text("0 episodes")
    page.fill("#search", "")
    expect(title(page)).to_contain_text("Task 9 · step 1 · run · training")


def test_filters_by_ending_and_by_wrong_belief(page_of, charts, tmp_path):
    turns = [Turn(action="a", observation="o", belief="b", belief_correct=right) for right in (True, False, None)]
    played = [with_turns(turn, index=place) for place, turn in enumerate(turns)]
    page = page_of(write_eval(tmp_path / "eval", [*played, episode(3, 0, end="overflow")]))
    page.select_option("#has", "wrong belief")
    expect(page.locator("#list button")).to_contain_text(["#1"])
    expect(page.locator("#count")).to_have_text("1–1 of 1")
    page.select_option("#has", "")
    expect(page.locator("#count")).to_have_text("1–4 of 4")
    page.select_option("#end", "overflow")
    expect(title(page)).to_contain_text("Task 3")
    expect(page.locator(".cause")).to_contain_text("--max-prompt-tokens")


def test_a_turn_opens_its_calls_and_an_episode_names_why_it_ran_out(page_of, charts, tmp_path):
    script = ["<think>try it</think>" + act("123"), "forgot the tags", believe("a 2"), "oops", believe("a 2")]
    played = aside(lambda: play(script, max_calls=5))
    played.calls[1].cut_off = True
    second = call("belief", reply=believe("other"), messages=played.calls[2].messages)
    grades = {"grades": (1.0, 0.00033), "advantages": (0.7, -0.7), "belief_tokens": (3, 5)}
    played.pairs = [Pair(turn=0, first=2, second=second, second_belief="other", **grades)]
    page = page_of(write_eval(tmp_path / "eval", [played]))
    cause = page.locator(".cause")
    expect(cause).to_contain_text("ran out of calls after 4 (belief replies cut off by --max-reply-tokens: 1; action")
    expect(texts(page, "reply without an action")).to_have_text("oops")
    expect(page.locator(".turn-head").first).to_contain_text("belief cut off")
    texts(page, "observation").first.click()
    calls = page.locator(".call")
    expect(calls.locator("strong")).to_have_text(["action call", "belief call", "belief call", "second belief call"])
    expect(texts(calls.nth(0), "thought")).to_have_text("<think>try it</think>")
    expect(texts(calls, "reply")).to_have_text([act("123"), "forgot the tags", believe("a 2"), believe("other")])
    expect(calls.nth(1).locator(".tag")).to_have_text(["not parsed", "cut off"])
    expect(calls.nth(3)).to_contain_text("grade 0.00033pair advantage -0.7")
    for shown, stored in zip(calls.all(), [*played.calls[:3], second], strict=True):
        assert shown.locator(".message .text").all_text_contents() == [one["content"] for one in stored.messages]


def test_passive_turns_native_tool_calls_and_a_turn_that_never_ended(page_of, charts, tmp_path):
    asked = {"role": "assistant", "content": "", "tool_calls": [{"id": "c1", "function": {"name": "weather"}}]}
    messages = [{"role": "user", "content": "hi"}, asked, {"role": "tool", "content": "rain", "tool_call_id": "c1"}]
    played = with_turns(Turn(action=None, observation="chunk"), calls=[call(turn=1, messages=messages)])
    page = page_of(write_eval(tmp_path / "eval", [played]))
    expect(page.locator(".turn-head .tag")).to_have_text(["passive", "unfinished"])
    page.locator(".turn-head").last.click()
    expect(texts(page, "tool calls")).to_contain_text('"name": "weather"')
    expect(page.locator('[data-name="tool"]')).to_have_text("tooltool call id c1rain")


def test_search_reads_all_the_text_and_episode_numbers(page_of, charts, tmp_path):
    def turn(index):
        seen = "x" * 900 + (" a Walrus (big)" if index % 5 < 2 else "")
        return Turn(action="a", observation=seen, belief="room 77" if index == 3 else "none")

    page = page_of(write_eval(tmp_path / "eval", [with_turns(turn(n), index=n, task={"q": "?"}) for n in range(980)]))
    for query, count in [("walrus (b", "1–50 of 392"), ("observation", "0 episodes"), ("#77", "1–1 of 1")]:
        page.fill("#search", query)
        expect(page.locator("#count")).to_have_text(count)
    page.fill("#search", "77")
    expect(page.locator("#list button")).to_contain_text(["#77", "#3"])
    page.fill("#search", "WALRUS")
    expect(page.locator("mark")).to_have_text("Walrus")
    expect(page.locator(".clipped")).to_have_count(0)


def test_a_task_stays_open_across_steps_and_settings_and_can_stand_beside_itself(page_of, charts, run, tmp_path):
    page = page_of(run, write_run(tmp_path / "other", {20: scored(0, 0, 0, 0)}, lr=1))
    page.locator("#list button").nth(3).click()
    expect(title(page)).to_contain_text("Task 3 · step 0 · run")
    page.select_option("#step", "20")
    expect(title(page)).to_contain_text("Task 3 · step 20 · run")
    page.select_option("#source", "other")
    expect(title(page)).to_contain_text("Task 3 · step 20 · other")
    page.select_option("#beside", label="step 0 · run · Task 3 · failure")
    expect(title(page)).to_contain_text(["Task 3 · step 20 · other", "Task 3 · step 0 · run"])
    left, right = (one.bounding_box() for one in title(page).all())
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    page.locator("#list button").nth(1).click()
    expect(title(page)).to_contain_text(["Task 1 · step 20 · other", "Task 1 · step 0 · run"])


def test_reloading_going_back_and_a_link_restore_everything(page_of, charts, run):
    page = page_of(run)
    page.select_option("#outcome", "failure")
    page.fill("#search", "ooo")
    expect(page.locator("mark").first).to_be_visible()
    page.click("#next")
    expect(title(page)).to_contain_text("Task 50")
    page.locator("#list button").nth(5).click()
    expect(title(page)).to_contain_text("Task 55")
    page.locator(".turn-head").nth(1).click()
    linked = page.context.new_page()
    linked.goto(page.url)
    page.reload()
    for one in (page, linked):
        expect(title(one)).to_contain_text("Task 55 · step 0")
        expect(one.locator("#count")).to_have_text("51–72 of 72")
        expect(one.locator("#search")).to_have_value("ooo")
        expect(one.locator("#outcome")).to_have_value("failure")
        expect(one.locator(".turn").nth(1).locator(".call")).to_have_count(2)
    page.go_back()
    expect(title(page)).to_contain_text("Task 50")
    page.goto(page.url.replace("%2F50%2F", "%2F500%2F"))
    expect(page.locator("#notices")).to_contain_text("not in this page")


@pytest.mark.parametrize("width", [1366, 390])
def test_long_output_is_readable_and_expands(page_of, charts, tmp_path, width):
    turn = Turn(action="a" * 300, observation="\n".join(["x" * 400] * 80), belief="b " * 200, truth="t")
    page = page_of(write_eval(tmp_path / "eval", [with_turns(turn, turn)]))
    page.set_viewport_size({"width": width, "height": 800})
    page.locator("#list button").click()
    seen = texts(page, "observation").first
    expect(seen).to_be_visible()
    assert seen.bounding_box()["height"] < 250 and page.evaluate(LAYOUT_FAULTS) == []
    page.get_by_text("Show all 32,079 characters").first.click()
    assert seen.bounding_box()["height"] > 2000 and page.evaluate(LAYOUT_FAULTS) == []


def test_a_long_episode_draws_its_ends_and_what_was_searched_for(page_of, charts, tmp_path):
    turns = [Turn(action=None, observation=f"event {number}.") for number in range(1, 2001)]
    page = page_of(write_eval(tmp_path / "eval", [with_turns(*turns)]), at="view=episodes&q=event+777.")
    expect(page.locator(".turn")).to_have_count(51)
    expect(page.locator("mark")).to_be_in_viewport()
    page.get_by_text("Show turns 26–776").click()
    expect(page.locator(".more")).to_have_text(["Show turns 126–776", "Show turns 778–1975"])


def test_beliefs_show_their_changes_beside_the_truth_and_copy_as_written(page_of, charts, tmp_path):
    script = [act("123"), believe("2 is in; 1 is unknown"), act("456"), believe("2 is in; 1 is out"), act("472")]
    played = aside(play, script)
    page = page_of(write_eval(tmp_path / "eval", [played]))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    turns, first = page.locator(".turn"), played.turns[0]
    expect(turns.nth(0).locator(".text")).to_have_text([first.action, first.observation, first.belief, first.truth])
    expect(turns.nth(1).locator("ins")).to_have_text(["out"])
    page.check("#removed")
    assert page.eval_on_selector("del", "e => getComputedStyle(e, '::before').content") == '"unknown"'
    texts(page, "belief").nth(1).select_text()
    page.keyboard.press("Control+c")
    assert page.evaluate("navigator.clipboard.readText()") == "2 is in; 1 is out"
    turns.nth(0).get_by_text("Copy").click()
    expect(turns.nth(0).get_by_text("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == first.belief


def test_marked_changes_spell_out_both_beliefs(page_of, charts, tmp_path):
    rng = random.Random(0)
    beliefs = ["".join(rng.choices(["ab", "c", " ", "\n", ",", "🙂"], k=rng.randint(0, 12))) for _ in range(50)]
    page = page_of(
        write_eval(tmp_path / "eval", [with_turns(*(Turn(action="a", observation="o", belief=b) for b in beliefs))])
    )
    expect(page.locator(".turn")).to_have_count(50)
    assert texts(page, "belief").all_text_contents() == beliefs
    earlier = "e => [...e.childNodes].map(n => n.nodeName === 'INS' ? '' : n.dataset?.text ?? n.textContent).join('')"
    assert texts(page, "belief").evaluate_all(f"all => all.map({earlier})")[1:] == beliefs[:-1]


def test_sources_are_labelled_as_in_the_table_whatever_their_folders_are_called(page_of, charts, tmp_path):
    plan = {"a": (0, 1), "b": (0, 2), "c": (1, 2)}
    runs = [write_run(tmp_path / name / "run", {1: scored(1)}, seed, lr=lr) for name, (seed, lr) in plan.items()]
    page = page_of(*runs)
    expect(page.locator("#source option")).to_have_text(
        ["any", "run (lr=1)", "run (lr=2) · seed 0", "run (lr=2) · seed 1"]
    )
    expect(page.locator("tbody th")).to_contain_text(["run (lr=1)", "run (lr=2)"])


def test_markup_stays_text_and_secrets_stay_masked(page_of, charts, tmp_path, monkeypatch):
    turn = Turn(action=MARKUP, observation=MARKUP, belief=MARKUP, truth=MARKUP)
    calls = [call(reply=MARKUP, messages=[{"role": MARKUP, "content": "key sk-0123456789"}])]
    played = with_turns(turn, turn, calls=calls, env=MARKUP, task={MARKUP: MARKUP}, metrics={MARKUP: 1.0})
    folder = write_eval(tmp_path / "<img src=x>", [played], variant={"kind": MARKUP})
    monkeypatch.setenv("MY_API_KEY", "sk-0123456789")  # As in files of a release that did not mask.
    page = page_of(folder, at="view=episodes&turn=1")
    expect(page.locator("#transcript .text")).to_have_text([*[MARKUP] * 5, "key [MY_API_KEY]", *[MARKUP] * 5])
    expect(page.locator("h1")).to_have_text("<img src=x>")
    expect(page.locator("#headline")).to_contain_text(MARKUP)
    assert page.evaluate("window.ran") is None and page.locator("img:not(figure img)").count() == 0


def test_past_its_limit_the_page_keeps_the_first_tasks_of_every_step_and_says_so(page_of, charts, tmp_path):
    noise, turn = random.Random(0), Turn(action="a", observation="o")
    played = [with_turns(turn, index=n, calls=[call(reply=noise.randbytes(500).hex())]) for n in range(96)]
    run = write_run(tmp_path / "run", dict.fromkeys((0, 1), played[::-1]))
    page = page_of(run, "--transcript-mb", "0.068")
    expect(page.locator("#results .note")).to_contain_text("128 of 192 episodes, 64 of them with their prompts")
    page.select_option("#step", "0")
    expect(page.locator("#count")).to_have_text("1–50 of 64")
    page.locator("#list button").nth(40).click()
    expect(title(page)).to_contain_text("Task 40")
    page.locator(".turn-head").first.click()
    expect(page.locator(".calls").first).to_contain_text("calls were left out")
    page.fill("#search", "#90")
    expect(page.locator("#count")).to_have_text("0 episodes")
    expect(page.locator("#notices")).to_contain_text("not searched: 32 episodes. Raise --transcript-mb")


def test_a_few_keys_do_everything(page_of, charts, run):
    page = page_of(run, at="")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#reader")).to_be_focused()
    for key, expected in [("j", "Task 1 · step 0"), ("]", "Task 1 · step 20"), ("k", "Task 0 · step 20")]:
        page.keyboard.press(key)
        expect(title(page)).to_contain_text(expected)
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("ArrowDown")
    expect(title(page)).to_contain_text("Task 1 · step 20")
    page.keyboard.press("Tab")
    expect(page.locator("#reader")).to_be_focused()
    page.keyboard.press("/")
    page.keyboard.type("#3")
    expect(title(page)).to_contain_text("Task 3 · step 20")


def test_it_follows_a_preference_for_dark(page_of, charts, run):
    page, colours = page_of(run), "['color', 'backgroundColor'].map(name => getComputedStyle(document.body)[name])"
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        ink, paper = (int(colour[4:].partition(",")[0]) for colour in page.evaluate(colours))
        assert (ink - paper if scheme == "dark" else paper - ink) > 150


def test_ten_thousand_episodes_are_all_there_and_only_a_page_of_them_is_laid_out(page_of, charts, tmp_path):
    page = page_of(write_eval(tmp_path / "eval", scored(*[1] * 10_000, turns=1)))
    expect(page.locator("#count")).to_have_text("1–50 of 10,000")
    assert page.locator("main *").count() < 1000
    page.fill("#search", "9999")
    expect(texts(page, "secret")).to_have_text("9999")
