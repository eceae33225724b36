"""Imitating the environment's teacher through the same learner, so that a small model can begin."""

import math
import random
from collections.abc import Sequence
from pathlib import Path

import torch

from abbel_cli.agent.batch import play_all
from abbel_cli.agent.episode import Play
from abbel_cli.agent.players import TeacherPlayer
from abbel_cli.agent.records import Episode
from abbel_cli.envs.base import Environment
from abbel_cli.progress import Progress
from abbel_cli.seeds import derive_seed
from abbel_cli.training.learner import build_learner
from abbel_cli.training.loss import Objective
from abbel_cli.training.packing import Row
from abbel_cli.training.plan import Plan
from abbel_cli.training.policy import save_model

_WARM_UP = 0.1


async def warm_start(plan: Plan, env: Environment, out: Path, progress: Progress) -> None:
    """Train on the teacher's episodes, played through the one loop, and save the result as a plain model."""
    settings = plan.settings
    steps, peak = settings.warm_start_steps or 0, settings.warm_start_lr or 0.0
    stored = None
    if settings.warm_start_from:
        from abbel_cli.training.demonstrations import stored_episodes

        stored = stored_episodes(settings.warm_start_from)
    learner = build_learner(plan.budget, settings, Objective(imitate=True), sleeps=True)
    progress.begin("Warm start", steps)
    for step in range(steps):
        learner.optimizer.set_lr(peak * _schedule(step, steps))
        if stored:
            rng = random.Random(derive_seed(settings.seed, "warm-start", step))
            episodes: Sequence[Episode] = rng.sample(stored, min(settings.warm_start_episodes, len(stored)))
        else:
            episodes = await _teacher_episodes(plan, env, step)
        calls = [call for episode in episodes if not episode.failed for call in episode.calls if call.parsed]
        demonstrations = (plan.chat.demonstration(call.messages, call.reply) for call in calls)
        update = learner.update(
            [Row(tokens, 1.0) for tokens in demonstrations if len(tokens.prompt) <= settings.prompt_limit]
        )
        progress.advance(loss=update.loss)
    policy = learner.policy
    with torch.no_grad():
        save_model(policy.peft.merge_and_unload() if policy.peft else policy.model, out)
    plan.chat.tokenizer.save_pretrained(out)


async def _teacher_episodes(plan: Plan, env: Environment, step: int) -> Sequence[Episode]:
    size, teacher = plan.settings.warm_start_episodes, TeacherPlayer(plan.settings, plan.chat)
    plays = [Play(env, teacher, plan.settings, "warm-start", step * size + place) for place in range(size)]
    await play_all(plays, size, lambda episode: None)
    return [play.episode for play in plays]


def _schedule(step: int, steps: int) -> float:
    """A linear rise, then a cosine decay."""
    return min((step + 1) / max(_WARM_UP * steps, 1), (1 + math.cos(math.pi * step / steps)) / 2)
