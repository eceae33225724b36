"""One `abbel frontier-eval`: hosted models × games × modes, on the same seeded instances."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from abbel_cli.core.schema import merge, validate
from abbel_cli.core.settings import EvalSettings, PlaySettings
from abbel_cli.engines.clients import Clients
from abbel_cli.engines.endpoint import OPENROUTER, OPENROUTER_URL, provider_of
from abbel_cli.envs.base import Environment
from abbel_cli.envs.setup import Setup, example_game
from abbel_cli.evaluation.runner import EvalJob, EvalRunner
from abbel_cli.evaluation.store import EvalStore, folder_name
from abbel_cli.runs.recipe import Recipe, load_recipe
from abbel_cli.tasks.games.base import PaprikaEnvironment
from abbel_cli.tasks.games.data import GAMES, game_named_by
from abbel_cli.util.errors import UserError
from abbel_cli.util.progress import Progress
from abbel_cli.util.urls import refuse_secrets

MODES = ("history", "both", "belief")
DEFAULTS: dict[str, Any] = {
    "base_url": OPENROUTER_URL,
    "episodes": 40,
    "concurrency": 100,
    "temperature": 0.7,
    "max_reply_tokens": None,
    "keep_reasoning": False,
}


def load_game(target: str) -> Recipe:
    """Loads a PAPRIKA file that is named after its game, or any TARGET that `abbel eval` takes."""
    file = Path(target).expanduser()
    if file.suffix.lower() != ".json":
        return load_recipe(target.replace("-", "_") if target.replace("-", "_") in GAMES else target)
    if not file.is_file():
        raise UserError(f"There is no file {target}; check the path.")
    if (game := game_named_by(file)) is None:
        raise UserError(
            f"The name of {target} does not say which game it is; pass one of {', '.join(GAMES)}, with --data {target}."
        )
    return replace(load_recipe(game), values={"data": str(file)})


@dataclass(frozen=True)
class FrontierRequest:
    games: Sequence[str]
    models: Sequence[str]
    modes: Sequence[str] = MODES
    flags: Mapping[str, Any] = field(default_factory=dict)
    """Settings of `abbel eval`, and of the games. A game ignores those that only others have."""
    belief_words: int | None = None
    out: Path | None = None

    @property
    def folder(self) -> Path:
        """The output folder; by default one that the same command finds again."""
        words = {"belief_words": self.belief_words} if self.belief_words else {}
        return self.out or Path("evals") / folder_name("frontier", {**self.flags, **words}, self.flags.get("base_url"))

    def cells(self) -> Iterator[tuple[Recipe, dict[str, Any]]]:
        """Yields each row's recipe and flags."""
        refuse_secrets(self.flags)
        if not self.models:
            raise UserError("Name the models to evaluate, as in --model deepseek/deepseek-chat,google/gemini-2.5-pro.")
        recipes = [load_game(game) for game in dict.fromkeys(self.games)]
        names = [recipe.env_class.name for recipe in recipes]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UserError(f"Two of the games are {twice}, and a folder holds one of each; evaluate them one by one.")
        modes = {one.mode: one.memory for one in (validate(PlaySettings, {"mode": mode}) for mode in self.modes)}
        of_games = {name for recipe in recipes for name in recipe.env_class.Settings.model_fields}
        for recipe, model, mode in product(recipes, dict.fromkeys(self.models), modes):
            foreign = of_games - recipe.env_class.Settings.model_fields.keys()
            flags = {name: value for name, value in self.flags.items() if name not in foreign}
            defaults = DEFAULTS | _server_defaults(recipe, merge(DEFAULTS, recipe.values, recipe.test, flags))
            prompts = {"prompts": frontier_prompts(model, modes[mode].keeps_history, self.belief_words)}
            if self.belief_words:  # The command gives this prompt, so a folder that recorded another refuses it.
                defaults["prompts"] = {"belief": prompts["prompts"]["belief"]}
            filled = replace(recipe, values=merge(defaults, recipe.values), defaults=prompts)
            yield filled, {**flags, "model": model, "mode": mode}


