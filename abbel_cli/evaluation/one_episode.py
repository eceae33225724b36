"""One `abbel play`: a single test episode, by a model or by any other player."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from abbel_cli.agent.episode import EpisodeRunner, Observer
from abbel_cli.agent.players import ModelPlayer, Player
from abbel_cli.core.records import Episode
from abbel_cli.core.settings import EvalSettings
from abbel_cli.engines.clients import Clients
from abbel_cli.envs.setup import example_game, open_environment
from abbel_cli.evaluation.runner import served_player
from abbel_cli.runs.folder import Run
from abbel_cli.runs.idle_settings import changed_among, idle_settings, refuse_idle
from abbel_cli.runs.recipe import Recipe
from abbel_cli.util.errors import AbbelError
from abbel_cli.util.progress import Progress


async def play_one(
    recipe: Recipe,
    flags: Mapping[str, Any],
    progress: Progress,
    index: int = 0,
    observer: Observer | None = None,
    player: Callable[[EvalSettings], Player] | None = None,
) -> Episode:
    """Plays test task number `index` as `abbel eval` would. A run as the model stands for its latest checkpoint."""
    setup = recipe.for_evaluation(flags)
    setup = recipe.for_evaluation({**flags, **setup.env_class.variants(setup.env_settings)[0]})
    async with Clients(progress) as clients:
        clients.follow(setup.settings)
        env = await open_environment(setup, clients)
        await example_game(env, setup.settings.split, clients)
        given = changed_among(flags, setup.settings, setup.env_settings)
        refuse_idle(given, {**idle_settings(setup.settings, clients.uses_servers), **env.idle_settings()})
        name, who = ("you", player(setup.settings)) if player else await _model_player(setup.settings, clients)
        play = EpisodeRunner(env, who, setup.settings, setup.settings.split, index, observer=observer)
        play.episode.model = name
        episode = await play.run()
    if episode.error:
        raise AbbelError(f"The episode failed:\n{episode.error}")
    return episode


async def _model_player(settings: EvalSettings, clients: Clients) -> tuple[str, Player]:
    if settings.base_url and settings.model:
        return settings.model, await served_player(settings, clients)
    from abbel_cli.models.defaults import default_model
    from abbel_cli.models.machine import Machine

    name = settings.model or default_model(Machine.detect())
    return name, await local_player(settings.model_copy(update={"model": name}), clients)


async def local_player(settings: EvalSettings, clients: Clients) -> ModelPlayer:
    """Loads the settings' model. A run stands for its latest checkpoint."""
    from abbel_cli.evaluation.engine_pool import EnginePool
    from abbel_cli.runs.models import find_checkpoint, find_model

    run = Run(Path(name := str(settings.model)))
    subject = find_checkpoint(run, run.checkpoints.latest) if run.exists else find_model(name, settings.revision)
    clients.progress.note(f"Loading {name}…")
    pool = clients.enter_context(EnginePool(clients))
    return (await clients.enter_async_context(pool.players([(subject, settings)])))[0]
