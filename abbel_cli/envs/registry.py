"""Finding an environment by name, by `file.py:Class`, by `module:Class` or by entry point."""

import inspect
from importlib.metadata import entry_points

from abbel_cli.envs.base import Environment
from abbel_cli.errors import UserError
from abbel_cli.plugins import load_object

ENTRY_POINTS = "abbel.environments"

BUILT_IN = {
    "combolock": "abbel_cli.envs.combolock:ComboLock",
    "qa": "abbel_cli.envs.qa:QA",
    "nqhotpotqa": "abbel_cli.envs.qa:QA",
    "colbench": "abbel_cli.envs.colbench:ColBench",
    "wordle": "abbel_cli.envs.games:Wordle",
    "mastermind": "abbel_cli.envs.games:Mastermind",
    "twenty_questions": "abbel_cli.envs.games:TwentyQuestions",
    "guess_my_city": "abbel_cli.envs.games:GuessMyCity",
    "customer_service": "abbel_cli.envs.games:CustomerService",
    "murder_mystery": "abbel_cli.envs.games:MurderMystery",
    "gym": "abbel_cli.envs.gym:Gym",
}


def installed() -> dict[str, str]:
    """Every environment that has a name, with where its class is."""
    return {point.name: point.value for point in entry_points(group=ENTRY_POINTS)} | BUILT_IN


def load_environment(target: str) -> type[Environment]:
    location = target if ":" in target else BUILT_IN.get(target) or installed().get(target)
    if location is None:
        raise UserError(f"There is no environment {target!r}; use one of {', '.join(installed())}, or file.py:Class.")
    found = load_object(location)
    if not (isinstance(found, type) and issubclass(found, Environment)):
        raise UserError(f"{target} is not an environment; make it a subclass of abbel_cli.Environment.")
    if inspect.isabstract(found):
        raise UserError(f"{target} is incomplete; define `{min(found.__abstractmethods__)}` on it.")
    if not issubclass(found.Settings, Environment.Settings):
        raise UserError(f"The settings of {target} cannot be read; declare `class Settings(Environment.Settings)`.")
    return found
