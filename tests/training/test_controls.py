"""The algorithm's controls, each against a plain reference."""

import json
import math
from pathlib import Path

import pytest
import torch

from abbel_cli import Call, Episode, Turn
from abbel_cli.core.episode_files import read_episodes
from abbel_cli.core.records import Tokens
from abbel_cli.core.settings import PAPER_SETTINGS, TrainSettings
from abbel_cli.learner.objective import Objective
from abbel_cli.runs.folder import Run
from abbel_cli.runs.recipe import load_recipe
from abbel_cli.training.advantages import assign_advantages, training_samples
from abbel_cli.training.loop import learning_rate
from abbel_cli.training.losses import clipped
from tests.support.learning import EVERY_CONTROL, assert_close, gradients, learner_for, rows
from tests.support.models import plain_distributions, stock


def episode(reward, *turn_rewards, replies=None):
    turns = [Turn(action="", observation="", reward=one) for one in turn_rewards]
    shapes = [(kind, turn) for turn in range(len(turns)) for kind in ("action", "belief")][:-1]
    calls = [
        Call(reply="", kind=kind, turn=turn, prompt_tokens=2, reply_tokens=1, tokens=Tokens([1, 2], reply, []))
        for (kind, turn), reply in zip(shapes, replies or [[3]] * len(shapes))
    ]
    return Episode(env="", mode="", task={}, group=0, end="finished", reward=reward, turns=turns, calls=calls)


def advantages(group, **settings):
    assign_advantages(group, checked := TrainSettings(**settings))
    return [sample.advantage for sample in training_samples(group, checked)]


def test_the_mean_baseline_is_not_divided_by_the_deviation():
    assert advantages([episode(4, 0), episode(0, 0)], advantage="mean") == [2, -2]


def test_each_call_gets_the_return_that_it_can_affect():
    # The returns are [1 + 0.5 * 4, 4] and [0.5 * 2, 2]: the score's reward comes in the last turn.
    group = [episode(5, 1, 0), episode(2, 0, 2)]
    assert advantages(group, advantage="mean", discount=0.5) == [1, 1, 1, -1, -1, -1]
    group = [episode(4, 4, 0), episode(2, 0, 2)]
    assert advantages(group, advantage="mean", discount=0.5) == [1.5, -1, -1, -1.5, 1, 1]


def test_without_discounting_a_final_reward_gives_plain_grpo():
    def group():
        return [episode(1, 0), episode(0, 0, 0, 0), episode(0.5, 0, 0)]

    assert advantages(group(), discount=1) == advantages(group())


@pytest.mark.parametrize("mean", ["tokens", "episodes", "constant"])
def test_each_mean_of_the_loss_matches_the_plain_reference(tiny, mean):
    group = [episode(1, 0, 0, replies=[[4, 5], [6], [7, 8, 9]]), episode(0, 0, replies=[[4, 9]])]
    assign_advantages(group, settings := TrainSettings(loss_mean=mean, max_reply_tokens=10))
    learner, model = learner_for(tiny(), objective=Objective(clipped), moved=False), stock(tiny().folder)
    learner.backward(training_samples(group, settings))
    losses = [-one.advantage * torch.cat([logprobs(model, call.tokens) for call in one.calls]) for one in group]
    total = torch.cat(losses).sum()
    {"tokens": total / 8, "episodes": sum(one.mean() for one in losses) / 2, "constant": total / 20}[mean].backward()
    assert_close(gradients(learner), {name: weight.grad for name, weight in model.named_parameters()})


def logprobs(model, tokens):
    kept = [place for place in range(len(tokens.reply)) if place not in tokens.inserted]
    return plain_distributions(model, tokens.prompt, tokens.reply)[kept, torch.tensor(tokens.reply)[kept]]


