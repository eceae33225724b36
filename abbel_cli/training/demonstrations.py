"""Stored episodes to warm-start from, such as those that a hosted model won."""

from collections.abc import Sequence
from pathlib import Path

from abbel_cli.agent.episode_files import read_episodes
from abbel_cli.agent.records import Episode, Task, task_key
from abbel_cli.envs.base import Environment, Split
from abbel_cli.errors import UserError
from abbel_cli.evaluation.store import EVAL_MARKER, Cell
from abbel_cli.progress import Progress
from abbel_cli.runs.folder import Run, read_manifest
from abbel_cli.settings.schema import TrainSettings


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


def demonstrations(
    env: Environment, settings: TrainSettings, test_tasks: Sequence[Task], progress: Progress
) -> Sequence[Episode]:
    """Returns the stored successes of the environment and mode that are being trained, without held-out tasks."""
    assert settings.warm_start_from
    episodes = stored_episodes(settings.warm_start_from)
    kept = [episode for episode in episodes if (episode.env, episode.mode) == (env.name, settings.mode)]
    if not kept:
        found = ", ".join(sorted({f"{episode.env} in mode {episode.mode}" for episode in episodes}))
        raise UserError(
            f"{settings.warm_start_from} has successes of {found}, but none of {env.name} in mode {settings.mode}; "
            "train one of those, or name other episodes."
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
