"""Building the grader that the settings name, and refusing one that the environment cannot support."""

from collections.abc import Callable
from functools import partial

from abbel_cli.engines.base import Engine
from abbel_cli.engines.clients import Clients
from abbel_cli.envs.base import Game
from abbel_cli.errors import UserError
from abbel_cli.grading.case import BeliefCase, Grader
from abbel_cli.grading.domain import BeliefParser, Domain
from abbel_cli.grading.reconstruction import Reconstruction
from abbel_cli.plugins import load_object
from abbel_cli.ranks.world import WORLD
from abbel_cli.settings.schema import GRADERS, TrainSettings
from abbel_cli.threads import call

_LEAST_ACCURACY = 0.9


def check_support(settings: TrainSettings, game: Game) -> None:
    if settings.grader == "domain" and game.posterior() is None:
        raise UserError("--grader domain needs an environment that exposes its posterior; use --grader reconstruction.")
    if settings.grader == "outcome" and not game.defines("score_answer"):
        raise UserError(
            "--grader outcome needs an environment that can be answered at once; use --grader reconstruction."
        )
    if settings.grader == "reconstruction" and settings.reconstruct == "reference" and game.reference is None:
        raise UserError("This environment has no hidden reference to reconstruct; use --reconstruct observation.")
    if settings.grader and settings.grader not in GRADERS and not callable(load_object(settings.grader)):
        raise UserError(f"{settings.grader} is not a function; name one that takes a BeliefCase and returns its grade.")


async def open_grader(
    settings: TrainSettings, game: Game, clients: Clients, start: Callable[[], Engine]
) -> Grader | None:
    """`game` is an example of the environment's; `start` gives the frozen starting model."""
    match settings.grader:
        case None:
            return None
        case "reconstruction":
            return Reconstruction(settings.reconstruct, settings.grade_divisor)
        case "outcome":
            return _outcome
        case "domain":
            return Domain(await _checked_parser(settings, game, clients, start))
    return partial(call, load_object(settings.grader))


async def _outcome(case: BeliefCase) -> float:
    return await case.answer()


async def _checked_parser(
    settings: TrainSettings, game: Game, clients: Clients, start: Callable[[], Engine]
) -> BeliefParser | None:
    name, posterior = settings.parser_model, game.posterior()
    if name in (None, "none") or posterior is None:
        return None
    parser = BeliefParser(
        start() if name == "start" else await clients.model(str(name), settings.parser_url, settings.parser_key_env)
    )
    clients.progress.begin("Trying the belief parser")
    accuracy = WORLD.gather(await parser.accuracy(posterior) if WORLD.leads else 0.0)[0]
    if accuracy < _LEAST_ACCURACY:
        raise UserError(
            f"The belief parser ({'the starting model' if name == 'start' else name}) read {accuracy:.0%} of the "
            f"known beliefs, under the {_LEAST_ACCURACY:.0%} needed; "
            "name a stronger --parser-model, or warm-start the teacher's notation with --parser-model none."
        )
    clients.progress.note(f"The belief parser read {accuracy:.0%} of the known beliefs.")
    return parser