def test_a_second_update_is_clipped_against_the_policy_before_the_first(tiny, tmp_path):
    learner, batch = learner_for(tiny(), objective=Objective(clipped), moved=False, lr=0.01, micro_batch=100), rows()
    learner.accumulator.keeps_old_logprobs = True
    assert learner.update(batch).clipped == 0
    update = learner.backward(batch)
    learner.policy.save(tmp_path)
    model, old, losses = stock(tmp_path), stock(tiny().folder).requires_grad_(False), []
    for sample in batch:
        ratio, advantage = (logprobs(model, sample.tokens) - logprobs(old, sample.tokens)).exp(), sample.advantage
        loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        losses.append(loss.clamp(max=-3 * advantage) if advantage < 0 else loss)
    torch.cat(losses).mean().backward()
    assert update.clipped > 0.1
    assert_close(gradients(learner), {name: weight.grad for name, weight in model.named_parameters()})


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1] * 4), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_the_learning_rate_rises_and_then_follows_its_schedule(schedule, rates):
    settings = TrainSettings(lr=1, steps=6, warmup_steps=2, lr_schedule=schedule)
    assert [learning_rate(step, settings) for step in range(1, 7)] == pytest.approx([0.5, 1, *rates], abs=1e-4)


def test_tied_groups_are_replaced_and_the_reward_is_logged_before_that(abbel, toy_recipe):
    flags = ["--refill-ties", 6, "--steps", 1, "--turns", 1, "--max-calls", 1, "--max-reply-tokens", 3]
    result = abbel("train", toy_recipe, "--out", "run", *flags, "--json").json
    episodes = list(read_episodes(Path("run/episodes/step_1.jsonl")))
    trained = [one.advantage for one in episodes if one.advantage is not None]
    assert len(episodes) > len(trained) == 6 and all(trained)
    assert result["reward"] == pytest.approx(sum(one.reward for one in episodes) / len(episodes))


def test_a_run_with_every_control_resumes_exactly(abbel, toy_recipe):
    train = ["train", toy_recipe, *EVERY_CONTROL, "--steps", 4, "--save-every", 2, "--keep-optimizer", "all"]
    assert abbel(*train, "--out", "run").code == 0
    unbroken = (run := Run(Path("run"))).metrics(), (run.checkpoints.path(4) / "model.safetensors").read_bytes()
    run.checkpoints.path(4).rename("later")
    run.checkpoints.note_saved(2)
    assert "from step 2" in abbel(*train, "--out", "run").err
    assert (run.checkpoints.path(4) / "model.safetensors").read_bytes() == unbroken[1]
    assert [(line["loss"], line["lr"]) for line in run.metrics()] == [(one["loss"], one["lr"]) for one in unbroken[0]]


def test_a_warm_start_from_chat_messages_logs_its_loss(abbel, toy_recipe):
    turns = [("user", "Hello"), ("assistant", "abc"), ("user", "Again"), ("assistant", "abd")]
    Path("chat.jsonl").write_text(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}) + "\n")
    flags = ["--warm-start-from", "chat.jsonl", "--warm-start-steps", 12, "--warm-start-lr", 0.01, "--steps", 0]
    assert abbel("train", toy_recipe, *flags, "--out", "run").code == 0
    log = Path("run/checkpoints/step_0/warm_start.jsonl").read_text().splitlines()
    first, *_, last = (json.loads(line)["loss"] for line in log)
    assert first > math.log(100) > 2 * last
    Path("chat.jsonl").write_text('{"messages": [{"role": "user", "content": "Hello"}]}')
    assert abbel("train", toy_recipe, *flags, "--out", "other").refused("line 1", "no reply")


def test_a_users_environment_gets_the_measured_defaults_and_the_papers_keep_their_own():
    def defaults(target):
        return [getattr(load_recipe(target).for_training().settings, name) for name in PAPER_SETTINGS]

    assert defaults("whereabouts") == [8, 4, 0, 0]
    for target in ("combolock", "wordle", "lock-abbel-domain", "colbench-abbel"):
        assert defaults(target) == [16, 2, 0.01, 0.001]


def test_a_run_continues_with_the_defaults_that_it_began_with(abbel, toy_recipe):
    assert abbel("train", toy_recipe, "--out", "run").code == 0
    toy_recipe.write_text(
        json.dumps({k: v for k, v in json.loads(toy_recipe.read_text()).items() if k not in PAPER_SETTINGS})
    )
    result = abbel("train", toy_recipe, "--out", "run", "--steps", 3, "--json").json
    assert result["episodes"] == 3 * 2 and result["kl"] > 0
