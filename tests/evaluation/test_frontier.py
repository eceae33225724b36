import asyncio
import json
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from abbel_cli.engines.endpoint import OPENROUTER_URL
from abbel_cli.engines.http import HttpEngine
from abbel_cli.evaluation.frontier import FrontierRequest
from abbel_cli.tasks.games.data import GAMES
from tests.support.provider import COST, PASSING_FAULTS, STALL, completion, error, play_along, serving, write_games
from tests.support.real_server import needs_real_server, real_server
from tests.support.scripted import seen


@pytest.fixture
def server():
    with serving() as provider:
        yield provider


@pytest.fixture
def frontier(abbel, server, monkeypatch):
    """Plays the small games against the loopback provider, with short waits between retries."""
    write_games(Path("data/games"))
    monkeypatch.setitem(HttpEngine.__init__.__kwdefaults__, "backoff_s", 0.001)

    def run(*args, model="m", out="e"):
        where = ["--base-url", server.url, *(["--out", out] if out else [])]
        return abbel("frontier-eval", *args, "--model", model, *where, "--json")

    return run


def lines(file):
    return [json.loads(line) for line in Path(file).read_bytes().split(b"\n")[:-1]]


def episodes(folder="e"):
    return sorted(lines(f"{folder}/episodes.jsonl"), key=lambda e: (e["env"], e["model"], e["mode"], e["index"]))


def written(folder="e"):
    return "".join(file.read_text() for file in Path(folder).iterdir())


def test_every_model_and_mode_plays_the_same_instances_once_each(frontier, server):
    rows = frontier(*GAMES, "--episodes", 4, model="a,b").json
    assert [(r["env"], r["model"], r["mode"]) for r in rows] == [
        (game, model, mode) for game in GAMES for model in "ab" for mode in ("full", "both", "abbel")
    ]
    assert rows == json.loads(Path("e/summary.json").read_text())
    assert len({(e["env"], e["index"], e["task"]["secret"]) for e in episodes()}) == 6 * 4
    assert len({(e["env"], e["task"]["secret"]) for e in episodes()}) == 6 * 4
    assert {e["success"] for e in episodes()} == {True, False}
    assert all(e["success"] == (e["turns"][-1]["action"] == e["task"]["secret"]) for e in episodes())
    assert sum(row["api_cost"] * 4 for row in rows) == pytest.approx(COST * len(server.requests))
    sampled = {
        (body["messages"][0]["content"][:4], body["temperature"], body.get("max_tokens")) for body in server.requests
    }
    assert sampled == {("Play", 0.7, None), ("SIMU", 0.7, 1000), ("JUDG", 0, 100)}


def test_what_each_mode_sees(frontier, server):
    def answer(body):
        step = len(server.requests)
        believing = "<belief></belief>" in body["messages"][-1]["content"]
        text = f"<belief>note{step}</belief>" if believing else f"<think>musing</think><answer>{step:04}</answer>"
        return completion(text, prompt_tokens=len(seen(body["messages"])))

    server.answer, calls = answer, {}
    for mode in ("history", "both", "belief", "full-beliefs"):
        server.requests.clear()
        words = [] if mode == "history" else ["--belief-words", 30]
        (row,) = frontier("mastermind", "--mode", mode, "--episodes", 1, *words, out=mode).json
        calls[mode] = [seen(body["messages"]) for body in server.requests]
        assert row["peak_tokens"] == max(map(len, calls[mode])) + 10
        assert not any(word in call for call in calls[mode] for word in ("musing", "NEVER SHOWN"))
    assert [len(some) for some in calls.values()] == [3, 5, 5, 5]

    def has(mode, call):
        return [
            word
            for word in ("0 0 0 1", "0 0 0 3", "note2", "note4", "step", "hidden when")
            if word in calls[mode][call]
        ]

    assert has("history", 2) == ["0 0 0 1", "step"]
    assert has("both", 3) == ["0 0 0 3", "note2"] and has("belief", 3) == ["0 0 0 3", "note2", "hidden when"]
    assert has("both", 4) == ["0 0 0 1", "0 0 0 3", "note4", "step"] and has("belief", 4) == ["note4", "step"]
    assert has("full-beliefs", 3) == ["0 0 0 1", "0 0 0 3", "note2", "step"]
    assert "at most 30 words" in calls["belief"][1]


def test_500_episodes_with_three_requests_in_ten_failing_equal_a_clean_run(frontier, server):
    args = ["wordle", "twenty_questions", "--mode", "history,belief", "--episodes", 125]
    clean, needed = frontier(*args, out="clean").json, len(server.requests)
    rng, faults = random.Random(0), Counter()

    def flaky(body):
        if rng.random() >= 0.3:
            return play_along(body)
        faults[fault := rng.choice(list(PASSING_FAULTS))] += 1
        return PASSING_FAULTS[fault]()

    server.answer = flaky
    assert frontier(*args).json == clean and episodes() == episodes("clean") and len(episodes()) == 500
    assert len(server.requests) == 2 * needed + faults.total() and faults.keys() == PASSING_FAULTS.keys()


