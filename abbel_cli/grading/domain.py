"""Grades a belief against the environment's exact posterior."""

import asyncio
import json
import random
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from abbel_cli.agent.batch import gather
from abbel_cli.agent.memory import user
from abbel_cli.engines.base import Engine, Sampling
from abbel_cli.envs.posterior import Candidates, Posterior
from abbel_cli.errors import PromptTooLong, ServiceError
from abbel_cli.grading.case import BeliefCase

_TRIALS = 20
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
        self._cache: OrderedDict[str, asyncio.Future[Candidates | None]] = OrderedDict()

    async def parse(self, belief: str, posterior: Posterior) -> Candidates | None:
        """None if the request failed or its answer cannot be read. That says nothing about the belief."""
        slots, values = list(posterior.candidates), list(posterior.values)
        prompt = _PROMPT.format(slots=json.dumps(slots), values=json.dumps(values, ensure_ascii=False), belief=belief)
        if prompt not in self._cache:
            self._cache[prompt] = asyncio.ensure_future(self._ask(prompt, slots, values))
            if len(self._cache) > _CACHED:
                self._cache.popitem(last=False)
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
        """The share that it reads rightly of some beliefs whose meaning is known."""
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


@dataclass(frozen=True)
class Domain:
    parser: BeliefParser | None
    """Without one, the teacher's notation is required, and a belief outside it is wrong."""

    async def __call__(self, case: BeliefCase) -> float | None:
        if case.posterior is None:
            return None
        believed = case.posterior.read(case.belief)
        if believed is None and self.parser is None:
            return 0.0
        if believed is None and self.parser:
            believed = await self.parser.parse(case.belief, case.posterior)
        return None if believed is None else float(case.posterior.matches(believed))