def _server_defaults(recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the defaults of a server. A simulator shares the agent's, and only there its key."""
    url = given["base_url"]
    if not url:
        raise UserError("frontier-eval plays through a server; drop --base-url null, or use `abbel eval`.")
    defaults = {"reasoning_effort": "high"} if provider_of(url) == OPENROUTER else {}
    has_simulator = {"simulator_url", "simulator_key_env"} <= recipe.env_class.Settings.model_fields.keys()
    if has_simulator and given.get("simulator_url", url) == url:
        return {**defaults, "simulator_url": url, "simulator_key_env": given.get("api_key_env")}
    return defaults


async def _jobs(request: FrontierRequest, runner: EvalRunner) -> list[EvalJob]:
    jobs = []
    for recipe, flags in request.cells():
        jobs += await runner.jobs(recipe, flags, request.folder, flags["model"])
    runner.refuse_idle(jobs, request.flags)
    if request.belief_words and not any(job.setup.settings.writes_beliefs for job in jobs):
        raise UserError("--belief-words would have no effect, since it needs a mode with beliefs; drop it.")
    for job in {job.row_id.env: job for job in jobs if isinstance(job.env, PaprikaEnvironment)}.values():
        if (size := len(job.env.tasks(job.setup.settings.split))) < job.setup.settings.episodes:
            runner.progress.note(f"{job.row_id.env} has only {size} instances, so some are played more than once.")
    return jobs


async def frontier_eval(request: FrontierRequest, progress: Progress) -> list[dict[str, Any]]:
    """Plays what the folder still lacks, and returns all its rows."""
    async with Clients(progress) as clients:
        runner = EvalRunner(clients)
        await runner.play_served(await _jobs(request, runner))
        return runner.finish()


class _DryRunner(EvalRunner):
    """Writes nothing, and opens no game's simulator, so it needs no key."""

    async def open_environment(self, setup: Setup[EvalSettings]) -> Environment:
        if issubclass(setup.env_class, PaprikaEnvironment):
            return setup.environment()
        if setup.addresses():
            self.progress.note(f"The calls that {setup.env_class.name} itself makes to servers are not counted.")
        return await super().open_environment(setup)

    def open_store(self, out: Path) -> EvalStore:
        return EvalStore(out)


async def call_bounds(request: FrontierRequest, progress: Progress) -> list[dict[str, Any]]:
    """Returns, for each row, the most replies that its missing episodes can buy. Failed requests are not billed."""
    bounds = []
    async with Clients(progress) as clients:
        for job in await _jobs(request, _DryRunner(clients)):
            settings, episodes = job.setup.settings, len(job.missing)
            game = await example_game(job.env, settings.split, clients)
            turns, limits = game.max_turns, settings.call_limits(game.max_turns, training=False)
            actions = turns if game.invalid_spends_turn else limits.actions
            beliefs = actions + limits.belief_retries if settings.writes_beliefs else 0
            agent = episodes * min(limits.calls, actions + beliefs)
            others = episodes * turns * getattr(job.env, "calls_per_turn", 0)
            about = {"env": job.row_id.env, "model": job.row_id.model, "mode": job.row_id.mode, **job.row_id.variant}
            bounds.append(
                {**about, "episodes": episodes, "agent_calls": agent, "game_calls": others, "max_calls": agent + others}
            )
    return bounds


_ACT = (
    "Choose your next move from what you have been told. Prefer a move that teaches you the most, except on the "
    "last step, where only the likeliest winner counts. {action_format}"
)
_ACT_AGAIN = "Choose your next move, in the same format."
_THINK = " Before that, reason briefly inside <think></think>."
_UPDATE = "Fold this exchange into your belief about the hidden answer. Keep all that later moves will need."
_ALONE = " The history will be hidden when you choose your next move: you will see this belief instead."
_BELIEF = "Your current belief:\n<belief>{belief}</belief>"


def frontier_prompts(model: str, keeps_history: bool, belief_words: int | None) -> dict[str, str]:
    """Returns a model's prompts. One that calls itself "instruct" does not reason unless it is asked to."""
    think = _THINK if "instruct" in model.lower() else ""
    act = _ACT + think
    believe = _UPDATE + ("" if keeps_history else _ALONE) + " Write the new belief inside <belief></belief>."
    believe += f" Use at most {belief_words} words." if belief_words else ""
    return {
        "first_action": "{task}\n\n{hint}\n\n" + act,
        "action": "\n\n".join(["{task}", _BELIEF, "{recent}", "{hint}", act]),
        "chat_action": "\n\n".join(["{observation}", _BELIEF, "{hint}", _ACT_AGAIN + think]),
        "belief": "\n\n".join(["{task}", _BELIEF, "{recent}", believe]),
        "chat_belief": "{observation}\n\n{belief_rules}\n\nUpdate your belief, inside <belief></belief>.",
        "belief_rules": believe,
    }
