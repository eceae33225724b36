"""The one episode loop. Training, sweeps and hosted models all play through it, and each episode advances alone."""

import asyncio
import gc
import inspect
import math
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import SupportsFloat, TypeVar

from abbel_cli.agent.memory import (
    Exchange,
    Memory,
    TaskPrompt,
    draft_belief,
    read_belief,
    read_reply,
    slip,
    update_belief,
)
from abbel_cli.agent.memory_cache import MemoryCache
from abbel_cli.agent.players import Player
from abbel_cli.agent.prefix_cache import PrefixCounter
from abbel_cli.agent.spec import AgentSpec
from abbel_cli.core.engine import TokenCounter
from abbel_cli.core.prompts import action_of
from abbel_cli.core.records import NO_CALL, Action, Call, End, Episode, Kind, Message, Turn
from abbel_cli.core.settings import PlaySettings
from abbel_cli.envs.base import Environment, Game, Observation, Posterior, ProxyGame, Score, Split
from abbel_cli.util.concurrency import gather
from abbel_cli.util.errors import AbbelError, PromptTooLong, ServiceError, UserError
from abbel_cli.util.hashing import derive_seed
from abbel_cli.util.secrets import mask
from abbel_cli.util.tracebacks import BrokenRule, describe_failure

T = TypeVar("T")


@dataclass(frozen=True)
class WrittenBelief:
    """A belief that parsed at first try, with all that it was written from."""

    belief: str
    previous: str
    exchanges: list[tuple[str, str]]
    after_valid_action: bool
    posterior: Posterior | None
    turn: int
    call: int


class Observer:
    """Is told of an episode's events as they happen. This base class ignores them."""

    def on_call(self, call: Call) -> None: ...

    def on_turn(self, turn: Turn) -> None: ...

    def on_belief(self, play: "EpisodeRunner", written: WrittenBelief) -> None: ...

    async def finish(self, episode: Episode) -> None:
        """Is awaited once the episode is scored, while its game is still open."""

    async def close(self) -> None:
        """Always called last."""


def task_prompt(game: Game, settings: PlaySettings, counter: TokenCounter) -> TaskPrompt:
    """Settles the format of an opened game's tools, and returns what its calls repeat."""
    if isinstance(game, ProxyGame):
        return AgentSpec().task_prompt(game.history)
    tools = [] if settings.tool_format == "tags" else list(game.tool_schemas)
    if tools and not counter.takes_tools:
        if settings.tool_format == "native":
            raise UserError("This model has no format for tool calls that abbel can read; pass --tool-format tags.")
        tools = []
    if tools:
        game.use_native_tools()
    elif len(game.action_tags) > 1 and not settings.prompts.tags:
        raise UserError("This environment tells its actions apart by their tags; set prompts.tags to true.")
    return TaskPrompt(mask(game.instructions), mask(game.task), mask(game.action_format), tools, native=bool(tools))


def check_budget(game: Game, settings: PlaySettings, counter: TokenCounter) -> None:
    """Refuses a budget that cannot hold the task and the shortest turn."""
    memory = settings.memory(task_prompt(game, settings, counter), settings)
    memory.action_messages(game.hint())
    memory.record(NO_CALL, Exchange("?", "?"))
    memory.measure = lambda messages: 0
    if (needed := counter.count_messages(memory.action_prompt(game.hint()), None)) > settings.prompt_limit:
        raise UserError(
            f"In mode {settings.mode_name}, the task and one turn need at least {needed} tokens, and the budget is "
            f"{settings.prompt_limit}; raise --max-prompt-tokens."
        )


class _Over(Exception):
    def __init__(self, end: End) -> None:
        self.end = end


