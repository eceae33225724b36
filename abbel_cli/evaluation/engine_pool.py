"""One loaded engine that plays model after model: weights are swapped in place, and adapters share it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager

from abbel_cli.agent.players import ModelPlayer
from abbel_cli.core.engine import Engine
from abbel_cli.core.settings import EvalSettings
from abbel_cli.engines.clients import Clients
from abbel_cli.engines.launch import choose_engine, engine_notes, open_sampler, split_engine
from abbel_cli.engines.local import LocalEngine
from abbel_cli.engines.sampler import Sampler
from abbel_cli.evaluation.engine_check import EngineCheck
from abbel_cli.models.machine import Machine
from abbel_cli.models.memory_plan import MemoryPlan
from abbel_cli.models.rope import short_rope_limit
from abbel_cli.models.source import ModelSource
from abbel_cli.runs.models import ModelUnderTest
from abbel_cli.util.errors import UserError

ADAPTERS_AT_ONCE = 8


class EnginePool(ExitStack):
    def __init__(self, clients: Clients, lora_rank: int = 0, context: int = 0) -> None:
        """Notes the least rank and context to start the engine for, so that no later model needs another."""
        super().__init__()
        self.clients, self.lora_rank, self.context = clients, lora_rank, context
        self._started: tuple[object, ...] | None = None
        self._loaded: ModelSource | None = None
        self._check: EngineCheck | None = None
        """The embedded engine needs none: it is the stock model, and refuses an adapter that does not fit."""

    @staticmethod
    def at_once(settings: EvalSettings) -> int:
        """Returns how many checkpoints play at once. On the embedded engine it is one, for exact results."""
        return ADAPTERS_AT_ONCE if choose_engine(settings.engine, Machine.detect()) == "vllm" else 1

    @asynccontextmanager
    async def players(self, cast: Sequence[tuple[ModelUnderTest, EvalSettings]]) -> AsyncIterator[list[ModelPlayer]]:
        """Yields a player for each model. They must share one base model."""
        base = cast[0][0].base
        for subject, settings in cast:
            if (settings.max_reply_tokens or 0) >= base.context:
                raise UserError(f"{base.name} holds {base.context} tokens in all; lower --max-reply-tokens.")
            self.lora_rank = max(self.lora_rank, subject.lora_rank)
            self.context = max(self.context, settings.context)
        sampler = await self._sampler_for(cast[-1][0], cast[0][1])
        with ExitStack() as adapters:
            for folder in {subject.adapter.folder for subject, _ in cast if subject.adapter}:
                sampler.backend.load_adapter(str(folder), folder)
                adapters.callback(sampler.backend.drop_adapter, str(folder))
            if cast[-1][0].adapter and self._check:
                await self._check.adapter(cast[-1][0])
            players = []
            for subject, settings in cast:
                engine = LocalEngine(
                    sampler,
                    subject.chat(settings.template_date),
                    str(subject.adapter.folder) if subject.adapter else None,
                )
                players.append(ModelPlayer(engine, settings, await self._writer(subject, settings, engine)))
            yield players

    async def _writer(self, subject: ModelUnderTest, settings: EvalSettings, engine: LocalEngine) -> Engine | None:
        if settings.belief_source != "frozen":
            return None
        start = subject.start or subject.base
        if settings.belief_model or start != subject.base:
            return await self.clients.model(settings.belief_model or str(start.folder))
        return engine.with_adapter(None)

    async def _sampler_for(self, subject: ModelUnderTest, settings: EvalSettings) -> Sampler:
        base, machine = subject.base, Machine.detect(settings.precision)
        kind = choose_engine(settings.engine, machine, self.lora_rank)
        compile = settings.compiles_for(settings.episodes)
        is_long = self.context > (short_rope_limit(base.config) or self.context)
        limits = (self.lora_rank, self.context) if kind == "vllm" else (compile, is_long)
        if (wanted := (kind, machine.dtype, base.architecture, limits)) != self._started:
            if self._started and self._started[2] != base.architecture:
                self.clients.progress.note(f"{base.name} is another base model, so it gets an engine of its own.")
            self.close()
            machine = Machine.detect(settings.precision, self.clients.ranks)  # With what the last engine has freed.
            share = min(max(0.8 - MemoryPlan(base, machine).weights / machine.memory, 0.1), 0.4)
            memory_plan = MemoryPlan(
                base, machine, self.lora_rank, cache_tokens=256 * self.context, cache_share=share, compile=compile
            )
            memory_plan = split_engine(
                memory_plan, kind, settings.tensor_parallel, lambda b: b.engine < 0.9 * machine.memory
            )
            self._sampler = self.enter_context(open_sampler(kind, memory_plan, self.context, ADAPTERS_AT_ONCE))
            for note in engine_notes(settings.engine, machine, self.lora_rank) + self._sampler.backend.notes:
                self.clients.progress.note(note)
            self._started, self._loaded = wanted, None
            self._check = EngineCheck(self._sampler, machine) if kind == "vllm" else None
        elif base != self._loaded:
            self._loaded = None
            self._sampler.backend.load_model(base)
        if self._check and base != self._loaded:
            await self._check.model(subject)
        self._sampler.backend.clear_cache()
        self._loaded = base
        return self._sampler
