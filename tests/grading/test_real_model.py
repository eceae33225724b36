"""Graders and modes with SmolLM2, which gets the terse prompts that it can follow untrained."""

import json
from pathlib import Path

import pytest

from abbel_cli.runs.folder import Run

ENV = """
from abbel_cli.envs.base import Environment, Game, Observation, Score

class Story(Environment):
    def tasks(self, split):
        return [{"text": "The key is red."}, {"text": "The old clock struck nine and the cat left the kitchen. " * 25}]

    def start(self, task, rng):
        return Listen(task["text"])

class Listen(Game):
    max_turns = 2

    def __init__(self, text):
        self.text = text

    async def step(self, action):
        return Observation(self.text)

    async def score(self, episode):
        return Score(0.0)
"""
RECIPE = """
env: story.py:Story
prompts:
  tags: false
  first_action: What is 2 + 2? Answer with one word.
  action: "{belief}\\nWhat is 2 + 2? Answer with one word."
  belief: "{recent}\\nName one thing from this text. Answer with one word."
"""


def test_reconstruction_separates_beliefs_on_short_and_on_long_observations(abbel, smol):
    Path("story.py").write_text(ENV)
    Path("story.yaml").write_text(RECIPE)
    flags = ["--steps", 1, "--tasks-per-step", 2, "--group-size", 6, "--max-reply-tokens", 40, "--lora-rank", 4]
    assert abbel("train", "story.yaml", "--model", smol, "--grader", "reconstruction", "--out", "run", *flags).code == 0
    episodes = [json.loads(line) for line in Run(Path("run")).episode_files()[1].open()]
    for long in (False, True):
        pairs = [pair for e in episodes if (len(e["task"]["text"]) > 100) == long for pair in e["pairs"]]
        assert any(pair["second_belief"] and abs(pair["advantages"][0]) > 0.7 for pair in pairs), pairs
    assert Run(Path("run")).metrics()[0]["logprob_gap"] < 0.08


def test_a_starting_model_that_cannot_parse_beliefs_is_refused(abbel, tiny):
    flags = ["--model", tiny().folder, "--warm-start-steps", 0, "--grader", "domain", "--vocab", "abc", "--length", 2]
    assert abbel("train", "combolock", *flags).refused("read 0%", "--parser-model")


@pytest.mark.parametrize(
    "flags",
    [
        ["--mode", "full"],
        ["--mode", "mem1"],
        ["--mode", "both"],
        ["--mode", "full-beliefs", "--grader", "reconstruction"],
        ["--belief-every", 2, "--grader", "outcome", "--belief-penalty", 0.01],
        ["--grader", "likelihood"],
        ["--belief-source", "history"],
        ["--belief-source", "frozen"],
        ["--belief-source", "frozen", "--lora-rank", 4],
        ["--reasoning-budget", 6, "--max-belief-tokens", 5, "--grader", "domain"],
    ],
    ids=lambda flags: " ".join(map(str, flags)),
)
def test_every_mode_and_grader_trains_and_evaluates_on_real_samples(abbel, tiny, flags):
    Path("r.yaml").write_text("extends: demo\ngrader: none\nprompts:\n  tags: " + str("mem1" in flags))
    small = [
        "--warm-start-steps",
        40,
        "--warm-start-lr",
        0.01,
        "--steps",
        2,
        "--tasks-per-step",
        3,
        "--max-reply-tokens",
        30,
    ]
    result = abbel(
        "train",
        "r.yaml",
        "--model",
        tiny().folder,
        "--precision",
        "fp32",
        "--kl-coef",
        0.01,
        *small,
        *flags,
        "--out",
        "run",
        "--json",
    )
    assert result.json["logprob_gap"] < 1e-4 and result.json["errors"] == 0
    assert ("pairs" in result.json) == ("--grader" in flags)
    assert [row["errors"] for row in abbel("eval", "--ckpts", "run", "--episodes", 3, "--json").json] == [0, 0]
