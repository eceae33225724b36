"""Everything that is decided before training starts: defaults that fit the machine, and checks of the input."""

import importlib.util
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from abbel_cli.core.settings import TrainSettings
from abbel_cli.distributed.ranks import RankGroup
from abbel_cli.engines.chat import ChatFormat
from abbel_cli.engines.launch import choose_engine, engine_notes, split_engine
from abbel_cli.engines.vllm import served_rank
from abbel_cli.envs.setup import Setup
from abbel_cli.grading.base import make_grader
from abbel_cli.models.defaults import default_model
from abbel_cli.models.machine import GIB, Machine
from abbel_cli.models.memory_plan import MemoryPlan
from abbel_cli.models.probe import PLAIN_UPDATE, probe
from abbel_cli.models.rope import short_rope_limit
from abbel_cli.models.source import ModelSource
from abbel_cli.util.errors import UserError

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
    memory_plan: MemoryPlan
    engine: str
    notes: list[str] = field(default_factory=list)

    @property
    def settings(self) -> TrainSettings:
        return self.setup.settings


def make_plan(setup: Setup[TrainSettings], has_teacher: bool, ranks: RankGroup) -> Plan:
    settings, machine = setup.settings, Machine.detect(setup.settings.precision, ranks)
    choose_engine(settings.engine, machine)  # A missing package is named before any download.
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
    chosen |= make_grader(settings).choices(imitates_teacher=bool(warm and not settings.warm_start_from))
    settings = settings.model_copy(update=chosen)

    rank = settings.lora_rank
    if rank is None:
        rank = chosen["lora_rank"] = default_rank(source, machine, settings)
    engine = choose_engine(settings.engine, machine, rank)
    if rank and engine == "vllm":
        served_rank(rank)
    if settings.lr is None:
        is_small_and_warm = warm and source.parameters < _SMALL
        chosen["lr"] = (3e-4 if rank else 1e-5) if is_small_and_warm else (1e-5 if rank else 1e-6)
    if warm and settings.warm_start_lr is None:
        chosen["warm_start_lr"] = (1e-3 if rank else 3e-4) if source.parameters < _SMALL else (1e-4 if rank else 1e-5)

    memory_plan = split_engine(
        training_memory(source, machine, settings, rank), engine, settings.tensor_parallel, lambda b: b.fits
    )
    check_fit(memory_plan)
    said = [f"{name} {value}" for name, value in chosen.items() if getattr(setup.settings, name) in (None, "auto")]
    said += [f"engine {engine}"] if settings.engine == "auto" else []
    if memory_plan.tensor_parallel != (settings.tensor_parallel or 1):
        said.append(f"tensor_parallel {memory_plan.tensor_parallel}")
    notes = [f"Chosen for {machine.name}: {', '.join(said)}."] if said else []
    notes += path_notes(source, memory_plan.context, machine) + engine_notes(settings.engine, machine, rank)
    return Plan(setup.choosing(**chosen, revision=source.revision), source, chat, machine, memory_plan, engine, notes)


def training_memory(source: ModelSource, machine: Machine, settings: TrainSettings, rank: int) -> MemoryPlan:
    episodes = settings.tasks_per_step * settings.group_size * (settings.staleness + 1) * (2 if settings.grader else 1)
    calls, longest = -(-episodes // machine.ranks.size), min(settings.context, source.context)
    return MemoryPlan(
        source,
        machine,
        rank,
        settings.kl_coef > 0,
        _helpers(source, settings, rank),
        calls * longest,
        ranks=machine.ranks.size,
        compile=settings.compiles,
        context=settings.context * (2 if settings.grader else 1),  # A grader may score more than any call holds.
        calls=calls,
        can_sleep=machine.has_gpu and choose_engine(settings.engine, machine, rank) == "vllm",
    ).with_cache_that_fits()


def _helpers(source: ModelSource, settings: TrainSettings, rank: int) -> tuple[ModelSource, ...]:
    """Returns the models that will be loaded beside the policy. An environment's own are loaded already."""
    grader = make_grader(settings)
    uses_start = grader.uses_starting_model or (settings.belief_source == "frozen" and not settings.belief_model)
    parser = None if getattr(settings, "parser_url", None) else getattr(settings, "parser_model", None)
    named = {settings.belief_model, None if parser in ("start", "none") else parser}
    return (*([source] if uses_start and not rank else []), *map(ModelSource.find, sorted(filter(None, named))))


def path_notes(source: ModelSource, context: int, machine: Machine) -> list[str]:
    """Returns a sentence for each way in which the architecture leaves the fast path, or the stock model."""
    found, notes = probe(source), []
    if found.failure:
        notes.append(f"{source.name} takes the plain path ({found.failure}), so {PLAIN_UPDATE}.")
    if found.state_bytes and machine.has_gpu and not importlib.util.find_spec("fla"):
        notes.append("Gated delta layers run in plain torch, several times slower, without flash-linear-attention.")
    if (limit := short_rope_limit(source.config)) and context > limit:
        notes.append(f"Calls may pass {limit} tokens, so all get LongRoPE's long factors, as in vLLM.")
    return notes


def default_rank(source: ModelSource, machine: Machine, settings: TrainSettings) -> int:
    return 0 if training_memory(source, machine, settings, 0).fits else DEFAULT_LORA_RANK


def check_fit(memory_plan: MemoryPlan) -> None:
    if memory_plan.fits:
        return
    with_lora = replace(memory_plan, lora_rank=DEFAULT_LORA_RANK).with_cache_that_fits()
    fixes = [f"--lora-rank {DEFAULT_LORA_RANK}"] if with_lora.fits else []
    enough = (
        count
        for count in (2, 4, 8, 16, 32, 64)
        if memory_plan.machine.has_gpu and replace(memory_plan, ranks=count).fits
    )
    fixes += [f"{count} such GPUs" for count in islice(enough, 1)]
    fix = f"{' or '.join(fixes)} would fit" if fixes else "use a smaller --model"
    need, have = memory_plan.min_bytes / GIB, memory_plan.machine.memory / GIB
    raise UserError(
        f"Training {memory_plan.source.name} this way needs about {need:.0f} GiB, and {have:.0f} are free; {fix}."
    )
