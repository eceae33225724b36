import asyncio
import json
import re

import pytest

from abbel_cli.agent.episode import EpisodeRunner
from abbel_cli.agent.players import ModelPlayer, TeacherPlayer
from abbel_cli.core.metrics import means
from abbel_cli.core.settings import TrainSettings
from abbel_cli.engines.clients import Clients
from abbel_cli.retrieval import client
from abbel_cli.runs.recipe import load_recipe
from abbel_cli.tasks.qa.environment import QA
from abbel_cli.tasks.qa.game import score_answers
from tests.support.qa import (  # noqa: F401
    mock_server,
    own_cache,
    passage,
    read_rows,
    write_questions,
    write_rows,
)
from tests.support.scripted import CharacterCounter, ScriptedEngine, believe, seen

BEATLES = [["The Beatles"], ["1969", "July 1969"]]
MODES = ["abbel", "full", "full-beliefs", "both", "mem1"]


@pytest.mark.parametrize(
    ("answer", "targets", "em", "f1"),
    [
        ("beatles!; 1969", BEATLES, 2, 2),
        ("1969; The Beatles", BEATLES, 0, 0),
        ("The Beatles", BEATLES, 1, 1),
        ("The Beatles; 1969; Paris", BEATLES, 2, 2),
        ("U.S.", [["US"]], 1, 1),
        ("Jean Paul Sartre", [["Jean-Paul Sartre"]], 0, 0.4),
        ("Wilhelm Röntgen", [["Wilhelm Conrad Röntgen"]], 0, 0.8),
        ("; 1969", [["A+"], ["1969"]], 1, 1),
        ("A+; 1969", [["A+"], ["1969"]], 2, 2),
        ("red blue", [["red; blue"]], 1, 1),
    ],
)
def test_scoring(answer, targets, em, f1):
    assert score_answers(answer, targets) == pytest.approx((em, f1))


@pytest.fixture
def data(tmp_path):
    return write_questions(tmp_path / "lands.jsonl", 80)


def play(script, own, split="train", **settings):
    """One episode and its game; by the teacher if there is no script."""

    async def run():
        env, checked = QA(QA.Settings(**own)), TrainSettings(max_prompt_tokens=10**5, **settings)
        player = ModelPlayer(ScriptedEngine(script), checked) if script else TeacherPlayer(checked, CharacterCounter())
        async with Clients() as clients:
            await env.open(clients)
            return await EpisodeRunner(env, player, checked, split, 0).run()

    return asyncio.run(run())


def reader(messages, sampling=None):
    """Knows only what its call shows it: searches for each capital that it has not read, then answers."""
    shown = seen(messages)
    known = dict(re.findall(r"Land(\d+) is (Town\d+)", shown))
    notes = " ".join(f"Land{n} is {town}" for n, town in known.items())
    if "updated belief" in messages[-1]["content"]:
        return believe(notes)
    asked = re.findall(r"capital of Land(\d+)\?", shown)
    unknown = [n for n in asked if n not in known]
    action = f"<search>Land{unknown[0]}</search>" if unknown else f"<answer>{'; '.join(map(known.get, asked))}</answer>"
    return f"<think>Not <search>this</search>.</think><memory>{notes}</memory>{action}"


@pytest.mark.parametrize("mode", MODES)
def test_a_careful_reader_earns_every_point_in_every_mode(data, mode):
    episode = play(reader, {"data": data, "objectives": 3}, mode=mode)
    assert (episode.reward, episode.success, episode.end) == (3, True, "finished")
    figures = means([episode])
    wanted = {"em": 3, "f1": 3, "em_per_question": 1, "em_lands": 3, "searches": 3, "end_finished": 1}
    assert {name: figures[name] for name in wanted} == wanted
    assert figures["scored_peak_tokens"] == figures["peak_working_tokens"] < figures["peak_tokens"]
    assert figures.get("scored_peak_belief_tokens") == figures.get("peak_belief_tokens")
    assert re.fullmatch(r'Doc 1\(Title: "Land(\d+)"\) The capital of Land\1 is Town\1\.', episode.turns[0].observation)


@pytest.mark.parametrize("mode", MODES)
def test_the_teacher_answers_from_what_it_has_read(data, mode):
    episode = play(None, {"data": data}, "warm-start", mode=mode)
    assert episode.reward == 2 and [turn.tag for turn in episode.turns] == ["search", "search", "answer"]
    if mode == "abbel":
        assert episode.turns[0].belief == f"1. {episode.task['answers'][0][0]}\n2. (open)"


def test_the_teacher_invents_no_answer(data, tmp_path):
    corpus = write_rows(tmp_path / "other.jsonl", [passage(999)])
    episode = play(None, {"data": data, "corpus": corpus}, "warm-start")
    assert (episode.reward, episode.turns[-1].action) == (0, "unknown; unknown")


def test_the_teacher_reads_only_what_the_agent_is_shown(data):
    assert play(None, {"data": data}, "warm-start", max_observation_tokens=14).reward == 0


@pytest.mark.parametrize(("objectives", "turns"), [(4, 6), (5, 20)])
def test_hints_count_down_to_the_real_limit_and_the_last_search_is_not_sent(data, objectives, turns):
    episode = play(lambda *_: "<search>capital</search>", {"data": data, "objectives": objectives}, mode="full")
    assert (episode.end, episode.reward, episode.metrics["searches"]) == ("out_of_turns", 0, turns - 1)
    hints = [call.messages[-1]["content"] for call in episode.calls]
    assert [int(re.search(r"(\d+) turns left", hint)[1]) for hint in hints[1:-1]] == list(range(turns - 1, 1, -1))
    assert len(hints) == turns and "last turn" in hints[-1] and "scored_peak_tokens" not in episode.metrics


