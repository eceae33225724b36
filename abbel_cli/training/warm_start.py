"""Imitating the environment's teacher through the same learner, so that a small model can begin."""

import math
import random
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from abbel_cli.agent.episode import Play
from abbel_cli.agent.players import TeacherPlayer
from abbel_cli.agent.records import Episode
from abbel_cli.envs.base import Environment
from abbel_cli.models.saving import save_merged
from abbel_cli.progress import Progress
from abbel_cli.ranks.world import WORLD
from abbel_cli.seeds import derive_seed
from abbel_cli.training.demonstrations import fitting, stored_episodes
from abbel_cli.training.learner import build_learner
from abbel_cli.training.loss import Objective
from abbel_cli.training.packing import Row
from abbel_cli.training.plan import Plan
from abbel_cli.training.rollouts import play_together, pooled

_WARM_UP = 0.1


async def warm_start(plan: Plan, env: Environment, out: Path, progress: Progress) -> None:
    """Train on the teacher's episodes, played through the one loop, and save the result as a plain model."""
    settings = plan.settings
    steps, peak = settings.warm_start_steps or 0, settings.warm_start_lr or 0.0
    source = settings.warm_start_from
    stored = fitting(stored_episodes(source), env, settings, progress) if source else None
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
    with TemporaryDirectory(prefix="abbel-") as scratch:
        adapter = Path(scratch) if settings.lora_rank else None
        learner.policy.save(adapter or out, write=WORLD.leads)
        if adapter and WORLD.leads:
            save_merged(plan.source, adapter, out, plan.machine.dtype)
    if WORLD.leads:
        plan.chat.tokenizer.save_pretrained(out)


async def _teacher_episodes(plan: Plan, env: Environment, step: int) -> Sequence[Episode]:
    size, teacher = plan.settings.warm_start_episodes, TeacherPlayer(plan.settings, plan.chat)
    indices = WORLD.mine(range(step * size, (step + 1) * size))
    return await pooled(play_together([Play(env, teacher, plan.settings, "warm-start", index) for index in indices]))


def _schedule(step: int, steps: int) -> float:
    """A linear rise, then a cosine decay."""
    return min((step + 1) / max(_WARM_UP * steps, 1), (1 + math.cos(math.pi * step / steps)) / 2)
