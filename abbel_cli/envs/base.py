"""What an environment provides. It never sees tokens, modes or engines."""

import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from abbel_cli.core.history import History
from abbel_cli.core.messages import ToolSchema
from abbel_cli.core.prompts import Grammar
from abbel_cli.core.records import Action, Episode, Reply, Task
from abbel_cli.core.schema import Settings as BaseSettings
from abbel_cli.envs.posterior import Posterior as Posterior
from abbel_cli.util.errors import UserError
from abbel_cli.util.hashing import derive_seed

if TYPE_CHECKING:
    from abbel_cli.engines.clients import Clients

Split = Literal["train", "warm-start", "validation", "test"]
TOOL_ERROR = "Error: "
"""What the observation of a tool that failed starts with."""


@dataclass(frozen=True)
class Observation:
    text: str
    done: bool = False
    valid: bool = True
    """False when the action broke the rules: it spends a call but no turn, and `text` says what was wrong."""
    passive: bool = False
    """True asks for no action: the game's `proceed` gives the next observation at once."""
    reward: float = 0.0
    """Earned in this turn. It is added to the score's."""
    results: tuple[str, ...] = ()
    """One for each of the action's native tool calls. They take the place of `text`."""


@dataclass(frozen=True)
class Score:
    reward: float
    success: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Each is averaged over the episodes that report it."""


class Game(ABC):
    """The state of one episode."""

    instructions: str = ""
    """The rules. Keep them the same for all tasks, and they are computed once."""
    task: str = ""
    """What the agent is told of this task. Every call sees it, so the belief need not hold it."""
    action_tags: tuple[str, ...] = ("action",)
    """The tags that mark an action. If a reply has several, the earliest here wins."""
    tool_tags: Collection[str] = ()
    """Those of `action_tags` that call a tool. Such a call may be empty, and the first that is written wins."""
    tool_schemas: Sequence[ToolSchema] = ()
    """Its tools in OpenAI's form. With any, it must define `use_native_tools`."""
    action_format: str = "Put your action inside <action></action>."
    max_turns: int = 10
    invalid_spends_turn: bool = False
    """True makes a broken rule, or a reply without an action, cost a turn too."""
    opens_passively: bool = False
    """True makes the first observation come from `proceed`, before any action."""
    turns_used: int = 0
    """Kept up to date by the loop."""
    reference: str | None = None
    """The right answer, as the last of `action_tags` would hold it, for the graders."""
    counts_content_only: bool = False
    """True leaves all wording out of `peak_working_tokens`, and not just the instructions and the task."""

    @property
    def grammar(self) -> Grammar:
        return Grammar(self.action_tags, self.tool_tags)

    def use_native_tools(self) -> None:  # noqa: B027
        """Is called after `open` if the model gets `tool_schemas` in its own format."""

    async def open(self) -> None:  # noqa: B027
        """Does any set-up that has to wait for something. It may set the attributes above."""

    def hint(self) -> str:
        """Returns text for the next action call only, such as the number of turns left."""
        return ""

    @abstractmethod
    async def step(self, action: Action) -> Observation: ...

    async def proceed(self) -> Observation:
        """Returns the observation that follows a passive one."""
        raise NotImplementedError("a game with passive observations must define `async def proceed(self)`")

    def shown(self, text: str) -> None:  # noqa: B027
        """Receives each observation as the agent sees it, after any cut. A teacher should know no more."""

    @abstractmethod
    async def score(self, episode: Episode) -> Score:
        """Scores the episode, once, however it ended."""

    async def close(self) -> None:  # noqa: B027
        """Always called last."""

    def posterior(self) -> Posterior | None:
        """Returns exactly what the observations so far imply, for the domain grader. Later turns must not change it."""
        return None

    def teacher_action(self, rng: random.Random) -> Action:
        """Returns a good next action, for warm starts. It should depend on `teacher_belief` alone."""
        raise NotImplementedError

    def trial_action(self, rng: random.Random) -> Action:
        """Returns some action, for `abbel env check`. The more often it is legal, the more gets checked."""
        text = rng.choice([*"0123456789", "yes", "no", "a", "north", "1 2 3", "What is it?"])
        return Action(rng.choice(self.action_tags), text)

    def teacher_belief(self) -> str:
        posterior = self.posterior()
        if posterior is None:
            raise UserError("This environment's teacher writes no beliefs; define `teacher_belief` on its game.")
        return posterior.text

    def answer_hint(self) -> str:
        """Returns the hint that demands a final answer now, for the outcome and likelihood graders."""
        return "This is your last turn: give your final answer now."

    async def score_answer(self, action: Action) -> float:
        """Returns what this action would earn as the final answer, for the outcome grader. It must change nothing."""
        raise NotImplementedError

    def defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Game, method)


