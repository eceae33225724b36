"""Train and evaluate LLM agents that act from a short written belief.

This is the public API. A name's module is imported when the name is first used, so importing abbel costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abbel_cli.agent.belief_memory import BeliefMemory as BeliefMemory
    from abbel_cli.agent.records import Call as Call
    from abbel_cli.agent.records import Episode as Episode
    from abbel_cli.agent.records import Message as Message
    from abbel_cli.agent.records import Reply as Reply
    from abbel_cli.agent.records import Task as Task
    from abbel_cli.agent.records import Turn as Turn
    from abbel_cli.agent.tags import find_tag as find_tag
    from abbel_cli.agent.thoughts import without_reasoning as without_reasoning
    from abbel_cli.api import evaluate as evaluate
    from abbel_cli.api import play as play
    from abbel_cli.api import train as train
    from abbel_cli.data.records import read_hub as read_hub
    from abbel_cli.data.records import read_records as read_records
    from abbel_cli.engines.base import Engine as Engine
    from abbel_cli.engines.base import Sampling as Sampling
    from abbel_cli.engines.clients import Clients as Clients
    from abbel_cli.envs.answers import exact_match as exact_match
    from abbel_cli.envs.answers import f1 as f1
    from abbel_cli.envs.answers import normalize as normalize
    from abbel_cli.envs.base import Action as Action
    from abbel_cli.envs.base import Environment as Environment
    from abbel_cli.envs.base import Game as Game
    from abbel_cli.envs.base import Observation as Observation
    from abbel_cli.envs.base import Score as Score
    from abbel_cli.envs.base import Split as Split
    from abbel_cli.envs.gym import GymEnvironment as GymEnvironment
    from abbel_cli.envs.posterior import Posterior as Posterior
    from abbel_cli.envs.posterior import position_names as position_names
    from abbel_cli.envs.tools.environment import ToolEnvironment as ToolEnvironment
    from abbel_cli.envs.tools.rewards import Attempt as Attempt
    from abbel_cli.envs.tools.rewards import Reward as Reward
    from abbel_cli.envs.tools.rewards import exact_match_reward as exact_match_reward
    from abbel_cli.envs.tools.rewards import f1_reward as f1_reward
    from abbel_cli.envs.tools.rewards import format_reward as format_reward
    from abbel_cli.errors import AbbelError as AbbelError
    from abbel_cli.errors import PromptTooLong as PromptTooLong
    from abbel_cli.errors import ServiceError as ServiceError
    from abbel_cli.errors import UserError as UserError
    from abbel_cli.errors import require as require
    from abbel_cli.grading.case import BeliefCase as BeliefCase
    from abbel_cli.grading.case import Grader as Grader
    from abbel_cli.progress import Progress as Progress
    from abbel_cli.sandbox import Limits as Limits
    from abbel_cli.sandbox import Outcome as Outcome
    from abbel_cli.sandbox import Sandbox as Sandbox
    from abbel_cli.sandbox import python_tool as python_tool
    from abbel_cli.seeds import derive_seed as derive_seed
    from abbel_cli.threads import in_thread as in_thread

_MODULES = {
    "agent.belief_memory": ("BeliefMemory",),
    "agent.records": ("Call", "Episode", "Message", "Reply", "Task", "Turn"),
    "agent.tags": ("find_tag",),
    "agent.thoughts": ("without_reasoning",),
    "api": ("evaluate", "play", "train"),
    "data.records": ("read_hub", "read_records"),
    "engines.base": ("Engine", "Sampling"),
    "engines.clients": ("Clients",),
    "envs.answers": ("exact_match", "f1", "normalize"),
    "envs.base": ("Action", "Environment", "Game", "Observation", "Score", "Split"),
    "envs.gym": ("GymEnvironment",),
    "envs.posterior": ("Posterior", "position_names"),
    "envs.tools.environment": ("ToolEnvironment",),
    "envs.tools.rewards": ("Attempt", "Reward", "exact_match_reward", "f1_reward", "format_reward"),
    "errors": ("AbbelError", "PromptTooLong", "ServiceError", "UserError", "require"),
    "grading.case": ("BeliefCase", "Grader"),
    "progress": ("Progress",),
    "sandbox": ("Limits", "Outcome", "Sandbox", "python_tool"),
    "seeds": ("derive_seed",),
    "threads": ("in_thread",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # A type checker would take every misspelt name for one that this function finds.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
