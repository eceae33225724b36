"""The warm start: imitates the environment's teacher, or stored episodes, through the same learner."""

import json
import math
import random
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from abbel_cli.agent.episode import EpisodeRunner
from abbel_cli.agent.players import TeacherPlayer
from abbel_cli.core.episode_files import read_episodes
from abbel_cli.core.records import Call, Episode, Task, task_key
from abbel_cli.core.settings import TrainSettings
from abbel_cli.envs.base import Environment, Split
from abbel_cli.evaluation.store import RowId
from abbel_cli.learner.learner import build_learner
from abbel_cli.learner.objective import Objective
from abbel_cli.learner.packing import TrainingSample
from abbel_cli.models.adapters import save_merged
from abbel_cli.runs.folder import episode_files
from abbel_cli.runs.plan import Plan
from abbel_cli.training.losses import cross_entropy
from abbel_cli.training.rollouts import gather_episodes, play_together
from abbel_cli.util.errors import UserError
from abbel_cli.util.hashing import derive_seed
from abbel_cli.util.progress import Progress
from abbel_cli.util.readers import read_records
from abbel_cli.util.tracebacks import fault_site

_WARM_UP = 0.1


async def warm_start(
    plan: Plan, env: Environment, stored: Sequence[Episode] | None, out: Path, progress: Progress
) -> None:
    """Imitates the `stored` episodes, or else the teacher's, and saves the result as a plain model."""
    settings = plan.settings
    steps, peak = settings.warm_start_steps or 0, settings.warm_start_lr or 0.0
    learner = build_learner(plan.memory_plan, settings, Objective(cross_entropy), sleeps=True)
    progress.begin("Warm start", steps)
    used, too_long, faults, log = 0, 0, dict[str, str](), ""
    for step in range(steps):
        learner.optimizer.set_lr(peak * _schedule(step, steps))
        if stored:
            rng = random.Random(derive_seed(settings.seed, "warm-start", step))
            episodes: Sequence[Episode] = rng.sample(stored, min(settings.warm_start_episodes, len(stored)))
        else:
            episodes = await _teacher_episodes(plan, env, step)
        calls = [call for episode in episodes if not episode.error for call in episode.calls if call.parsed]
        examples = [plan.chat.demonstration(call) for call in calls]
        samples = [TrainingSample(tokens, 1.0) for tokens in examples if len(tokens.prompt) <= settings.prompt_limit]
        if examples and not samples and not used:
            shortest = min(len(tokens.prompt) for tokens in examples)
            raise UserError(f"The warm start's shortest prompt has {shortest} tokens; raise --max-prompt-tokens.")
        used, too_long = used + len(samples), too_long + len(examples) - len(samples)
        faults |= {fault_site(episode.error): episode.error for episode in episodes if episode.error}
        update = learner.update(samples)
        progress.advance(loss=update.loss)
        log += json.dumps({"step": step + 1, "loss": update.loss, "grad_norm": update.grad_norm}) + "\n"
    if too_long:
        progress.note(f"The warm start left out {too_long} of {used + too_long} calls; raise --max-prompt-tokens.")
    for error in faults.values():
        progress.note(f"The warm start left out episodes that failed with\n{error}")
    with TemporaryDirectory(prefix="abbel-") as scratch:
        adapter = Path(scratch) if settings.lora_rank else None
        learner.policy.save(adapter or out, write=plan.machine.ranks.is_leader)
        if adapter and plan.machine.ranks.is_leader:
            save_merged(plan.source, adapter, out, plan.machine.dtype)
    if plan.machine.ranks.is_leader:
        plan.chat.tokenizer.save_pretrained(out)
        (out / "warm_start.jsonl").write_text(log)


