import asyncio
import json
import socket

import pytest

from abbel_cli.agent.episode import EpisodeRunner
from abbel_cli.agent.players import ModelPlayer
from abbel_cli.core.settings import TrainSettings
from abbel_cli.engines.clients import Clients
from abbel_cli.engines.http import HttpEngine
from abbel_cli.grading.base import make_grader
from abbel_cli.grading.pairs import PairGrading
from abbel_cli.runs.recipe import load_recipe, shipped_recipes
from abbel_cli.sandbox.jail import JAILS
from abbel_cli.tasks.colbench.data import read_tasks
from abbel_cli.tasks.colbench.environment import LAST_TURN, ColBench
from abbel_cli.tasks.colbench.simulator import NO_ANSWER, LeakGuard
from abbel_cli.util.concurrency import gather
from abbel_cli.util.errors import PromptTooLong
from tests.support.colbench import REAL_TASKS, needs_real_tasks, shipping_task, write_tasks
from tests.support.scripted import ScriptedEngine, believe, play, seen

TASK = shipping_task()
REFERENCE = TASK["ground_truth"]
ASK, SUBMIT = "<ask>What is the fee?</ask>", f"<code>{REFERENCE}</code>"
ANSWER = "Five, plus two for each kilo."


@pytest.fixture
def colbench(tmp_path):
    """colbench(script) is an opened environment with one task, whose simulator follows the script."""

    def build(script=lambda *_: ANSWER, **settings):
        class Scripted(Clients):
            async def model(self, *address):
                return script if hasattr(script, "generate") else ScriptedEngine(script)

        data = write_tasks(tmp_path / "tasks.jsonl", [5])
        env = ColBench(ColBench.Settings(data=data, simulator_model="user", **settings))
        asyncio.run(env.open(Scripted()))
        return env

    return build


@pytest.mark.parametrize("mode", ["abbel", "full", "full-beliefs", "both", "mem1"])
def test_an_episode_in_each_mode_keeps_each_sides_secrets(colbench, mode):
    env = colbench()
    ask = f"<think>PRIVATE</think><memory>PRIVATE</memory>{ASK}"
    beliefs = [] if mode in ("full", "mem1") else [believe("PRIVATE")]
    episode = play([ask, *beliefs, ask, *beliefs, SUBMIT], env, mode=mode)
    assert (episode.end, episode.reward, episode.success) == ("finished", 1, True)
    assert episode.metrics == {"pass_rate": 1, "submitted": 1, "questions": 2, "withheld_replies": 0, "unanswered": 0}
    prompts = [seen(call.messages) for call in episode.calls]
    assert all(TASK["problem_description"] in text and "cost * 3" not in text and "701" not in text for text in prompts)
    assert (ANSWER in prompts[-1]) == (mode != "abbel")
    messages, sampling = env.simulator.calls[-1]
    told = seen(messages)
    assert REFERENCE in told and told.count("What is the fee?") == 2 and ANSWER in told
    assert "PRIVATE" not in told and "701" not in told and (sampling.temperature, sampling.max_tokens) == (0, 400)


def test_a_partial_pass_is_no_success(colbench):
    episode = play(["<code>shipping = lambda weight, express: 5 + weight * 2</code>"], colbench())
    assert (episode.reward, episode.success) == (0.75, False)


@pytest.mark.parametrize(("last", "end", "reward"), [(SUBMIT, "finished", 1), (SUBMIT + ASK, "out_of_turns", 0)])
def test_the_tenth_turn_is_the_last_and_a_question_wins_over_code(colbench, last, end, reward):
    env = colbench()
    episode = play([ASK, believe("x")] * 9 + [last], env, split="test")
    assert (episode.end, episode.reward, len(episode.calls), len(env.simulator.calls)) == (end, reward, 19, 9)
    actions = [seen(call.messages) for call in episode.calls[::2]]
    assert "this one: 9." in actions[0] and [LAST_TURN in text for text in actions] == [False] * 9 + [True]