def test_after_a_kill_only_requests_in_flight_are_sent_again(frontier, server):
    args = ["wordle", "customer_service", "--episodes", 10, "--concurrency", 8]
    clean, needed = frontier(*args, out="clean").json, Counter(map(json.dumps, server.requests))
    server.requests.clear()
    server.answer = lambda body: play_along(body) if len(server.requests) <= 150 else STALL
    command = ["frontier-eval", *args, "--model", "m", "--base-url", server.url, "--out", "e"]
    with subprocess.Popen([sys.executable, "-m", "abbel_cli", *map(str, command)]) as process:
        while process.poll() is None and not (server.busy >= 8 and len(lines("e/replies.jsonl")) == 150):
            time.sleep(0.02)
        process.kill()
    answered = Counter(map(json.dumps, server.requests[:150]))
    with Path("e/replies.jsonl").open("a") as log:
        log.write('{"request": "cut sho')
    with serving() as moved:
        server.url = moved.url
        assert frontier(*args).json == clean and episodes() == episodes("clean")
        assert frontier(*args).json == clean
    assert answered + Counter(map(json.dumps, moved.requests)) == needed
    assert len(lines("e/replies.jsonl")) == needed.total()


def test_the_same_command_finds_its_folder_and_more_rows_join_it(frontier, server, abbel):
    first, bought = frontier("wordle", "--episodes", 2, out=None).json, len(server.requests)
    assert frontier("wordle", "--episodes", 2, out=None).json == first and len(server.requests) == bought
    assert frontier("wordle", "mastermind", "--episodes", 2, out=None).json[:3] == first
    (folder,) = Path("evals").iterdir()
    assert frontier("wordle", "--temperature", 0, out=folder).refused("temperature")
    command = ["eval", "wordle", "--model", "m", "--base-url", server.url, "--episodes", 2, "--json"]
    first, bought = abbel(*command).json, len(server.requests)
    assert abbel(*command).json == first and len(server.requests) == bought


def test_a_dry_run_gives_a_bound_that_the_worst_model_reaches(frontier, server):
    args = ["wordle", "murder_mystery", "--mode", "history", "--episodes", 2]
    bound = sum(row["max_calls"] for row in frontier(*args, "--dry-run").json)
    assert not server.requests and not Path("e").exists()
    server.answer = lambda body: "<answer>wrong</answer>"
    assert frontier(*args).code == 0 and len(server.requests) == bound
    rows = frontier(*args, "--mode", "belief", "--dry-run").json
    assert [row["max_calls"] for row in rows] == [0, 18, 0, 30]
    frontier(*args, "--mode", "belief")
    assert len(server.requests) <= bound + 48


@pytest.mark.parametrize("command", ["frontier-eval", "eval"])
def test_max_cost_covers_simulator_and_judge_and_wastes_nothing(frontier, abbel, server, command):
    def run(out, *flags):
        urls = ["--base-url", server.url, "--simulator-url", server.url]
        return abbel(command, "guess_my_city", "--model", "m", *urls, "--episodes", 20, "--out", out, "--json", *flags)

    clean, needed = run("clean").json, len(server.requests)
    server.requests.clear()
    for _ in range(2):
        stopped = run("e", "--max-cost", 50.5 * COST)
        assert stopped.code == 1 and "--max-cost" in stopped.err and "cost 0.05" in stopped.err
        assert 51 <= len(server.requests) == len(lines("e/replies.jsonl")) <= 52
    assert run("e", "--max-cost", 100).json == clean and len(server.requests) == needed


def test_max_cost_needs_prices_where_the_server_reports_no_cost(frontier, server):
    server.answer = lambda body: completion(play_along(body), cost=None)
    assert frontier("wordle", "--max-cost", 1).refused("--prices m=IN/OUT") and len(server.requests) == 1
    assert frontier("wordle", "--prices", "m=cheap").refused("--prices")
    assert frontier("wordle", "--max-cost", 0.0095, "--prices", "m=10/50").code == 1 and len(server.requests) == 10


def test_an_exhausted_account_stops_the_run_and_replies_on_their_way_are_kept(frontier, server):
    async def running_out(body):
        if len(server.requests) > 15:
            return error(402, "Insufficient credits")
        if len(server.requests) > 12:  # Four episodes must still be open, whichever ran first.
            while len(server.requests) <= 15:
                await asyncio.sleep(0.01)
            await asyncio.sleep(1)
        return play_along(body)

    server.answer = running_out
    assert frontier("wordle", "--episodes", 4, "--concurrency", 4).refused("out of credit", "Insufficient credits")
    assert len(lines("e/replies.jsonl")) == 15 and len(server.requests) == 16
    assert sum(row["episodes"] for row in json.loads(Path("e/summary.json").read_text())) == len(episodes()) > 0