async def _teacher_episodes(plan: Plan, env: Environment, step: int) -> Sequence[Episode]:
    size, teacher = plan.settings.warm_start_episodes, TeacherPlayer(plan.settings, plan.chat)
    indices = plan.machine.ranks.local_share(range(step * size, (step + 1) * size))
    return await gather_episodes(
        play_together([EpisodeRunner(env, teacher, plan.settings, "warm-start", index) for index in indices]),
        plan.machine.ranks,
    )


def _schedule(step: int, steps: int) -> float:
    """Returns the share of the peak learning rate: a linear warm-up, then a cosine decay."""
    return min((step + 1) / max(_WARM_UP * steps, 1), (1 + math.cos(math.pi * step / steps)) / 2)


def read_conversations(path: Path) -> list[Episode]:
    """Returns a file's rows of chat `messages` as episodes; none for a folder, or for a file of stored episodes."""
    episodes = []
    for where, row in read_records(path) if path.is_file() else ():
        if "calls" in row:
            return []
        messages = row.get("messages")
        if not isinstance(messages, list) or not all(map(_is_message, messages)):
            raise UserError(f'{where} needs "messages": a list of objects, each with a "role" and text as "content".')
        calls = [
            Call(reply=one["content"], messages=messages[:n], kind="action", turn=0, prompt_tokens=0, reply_tokens=0)
            for n, one in enumerate(messages)
            if n and one["role"] == "assistant"
        ]
        if not calls:
            raise UserError(f"{where} has no reply of the assistant to imitate; add one, or remove the row.")
        episodes.append(Episode(env="", mode="", task={}, calls=calls))
    return episodes


def _is_message(value: object) -> bool:
    if not isinstance(value, dict) or value.get("tool_calls"):
        return False
    return value.get("role") in ("system", "user", "assistant", "tool") and isinstance(value.get("content"), str)


def stored_episodes(path: Path) -> Sequence[Episode]:
    """Returns the successful ones, in an order that does not depend on which of them ended first."""
    won = [episode for file in episode_files(path) for episode in read_episodes(file) if episode.success]
    if not won:
        raise UserError(f"{path} holds no successful episode to imitate; evaluate a stronger model, or more episodes.")
    return sorted(won, key=lambda episode: (RowId.of(episode).key, episode.index))


def demonstrations(
    env: Environment, settings: TrainSettings, test_tasks: Sequence[Task], progress: Progress
) -> Sequence[Episode]:
    """Returns the stored successes of the environment and mode that are being trained, without held-out tasks."""
    assert settings.warm_start_from
    if conversations := read_conversations(settings.warm_start_from):
        progress.note(f"The warm start imitates the assistant in {len(conversations)} conversations.")
        return conversations
    episodes = stored_episodes(settings.warm_start_from)
    kept = [episode for episode in episodes if (episode.env, episode.mode) == (env.name, settings.mode_name)]
    if not kept:
        found = ", ".join(sorted({f"{episode.env} in mode {episode.mode}" for episode in episodes}))
        raise UserError(
            f"{settings.warm_start_from} has successes of {found}, but none of {env.name} in mode "
            f"{settings.mode_name}; train one of those, or name other episodes."
        )
    tested, trained = ({task_key(task) for task in tasks} for tasks in (test_tasks, listed_tasks(env, "train")))

    def is_held_out(episode: Episode) -> bool:
        key = task_key(episode.task)
        return key not in trained and (key in tested or episode.split in ("test", "validation"))

    usable = [episode for episode in kept if not is_held_out(episode)]
    if not usable:
        raise UserError(
            f"The successes in {settings.warm_start_from} are all of test tasks, which must not be imitated; "
            "collect them with `abbel eval --split train`."
        )
    left_out = f", and leaves out {len(kept) - len(usable)} of test tasks" if len(usable) < len(kept) else ""
    progress.note(f"The warm start imitates {len(usable)} successful episodes{left_out}.")
    return usable


def listed_tasks(env: Environment, split: Split) -> Sequence[Task]:
    """Returns all the tasks of a split; none for an environment that only draws them."""
    try:
        return env.tasks(split)
    except UserError:
        return ()
