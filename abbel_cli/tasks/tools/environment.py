"""The tool environment: its settings, its tasks, and one episode of it."""

import math
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, SupportsFloat

from pydantic import ConfigDict, Field, field_validator

from abbel_cli.core.messages import ToolSchema
from abbel_cli.core.prompts import Grammar
from abbel_cli.core.records import Action, Call, Episode, Task, Turn
from abbel_cli.envs.base import TOOL_ERROR, Environment, Game, Observation, Score, Split
from abbel_cli.tasks.tools import dataset
from abbel_cli.tasks.tools.rewards import Attempt, Matching, Reward, RewardFunction, exact_match_reward, f1_reward
from abbel_cli.tasks.tools.tool import BadArguments, EpisodeState, Tool
from abbel_cli.util.concurrency import Overdue, call, within
from abbel_cli.util.errors import AbbelError, ServiceError, UserError
from abbel_cli.util.readers import read_hub, read_records
from abbel_cli.util.tracebacks import BrokenRule

ANSWER_TAG = "answer"
_TAG_INSTRUCTIONS = "Answer the question. You may use tools first, one in each reply."
_NATIVE_INSTRUCTIONS = "Use the tools to find what the question asks. Then reply with the answer alone."


class ToolEnvironment(Environment):
    """Answer a dataset's questions with tools. A subclass sets `tools` and `rewards`, in its body or in `open`."""

    class Settings(Environment.Settings):
        model_config = ConfigDict(validate_default=True)

        data: str | None = Field(None, description="A JSONL, JSON, CSV or Parquet file, or a hub dataset.")
        test_data: str | None = Field(None, description="The same, for tests; by default a share of --data.")
        hub_config: str | None = Field(None, description="The hub dataset's configuration.")
        train_split: str = Field("train", description="The hub dataset's split to train on.")
        test_split: str | None = Field(None, description="The hub dataset's split to test on.")
        test_share: float = Field(0.1, ge=0, le=1, description="Questions held out when no test data is named.")
        validation_share: float = Field(0.05, ge=0, lt=1, description="Questions held out for --eval-every.")
        question_column: str = Field("question", description="The column that the agent is shown.")
        answer_column: str | None = Field("answer", description="The column of right answers; null if there is none.")
        matching: Matching = Field("value", description="Compare answers by value, or as QA benchmarks publish them.")
        max_turns: int = Field(6, ge=1, description="Replies with tool calls, plus one for the answer.")
        tool_timeout: float = Field(30, gt=0, description="Seconds that a tool call may take.")
        reward_timeout: float = Field(600, gt=0, description="Seconds that a reward function may take.")
        reward_weights: dict[str, float] = Field({}, description="Weights that replace the class's, by reward name.")

        @field_validator("data", "test_data")
        @classmethod
        def _located(cls, source: str | None) -> str | None:
            return dataset.locate(source) if source else None

    settings: Settings
    instructions: str = _TAG_INSTRUCTIONS
    tools: Sequence[Callable[..., Any]] = ()
    rewards: Sequence[Reward | RewardFunction] = (exact_match_reward,)
    files: Sequence[str | Path] = ()
    """What the tools and rewards read, such as a database. A relative path starts from the class's own file."""

    def rows(self, split: Literal["train", "test"]) -> Iterable[Task] | None:
        """Returns rows that are made in code. None for "test" has a share of "train" held out."""
        return None

    def success(self, attempt: Attempt) -> bool:
        return bool(exact_match_reward(attempt))

    def tasks(self, split: Split) -> Sequence[Task]:
        if split == "train" and not self._splits[split]:
            raise UserError(f"{self.name} has no questions to train on; give it --data that is not all in its tests.")
        return self._splits[split]

    def start(self, task: Task, rng: random.Random) -> Game:
        return ToolGame(self, task)

    def data_files(self) -> Sequence[Path]:
        sources = (self.settings.data, self.settings.test_data)
        home = Path(getattr(sys.modules.get(type(self).__module__), "__file__", None) or "here").parent
        declared = [home / Path(file).expanduser() for file in self.files]
        if missing := next((path for path in declared if not path.exists()), None):
            raise UserError(f"There is no {missing}; correct `files` in {type(self).__name__}.")
        read = [file for path in declared for file in [path, *sorted(path.rglob("*"))] if file.is_file()]
        return [*(file for source in sources if source for file in dataset.files_of(source)), *read]

    def scoring_rule(self) -> str:
        return "--matching value" if self.settings.matching == "value" else ""

    @classmethod
    def former_defaults(cls) -> Mapping[str, Any]:
        """Keeps the old rule where it decided only `success`. Where it decided rewards, that has to be asked for."""
        functions = [getattr(reward, "function", reward) for reward in cls.rewards]
        return {} if exact_match_reward in functions or f1_reward in functions else {"matching": "published"}

    def idle_settings(self) -> Mapping[str, str]:
        settings, idle = self.settings, dict(super().idle_settings())
        if self.rows("test") is not None:
            idle |= dict.fromkeys(["test_data", "test_split", "test_share"], "a class whose `rows` has no test rows")
        elif settings.test_data or settings.test_split:
            idle["test_share"] = "neither --test-data nor --test-split"
        if settings.data and not settings.test_split and self.rows("train") is not None:
            idle["data"] = "a class that does not define `rows`"
        if all(dataset.is_file(source) for source in (settings.data, settings.test_data) if source):
            idle |= dict.fromkeys(["hub_config", "train_split"], "a hub dataset as --data")
        return idle if self.tools else {**idle, "tool_timeout": "a class with tools"}

    @cached_property
    def toolbox(self) -> Mapping[str, Tool]:
        tools = [Tool(function) for function in self.tools]
        if twice := _repeated([ANSWER_TAG, "think", "belief", *(tool.name.lower() for tool in tools)]):
            raise UserError(f"The tag <{twice}> is already taken; rename the tool {twice}.")
        return {tool.name: tool for tool in tools}

    @cached_property
    def weighted_rewards(self) -> Sequence[Reward]:
        rewards = [reward if isinstance(reward, Reward) else Reward(reward) for reward in self.rewards]
        names, weights = [reward.name for reward in rewards], self.settings.reward_weights
        if not rewards or not all(callable(reward.function) for reward in rewards):
            raise UserError(f"The rewards of {self.name} must be a list of functions or Reward(function, weight).")
        if twice := _repeated(names):
            raise UserError(f"Two rewards are called {twice}; tell them apart with Reward(function, name=...).")
        if unknown := weights.keys() - set(names):
            raise UserError(f"reward_weights names {min(unknown)}, which is no reward; use {', '.join(names)}.")
        if not self.settings.answer_column and any(r.function in (exact_match_reward, f1_reward) for r in rewards):
            raise UserError("Exact match and F1 need right answers; name their column with --answer-column.")
        return [replace(reward, weight=weights.get(reward.name, reward.weight)) for reward in rewards]

    @cached_property
    def _splits(self) -> Mapping[Split, list[Task]]:
        settings, question = self.settings, self.settings.question_column
        test_source = settings.test_data or (settings.data if settings.test_split else None)
        if settings.test_split and dataset.is_file(test_source or ""):
            raise UserError("--test-split is for hub datasets; name a file of test questions with --test-data.")
        train = self._read("train", settings.data, settings.train_split)
        test = self._read("test", test_source, settings.test_split or "test")
        if train is None and test is None:
            raise UserError(f"The environment {self.name} needs questions; pass a file or a hub name as --data.")
        if test is None:
            train, test = dataset.hold_out(train or [], question, settings.test_share)
        unseen = dataset.without(train or [], test, question)
        train, validation = dataset.hold_out(unseen, question, settings.validation_share)
        return {"train": train, "warm-start": train, "validation": validation, "test": test}

    def _read(self, split: Literal["train", "test"], source: str | None, hub_split: str) -> list[Task] | None:
        located: Iterable[tuple[str, Task]]
        if (rows := self.rows(split)) is not None:
            located = ((f"Row {number} of {self.name}", row) for number, row in enumerate(rows, 1))
        elif source and dataset.is_file(source):
            located = read_records(Path(source), [self.settings.question_column])
        elif source:
            located = read_hub(source, hub_split, self.settings.hub_config)
        else:
            return None
        tasks = dataset.checked(located, self.settings.question_column, self.settings.answer_column)
        if not tasks and rows is None:
            raise UserError(f"{source} holds no rows; name data that has some.")
        return tasks