class EpisodeRunner:
    """One episode in progress."""

    game: Game
    memory: Memory
    posterior: Posterior | None = None
    broken: BrokenRule | None = None
    """The rule that the environment broke, if that is why the episode failed."""

    def __init__(
        self,
        env: Environment,
        player: Player,
        settings: PlaySettings,
        split: Split,
        index: int,
        member: int = 0,
        observer: Observer | None = None,
    ) -> None:
        self.env, self.player, self.settings, self.split = env, player, settings, split
        self.observer = observer or Observer()
        self.task_seed = derive_seed(settings.seed, split, index)
        self.seed = derive_seed(self.task_seed, member)
        self.episode = Episode(env=env.name, mode=settings.mode_name, index=index, split=split, task={})
        self._slipped_beliefs, self._prefixes = 0, PrefixCounter()
        self._content_tokens: dict[str, int] = {}

    async def run(self) -> Episode:
        """Plays to the end. An outage, or a fault in the environment's code, is recorded and gives no reward."""
        episode = self.episode
        try:
            try:
                episode.task = self.env.draw(self.split, episode.index, self.settings.seed)
                self.game = self.env.start(episode.task, random.Random(self.task_seed))
                episode.end = await self._turns()
                await self._score()
                await self.observer.finish(episode)
            finally:
                await self.observer.close()
                if hasattr(self, "game"):
                    await self.game.close()
        except AbbelError:
            raise
        except Exception as error:
            episode.end = "error" if isinstance(error, ServiceError | ConnectionError) else "fault"
            episode.reward, episode.success, episode.metrics = None, False, {}
            episode.error = describe_failure(error)
            self.broken = error if isinstance(error, BrokenRule) else None
        return episode

    async def _turns(self) -> End:
        game = self.game
        await game.open()
        self.episode.max_turns = game.max_turns
        self.memory = self.settings.memory(task_prompt(game, self.settings, self.player.counter), self.settings)
        self.memory.measure = self._measure
        self.limits = self.settings.call_limits(game.max_turns, training=self.split == "train")
        act: Callable[[], Awaitable[Observation]] = self._act
        if isinstance(game, ProxyGame):
            act = partial(self._relay, game, MemoryCache(AgentSpec(), self.settings, self.player.counter))
        try:
            passive = game.opens_passively
            while not (seen := await (self._proceed() if passive else act())).done:
                if game.turns_used >= game.max_turns:
                    return "out_of_turns"
                if isinstance(game, ProxyGame):  # Its memory follows the history of its next request.
                    continue
                passive, self.memory.next_hint = seen.passive, mask(game.hint()) if self.memory.fits_budget else ""
                await update_belief(self.memory, self._believe)
                if carried := self.memory.carried():
                    self._note_belief(carried)
        except _Over as over:
            return over.end
        except PromptTooLong:
            return "overflow"
        return "finished"

    async def _act(self) -> Observation:
        call = await self._call("action", self.memory.action_prompt(mask(self.game.hint())))
        action = read_reply(call, self.settings, self.game.grammar)
        if action:
            seen = await _returned(Observation, "step", self.game.step(action))
        else:
            seen = Observation(self.memory.text(self.settings.prompts.no_action, reason=slip(call)), valid=False)
        self._record(call, action, seen, asked=True)
        if not call.parsed and self.settings.on_slip == "end":
            raise _Over("parse_failure")
        return seen

    async def _relay(self, game: ProxyGame, memories: MemoryCache) -> Observation:
        """Answers an outside agent's request from the memory of its history, as `abbel serve` would."""
        try:
            self.memory = await memories.follow(game.history, self._believe, self._measure)
            call = await self._call("action", self.memory.action_prompt(""))
        except PromptTooLong:
            call = None
        if call:
            call.parsed = not call.malformed_call
        seen = await game.answer(call)
        self._record(None, action_of(call) if call else None, seen, asked=True)
        if call and not call.parsed and self.settings.on_slip == "end":
            raise _Over("parse_failure")
        return seen

    async def _proceed(self) -> Observation:
        """Takes the next observation without an action. A mode whose action calls hold its memory still makes one."""
        call = None
        if self.memory.writes_inline and self.memory.recent:
            call = await self._call("action", self.memory.action_prompt(""))
        seen = await _returned(Observation, "proceed", self.game.proceed())
        self._record(call, None, seen, asked=False)
        return seen

    def _record(self, call: Call | None, action: Action | None, seen: Observation, asked: bool) -> None:
        if not isinstance(seen.text, str):
            raise BrokenRule("wrong type", f"`step` observed {seen.text!r:.80}; an observation is text.")
        game, calls = self.game, self.episode.calls
        nearby = calls[-1] if calls else NO_CALL
        limit = self.settings.max_observation_tokens
        shown, *results = (self.player.counter.clip(mask(text), limit, nearby) for text in (seen.text, *seen.results))
        exchange = Exchange.of(action, shown, results, len(game.action_tags) > 1) if asked else Exchange(None, shown)
        observation = exchange.observation
        game.shown(observation)
        self.posterior = game.posterior()
        tag, text = (action.tag, action.text) if action else (None, None)
        truth = self.posterior.text if self.posterior else None
        turn = Turn(action=text, tag=tag, observation=observation, valid=seen.valid, reward=seen.reward, truth=truth)
        self.episode.turns.append(turn)
        game.turns_used += seen.valid or game.invalid_spends_turn
        if not isinstance(game, ProxyGame):
            self.memory.record(call, exchange)
        self.observer.on_turn(turn)

    def _measure(self, messages: list[Message]) -> int:
        messages = self.settings.with_template_arguments(messages)
        return self.player.counter.count_messages(messages, next(reversed(self.episode.calls), None))

    async def _believe(self, memory: Memory) -> None:
        self.memory = memory
        attempts = 1 if self.settings.on_slip == "end" else None
        draft = await draft_belief(self.memory, partial(self._call, "belief"), self.player.counter, attempts)
        if draft is None:
            raise _Over("parse_failure")
        if draft.first_try and self.episode.turns:  # An outside agent may begin with a history of its own.
            self.observer.on_belief(self, self._written(draft.belief))
        self.memory.believe(draft.call, draft.belief)
        self._note_belief(draft.belief)
        if self.posterior and not self.memory.recent and (read := self.posterior.read(draft.belief)) is not None:
            self.episode.turns[-1].belief_correct = self.posterior.matches(read)

    def read_belief(self, call: Call) -> str | None:
        return read_belief(call, self.memory, self.player.counter)

    def _written(self, belief: str) -> WrittenBelief:
        memory, episode = self.memory, self.episode
        previous = memory.belief or memory.text(self.settings.prompts.no_belief)
        last = len(episode.turns) - 1
        valid = episode.turns[last].valid
        exchanges = [(one.action or "", one.observation) for one in memory.to_fold]
        posterior = self.posterior if len(exchanges) == len(memory.recent) else None
        return WrittenBelief(belief, previous, exchanges, valid, posterior, last, len(episode.calls) - 1)

    def _note_belief(self, belief: str) -> None:
        for turn in self.episode.turns[-1:]:
            turn.belief, turn.belief_tokens = belief, self.player.counter.count(belief, self.episode.calls[-1])

    async def _call(self, kind: Kind, messages: list[Message]) -> Call:
        calls = self.episode.calls
        self._slipped_beliefs += bool(calls) and calls[-1].kind == "belief" and not calls[-1].parsed
        if (
            len(calls) + (kind == "belief") >= self.limits.calls  # A belief needs a call left to act on it.
            or len(self.episode.turns) >= self.limits.actions
            or self._slipped_beliefs > self.limits.belief_retries
        ):
            raise _Over("out_of_calls")
        call = await self.ask(kind, messages, max(len(self.episode.turns) - (kind == "belief"), 0), len(calls))
        calls.append(call)
        call.cached_tokens = self._prefixes.cached_tokens(call)
        if self.game.counts_content_only:
            self._count_content(call)
        self.observer.on_call(call)
        return call

    def _count_content(self, call: Call) -> None:
        texts, counts = self.memory.contents(call.kind), self._content_tokens
        counts |= {text: self.player.counter.count_in_prompt(text, call) for text in texts if text not in counts}
        held = sum(counts[text] for text in texts) + call.reply_tokens
        self.episode.peak_content_tokens = max(self.episode.peak_content_tokens or 0, held)

    async def ask(self, kind: Kind, messages: list[Message], turn: int, *stream: int | str) -> Call:
        """Makes one call to the player, on the random stream that `stream` names within this episode."""
        messages = self.settings.with_template_arguments(messages)
        reply = await self.player.reply(kind, messages, derive_seed(self.seed, *stream), self.game)
        return Call(**vars(reply), kind=kind, turn=turn, messages=messages)

    async def _score(self) -> None:
        episode, game = self.episode, self.game
        if episode.calls:
            first = episode.calls[0]
            shown = [
                part for part in (game.instructions, game.task) if any(part in m["content"] for m in first.messages)
            ]
            episode.fixed_tokens = sum(self.player.counter.count_in_prompt(part, first) for part in shown)
        score = await _returned(Score, "score", game.score(episode))
        rewards = [score.reward, *(turn.reward for turn in episode.turns)]
        if not all(isinstance(x, SupportsFloat) and math.isfinite(x) for x in [*rewards, *score.metrics.values()]):
            raise BrokenRule("non-finite reward", f"the environment's score is not finite: {score}")
        episode.reward, episode.success = math.fsum(rewards), bool(score.success)
        episode.metrics = {name: float(value) for name, value in score.metrics.items()}


