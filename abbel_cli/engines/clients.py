"""The other models that a job needs (simulators, judges, parsers), opened on demand and closed with the job."""

import resource
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

from abbel_cli.core.engine import Engine
from abbel_cli.core.settings import EvalSettings
from abbel_cli.distributed.ranks import RankGroup
from abbel_cli.engines.costs import CostTracker
from abbel_cli.util.process import undo_after_call
from abbel_cli.util.progress import Progress

if TYPE_CHECKING:
    from abbel_cli.engines.local import LocalEngine
    from abbel_cli.models.machine import Machine
    from abbel_cli.models.source import ModelSource


_OPEN_FILES = 10_240


class Clients(AsyncExitStack):
    """Also an exit stack: whatever an environment enters on it is closed when the job ends."""

    def __init__(self, progress: Progress | None = None, ranks: RankGroup | None = None) -> None:
        super().__init__()
        self.progress, self.ranks = progress or Progress(), ranks or RankGroup()
        self.costs = CostTracker(self.progress)
        self.local: list[LocalEngine] = []
        self._patience: dict[str, Any] = {}
        self._engines: dict[tuple[str | None, ...], Engine] = {}

    @property
    def uses_servers(self) -> bool:
        return any(url for _, url, _, _ in self._engines)

    def follow(self, settings: EvalSettings, **patience: int) -> None:
        """Holds every server to an evaluation's cap and patience. Call it before opening any."""
        self.costs.set_terms(settings.max_cost, settings.prices)
        self._patience = {"timeout_s": settings.request_timeout, **patience}

    async def model(
        self, name: str, url: str | None = None, key_env: str | None = None, effort: str | None = None
    ) -> Engine:
        """Returns the model `name` behind an OpenAI-compatible `url`, or without one, loaded in this process."""
        if (key := (name, url, key_env, effort)) not in self._engines:
            self._engines[key] = await self._open(*key)
        return self._engines[key]

    async def _open(self, name: str, url: str | None, key_env: str | None, effort: str | None) -> Engine:
        if url:
            from abbel_cli.engines.http import HttpEngine

            allow_sockets()
            engine = HttpEngine(url, name, key_env, effort=effort, costs=self.costs, **self._patience)
            return await self.enter_async_context(engine)
        return self.load(name)

    def load(self, model: "str | ModelSource", machine: "Machine | None" = None) -> Engine:
        from abbel_cli.engines.launch import open_helper

        self.local.append(self.enter_context(open_helper(model, machine)))
        for note in self.local[-1].sampler.backend.notes:
            self.progress.note(note)
        return self.local[-1]


def allow_sockets() -> None:
    """Raises the limit on open files, which often starts at 256 or 1,024: each request in flight is one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES, hard))
        undo_after_call(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
