"""A server is killed in the middle of a step, and comes back. No episode may show that it was gone."""

import json
import threading
from itertools import count
from pathlib import Path

import pytest

from abbel_cli.engines.chat import ChatFormat
from abbel_cli.evaluation.store import read_episodes
from tests.soak.processes import Process, command
from tests.support.provider import TOPICS, serving, write_games
from tests.support.qa import free_port, is_open, write_questions


def serve_models(port):
    with serving(port=port):
        threading.Event().wait()


class Service:
    def __init__(self, start):
        self.port, self._start, self.deaths = free_port(), start, 0
        self.url = f"http://127.0.0.1:{self.port}"
        self._return = threading.Thread(target=self._up)
        self._return.start()
        self._return.join()

    def _up(self):
        self.process = self._start(self.port)
        assert self.process.until(lambda: is_open(self.port)), self.process.output

    def die(self, seconds):
        if not self._return.is_alive():
            self.process.stop()
            self.deaths += 1
            self._return = threading.Timer(seconds, self._up)
            self._return.start()

    def close(self):
        self._return.join()
        self.process.stop()


def outcomes(folder):
    episodes = [
        episode for file in Path(folder).rglob("*.jsonl") if "episodes" in str(file) for episode in read_episodes(file)
    ]
    return sorted(
        json.dumps([e.step, e.index, e.reward, e.advantage, e.end, [t.observation for t in e.turns]]) for e in episodes
    )


def move(ids):
    """A tiny model's first token, as a reply that the games can read."""
    choice = ids[0] if ids else 0
    answer = f"{TOPICS[choice % 5]}" if choice % 2 else "; ".join([f"Town{choice // 2 % 8}"] * 2)
    return (f"<search>Land{choice % 8}</search>" if choice % 3 else "") + f"<answer>{answer}</answer><belief>b</belief>"


@pytest.mark.parametrize("role", ["retriever", "simulator", "api"])
def test_no_reward_is_changed_by_an_outage(abbel, tiny, monkeypatch, request, soak, rng, role):
    training = ["--model", tiny().folder, "--precision", "fp32", "--max-reply-tokens", 2, "--lr", 0]
    training += ["--steps", 8 if soak else 3, "--tasks-per-step", 4, "--warm-start-steps", 0]
    if role == "retriever":
        abbel("prepare-data", "qa", "--from", write_questions(Path("nq.jsonl"), 8), "--out", "data")
        service = Service(lambda port: command("serve-retriever", "--corpus", "data", "--port", port))
        args = ["train", "qa", "--data", "data", "--retriever-url", service.url, *training]
    else:
        service = Service(lambda port: Process(serve_models, port))
        game = ["twenty_questions", "--data", write_games(Path("games")), "--simulator-url", f"{service.url}/v1"]
        hosted = ["--base-url", f"{service.url}/v1", "--model", "m", "--episodes", 200 if soak else 40]
        args = ["train", *game, *training] if role == "simulator" else ["eval", *game, *hosted, "--concurrency", 8]
    request.addfinalizer(service.close)
    monkeypatch.setattr(ChatFormat, "decode", lambda self, ids: move(ids))
    assert abbel(*args, "--out", "clean").code == 0

    from abbel_cli.agent.episode import EpisodeRunner

    calls, ask = count(), EpisodeRunner.ask
    fatal = set(rng.sample(range(10, 250 if soak else 50), 4 if soak else 1))

    def ask_and_kill(*args):
        if next(calls) in fatal:
            service.die(rng.uniform(0.1, 1))
        return ask(*args)

    monkeypatch.setattr(EpisodeRunner, "ask", ask_and_kill)
    assert abbel(*args, "--out", "broken").code == 0 < service.deaths
    assert outcomes("broken") == outcomes("clean")
    assert len({json.loads(outcome)[2] for outcome in outcomes("clean")} - {None}) > 1, "the rewards tell nothing"