def test_an_unknown_model_stops_the_run_and_its_correction_continues_it(frontier, server):
    server.answer = lambda body: error(404, "no such model") if body["model"] == "typo" else play_along(body)
    assert frontier("twenty_questions", "--episodes", 2, "--judge-model", "typo").refused("typo", "no such model")
    assert frontier("twenty_questions", "--episodes", 2).code == 0
    agents = [body for body in server.requests if body["model"] == "m"]
    assert len(agents) == sum(len(episode["calls"]) for episode in episodes())


def test_an_outage_is_no_loss_and_its_episode_continues_where_it_stopped(frontier, server):
    args = ["twenty_questions", "--mode", "history", "--episodes", 4]
    clean = frontier(*args, out="clean").json
    server.answer = lambda body: error(500) if body["messages"][0]["content"] == "JUDGE Otter" else play_along(body)
    result = frontier(*args)
    assert result.json[0]["errors"] == 1 and "repeat the command" in result.err
    server.answer = play_along
    assert frontier(*args).json == clean and len(lines("e/replies.jsonl")) == len(lines("clean/replies.jsonl"))


def test_a_key_goes_to_its_own_server_and_into_no_file(frontier, server, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "hunter2-router")
    monkeypatch.setenv("MINE", "hunter2-mine")
    with serving() as judge:
        result = frontier("guess_my_city", "--episodes", 1, "--api-key-env", "MINE", "--judge-url", judge.url)
    assert (server.keys, judge.keys) == ({"Bearer hunter2-mine"}, {None})
    assert result.code == 0 and "hunter2" not in result.out + result.err + written()


@pytest.mark.parametrize(
    "args",
    [
        ["frontier-eval", "wordle", "--model", "m", "--base-url"],
        ["eval", "wordle", "--model", "m", "--base-url"],
        ["train", "twenty_questions", "--simulator-url"],
        ["train", "wordle", "--grader", "domain", "--parser-model", "m", "--parser-url"],
    ],
)
def test_a_password_in_a_url_is_refused_unseen(abbel, server, args):
    result = abbel(*args, server.url.replace("//", "//me:hunter2@"))
    assert result.refused(args[-1], "environment variable") and "hunter2" not in result.err
    assert not server.requests and not list(Path().iterdir())


def test_the_defaults_are_the_papers(abbel, monkeypatch):
    """No request is made."""
    write_games(Path("data/games"))
    request = FrontierRequest(["twenty_questions"], ["deepseek/deepseek-r1", "qwen/qwen-2.5-7b-instruct"], ["belief"])
    plain, instruct = (recipe.for_evaluation(flags).values() for recipe, flags in request.cells())
    expected = {"base_url": OPENROUTER_URL, "simulator_url": OPENROUTER_URL, "reasoning_effort": "high"}
    expected |= {"episodes": 40, "concurrency": 100, "temperature": 0.7, "max_reply_tokens": None}
    assert expected.items() <= plain.items()
    assert ["<think>" in values["prompts"]["action"] for values in (plain, instruct)] == [False, True]


def test_mistakes_in_the_command_are_named(frontier, abbel):
    assert abbel("frontier-eval", "wordle").refused("--model")
    assert frontier("wordel").refused("did you mean wordle")
    assert frontier("wordle", "--mode", "memory").refused("mode", "memory")
    assert frontier("wordle", "wordle-paper").refused("Two of the games")
    assert frontier("wordle", "--api-key-env", "NO_SUCH_KEY").refused("NO_SUCH_KEY is not set")
    assert frontier("mastermind", "--letter-rule", "membership").refused("--letter-rule")
    assert not Path("e").exists()


@needs_real_server
def test_all_six_games_against_a_real_server(abbel, smol):
    write_games(Path("data/games"))
    # A model this small writes no tags, so its whole reply is taken as its move.
    for game in GAMES:
        Path(f"{game}.yaml").write_text(f"env: {game}\nprompts:\n  tags: false\n")
    sizes = [
        "--episodes",
        1,
        "--max-turns",
        2,
        "--max-reply-tokens",
        24,
        "--simulator-max-tokens",
        6,
        "--judge-max-tokens",
        4,
    ]
    with real_server() as url:
        models = ["--base-url", url, "--model", smol, "--simulator-model", smol, "--mode", "belief"]
        rows = abbel("frontier-eval", *(f"{game}.yaml" for game in GAMES), *models, *sizes, "--out", "e", "--json").json
    assert [(row["env"], row["errors"]) for row in rows] == [(game, 0) for game in GAMES]
    assert all(row["prompt_tokens"] > row["reply_tokens"] > 0 for row in rows)
    assert any("unread_verdicts" in row for row in rows)
