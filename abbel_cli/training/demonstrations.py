"""Stored episodes to warm-start from, such as those that a hosted model won."""

from collections.abc import Sequence
from pathlib import Path

from abbel_cli.agent.records import Episode, task_key
from abbel_cli.envs.base import Environment
from abbel_cli.errors import UserError
from abbel_cli.evaluation.store import EVAL_MARKER, Cell, read_episodes
from abbel_cli.progress import Progress
from abbel_cli.runs.folder import Run, read_manifest
from abbel_cli.settings.schema import TrainSettings

_TEST_TASKS_CHECKED = 1024


def episode_files(path: Path) -> list[Path]:
    """The transcripts of an evaluation folder or a run folder, or the one file named."""
    if path.is_file():
        return [path]
    if (path / EVAL_MARKER).exists():
        read_manifest(path / EVAL_MARKER)
        return list(path.glob("episodes.jsonl"))
    if Run(path).exists:
        return list(Run.open(path).episode_files().values())
    raise UserError(f"{path} holds no episodes; give --warm-start-from an evaluation, a run or an episodes file.")


def stored_episodes(path: Path) -> Sequence[Episode]:
    """The successful ones, in an order that does not depend on which of them ended first."""
    won = [episode for file in episode_files(path) for episode in read_episodes(file) if episode.success]
    if not won:
        raise UserError(f"{path} holds no successful episode to imitate; evaluate a stronger model, or more episodes.")
    return sorted(won, key=lambda episode: (Cell.of(episode).key, episode.index))


def fitting(
    episodes: Sequence[Episode], env: Environment, settings: TrainSettings, progress: Progress
) -> Sequence[Episode]:
    """Those of the environment and mode that are being trained. A frontier folder holds many of each."""
    kept = [episode for episode in episodes if (episode.env, episode.mode) == (env.name, settings.mode)]
    if not kept:
        found = ", ".join(sorted({f"{episode.env} in mode {episode.mode}" for episode in episodes}))
        raise UserError(
            f"{settings.warm_start_from} has successes of {found}, but none of {env.name} in mode {settings.mode}; "
            "train one of those, or name other episodes."
        )
    progress.note(f"The warm start imitates {len(kept)} successful episodes.")
    if tested := _count_tested(kept, env):
        progress.note(
            f"{tested} of them are test tasks, so this run's test scores will be too high; "
            "collect the episodes on training tasks (for the games, with --test-split train)."
        )
    return kept


def _count_tested(episodes: Sequence[Episode], env: Environment) -> int:
    try:
        tests = {task_key(env.draw("test", index, 0)) for index in range(_TEST_TASKS_CHECKED)}
    except UserError:
        return 0  # It has no test tasks.
    return sum(task_key(episode.task) in tests for episode in episodes)
