"""Getting an environment ready for a job, so that a fault in it shows before any model is loaded."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from abbel_cli.engines.clients import Clients
from abbel_cli.envs.base import Environment, Game, Split
from abbel_cli.errors import AbbelError, UserError
from abbel_cli.settings.recipe import Setup
from abbel_cli.tracebacks import describe_failure


async def open_environment(setup: Setup[Any], clients: Clients) -> Environment:
    with _blaming(setup.env_class.name):
        env = setup.environment()
        await env.open(clients)
    return env


async def example_game(env: Environment, split: Split, clients: Clients) -> Game:
    """An unplayed game, to see what the environment can do."""
    with _blaming(env.name):
        game = env.start(env.draw(split, 0, 0), random.Random(0))
        clients.push_async_callback(game.close)
        await game.open()
    return game


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except AbbelError:
        raise
    except Exception as error:
        raise UserError(f"The environment {name} failed to start:\n{describe_failure(error)}") from None