@pytest.mark.parametrize("failures", [2, 100])
def test_an_outage_is_retried_and_counted_but_never_scored(data, monkeypatch, failures):
    monkeypatch.setattr(client, "BACKOFF_S", 0)
    statuses = iter([200, *[503] * failures])

    def answer(request, body):
        n = json.loads(body)["queries"][0].removeprefix("Land")
        return next(statuses, 200), {"result": [[{"document": passage(n), "score": 1}]]}

    with mock_server(answer) as url:
        figures = means([play(reader, {"data": data, "retriever_url": url})])
    wanted = (2, 0, 2) if failures == 2 else (None, 1, None)
    assert (figures["reward"], figures["errors"], figures.get("retriever_retries")) == wanted


def test_tasks_keep_to_one_source_and_use_each_question_once_a_pass(abbel, data, tmp_path):
    write_rows(tmp_path / "sums.jsonl", [{"question": f"{n} plus 1", "answer": n + 1} for n in range(50)])
    assert abbel("prepare-data", "qa", "--from", data, "--from", "sums.jsonl").code == 0
    env = QA(QA.Settings(data=tmp_path / "data" / "qa", objectives=4))
    size = 16 // 4 + 10 // 4
    first, second = ([env.draw("test", start + n, 0) for n in range(size)] for start in (0, size))
    assert len({question for task in first for question in task["questions"]}) == 4 * size
    assert all(name.startswith(task["source"]) for task in first for name in task["ids"])
    trained = [str(env.draw("train", n, 0)) for n in range(2 * env.questions.task_count("train", 4))]
    assert first == second and len(set(trained)) == len(trained)
    assert {env.draw("warm-start", n, 0)["source"] for n in range(30)} == {"lands"}
    assert abbel("train", "qa", "--data", "data/qa").refused("sums", "--corpus")


def test_one_eval_covers_every_number_of_objectives_on_the_same_tasks(abbel, data, tmp_path):
    def model(request, body):
        reply = {"message": {"content": reader(json.loads(body)["messages"])}, "finish_reason": "stop"}
        return 200, {"choices": [reply], "usage": {"prompt_tokens": 900, "completion_tokens": 30}}

    tasks = []
    with mock_server(model) as url:
        for mode in ("abbel", "mem1"):
            flags = ["--data", data, "--model", "m", "--base-url", url, "--mode", mode, "--episodes", 2, "--out", mode]
            rows = abbel("eval", "nqhotpotqa", "--objectives", "1,2,4,8,16", *flags, "--json").json
            assert sorted((row["objectives"], row["em"]) for row in rows) == [(n, n) for n in (1, 2, 4, 8, 16)]
            episodes = read_rows(tmp_path / mode / "episodes.jsonl")
            tasks.append({(e["variant"]["objectives"], e["index"]): e["task"] for e in episodes})
    assert tasks[0] == tasks[1] and len(tasks[0]) == 10


def test_training_and_evaluation_search_in_process(abbel, tiny, data, tmp_path):
    flags = ["--data", data, "--model", tiny().folder, "--max-reply-tokens", 4, "--max-turns", 2, "--out", "run"]
    flags += ["--warm-start-steps", 1, "--warm-start-episodes", 1, "--steps", 1, "--tasks-per-step", 1]
    result = abbel("train", "qa", *flags, "--lora-rank", 2)
    assert result.code == 0, result.err
    assert read_rows(tmp_path / "run" / "metrics.jsonl")[0]["em"] == 0
    rows = abbel("eval", "--ckpts", "run", "--steps", 1, "--episodes", 1, "--json").json
    assert [(row["objectives"], row["errors"]) for row in rows] == [(2, 0)]


def test_mistakes_are_named_before_a_model_loads(abbel, data, tmp_path):
    train = ["train", "qa", "--data", data]
    assert abbel("train", "qa").refused("--data")
    assert abbel(*train, "--objectives", "0").refused("objectives", "whole numbers")
    assert abbel(*train, "--objectives", 61).refused("61 train questions")
    assert abbel(*train, "--retriever-url", "localhost:8013").refused("not a URL")
    assert abbel("train", "qa", "--data", tmp_path).refused("not a prepared folder")
    with mock_server(lambda *_: (500, b"")) as url:
        assert abbel(*train, "--retriever-url", url).refused(url, "abbel retriever up")
        assert abbel(*train, "--retriever-url", url, "--corpus", data).refused("--corpus")


@pytest.mark.parametrize(
    ("name", "mode", "penalty", "limit"),
    [
        ("abbel", "abbel", 0, 4096),
        ("abbel-penalty", "abbel", 0.01, 4096),
        ("full", "full", 0, 16384),
        ("mem1", "mem1", 0, 4096),
    ],
)
def test_the_papers_recipes(name, mode, penalty, limit):
    recipe = load_recipe(f"qa-{name}")
    train, test = recipe.for_training(), recipe.for_evaluation({})
    settings = train.settings
    assert (settings.mode, settings.belief_penalty, settings.prompt_limit, settings.steps) == (
        mode,
        penalty,
        limit,
        260,
    )
    assert (train.env_settings.objectives, test.env_settings.objectives) == (2, (1, 2, 4, 8, 16))