def test_a_slip_scores_0_under_the_papers_rule(colbench):
    episode = play([ASK, "no tags"], colbench(), on_slip="end")
    assert (episode.end, episode.reward, episode.metrics["submitted"]) == ("parse_failure", 0, 0)


@pytest.mark.parametrize(
    ("replies", "shown", "withheld"),
    [
        ([REFERENCE, ANSWER], ANSWER, 1),
        ([REFERENCE] * 3, NO_ANSWER, 3),
        ([f"<think>{REFERENCE}</think>{ANSWER}"], ANSWER, 0),
        (["word " * 200], "word " * 80, 0),
        ([""], NO_ANSWER, 0),
        ([PromptTooLong()], NO_ANSWER, 0),
    ],
    ids=range(6),
)
def test_what_the_agent_is_shown_of_a_reply(colbench, replies, shown, withheld):
    env = colbench(replies)
    episode = play([ASK, SUBMIT], env, mode="full")
    assert episode.turns[0].observation == shown
    assert (episode.metrics["withheld_replies"], episode.metrics["unanswered"]) == (withheld, shown == NO_ANSWER)
    assert len({(seen(messages), sampling.temperature) for messages, sampling in env.simulator.calls}) == len(replies)


@pytest.mark.parametrize(
    ("answer", "leaks"),
    [
        (" ".join(REFERENCE.split()), True),
        ("Sure: `cost=5+weight*2`, `if express: cost=cost*3`.", True),
        ("def shipping(w, e):\n  c = 5 + 2 * w", True),
        ("```\nanything\n```", True),
        ("Use def shipping(weight, express): the first is in kilos.", False),
        ("The base is 5 + weight * 2, and express triples it.", False),
        ("If express is set, return three times the cost.", False),
    ],
)
def test_the_leak_guard_tells_code_from_answers(answer, leaks):
    assert LeakGuard(TASK["problem_description"], REFERENCE).leaks(answer) == leaks


def test_an_exact_message_may_be_given():
    message = "Sorry: that code (A-1, B-2 or C-3) is not known, so see https://example.com/help?page=2&lang=en."
    assert not LeakGuard("def f(x)", f"def f(x):\n    return x or {message!r}").leaks(f'It should say "{message}"')


@needs_real_tasks
def test_no_real_reference_gets_past_the_leak_guard():
    for task in read_tasks(REAL_TASKS):
        description, reference = task["problem_description"], task["ground_truth"]
        guard = LeakGuard(description, reference)
        copies = [reference, reference[:400], " ".join(reference.split()), reference.split("\n", 1)[-1]]
        assert all(map(guard.leaks, copies)) and not guard.leaks(description), task["row"]