class ProxyGame(Game):
    """A game whose observations are an outside agent's requests, and whose actions are the replies to them."""

    history: History
    """That of the request which waits for a reply. The mode is applied to this."""
    stop_texts: tuple[str, ...] = ()
    action_format = ""

    @abstractmethod
    async def answer(self, reply: Reply | None) -> Observation:
        """Sends the reply, or with None, says that the prompt is too long. Then waits for the next request."""

    async def step(self, action: Action) -> Observation:
        return await self.answer(Reply(reply=action.text, prompt_tokens=0, reply_tokens=0))


class Environment(ABC):
    """A family of tasks. One object serves a whole job, so it holds data and clients, and no episode's state."""

    class Settings(BaseSettings):
        """Each field becomes a flag and a recipe key."""

    name: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Values for abbel's own settings that suit this environment. Recipes and flags override them."""
    example_game: Game | None = None
    """An unplayed game, which abbel opens before a job to see what the environment can do."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @classmethod
    def test_defaults(cls, settings: Any) -> Mapping[str, Any]:
        """Returns settings that differ at test time, given those of training. A recipe's `test` overrides them."""
        return {}

    @classmethod
    def variants(cls, settings: Any) -> Sequence[Mapping[str, Any]]:
        """Returns settings to evaluate one after another, each as a row of its own, such as several difficulties."""
        return [{}]

    @classmethod
    def runs_code(cls, setting: str, value: Any) -> bool:
        """Returns whether this value lets outside code run. From a run folder it then needs `--trust-code`."""
        return False

    async def open(self, clients: "Clients") -> None:  # noqa: B027
        """Connects to whatever the games need. `clients` closes it when the job ends."""

    def tasks(self, split: Split) -> Sequence[Task]:
        """Returns the tasks of `train`, `validation` or `test`, as JSON-ready dicts. It is called often: load once."""
        raise UserError(f"The environment {self.name} has no tasks; define `tasks` or `draw` on it.")

    def draw(self, split: Split, index: int, seed: int) -> Task:
        """Returns task number `index` of an endless seeded stream: by default `tasks`, shuffled anew for each pass."""
        tasks = self.tasks("train" if split == "warm-start" else split)
        if not tasks:
            raise UserError(f"The environment {self.name} has no {split} tasks; give it data that has some.")
        epoch, place = divmod(index, len(tasks))
        return tasks[_order(len(tasks), derive_seed(seed, split, epoch))[place]]

    @abstractmethod
    def start(self, task: Task, rng: random.Random) -> Game:
        """Starts a game. The episodes of one group get the same task and an equal `rng`."""

    def data_files(self) -> Sequence[Path]:
        """Returns the files that tasks and games read. Runs and evaluations record their hashes, and refuse others."""
        return ()

    def scoring_rule(self) -> str:
        """Names how episodes are scored. Results are never added to those that were stored under another name."""
        return ""

    @classmethod
    def former_defaults(cls) -> Mapping[str, Any]:
        """Returns, for settings that were added later, the values with which older runs and evaluations continue."""
        return {}

    def idle_settings(self) -> Mapping[str, str]:
        """Returns its settings that have no effect as it is now set up, each with what it needs."""
        values = dict(self.settings)
        keys = [name for name in values if name.endswith("_key_env")]
        urls = {key: key.removesuffix("key_env") + "url" for key in keys}
        idle = {key: f"--{url.replace('_', '-')}" for key, url in urls.items() if url in values and not values[url]}
        has_tools = self.example_game is None or self.example_game.tool_schemas
        return idle if has_tools else {**idle, "tool_format": "a ToolEnvironment with tools"}

    def baselines(self) -> Mapping[str, float]:
        """Returns yardsticks to print beside the scores, such as `random_success`."""
        return {}


@lru_cache(maxsize=8)
def _order(size: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(size), size)
