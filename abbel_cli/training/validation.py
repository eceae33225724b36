"""Scoring the policy during training, on tasks that the test will not use."""

from itertools import count, islice
from typing import Any

from abbel_cli.agent.episode import Play
from abbel_cli.agent.players import Player
from abbel_cli.agent.records import Task, task_key
from abbel_cli.envs.base import Environment
from abbel_cli.evaluation.metrics import means
from abbel_cli.progress import Progress
from abbel_cli.ranks.world import WORLD
from abbel_cli.settings.schema import EvalSettings, TrainSettings
from abbel_cli.training.rollouts import play_together, pooled


class Validation:
    def __init__(self, env: Environment, settings: TrainSettings, test_tasks: list[Task], progress: Progress) -> None:
        """Plays the `validation` split under the training settings, passing over any of `test_tasks`."""
        self.env, self.settings = env, settings
        tested = {task_key(task) for task in test_tasks}
        candidates = islice(count(), 50 * settings.eval_episodes)
        apart = (index for index in candidates if task_key(env.draw("validation", index, settings.seed)) not in tested)
        self.indices = list(islice(apart, settings.eval_episodes))
        if len(self.indices) < settings.eval_episodes:
            progress.note("The test uses nearly every task that there is, so validation cannot be kept apart from it.")
            self.indices = list(range(settings.eval_episodes))

    async def run(self, player: Player) -> dict[str, Any]:
        plays = [Play(self.env, player, self.settings, "validation", index) for index in WORLD.mine(self.indices)]
        episodes = await pooled(play_together(plays, EvalSettings().concurrency))
        return {f"val_{name}": value for name, value in means(episodes).items()}
