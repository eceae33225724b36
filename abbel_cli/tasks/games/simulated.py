"""The games in which one model plays the other side, and another judges each move."""

import random
import re
from collections.abc import Mapping, Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from abbel_cli.agent.memory import assistant, user
from abbel_cli.core.engine import Engine, Sampling
from abbel_cli.core.records import Message, Task
from abbel_cli.engines.clients import Clients
from abbel_cli.engines.endpoint import OPENAI, OPENROUTER_URL, provider_of
from abbel_cli.envs.base import Game, Observation
from abbel_cli.tasks.games.base import PaprikaEnvironment, PaprikaGame
from abbel_cli.util.concurrency import gather
from abbel_cli.util.errors import PromptTooLong, ServiceError
from abbel_cli.util.hashing import derive_seed

MARKER = "goal reached"
PAPER_SIMULATOR = "openai/gpt-4o-mini"
_NO_ANSWER = "Sorry, I cannot answer that. Please try something else."
_VERDICT = re.compile(r"^\W*(?:answer:\W*)?<(?:NOT)?VALID>", re.IGNORECASE | re.MULTILINE)


class SimulatedEnvironment(PaprikaEnvironment):
    class Settings(PaprikaEnvironment.Settings):
        simulator_model: str | None = Field(None, description=f"Plays the other side; by default {PAPER_SIMULATOR}.")
        simulator_url: str | None = Field(None, description="An OpenAI-compatible server for the simulator.")
        simulator_key_env: str | None = Field(None, description="The environment variable that holds its key.")
        simulator_temperature: float = Field(0.7, ge=0, description="The simulator's sampling temperature.")
        simulator_max_tokens: int = Field(1000, ge=1, description="The simulator's longest reply.")
        stop_on: Literal["either", "marker"] = Field(
            "either", description="Stop when the judge accepts too, or as the paper does, on the marker alone."
        )
        judge_model: str | None = Field(None, description="Decides whether a move wins; by default the simulator.")
        judge_url: str | None = Field(None, description="A server for the judge; by default the simulator's.")
        judge_key_env: str | None = Field(None, description="The environment variable that holds its key.")
        judge_temperature: float = Field(0.0, ge=0, description="The judge's sampling temperature.")
        judge_max_tokens: int = Field(100, ge=1, description="The judge's longest reply.")

        @model_validator(mode="after")
        def _keys_have_servers(self) -> Self:
            if self.simulator_key_env and not self.simulator_url:
                raise ValueError("--simulator-key-env is the key of a server; add --simulator-url")
            return self

    settings: Settings
    calls_per_turn = 2
    allowed_replies: Sequence[str] = ()
    """All that the simulator may say, if it may not speak freely."""

    async def open(self, clients: Clients) -> None:
        settings, self.progress, self._warned = self.settings, clients.progress, False
        self.prompts  # noqa: B018  A missing file is named before a missing key.
        url = settings.simulator_url or (None if settings.simulator_model else OPENROUTER_URL)
        paper = PAPER_SIMULATOR.removeprefix("openai/" if provider_of(url or "") == OPENAI else "")
        name = settings.simulator_model or paper
        if not settings.simulator_model:
            self.progress.note(f"The simulator of {self.name} is {name} at {url}; --simulator-model changes that.")
        self.simulator = await clients.model(name, url, settings.simulator_key_env)
        judge_url = settings.judge_url or url
        key_env = settings.judge_key_env or (settings.simulator_key_env if judge_url == url else None)
        self.judge = await clients.model(settings.judge_model or name, judge_url, key_env)

    def idle_settings(self) -> Mapping[str, str]:
        return {}  # Its servers have defaults, so a key may be needed without a URL.

    def start(self, task: Task, rng: random.Random) -> Game:
        return SimulatedGame(self, task, rng.getrandbits(63))

    def warn_of_verdict(self, said: str) -> None:
        if not self._warned:
            self._warned = True
            self.progress.note(
                f"The judge of {self.name} gave no verdict ({said[:60]!r}). That counts as a rejection, and in "
                "unread_verdicts; if it is common, raise --judge-max-tokens or use another --judge-model."
            )


