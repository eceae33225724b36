"""What a belief grader is given, and what it provides."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from abbel_cli.core.engine import Engine
from abbel_cli.core.records import Pair, Task
from abbel_cli.core.schema import Settings as BaseSettings
from abbel_cli.core.settings import TrainSettings
from abbel_cli.envs.base import Game
from abbel_cli.envs.posterior import Posterior
from abbel_cli.util.concurrency import call
from abbel_cli.util.errors import UserError

if TYPE_CHECKING:
    from abbel_cli.engines.clients import Clients


@dataclass(frozen=True)
class BeliefCase:
    """One belief and what it was written from, as plain fields: a grader never has to take a prompt apart."""

    belief: str
    previous_belief: str
    exchanges: list[tuple[str, str]]
    """The actions and observations since the previous belief; one pair unless `belief_every` is raised."""
    after_valid_action: bool
    instructions: str
    task_text: str
    task: Task
    """With its secret or target."""
    reference: str | None
    posterior: Posterior | None
    generate: Callable[[str], Awaitable[str]]
    """The current policy's reply to a prompt."""
    score: Callable[..., Awaitable[list[list[float]]]]
    """`score(context, *targets)`: the current policy's log-probability of each token of each target."""
    answer: Callable[[], Awaitable[float]]
    """What the policy earns by answering at once from this belief."""
    hindsight: Callable[[], Awaitable[str | None]]
    """The last action of the group's first successful episode, or None if all have failed."""
    score_answer: Callable[[str], Awaitable[list[float]]]
    """The log-probability of each token of an answer, if the policy had to give one at once from this belief."""

    @property
    def action(self) -> str:
        return self.exchanges[-1][0]

    @property
    def observation(self) -> str:
        return self.exchanges[-1][1]


Grader = Callable[[BeliefCase], Awaitable[float | None]]
"""Higher is better. None abstains, which drops the pair."""


class BeliefGrader:
    """A grader with settings or traits of its own. One object serves a whole job."""

    class Settings(BaseSettings):
        """Each field becomes a flag and a recipe key, and is read from `self.settings`."""

    weight: ClassVar[float] = 1.0
    cutoff: ClassVar[float | None] = None
    """These two are the defaults of `--grader-weight` and `--grade-cutoff`."""
    scales_pairs: ClassVar[bool] = True
    """False keeps a small difference in grades small, whatever `--pair-scaling` says."""
    needs_valid_action: ClassVar[bool] = False
    """Whether a belief that follows an invalid action is left ungraded."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    async def __call__(self, case: BeliefCase) -> float | None:
        """Returns the grade. Without a subclass, that is the result of the function that `--grader` names."""
        return await call(self.settings.grader_code, case)

    def check(self, game: Game) -> None:
        """Raises a UserError if the environment, of which `game` is an example, lacks what the grader needs."""

    async def open(self, game: Game, clients: "Clients", start: Callable[[], Engine]) -> None:
        """Connects to any further model. `start()` returns the frozen starting one."""

    @property
    def uses_starting_model(self) -> bool:
        return False

    def choices(self, imitates_teacher: bool) -> Mapping[str, Any]:
        """Returns values for those of its settings that were left for it to choose."""
        return {}

    def idle_settings(self) -> Mapping[str, str]:
        """Returns its settings that have no effect beside the others, each with what it needs."""
        return {}

    def excess_tokens(self, pair: Pair) -> tuple[float, float]:
        """Returns the tokens for which each belief of a pair pays `--belief-penalty`."""
        return 0.0, 0.0


class OutcomeGrader(BeliefGrader):
    """Grades a belief by what the policy earns when it answers from it at once."""

    def check(self, game: Game) -> None:
        if not game.defines("score_answer"):
            raise UserError("--grader outcome needs an environment that can be answered at once; use another grader.")

    async def __call__(self, case: BeliefCase) -> float:
        return await case.answer()


def make_grader(settings: TrainSettings) -> BeliefGrader:
    code = settings.grader_code
    return (code if isinstance(code, type) and issubclass(code, BeliefGrader) else BeliefGrader)(settings)
