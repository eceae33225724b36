"""Samples and grades a second belief beside each of an episode's own, while the episode plays on."""

import asyncio
import math
from dataclasses import dataclass, field
from functools import partial

from abbel_cli.agent.episode import EpisodeRunner, Observer, WrittenBelief
from abbel_cli.agent.memory import user
from abbel_cli.agent.modes import BeliefOnly
from abbel_cli.core.records import Call, Episode, Message, Pair, Tokens
from abbel_cli.core.settings import TrainSettings
from abbel_cli.engines.local import LocalEngine
from abbel_cli.grading.base import BeliefCase, BeliefGrader
from abbel_cli.util.concurrency import cancel, gather
from abbel_cli.util.errors import AbbelError, PromptTooLong, ServiceError
from abbel_cli.util.secrets import mask
from abbel_cli.util.sequences import common_prefix
from abbel_cli.util.tracebacks import BrokenRule, describe_failure


@dataclass
class Ending:
    is_over: asyncio.Event = field(default_factory=asyncio.Event)
    winning_action: str | None = None


class PairGrading(Observer):
    """Serves one episode, and fills in its `pairs`."""

    def __init__(
        self, grader: BeliefGrader, engine: LocalEngine, settings: TrainSettings, group: list[Ending] | None = None
    ) -> None:
        """Adds its episode to `group`, all of which must be played at the same time."""
        self.grader, self.engine, self.settings = grader, engine, settings
        self._ending, self._group = Ending(), [] if group is None else group
        self._group.append(self._ending)
        self._first_grades: list[asyncio.Task[float | None]] = []
        self._pairs: list[asyncio.Task[None]] = []

    def on_belief(self, play: EpisodeRunner, written: WrittenBelief) -> None:
        if self.grader.needs_valid_action and not written.after_valid_action:
            return
        wanted = asyncio.ensure_future(self._still_wanted(list(self._first_grades)))
        first = asyncio.create_task(self._first_grade(play, written, wanted))
        self._first_grades.append(first)
        self._pairs.append(asyncio.create_task(self._pair(play, written, wanted, first)))

    async def finish(self, episode: Episode) -> None:
        self._ending.winning_action = episode.turns[-1].action if episode.success and episode.turns else None
        self._ending.is_over.set()
        await gather(self._pairs)

    async def close(self) -> None:
        self._ending.is_over.set()
        await cancel([*self._pairs, *self._first_grades])

    async def _hindsight(self) -> str | None:
        for ending in self._group:
            await ending.is_over.wait()
            if ending.winning_action:
                return ending.winning_action
        return None

    async def _still_wanted(self, earlier: list[asyncio.Task[float | None]]) -> bool:
        """Returns whether no earlier grade fell under the cutoff, so that no pair is sampled in vain."""
        cutoff = self.grader.cutoff if self.settings.grade_cutoff is None else self.settings.grade_cutoff
        return cutoff is None or all(grade is None or grade >= cutoff for grade in await asyncio.gather(*earlier))

    async def _first_grade(
        self, play: EpisodeRunner, written: WrittenBelief, wanted: asyncio.Future[bool]
    ) -> float | None:
        return await self._grade(play, written, written.belief) if await wanted else None

    async def _pair(
        self,
        play: EpisodeRunner,
        written: WrittenBelief,
        wanted: asyncio.Future[bool],
        first_grade: asyncio.Task[float | None],
    ) -> None:
        if not await wanted:
            return
        own = play.episode.calls[written.call]
        call = await play.ask("belief", own.messages, written.turn, written.call, "second")
        belief = play.read_belief(call)
        if belief is None:
            first, second = await first_grade, self.settings.invalid_grade
            second = first - 1 if second is None and first is not None else second
        elif belief == written.belief:
            first = second = await first_grade
        else:
            second, first = await self._grade(play, written, belief), await first_grade
        lengths = (self.engine.counter.count(written.belief, own), self.engine.counter.count(belief or "", call))
        pairs = play.episode.pairs
        pairs.append(
            Pair(
                turn=written.turn,
                first=written.call,
                second=call,
                second_belief=belief,
                belief_tokens=lengths,
                grades=(first, second),
            )
        )
        pairs.sort(key=lambda pair: pair.turn)

    async def _grade(self, play: EpisodeRunner, written: WrittenBelief, belief: str) -> float | None:
        async def generate(prompt: str) -> str:
            return (await _side_call(play, written, [user(prompt)])).reply

        case = BeliefCase(
            belief=belief,
            previous_belief=written.previous,
            exchanges=written.exchanges,
            after_valid_action=written.after_valid_action,
            instructions=play.game.instructions,
            task_text=play.game.task,
            task=play.episode.task,
            reference=play.game.reference,
            posterior=written.posterior,
            generate=generate,
            score=self.engine.score,
            hindsight=self._hindsight,
            answer=partial(_answer, play, written, belief),
            score_answer=partial(_score_answer, self.engine, play, belief),
        )
        try:
            grade = await self.grader(case)
            if grade is not None and not math.isfinite(grade):
                raise BrokenRule("non-finite grade", f"the grader returned {grade}; return None to abstain.")
        except (ServiceError, PromptTooLong):
            return None
        except AbbelError:
            raise
        except Exception as error:  # It drops the pair. The episode's own reward stands.
            play.episode.error = describe_failure(error)
            return None
        if grade is None:
            return None
        floor, ceiling = self.settings.grade_floor, self.settings.grade_ceiling
        return float(min(max(grade, -math.inf if floor is None else floor), math.inf if ceiling is None else ceiling))


async def _side_call(play: EpisodeRunner, written: WrittenBelief, messages: list[Message]) -> Call:
    """Calls the policy on a random stream that both beliefs of a pair share, so that luck does not separate them."""
    return await play.ask("action", messages, written.turn, written.call, "grading")


def _answer_prompt(play: EpisodeRunner, belief: str) -> list[Message]:
    memory = BeliefOnly(play.memory.task_prompt, play.settings)
    memory.belief = belief
    return memory.action_prompt(mask(play.game.answer_hint()))


async def _score_answer(engine: LocalEngine, play: EpisodeRunner, belief: str, answer: str) -> list[float]:
    """Scores the reply that gives this answer without a thought, from the answer's first token to the reply's end."""
    messages = play.settings.with_template_arguments(_answer_prompt(play, belief))

    def tokens(text: str) -> Tokens:
        reply = text if play.memory.task_prompt.native else play.settings.prompts.write(play.game.action_tags[-1], text)
        call = Call(reply=reply, messages=messages, kind="action", turn=0, prompt_tokens=0, reply_tokens=0)
        return engine.counter.demonstration(call)

    whole = tokens(answer)
    start = common_prefix(whole.reply, tokens("").reply)
    return await engine.logprobs([*whole.prompt, *whole.reply[:start]], list(whole.reply[start:]))


async def _answer(play: EpisodeRunner, written: WrittenBelief, belief: str) -> float:
    call = await _side_call(play, written, _answer_prompt(play, belief))
    found = play.settings.prompts.read(call, play.game.grammar)
    return await play.game.score_answer(found) if found else 0.0