class SimulatedGame(PaprikaGame):
    """The simulator's marker ends it, and by default the judge's acceptance too. Only the judge makes it a win."""

    def __init__(self, env: SimulatedEnvironment, task: Task, seed: int) -> None:
        super().__init__(env.prompts, task)
        self.env, self.seed = env, seed
        self.dialogue: list[Message] = [{"role": "system", "content": self.fill(env.prompts.env)}]
        self.marker, self.unusable, self.won_at = False, 0, 0
        self.verdicts: list[bool | None] = []

    async def play(self, move: str) -> Observation:
        said, verdict = await gather([self._simulate(move), self._judge(move)])
        self.verdicts.append(read_verdict(verdict))
        if self.verdicts[-1] is None:
            self.env.warn_of_verdict(verdict)
        self.won_at = self.won_at if self.won else self.turns_used + 1
        self.marker, self.won = MARKER in said.lower(), any(self.verdicts)
        return Observation(said, done=self.marker or (self.won and self.env.settings.stop_on == "either"))

    async def wins(self, move: str) -> bool:
        return bool(read_verdict(await self._judge(move)))

    def metrics(self) -> dict[str, float]:
        faults = {"unread_verdicts": self.verdicts.count(None), "unusable_replies": self.unusable}
        shares = {name: count / len(self.verdicts) for name, count in faults.items() if self.verdicts}
        steps = {"steps_to_win": self.won_at / self.max_turns} if self.won else {}
        return {"marker_success": self.marker, **shares, **steps}

    async def _simulate(self, move: str) -> str:
        env, settings = self.env, self.env.settings
        asked = [*self.dialogue, user(f"{move}\n{self.fill(env.prompts.env_optional_message)}".rstrip())]
        sampling = Sampling(
            derive_seed(self.seed, len(asked)), settings.simulator_temperature, settings.simulator_max_tokens
        )
        said = await _ask("simulator", env.simulator, asked, sampling)
        if not said or (env.allowed_replies and said.lower().removesuffix(".") not in env.allowed_replies):
            said = self.fill(env.prompts.environment_default_response) or _NO_ANSWER
            self.unusable += 1
        self.dialogue = [*asked, assistant(said)]
        return said

    async def _judge(self, move: str) -> str:
        prompts, settings = self.env.prompts, self.env.settings
        system = {"role": "system", "content": self.fill(prompts.judge_prompt_agent)}
        sampling = Sampling(derive_seed(self.seed, move), settings.judge_temperature, settings.judge_max_tokens)
        return await _ask(
            "judge", self.env.judge, [system, user(move + self.fill(prompts.judge_prompt_suffix))], sampling
        )


async def _ask(role: str, engine: Engine, messages: list[Message], sampling: Sampling) -> str:
    try:
        reply = await engine.generate(messages, sampling)
    except PromptTooLong:
        raise ServiceError(f"The {role}'s prompt does not fit its model; use another --{role}-model.") from None
    return reply.answer.strip()


def read_verdict(said: str) -> bool | None:
    """Returns None unless a line opens with one of the two verdicts, and the other is nowhere."""
    accepts, rejects = "<VALID>" in said, "<NOTVALID>" in said
    return accepts if accepts != rejects and _VERDICT.search(said) else None


class TwentyQuestions(SimulatedEnvironment):
    """Name a topic by asking questions that are answered yes or no."""

    name = "twenty_questions"
    allowed_replies = ("yes", "no", MARKER)


class GuessMyCity(SimulatedEnvironment):
    """Name a city by asking open questions about it."""

    name = "guess_my_city"


class CustomerService(SimulatedEnvironment):
    """Find the fix for a customer's problem."""

    name = "customer_service"


class MurderMystery(SimulatedEnvironment):
    """Investigate a crime, and accuse the culprit."""

    name = "murder_mystery"
