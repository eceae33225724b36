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
from abbel_cli.errors import UserError
from abbel_cli.models.saving import save_merged
from abbel_cli.progress import Progress
from abbel_cli.ranks.world import WORLD
from abbel_cli.seeds import derive_seed
from abbel_cli.tracebacks import fault_site
from abbel_cli.training.learner import build_learner
from abbel_cli.training.loss import Objective
from abbel_cli.training.packing import Row
from abbel_cli.training.plan import Plan
from abbel_cli.training.rollouts import play_together, pooled

_WARM_UP = 0.1


async def warm_start(
    plan: Plan, env: Environment, stored: Sequence[Episode] | None, out: Path, progress: Progress
) -> None:
    """Imitates the `stored` episodes, or else the teacher's, and saves the result as a plain model."""
    settings = plan.settings
    steps, peak = settings.warm_start_steps or 0, settings.warm_start_lr or 0.0
    learner = build_learner(plan.budget, settings, Objective(imitate=True), sleeps=True)
    progress.begin("Warm start", steps)
    used, too_long, faults = 0, 0, dict[str, str]()
    for step in range(steps):
        learner.optimizer.set_lr(peak * _schedule(step, steps))
        if stored:
            rng = random.Random(derive_seed(settings.seed, "warm-start", step))
            episodes: Sequence[Episode] = rng.sample(stored, min(settings.warm_start_episodes, len(stored)))
        else:
            episodes = await _teacher_episodes(plan, env, step)
        calls = [call for episode in episodes if not episode.error for call in episode.calls if call.parsed]
        examples = [plan.chat.demonstration(call) for call in calls]
        rows = [Row(tokens, 1.0) for tokens in examples if len(tokens.prompt) <= settings.prompt_limit]
        if examples and not rows and not used:
            shortest = min(len(tokens.prompt) for tokens in examples)
            raise UserError(f"The warm start's shortest prompt has {shortest} tokens; raise --max-prompt-tokens.")
        used, too_long = used + len(rows), too_long + len(examples) - len(rows)
        faults |= {fault_site(episode.error): episode.error for episode in episodes if episode.error}
        update = learner.update(rows)
        progress.advance(loss=update.loss)
    if too_long:
        progress.note(f"The warm start left out {too_long} of {used + too_long} calls; raise --max-prompt-tokens.")
    for error in faults.values():
        progress.note(f"The warm start left out episodes that failed with\n{error}")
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