def _repeated(names: list[str]) -> str | None:
    return next((name for name, times in Counter(names).items() if times > 1), None)


class ToolGame(Game):
    def __init__(self, env: ToolEnvironment, row: Task) -> None:
        self.env, self.row, self.settings = env, row, env.settings
        self.tools, self.rewards = env.toolbox, env.weighted_rewards
        self.aliases: list[str] = row[self.settings.answer_column] if self.settings.answer_column else []
        self.rules: str = row.get(dataset.SYSTEM_PROMPT) or env.instructions
        self.instructions = "\n".join([self.rules, *(tool.description for tool in self.tools.values())])
        self.task, self.max_turns = row[self.settings.question_column], self.settings.max_turns
        self.reference = next(iter(self.aliases), None)
        # An answer that follows a tool call in one reply rests on a result that the model made up, so the call wins.
        self.action_tags, self.tool_tags = (*self.tools, ANSWER_TAG), tuple(self.tools)
        usages = [*(tool.usage for tool in self.tools.values()), f"<{ANSWER_TAG}>your answer</{ANSWER_TAG}>"]
        self.action_format = f"Write {' or '.join(usages)}."
        self.answer: str | None = None
        self.calls = self.errors = 0
        self.state, self.native = EpisodeState(), False

    @property
    def tool_schemas(self) -> Sequence[ToolSchema]:  # type: ignore[override]
        return [tool.schema for tool in self.tools.values()]

    def use_native_tools(self) -> None:
        self.native, self.action_format = True, ""
        self.instructions = _NATIVE_INSTRUCTIONS if self.rules == _TAG_INSTRUCTIONS else self.rules

    @property
    def grammar(self) -> Grammar:
        return Grammar(self.action_tags, self.tool_tags, ANSWER_TAG if self.native else None)

    def hint(self) -> str:
        if (left := self.max_turns - self.turns_used) <= 1:
            return self.answer_hint()
        return "" if self.native else f"You have {left} turns left."

    async def step(self, action: Action) -> Observation:
        if action.calls:
            seen = [await self._use(one.name, one.arguments, native=True) for one in action.calls]
            return Observation("", valid=any(one.valid for one in seen), results=tuple(one.text for one in seen))
        if action.tag == ANSWER_TAG:
            self.answer = action.text
            return Observation("", done=True)
        return await self._use(action.tag, action.text, native=False)

    async def _use(self, name: str, text: str, native: bool) -> Observation:
        if not (tool := self.tools.get(name)):
            return Observation(f"There is no tool {name:.80}; use {' or '.join(self.tools)}.", valid=False)
        try:
            arguments = tool.read(text, native)
        except BadArguments as problem:
            return Observation(str(problem), valid=False)
        self.calls += 1
        return Observation(await self._result(tool, arguments))

    async def _result(self, tool: Tool, arguments: dict[str, object]) -> str:
        try:
            return await within(self.settings.tool_timeout, tool.run(arguments, self.row, self.state))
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
        """Returns the reward of an episode that consists of this one reply."""
        reply = f"<{action.tag}>{action.text}</{action.tag}>"
        calls = [Call(reply=reply, prompt_tokens=0, reply_tokens=0, kind="action", turn=0, messages=[])]
        turns = [Turn(action=action.text, tag=action.tag, observation="")]
        answer = action.text if action.tag == ANSWER_TAG and not action.calls else None
        return (await self._reward(self._attempt(answer, turns, calls)))[0]

    def trial_action(self, rng: random.Random) -> Action:
        tag = rng.choice(self.action_tags)
        return Action(tag, rng.choice([self.task, self.reference or "1"]))

    def _attempt(self, answer: str | None, turns: list[Turn], calls: list[Call]) -> Attempt:
        row, state = deepcopy(self.row), EpisodeState(self.state)
        return Attempt(row, answer, list(self.aliases), list(turns), list(calls), self.settings.matching, state)

    async def _reward(self, attempt: Attempt) -> tuple[float, dict[str, float]]:
        """Returns the weighted sum, and each term before its weight."""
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
