"""A mode, a grader, an advantage and a loss from the user's own file."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from abbel_cli.core.episode_files import read_episodes
from abbel_cli.learner.objective import Objective
from abbel_cli.runs.folder import Run
from abbel_cli.runs.recipe import SHIPPED
from tests.support.learning import assert_close, gradients, learner_for, rows
from tests.support.models import plain_distributions, stock

MODE = ("--mode", "first_and_latest.py:FirstAndLatest")
OWN = (*MODE, "--advantage", "leave_one_out.py:leave_one_out", "--loss", "sequence_loss.py:gspo")
GRADER = """
from abbel_cli import BeliefGrader

class Short(BeliefGrader):
    class Settings(BeliefGrader.Settings):
        ideal: int = 1

    weight = 3.0

    async def __call__(self, case):
        return -abs(len(case.belief) - self.settings.ideal)
"""


@pytest.fixture
def train(abbel, tiny):
    shutil.copytree(SHIPPED / "examples", ".", dirs_exist_ok=True)
    Path("short.py").write_text(GRADER)
    lock = {"env": "combolock", "max_attempts": 2, "model": str(tiny().folder), "precision": "fp32", "steps": 1}
    lock |= {"tasks_per_step": 2, "max_reply_tokens": 4, "warm_start_steps": 0, "test": {"episodes": 2}}
    Path("lock.yaml").write_text(json.dumps(lock))
    return lambda *flags: abbel("train", "lock.yaml", "--out", "run", *flags)


def test_the_examples_train_and_their_code_is_copied_and_fingerprinted(train):
    assert train(*OWN, "--latest", 1).code == 0
    episode = next(read_episodes(Path("run/episodes/step_1.jsonl")))
    assert episode.mode == "FirstAndLatest" and episode.calls[-1].messages[-1]["content"].count("Your action") == 2
    assert {file.stem for file in Path("run/code").iterdir()} == {"first_and_latest", "leave_one_out", "sequence_loss"}
    assert train(*OWN, "--steps", 2).refused("latest")
    Path("sequence_loss.py").write_text(Path("sequence_loss.py").read_text() + "# edited")
    assert train(*OWN, "--latest", 1, "--steps", 2).refused("sequence_loss.py", "changed")


def test_code_that_only_a_run_names_needs_trust(train, abbel):
    assert train(*OWN, "--latest", 1).code == 0
    source = Path(MODE[1].partition(":")[0])
    original = source.read_text()
    source.write_text("open('ran', 'w')")
    assert abbel("eval", "--ckpts", "run").refused("mode", "--trust-code")
    assert abbel("eval", "wordle", "--ckpts", "run").refused("mode", "--trust-code")
    assert abbel("train", "run", "--out", "again").refused("--trust-code")
    assert abbel("eval", "--ckpts", "run", "--mode", "full").code == abbel("report", "run").code == 0
    assert not Path("ran").exists()
    source.write_text(original)
    assert [row["mode"] for row in abbel("eval", "--ckpts", "run", *MODE, "--json").json] == ["FirstAndLatest"] * 2
    assert abbel("eval", "--ckpts", "run", "--trust-code", "--latest", 3).code == 0


def test_a_components_settings_are_flags_only_beside_it(train):
    assert "--latest" in train(*MODE, "--help").out and train("--latest", 1).refused("--latest")
    assert train("--grader", "domain", "--reconstruct", "all").refused("--grader reconstruction")
    assert train("--mode", "short.py:Short").refused("subclass of abbel_cli.Memory")


def test_a_grader_carries_its_settings_and_traits(abbel, toy_recipe):
    Path("short.py").write_text(GRADER)
    own = {"grader": "short.py:Short", "ideal": 500, "prompts": {"tags": False}, "max_reply_tokens": 400, "steps": 1}
    toy_recipe.write_text(json.dumps(json.loads(toy_recipe.read_text()) | own | {"tasks_per_step": 6}))
    assert abbel("train", toy_recipe, "--out", "run").code == 0
    pairs = [pair for episode in read_episodes(Run(Path("run")).episode_files()[1]) for pair in episode.pairs]
    pair = next(pair for pair in pairs if pair.second_belief and pair.grades[0] != pair.grades[1])
    assert pair.grades[1] == len(pair.second_belief) - 500
    assert abs(pair.advantages[0]) == pytest.approx(3 * 0.5**0.5, abs=1e-3)
    assert abbel("train", toy_recipe, "--grader", "none", "--dry-run").code == 0


@pytest.mark.parametrize(("micro_batch", "chunk"), [(4096, 2**24), (60, 3 * 320)])
def test_a_loss_of_whole_sequences_matches_the_plain_reference(tiny, micro_batch, chunk):
    def variance(tokens):
        return tokens.advantage * (tokens.logprob - tokens.sequence_mean(tokens.logprob)) ** 2

    learner = learner_for(tiny(), objective=Objective(variance), micro_batch=micro_batch, moved=False)
    learner.accumulator.head.chunk_logits = chunk
    update, model, losses = learner.backward(rows()), stock(tiny().folder), []
    for sample in rows():
        tokens = sample.tokens
        kept = [place for place in range(len(tokens.reply)) if place not in tokens.inserted]
        logprobs = plain_distributions(model, tokens.prompt, tokens.reply)[kept, torch.tensor(tokens.reply)[kept]]
        losses.append(sample.advantage * (logprobs - logprobs.mean()) ** 2)
    (loss := torch.cat(losses).mean()).backward()
    assert update.loss == pytest.approx(loss.item(), abs=1e-5)
    assert_close(gradients(learner), {name: weight.grad for name, weight in model.named_parameters()})
