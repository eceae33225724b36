"""`abbel env check`: playing an environment without a model, to find what would spoil training."""

import asyncio
import json
import random
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import pairwise
from types import FrameType
from typing import Any

from abbel_cli.agent.episode import EpisodeRunner
from abbel_cli.core.engine import TokenCounter
from abbel_cli.core.records import Kind, Message, Reply
from abbel_cli.core.settings import PlaySettings
from abbel_cli.engines.clients import Clients
from abbel_cli.envs.base import TOOL_ERROR, Environment, Game, Split
from abbel_cli.envs.setup import Setup, example_game, open_environment
from abbel_cli.util.concurrency import gather
from abbel_cli.util.errors import AbbelError
from abbel_cli.util.progress import Progress
from abbel_cli.util.tracebacks import describe_failure

MAX_CALLS = 200
UNSEEDED = "same seed, different task"
SHARED = "state shared between episodes"
RAISES = "raises an error"
ENDLESS = "never ending"


@dataclass
class Findings:
    broken: dict[str, str] = field(default_factory=dict)
    """Each broken rule, with the first evidence for it."""
    notes: list[str] = field(default_factory=list)
    episodes: int = 0


def check_environment(
    setup: Setup[Any], progress: Progress, tasks: int = 8, timeout: float = 60, actions: Sequence[str] = ()
) -> Findings:
    """Plays the environment, from the main thread. `actions` replace the teacher's or the game's own trial ones."""
    check = _Check(setup, tasks, timeout, actions)
    try:
        with _alarm_raises():
            asyncio.run(check.run(progress))
    except _Stuck as stuck:
        frames = describe_failure(stuck).rpartition("\n")[0]
        where = f" It was here:\n{frames}" if stuck.in_their_code else ""
        check.found(ENDLESS, f"the game did not respond within {timeout:g} s; fix it, or raise --check-timeout.{where}")
    except AbbelError:
        raise
    except Exception as error:
        check.found(RAISES, f"the check stopped at\n{describe_failure(error)}")
    return check.findings


class _Stuck(KeyboardInterrupt):
    """Raised by the alarm. As an interrupt, it passes the game's handlers and stops the event loop."""

    in_their_code = False


@contextmanager
def _alarm_raises() -> Iterator[None]:
    """Makes SIGALRM raise, since a timer of the event loop could not stop a game that blocks it."""

    def stuck(number: int, frame: FrameType | None) -> None:
        error = _Stuck()
        error.in_their_code = frame is not None and frame.f_globals["__name__"] != "selectors"
        raise error

    previous = signal.signal(signal.SIGALRM, stuck)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@dataclass(frozen=True)
class _Trial:
    """One episode, as the values that must repeat when it is played again."""

    opening: dict[str, Any]
    course: dict[str, Any]
    used_global_random: bool