async def _returned(kind: type[T], method: str, pending: Awaitable[T]) -> T:
    if not inspect.isawaitable(pending):
        raise BrokenRule("wrong type", f"`{method}` is a plain function; define it with `async def`.")
    if not isinstance(result := await pending, kind):
        raise BrokenRule("wrong type", f"`{method}` returned {result!r:.80}; return {kind.__name__}(...).")
    return result


_OBJECTS_PER_COLLECTION = 20_000


async def play_all(plays: Iterable[EpisodeRunner], concurrency: int, done: Callable[[Episode], None]) -> None:
    """Runs the plays, `concurrency` at a time. One error costs its episode; errors in most of them stop the job."""
    waiting = iter(plays)
    started = errors = 0
    last_error = ""

    def check(limit: float) -> None:
        if errors > limit:
            raise AbbelError(f"{errors} of {started} episodes failed, the last with:\n{last_error}")

    async def worker() -> None:
        nonlocal started, errors, last_error
        await asyncio.sleep(0)
        for play in waiting:
            started += 1
            episode = await play.run()
            if episode.error:
                errors, last_error = errors + 1, episode.error
            done(episode)
            check(max(started / 2, 8))
            await asyncio.sleep(0)

    with _fewer_collections():
        await gather(worker() for _ in range(concurrency))
    check(started / 2)


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Collects garbage less often. Transcripts only grow, and searching them would take a third of the loop's time."""
    before = gc.get_threshold()
    if not 0 < before[0] < _OBJECTS_PER_COLLECTION:  # Switched off, or another batch is playing.
        yield
        return
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*before)
