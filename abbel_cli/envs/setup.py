"""A job's checked settings, and the opening of its environment before any model is loaded."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from abbel_cli.core.components import COMPONENTS
from abbel_cli.core.settings import PlaySettings
from abbel_cli.engines.clients import Clients
from abbel_cli.envs.base import Environment, Game, Split
from abbel_cli.util.errors import AbbelError, UserError
from abbel_cli.util.tracebacks import describe_failure

Core = TypeVar("Core", bound=PlaySettings)


@dataclass(frozen=True)
class Setup(Generic[Core]):
    """Checked settings, abbel's and the environment's."""

    target: str
    env_class: type[Environment]
    settings: Core
    env_settings: BaseModel

    def values(self) -> dict[str, Any]:
        """Returns every setting, as a recipe file holds it."""
        own = self.env_settings.model_dump(mode="json")
        core = self.settings.model_dump(mode="json", exclude=set(own))
        return {"env": self.target, **own, **core}

    def user_code(self) -> list[Any]:
        """Returns the environment, and each component that is the user's own, as a class or a location."""
        own = [name for kind in COMPONENTS if ":" in (name := getattr(self.settings, kind, None) or "")]
        return [self.target if ":" in self.target else self.env_class, *own]

    def addresses(self) -> list[str]:
        """Returns the environment's settings that say where a service is. A job may continue with others."""
        return [name for name in type(self.env_settings).model_fields if name.endswith(("_url", "_key_env"))]

    def choosing(self, **values: Any) -> "Setup[Core]":
        return replace(self, settings=self.settings.model_copy(update=values))

    def environment(self) -> Environment:
        return self.env_class(self.env_settings)


async def open_environment(setup: Setup[Any], clients: Clients) -> Environment:
    with _reporting_failure(setup.env_class.name):
        env = setup.environment()
        await env.open(clients)
    return env


async def example_game(env: Environment, split: Split, clients: Clients) -> Game:
    """Returns an unplayed game, to see what the environment can do."""
    with _reporting_failure(env.name):
        game = env.start(env.draw(split, 0, 0), random.Random(0))
        clients.push_async_callback(game.close)
        await game.open()
    env.example_game = game
    return game


@contextmanager
def _reporting_failure(name: str) -> Iterator[None]:
    try:
        yield
    except AbbelError:
        raise
    except Exception as error:
        raise UserError(f"The environment {name} failed to start:\n{describe_failure(error)}") from None