class _Check:
    """Also the player of its episodes."""

    counter = TokenCounter()

    def __init__(self, setup: Setup[Any], tasks: int, timeout: float, actions: Sequence[str]) -> None:
        self.setup, self.timeout, self.actions = setup, timeout, actions
        self.cases: list[tuple[Split, int]] = [("test" if index % 4 == 3 else "train", index) for index in range(tasks)]
        self.findings, self.plays = Findings(), list[EpisodeRunner]()

    def found(self, rule: str, evidence: str) -> None:
        self.findings.broken.setdefault(rule, evidence)

    async def run(self, progress: Progress) -> None:
        async with Clients(progress) as clients:
            env, fresh = [await open_environment(self.setup, clients) for _ in range(2)]
            self._wind_alarm()
            game = await example_game(env, "train", clients)
            calls = int(min(MAX_CALLS, 4 * max(game.max_turns or 0, 1)))
            self.settings = PlaySettings(mode="full", seed=self.setup.settings.seed, max_calls=calls)
            if not self._starts_repeat(env, fresh):
                await self._trial(env, *self.cases[0])
            else:
                await self._episodes_repeat(env, fresh)
            self._endings()
            self._failing_tools()
            self._repeated_history()

    def _starts_repeat(self, env: Environment, fresh: Environment) -> bool:
        for split, index in self.cases:
            first, *others = (deepcopy(one.draw(split, index, self.settings.seed)) for one in (env, env, fresh))
            try:
                json.dumps(dict(first))
            except (TypeError, ValueError) as error:
                self.found("wrong type", f"a task must be a dict that JSON can hold, unlike {first!r:.80} ({error}).")
                return False
            if other := next((task for task in others if task != first), None):
                evidence = f"{split} task {index} was {first!r:.80}, then {other!r:.80}"
                self.found(UNSEEDED, f"{evidence}; make `tasks` and `draw` depend on their arguments alone.")
                return False
        return True

    async def _episodes_repeat(self, env: Environment, fresh: Environment) -> None:
        """Plays each task alone, then again, then twice beside all the others, and compares."""
        alone = [await self._trial(env, *case) for case in self.cases]
        again = [await self._trial(env, *case) for case in self.cases]
        together = await gather(self._trial(env, *case) for case in self.cases * 2)
        for (split, index), first, second in zip(self.cases, alone, again):
            if change := _difference({**first.opening, **first.course}, {**second.opening, **second.course}):
                anew = await self._trial(fresh, *self.cases[0])
                return self._explain(f"{split} task {index}, played twice alike: {change}", alone[0], anew, second)
        for (split, index), first, second in zip(self.cases * 2, alone * 2, together):
            if change := _difference(first.course, second.course):
                evidence = f"{split} task {index} changes when other episodes play beside it: {change}"
                return self.found(SHARED, f"{evidence}; keep an episode's state in its own Game.")

    def _explain(self, evidence: str, first: _Trial, anew: _Trial, repeated: _Trial) -> None:
        """Names the rule that a difference breaks. `first` and `anew` are the first episodes of two environments."""
        if repeated.used_global_random:
            self.found(UNSEEDED, f"{evidence}; use the `rng` that `start` is given, not the global generator.")
        elif (first.opening, first.course) == (anew.opening, anew.course):
            self.found(SHARED, f"{evidence}; keep an episode's state in its own Game, not in the environment.")
        elif first.opening != anew.opening:
            self.found(UNSEEDED, f"{evidence}; take all randomness from the `rng` that `start` is given.")
        else:
            self.found(SHARED, f"{evidence}; look for a class or module variable, or randomness that is not `rng`.")

    async def _trial(self, env: Environment, split: Split, index: int) -> _Trial:
        self._wind_alarm()
        play, before = EpisodeRunner(env, self, self.settings, split, index), _global_random()
        task = deepcopy(env.draw(split, index, self.settings.seed))
        episode = await play.run()
        self.plays.append(play)
        self.findings.episodes += 1
        if play.broken:
            self.found(play.broken.rule, play.broken.detail)
        elif episode.error:
            self.found(RAISES, f"{split} task {index} failed with\n{episode.error}")
        if env.draw(split, index, self.settings.seed) != task:
            self.found(SHARED, f"playing changed {split} task {index}, which other episodes use too; copy it first.")
        used_global = before != _global_random()
        opening = {"the first prompt": episode.calls[0].messages if episode.calls else None}
        if used_global and hasattr(play, "game"):  # Then even a secret that never showed is evidence.
            opening |= {f"`{name}`": value for name, value in vars(play.game).items() if _is_plain(value)}
        course = {f"turn {n}": (turn.action, turn.observation) for n, turn in enumerate(episode.turns, 1)}
        return _Trial(opening, {**course, "the ending": episode.end, "the reward": episode.reward}, used_global)

    def _endings(self) -> None:
        plays = [play for play in self.plays if not play.episode.error]
        finished = any(play.episode.end == "finished" for play in plays)
        if not plays:
            return
        if not any(turn.valid for play in plays for turn in play.episode.turns):
            self.findings.notes.append("No action was legal, so little was checked; give some with --action.")
        elif any(play.game.turns_used >= MAX_CALLS < play.game.max_turns for play in plays):
            self.found(ENDLESS, f"an episode was still going after {MAX_CALLS} turns; lower `max_turns`.")
        elif not finished and not _sets_max_turns(plays[0].game):
            self.found(ENDLESS, "no `step` returned done=True and the game sets no `max_turns`; do either.")
        elif not finished:
            self.findings.notes.append("No `step` returned done=True; only `max_turns` ended these episodes.")

    def _failing_tools(self) -> None:
        results = defaultdict(list)
        for play in self.plays:
            for turn in play.episode.turns:
                if turn.valid and turn.tag in play.game.tool_tags:
                    results[turn.tag].append(turn.observation)
        for tool, seen in results.items():
            if all(text.startswith(TOOL_ERROR) for text in seen):
                evidence = f"every call of {tool} failed, the first with {seen[0]:.300}"
                if self.actions:
                    self.found(RAISES, evidence)
                else:
                    self.findings.notes.append(f"With made-up arguments, {evidence}; try real ones with --action.")

    def _repeated_history(self) -> None:
        for play in self.plays:
            seen = [turn.observation for turn in play.episode.turns if turn.valid and turn.observation]
            if len(seen) > 3 and all(old != new and old in new for old, new in pairwise(seen[:4])):
                self.found("observations repeat the history", "that defeats every memory mode; show only what is new.")

    def _wind_alarm(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, self.timeout, self.timeout)

    async def reply(self, kind: Kind, messages: list[Message], seed: int, game: Game) -> Reply:
        self._wind_alarm()
        await asyncio.sleep(0)  # As under a real engine, other episodes take their turns in between.
        rng = random.Random(seed)
        if self.actions:
            return self.settings.prompts.typed(rng.choice(self.actions), game.grammar)
        if game.defines("teacher_action") and rng.random() < 0.75:
            action = game.teacher_action(rng)
        else:
            action = game.trial_action(rng)
        return Reply(reply=self.settings.prompts.write(action.tag, action.text), prompt_tokens=0, reply_tokens=0)


def _difference(first: dict[str, Any], second: dict[str, Any]) -> str | None:
    for name, value in first.items():
        if value != second.get(name):
            shown = [repr(value), repr(second.get(name))]
            start = max(next((n for n, (a, b) in enumerate(zip(*shown)) if a != b), 0) - 60, 0)
            return f"{name} was {shown[0][start : start + 120]}, then {shown[1][start : start + 120]}"
    return None


def _global_random() -> tuple[Any, ...]:
    numpy = sys.modules.get("numpy.random")
    _, keys, position, *_ = numpy.get_state() if numpy else (None, b"", 0)
    return random.getstate(), bytes(keys), position


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple | set) else isinstance(value, str | int)


def _sets_max_turns(game: Game) -> bool:
    return any("max_turns" in vars(owner) for owner in (game, *type(game).__mro__) if owner is not Game)
