"""Grades a belief against the environment's exact posterior."""

import asyncio
import json
import random
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, Self

from cachetools import FIFOCache
from pydantic import model_validator

from abbel_cli.agent.memory import user
from abbel_cli.core.engine import Engine, Sampling
from abbel_cli.core.schema import option
from abbel_cli.engines.clients import Clients
from abbel_cli.envs.base import Game
from abbel_cli.envs.posterior import Candidates, Posterior
from abbel_cli.grading.base import BeliefCase, BeliefGrader
from abbel_cli.util.concurrency import gather
from abbel_cli.util.errors import PromptTooLong, ServiceError, UserError

_TRIALS, _LEAST_ACCURACY = 20, 0.9
_CACHED = 2**16

_PROMPT = """\
A player is working out a hidden answer that has these slots: {slots}.
Each slot holds one of these values: {values}.

Read the player's notes below. For each slot, list every value that the notes leave possible there. Report what the \
notes say, without correcting them. If they rule nothing out for a slot, list all the values.
Reply with one JSON object that maps each slot's name to a list of strings, and with nothing else.

<notes>
{belief}
</notes>"""


class BeliefParser:
    """Has a model turn free text into candidates for each slot."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._cache: FIFOCache[str, asyncio.Future[Candidates | None]] = FIFOCache(_CACHED)

    async def parse(self, belief: str, posterior: Posterior) -> Candidates | None:
        """Returns the candidates; None if the request failed or its answer cannot be read."""
        slots, values = list(posterior.candidates), list(posterior.values)
        prompt = _PROMPT.format(slots=json.dumps(slots), values=json.dumps(values, ensure_ascii=False), belief=belief)
        if prompt not in self._cache:
            self._cache[prompt] = asyncio.ensure_future(self._ask(prompt, slots, values))
        try:
            return await asyncio.shield(self._cache[prompt])
        except ServiceError:
            self._cache.pop(prompt, None)
            return None

    async def _ask(self, prompt: str, slots: list[str], values: list[str]) -> Candidates | None:
        room = 64 + len(json.dumps(dict.fromkeys(slots, values)))
        try:
            reply = await self.engine.generate([user(prompt)], Sampling(seed=0, temperature=0, max_tokens=room))
            text = reply.answer
            answer = json.loads(text[text.index("{") : text.rindex("}") + 1])
            found = {slot: [str(value) for value in answer[slot]] for slot in slots if isinstance(answer[slot], list)}
        except (PromptTooLong, ValueError, KeyError):
            return None
        return found if len(found) == len(slots) and all(set(v) <= set(values) for v in found.values()) else None

    async def accuracy(self, posterior: Posterior) -> float:
        """Returns the share that it reads rightly of some beliefs whose meaning is known."""
        trials = [_known_belief(posterior, random.Random(seed)) for seed in range(_TRIALS)]
        readings = await gather(self.parse(text, posterior) for text, _ in trials)
        return fmean(
            reading is not None and all(set(reading[slot]) == set(meant[slot]) for slot in meant)
            for reading, (_, meant) in zip(readings, trials)
        )


def _known_belief(posterior: Posterior, rng: random.Random) -> tuple[str, Candidates]:
    values = list(posterior.values)
    sentences, meant = [], dict[str, Sequence[str]]()
    for slot in posterior.candidates:
        some = rng.sample(values, min(rng.randint(2, 3), max(len(values) - 1, 1)))
        sentence, meant[slot] = rng.choice(
            [
                (f"I am sure that the {slot} one is {some[0]}.", some[:1]),
                (f"The {slot} one must be {' or '.join(some)}.", some),
                (f"Still possible for the {slot} one: {', '.join(some)}.", some),
                (f"The {slot} one can be anything except {' and '.join(some)}.", [v for v in values if v not in some]),
            ]
        )
        sentences.append(sentence)
    return " ".join(sentences), meant


class Domain(BeliefGrader):
    class Settings(BeliefGrader.Settings):
        parser_model: str | None = option(
            None, "Reads free-text beliefs for domain: start, none, or a model.", "Belief grading"
        )
        parser_url: str | None = option(None, "An OpenAI-compatible server for the parser.", "Belief grading")
        parser_key_env: str | None = option(
            None, "The environment variable that holds that server's key.", "Belief grading"
        )

        @model_validator(mode="after")
        def _server_has_a_model(self) -> Self:
            if self.parser_url and self.parser_model in (None, "start", "none"):
                raise ValueError("--parser-url needs the name that the server knows its model by; add --parser-model")
            return self

    weight = 2.0
    cutoff = 1.0  # After a wrong belief, later ones could be right only by luck.
    parser: BeliefParser | None = None
    """Without one, the teacher's notation is required, and a belief outside it is wrong."""

    def check(self, game: Game) -> None:
        if game.posterior() is None:
            raise UserError("--grader domain needs an environment that exposes its posterior; use another grader.")

    @property
    def uses_starting_model(self) -> bool:
        return self.settings.parser_model == "start"

    def choices(self, imitates_teacher: bool) -> Mapping[str, Any]:
        return {} if self.settings.parser_model else {"parser_model": "none" if imitates_teacher else "start"}

    def idle_settings(self) -> Mapping[str, str]:
        return {} if self.settings.parser_url else {"parser_key_env": "--parser-url"}

    async def open(self, game: Game, clients: Clients, start: Callable[[], Engine]) -> None:
        name, url, posterior = self.settings.parser_model, self.settings.parser_url, game.posterior()
        if name in (None, "none") or posterior is None:
            return
        engine = start() if name == "start" else await clients.model(name, url, self.settings.parser_key_env)
        self.parser, ranks = BeliefParser(engine), clients.ranks
        clients.progress.begin("Trying the belief parser")
        accuracy = ranks.all_gather(await self.parser.accuracy(posterior) if ranks.is_leader else 0.0)[0]
        if accuracy < _LEAST_ACCURACY:
            raise UserError(
                f"The belief parser ({'the starting model' if name == 'start' else name}) read {accuracy:.0%} of the "
                f"known beliefs, under the {_LEAST_ACCURACY:.0%} needed; "
                "name a stronger --parser-model, or warm-start the teacher's notation with --parser-model none."
            )
        clients.progress.note(f"The belief parser read {accuracy:.0%} of the known beliefs.")

    async def __call__(self, case: BeliefCase) -> float | None:
        if case.posterior is None:
            return None
        believed = case.posterior.read(case.belief)
        if believed is None and self.parser is None:
            return 0.0
        if believed is None and self.parser:
            believed = await self.parser.parse(case.belief, case.posterior)
        return None if believed is None else float(case.posterior.matches(believed))
