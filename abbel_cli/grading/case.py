"""What a belief grader is given, and what it returns."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from abbel_cli.agent.records import Task
from abbel_cli.envs.posterior import Posterior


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

    @property
    def action(self) -> str:
        return self.exchanges[-1][0]

    @property
    def observation(self) -> str:
        return self.exchanges[-1][1]


Grader = Callable[[BeliefCase], Awaitable[float | None]]
"""Higher is better. None abstains, which drops the pair."""
