"""Finding an environment by name, by `file.py:Class`, by `module:Class` or by entry point."""

import inspect
from importlib.metadata import entry_points

from abbel_cli.envs.base import Environment
from abbel_cli.util.errors import UserError
from abbel_cli.util.plugins import load_object

ENTRY_POINTS = "abbel.environments"

BUILT_IN = {
    "combolock": "abbel_cli.tasks.lock:ComboLock",
    "qa": "abbel_cli.tasks.qa.environment:QA",
    "nqhotpotqa": "abbel_cli.tasks.qa.environment:QA",
    "colbench": "abbel_cli.tasks.colbench.environment:ColBench",
    "wordle": "abbel_cli.tasks.games.wordle:Wordle",
    "mastermind": "abbel_cli.tasks.games.mastermind:Mastermind",
    "twenty_questions": "abbel_cli.tasks.games.simulated:TwentyQuestions",
    "guess_my_city": "abbel_cli.tasks.games.simulated:GuessMyCity",
    "customer_service": "abbel_cli.tasks.games.simulated:CustomerService",
    "murder_mystery": "abbel_cli.tasks.games.simulated:MurderMystery",
    "whereabouts": "abbel_cli.tasks.recall.whereabouts:Whereabouts",
    "ledger": "abbel_cli.tasks.recall.ledger:Ledger",
    "maze": "abbel_cli.tasks.recall.maze:Maze",
    "textworld": "abbel_cli.tasks.textworld:TextWorld",
    "gym": "abbel_cli.tasks.gym:Gym",
}


def installed() -> dict[str, str]:
    """Returns every environment that has a name, with where its class is."""
    return {point.name: point.value for point in entry_points(group=ENTRY_POINTS)} | BUILT_IN


def load_environment(target: str) -> type[Environment]:
    location = target if ":" in target else BUILT_IN.get(target) or installed().get(target)
    if location is None:
        raise UserError(f"There is no environment {target!r}; use one of {', '.join(installed())}, or file.py:Class.")
    if location.startswith("abbel_cli.envs."):  # As a run of format version 1 records one of abbel's own classes.
        name = location[location.rindex(":") :]
        location = next((place for place in BUILT_IN.values() if place.endswith(name)), f"abbel_cli{name}")
    found = load_object(location)
    if not (isinstance(found, type) and issubclass(found, Environment)):
        raise UserError(f"{target} is not an environment; make it a subclass of abbel_cli.Environment.")
    if inspect.isabstract(found):
        raise UserError(f"{target} is incomplete; define `{min(found.__abstractmethods__)}` on it.")
    if not issubclass(found.Settings, Environment.Settings):
        raise UserError(f"The settings of {target} cannot be read; declare `class Settings(Environment.Settings)`.")
    return found
