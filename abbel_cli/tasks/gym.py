"""Text environments with Gymnasium's `reset` and `step`, such as those of the gem-llm package."""

import inspect
import json
import logging
import random
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import Field, field_validator

from abbel_cli.core.records import Action, Episode, Task
from abbel_cli.engines.clients import Clients
from abbel_cli.envs.base import Environment, Game, Observation, Score, Split
from abbel_cli.util.concurrency import in_thread
from abbel_cli.util.errors import UserError, require, suggestion
from abbel_cli.util.hashing import derive_seed
from abbel_cli.util.tracebacks import BrokenRule

DEFAULT_MAX_TURNS = 20
_ROUNDING = 1e-6
_REFUSED_STEP = -1.0


class GymEnvironment(Environment):
    """A subclass defines `make`. A task is a seed for `reset`, and the reward is the sum over the steps."""

    class Settings(Environment.Settings):
        max_turns: int | None = Field(None, ge=1, description="Steps in an episode; by default the game's, or 20.")
        success_reward: float = Field(1.0, description="Ending on this reward, or this total, is a success.")
        unfinished_reward: float = Field(-0.1, description="Added when slips or overflow end an episode early.")
        threads: bool = Field(False, description="Step in threads, for games that wait and seed their own generator.")

    settings: Settings

    @abstractmethod
    def make(self) -> Any:
        """Returns a new object with `reset(seed=...)` and `step(text)`, plain or async. It serves one episode."""

    def encode(self, action: str) -> str:
        """Returns what `step` is given for the agent's action."""
        return action

    def scoring_rule(self) -> str:
        return "turns that are not played count as empty actions"

    def draw(self, split: Split, index: int, seed: int) -> Task:
        return {"seed": derive_seed(seed, split, index) % 2**32}

    def start(self, task: Task, rng: random.Random) -> Game:
        return GymGame(self, task["seed"])


class Gym(GymEnvironment):
    """Any game of the gem-llm package, by its id."""

    class Settings(GymEnvironment.Settings):
        game: str = Field("game:GuessTheNumber-v0-easy", description="The id that gem.make takes.")
        game_options: dict[str, Any] = Field({}, description="Further arguments of gem.make.")

        @field_validator("game_options", mode="before")
        @classmethod
        def _typed_options(cls, options: Any) -> Any:
            return _typed(options)

    settings: Settings

    @classmethod
    def runs_code(cls, setting: str, value: Any) -> bool:
        """Distrusts gem-llm's other families, such as `code:`, which run what a model or a dataset wrote."""
        return setting == "game" and ":" in str(value) and not str(value).startswith("game:")

    async def open(self, clients: Clients) -> None:
        require("gem", "gem")
        level, handlers = logging.root.level, list(logging.root.handlers)
        from gem.envs.registration import ENV_REGISTRY, make

        logging.root.setLevel(level)  # Importing gem turns on every library's INFO logs.
        logging.root.handlers[:] = handlers
        if self.settings.game not in ENV_REGISTRY:
            advice = suggestion(self.settings.game, ENV_REGISTRY, "gem.print_envs() lists them.")
            raise UserError(f"gem-llm has no game {self.settings.game!r}; {advice}")
        self._make = make

    def make(self) -> Any:
        return self._make(self.settings.game, **self.settings.game_options)

    def encode(self, action: str) -> str:
        return action if "\\boxed" in action else f"\\boxed{{{action}}}"


def _typed(value: Any) -> Any:
    """Reads numbers and booleans out of text, since a recipe leaves them so and no schema here types them."""
    if isinstance(value, Mapping):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    with suppress(ValueError, TypeError):
        return json.loads({"True": "true", "False": "false"}.get(value, value))
    return value


class GymGame(Game):
    def __init__(self, env: GymEnvironment, seed: int) -> None:
        self.env, self.settings, self.seed = env, env.settings, seed
        self.randomness = _OwnRandomness(seed)
        self.inner: Any = None
        self.info: Mapping[str, Any] = {}
        self.total, self.won = 0.0, False

    async def open(self) -> None:
        self.inner = await self._call(self.env.make)
        first, self.info = _parts(await self._call(self.inner.reset, seed=self.seed), "reset", "observation, info")
        self.task = str(first).strip()
        limit = getattr(getattr(self.inner, "spec", None), "max_episode_steps", None)
        self.max_turns = self.settings.max_turns or getattr(self.inner, "max_turns", limit) or DEFAULT_MAX_TURNS

    def hint(self) -> str:
        """Returns `suffix`, where gem-llm puts what only the next action needs, such as the current board."""
        return str(self.info.get("suffix", ""))

    async def step(self, action: Action) -> Observation:
        seen, reward, terminated, truncated, self.info = await self._step(action.text)
        self.total += float(reward)
        said = self.info.get("success", self.info.get("is_success"))
        earned = max(reward, self.total if reward > 0 else reward) + _ROUNDING
        self.won = bool(terminated and earned >= self.settings.success_reward if said is None else said)
        return Observation(str(seen), done=bool(terminated or truncated))

    async def _step(self, action: str) -> tuple[Any, ...]:
        result = await self._call(self.inner.step, self.env.encode(action))
        return _parts(result, "step", "observation, reward, terminated, truncated, info")

    async def score(self, episode: Episode) -> Score:
        if episode.end in ("finished", "out_of_turns"):
            return Score(self.total, self.won)
        return Score(self.total + await self._forfeit() + self.settings.unfinished_reward)

    async def _forfeit(self) -> float:
        """Returns what the game charges for empty actions in the remaining turns, so that not acting never pays."""
        cost = 0.0
        for left in range(self.max_turns - self.turns_used, 0, -1):
            try:
                _, reward, terminated, truncated, _ = await self._step("")
            except (ValueError, LookupError, TypeError, AssertionError):  # It takes legal actions only.
                return cost + left * _REFUSED_STEP
            cost += min(float(reward), 0)
            if terminated or truncated:
                break
        return cost

    async def close(self) -> None:
        if hasattr(self.inner, "close"):
            await self._call(self.inner.close)

    def trial_action(self, rng: random.Random) -> Action:
        with suppress(AttributeError, NotImplementedError), self.randomness.installed():
            return Action("action", self.inner.sample_random_action())
        return super().trial_action(rng)

    async def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.settings.threads:
            result = await in_thread(function, *args, **kwargs)
        else:
            with self.randomness.installed():
                result = function(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result


def _parts(result: Any, method: str, names: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != len(names.split(",")):
        raise BrokenRule("wrong type", f"`{method}` returned {result!r:.80}; return ({names}).")
    return result


class _OwnRandomness:
    """gem-llm's games seed and use the global generators, so each episode swaps in a state of its own."""

    def __init__(self, seed: int) -> None:
        import numpy

        self._numpy = numpy.random
        self._states: tuple[Any, Any] = (random.Random(seed).getstate(), numpy.random.RandomState(seed).get_state())

    @contextmanager
    def installed(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        theirs = (random.getstate(), self._numpy.get_state())
        random.setstate(self._states[0])
        self._numpy.set_state(self._states[1])
        self._states = theirs
