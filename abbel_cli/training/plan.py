"""Everything that is decided before training starts: defaults that fit the machine, and checks of the input."""

from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from abbel_cli.engines.chat import ChatFormat
from abbel_cli.engines.launch import choose_engine, split_engine
from abbel_cli.engines.vllm import served_rank
from abbel_cli.errors import UserError
from abbel_cli.models.budget import Budget
from abbel_cli.models.defaults import default_model
from abbel_cli.models.machine import GIB, Machine
from abbel_cli.models.source import ModelSource
from abbel_cli.ranks.world import WORLD
from abbel_cli.settings.recipe import Setup
from abbel_cli.settings.schema import TrainSettings

DEFAULT_LORA_RANK = 32
DEFAULT_WARM_START_STEPS = 100
_SMALL = 10**9


@dataclass(frozen=True)
class Plan:
    setup: Setup[TrainSettings]
    """With nothing left for abbel to choose."""
    source: ModelSource
    chat: ChatFormat
    machine: Machine
    budget: Budget
    engine: str
    notes: list[str] = field(default_factory=list)

    @property
    def settings(self) -> TrainSettings:
        return self.setup.settings


def make_plan(setup: Setup[TrainSettings], has_teacher: bool) -> Plan:
    settings, machine = setup.settings, Machine.detect(setup.settings.precision)
    engine = choose_engine(settings.engine, machine)
    source = ModelSource.find(settings.model or default_model(machine), settings.revision)
    source.config  # noqa: B018
    chat = ChatFormat(source.folder, source.name, settings.template_date)
    if (settings.max_reply_tokens or 0) >= source.context:
        raise UserError(f"{source.name} holds {source.context} tokens in all; lower --max-reply-tokens.")

    chosen: dict[str, Any] = {"model": source.name, "precision": machine.precision}
    warm = settings.warm_start_steps
    if warm is None:
        small_on_cpu = not machine.has_gpu and source.parameters < _SMALL
        wanted = settings.warm_start_from or (has_teacher and small_on_cpu)
        warm = chosen["warm_start_steps"] = DEFAULT_WARM_START_STEPS if wanted else 0
    if warm and not (has_teacher or settings.warm_start_from):
        raise UserError("This environment has no teacher to imitate; pass --warm-start-steps 0 or --warm-start-from.")
    if settings.warm_start_from and not warm:
        raise UserError("--warm-start-from needs steps to learn in; set --warm-start-steps above 0.")
    if settings.compile is None:
        chosen["compile"] = settings.compiles
    if settings.grader == "domain" and not settings.parser_model:
        chosen["parser_model"] = "none" if warm and not settings.warm_start_from else "start"
    settings = settings.model_copy(update=chosen)

    rank = settings.lora_rank
    if rank is None:
        rank = chosen["lora_rank"] = default_rank(source, machine, settings)
    if rank and engine == "vllm":
        served_rank(rank)
    if settings.lr is None:
        chosen["lr"] = 1e-5 if rank or (warm and source.parameters < _SMALL) else 1e-6
    if warm and settings.warm_start_lr is None:
        chosen["warm_start_lr"] = (1e-3 if rank else 3e-4) if source.parameters < _SMALL else (1e-4 if rank else 1e-5)

    budget = split_engine(
        training_budget(source, machine, settings, rank), engine, settings.tensor_parallel, lambda b: b.fits
    )
    check_fit(budget)
    said = [f"{name} {value}" for name, value in chosen.items() if getattr(setup.settings, name) in (None, "auto")]
    said += [f"engine {engine}"] if settings.engine == "auto" else []
    said += (
        [f"tensor_parallel {budget.tensor_parallel}"]
        if budget.tensor_parallel != (settings.tensor_parallel or 1)
        else []
    )
    notes = [f"Chosen for {machine.name}: {', '.join(said)}."] if said else []
    return Plan(setup.choosing(**chosen, revision=source.revision), source, chat, machine, budget, engine, notes)


def training_budget(source: ModelSource, machine: Machine, settings: TrainSettings, rank: int) -> Budget:
    uses_start = settings.parser_model == "start" or (settings.belief_source == "frozen" and not settings.belief_model)
    episodes = settings.tasks_per_step * settings.group_size * (settings.staleness + 1) * (2 if settings.grader else 1)
    longest = min(settings.context, source.context)
    copies, cached = int(uses_start and not rank), -(-episodes // WORLD.size) * longest
    return Budget(
        source, machine, rank, settings.kl_coef > 0, copies, cached, ranks=WORLD.size, compile=settings.compiles
    )


def default_rank(source: ModelSource, machine: Machine, settings: TrainSettings) -> int:
    return 0 if training_budget(source, machine, settings, 0).fits else DEFAULT_LORA_RANK


def check_fit(budget: Budget) -> None:
    if budget.fits:
        return
    fixes = [f"--lora-rank {DEFAULT_LORA_RANK}"] if replace(budget, lora_rank=DEFAULT_LORA_RANK).fits else []
    enough = (count for count in (2, 4, 8, 16, 32, 64) if budget.machine.has_gpu and replace(budget, ranks=count).fits)
    fixes += [f"{count} such GPUs" for count in islice(enough, 1)]
    fix = f"{' or '.join(fixes)} would fit" if fixes else "use a smaller --model"
    need, have = budget.least / GIB, budget.machine.memory / GIB
    raise UserError(
        f"Training {budget.source.name} this way needs about {need:.0f} GiB, and there are {have:.0f}; {fix}."
    )