def test_a_simulators_outage_is_an_error_and_no_score(colbench):
    async def main(env, url):
        settings = TrainSettings()
        async with HttpEngine(url, "user", attempts=2, backoff_s=0) as env.simulator:
            return await EpisodeRunner(env, ModelPlayer(ScriptedEngine([ASK]), settings), settings, "train", 0).run()

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        episode = asyncio.run(main(colbench(), f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"))
    assert (episode.end, episode.reward) == ("error", None) and "failed 2 times" in episode.error


def test_one_episode_plays_on_while_another_waits_for_the_simulator(colbench):
    finished = asyncio.Event()

    class Slow(ScriptedEngine):
        async def generate(self, messages, sampling):
            await asyncio.wait_for(finished.wait(), 30)
            return await super().generate(messages, sampling)

    env, settings = colbench(Slow([ANSWER])), TrainSettings(mode="full")

    async def episode(script):
        result = await EpisodeRunner(env, ModelPlayer(ScriptedEngine(script), settings), settings, "train", 0).run()
        finished.set()
        return result.reward

    assert asyncio.run(gather([episode([ASK, SUBMIT]), episode([SUBMIT])])) == [1, 1]


def graded(env, engine, recipe):
    settings = load_recipe(recipe).for_training().settings

    async def main():
        observer = PairGrading(make_grader(settings), engine, settings)
        return await EpisodeRunner(env, ModelPlayer(engine, settings), settings, "train", 0, observer=observer).run()

    return asyncio.run(main())


class Believer(ScriptedEngine):
    """Asks once and writes a good belief, then a poor one. It codes well from the good one."""

    def __init__(self):
        beliefs, self.targets = iter(["GOOD", "POOR"]), set()

        def script(messages, sampling):
            text = seen(messages)
            if "updated belief" in text:
                return believe(next(beliefs))
            return SUBMIT if "GOOD" in text else "<code>shipping = lambda *_: 1407</code>" if "POOR" in text else ASK

        super().__init__(script)

    async def score(self, context, *targets):
        self.targets |= set(targets)
        return [[-64.0 if "GOOD" in context else -80.0] for _ in targets]


def test_the_outcome_grader_scores_code_written_from_each_belief(colbench):
    env = colbench()
    episode = graded(env, Believer(), "colbench-abbel-outcome")
    assert [pair.grades for pair in episode.pairs] == [(1, 0.25)]
    assert (episode.reward, episode.metrics["questions"], len(env.simulator.calls)) == (1, 1, 1)


@pytest.mark.parametrize(
    ("recipe", "spans", "target"),
    [
        ("reconstruction", 1, ANSWER),
        ("reconstruct-exchange", 2, "What is the fee?"),
        ("reconstruct-all", 3, "Nothing is known"),
        ("reconstruct-reference", 1, REFERENCE),
    ],
    ids=range(4),
)
def test_each_reconstruction_recipe_scores_its_own_text(colbench, recipe, spans, target):
    engine = Believer()
    episode = graded(colbench(), engine, f"colbench-abbel-{recipe}")
    assert [pair.grades for pair in episode.pairs] == [(-1 * spans, -1.25 * spans)]
    assert any(text.startswith(target) for text in engine.targets)


def test_the_recipes_are_valid():
    names = [name for name in shipped_recipes() if name.startswith("colbench-")]
    assert {"colbench-full", "colbench-abbel", "colbench-abbel-reconstruction"} <= set(names)
    for name in names:
        assert load_recipe(name).for_evaluation({}).settings.episodes == 1024
        assert load_recipe(name).for_training().settings.eval_every == 50


def test_train_then_eval_with_a_local_simulator(abbel, tiny, tmp_path):
    data = write_tasks(tmp_path / "tasks.jsonl")
    recipe = {"env": "colbench", "data": str(data), "max_turns": 2, "max_reply_tokens": 4, "steps": 1}
    recipe |= {"model": str(tiny().folder), "simulator_model": str(tiny("qwen2").folder), "engine": "embedded"}
    (tmp_path / "r.yaml").write_text(json.dumps({**recipe, "tasks_per_step": 2, "lora_rank": 0, "eval_every": 1}))
    assert abbel("train", "r.yaml", "--eval-episodes", 2, "--out", "run", "--json").json["val_pass_rate"] == 0
    rows = abbel("eval", "--ckpts", "run", "--episodes", 6, "--out", "scores", "--json").json
    assert [(row["step"], row["errors"], row["pass_rate"]) for row in rows] == [(0, 0, 0), (1, 0, 0)]
    tested = {json.loads(line)["task"]["row"] for line in (tmp_path / "scores/episodes.jsonl").read_text().splitlines()}
    assert len(tested) == 2


def test_without_a_sandbox_training_is_refused(abbel, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delitem(JAILS, "Landlock")
    data = write_tasks(tmp_path / "tasks.jsonl")
    assert abbel("train", "colbench", "--data", data, "--simulator-model", "x").refused("bubblewrap")
    assert abbel("train", "colbench", "--data", data).refused("--simulator-model")
