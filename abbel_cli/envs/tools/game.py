"""One episode of a tool environment."""

import math
import random
from copy import deepcopy
from typing import TYPE_CHECKING, SupportsFloat

from abbel_cli import AbbelError, Action, Call, Episode, Game, Observation, Score, ServiceError, Task, Turn
from abbel_cli.envs.base import TOOL_ERROR
from abbel_cli.envs.tools.rewards import Attempt, Reward
from abbel_cli.envs.tools.tool import BadArguments, Tool
from abbel_cli.threads import Overdue, call, within
from abbel_cli.tracebacks import BrokenRule

if TYPE_CHECKING:
    from abbel_cli.envs.tools.environment import ToolEnvironment

ANSWER_TAG = "answer"


class ToolGame(Game):
    def __init__(self, env: "ToolEnvironment", row: Task) -> None:
        self.env, self.row, self.settings = env, row, env.settings
        self.tools, self.rewards = env.toolbox, env.weighted_rewards
        self.aliases: list[str] = row[self.settings.answer_column] if self.settings.answer_column else []
        self.instructions = "\n".join([env.instructions, *(tool.description for tool in self.tools.values())])
        self.task, self.max_turns = row[self.settings.question_column], self.settings.max_turns
        self.reference = next(iter(self.aliases), None)
        # An answer that follows a tool call in one reply rests on a result that the model made up, so the call wins.
        self.action_tags, self.tool_tags = (*self.tools, ANSWER_TAG), tuple(self.tools)
        usages = [*(tool.usage for tool in self.tools.values()), f"<{ANSWER_TAG}>your answer</{ANSWER_TAG}>"]
        self.action_format = f"Write {' or '.join(usages)}."
        self.answer: str | None = None
        self.calls = self.errors = 0

    def hint(self) -> str:
        left = self.max_turns - self.calls
        return f"You have {left} turns left." if left > 1 else self.answer_hint()

    async def step(self, action: Action) -> Observation:
        if action.tag == ANSWER_TAG:
            self.answer = action.text
            return Observation("", done=True)
        tool = self.tools[action.tag]
        try:
            arguments = tool.read(action.text)
        except BadArguments as problem:
            return Observation(str(problem), valid=False)
        self.calls += 1
        return Observation(await self._result(tool, arguments))

    async def _result(self, tool: Tool, arguments: dict[str, object]) -> str:
        try:
            return await within(self.settings.tool_timeout, tool.run(arguments, self.row))
        except (AbbelError, ServiceError):
            raise
        except Overdue:
            problem = f"{tool.name} gave no result within {self.settings.tool_timeout:g} seconds."
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        self.errors += 1
        return TOOL_ERROR + problem

    async def score(self, episode: Episode) -> Score:
        attempt = self._attempt(self.answer, episode.turns, episode.calls)
        total, terms = await self._reward(attempt)
        return Score(total, self.env.success(attempt), {**terms, "tool_calls": self.calls, "tool_errors": self.errors})

    async def score_answer(self, action: Action) -> float:
        """The reward of an episode that consists of this one reply."""
        reply = f"<{action.tag}>{action.text}</{action.tag}>"
        calls = [Call(reply=reply, prompt_tokens=0, reply_tokens=0, kind="action", turn=0, messages=[])]
        turns = [Turn(action=action.text, tag=action.tag, observation="")]
        return (await self._reward(self._attempt(action.text if action.tag == ANSWER_TAG else None, turns, calls)))[0]

    def trial_action(self, rng: random.Random) -> Action:
        tag = rng.choice(self.action_tags)
        return Action(tag, rng.choice([self.task, self.reference or "1"]))

    def _attempt(self, answer: str | None, turns: list[Turn], calls: list[Call]) -> Attempt:
        return Attempt(deepcopy(self.row), answer, list(self.aliases), list(turns), list(calls), self.settings.matching)

    async def _reward(self, attempt: Attempt) -> tuple[float, dict[str, float]]:
        """The weighted sum, and each term before its weight."""
        values = [await self._value(reward, attempt) for reward in self.rewards]
        terms = {f"reward_{reward.name}": value for reward, value in zip(self.rewards, values)}
        return sum(reward.weight * value for reward, value in zip(self.rewards, values)), terms

    async def _value(self, reward: Reward, attempt: Attempt) -> float:
        try:
            value = await within(self.settings.reward_timeout, call(reward.function, attempt))
        except Overdue:
            detail = f"the reward {reward.name} took over {self.settings.reward_timeout:g} s; raise --reward-timeout."
            raise BrokenRule("never ending", detail) from None
        if not isinstance(value, SupportsFloat) or not math.isfinite(value):
            raise BrokenRule("non-finite reward", f"the reward {reward.name} returned {value!r}; return a number.")
        return float(value)
