"""PAPRIKA's six games. Code referees two of them; models simulate and judge the other four."""

from abbel_cli.envs.games.mastermind import Mastermind
from abbel_cli.envs.games.simulated import CustomerService, GuessMyCity, MurderMystery, TwentyQuestions
from abbel_cli.envs.games.wordle import Wordle

__all__ = ["CustomerService", "GuessMyCity", "Mastermind", "MurderMystery", "TwentyQuestions", "Wordle"]
