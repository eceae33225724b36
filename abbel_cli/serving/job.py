"""One `abbel serve`: settles its settings, opens its model, and listens."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from abbel_cli.agent.spec import AgentSpec, counter_for, home_of
from abbel_cli.core.components import build_settings
from abbel_cli.engines.chat_server import ChatServer
from abbel_cli.engines.clients import Clients
from abbel_cli.evaluation.one_episode import local_player
from abbel_cli.evaluation.runner import served_player
from abbel_cli.runs.folder import Run
from abbel_cli.runs.idle_settings import changed_among, idle_settings, refuse_idle
from abbel_cli.serving.endpoint import MemoryEndpoint
from abbel_cli.serving.settings import ServeSettings
from abbel_cli.tasks.agent import AgentEnvironment
from abbel_cli.util.errors import UserError
from abbel_cli.util.progress import Progress
from abbel_cli.util.urls import read_key

if TYPE_CHECKING:
    from abbel_cli.engines.local import LocalEngine

_UPSTREAM_ATTEMPTS = 3
"""Few, since the agent's own client tries again too."""


def serve_settings(run: Path | None, flags: Mapping[str, Any], trust_code: bool) -> tuple[AgentSpec, ServeSettings]:
    is_served = bool(flags.get("base_url"))
    if run is None:
        if not flags.get("model"):
            raise UserError("Say what to serve: `abbel serve RUN`, or --model, with --base-url if a server has it.")
        spec = AgentSpec()
        values = {**AgentEnvironment.defaults, **({"max_reply_tokens": None} if is_served else {}), **flags}
    else:
        if flags.get("model") and not is_served:
            raise UserError(f"{run} is the model already; drop --model, or add the --base-url that serves it.")
        spec = AgentSpec.read(run)
        values = {**({} if is_served else {"model": str(run)}), **spec.values(run, flags, trust_code)}
    settings = build_settings(ServeSettings, **values)
    has_start = run and Run(home_of(run)).exists and not is_served
    if settings.belief_source == "frozen" and not (settings.belief_model or has_start):
        raise UserError("A frozen model is to write the beliefs; name it with --belief-model.")
    refuse_idle(changed_among(flags, settings), idle_settings(settings, uses_servers=False))
    return spec, settings


@asynccontextmanager
async def serving(
    run: Path | None, flags: Mapping[str, Any], progress: Progress, trust_code: bool = False
) -> AsyncIterator[tuple[str, MemoryEndpoint]]:
    """Yields the base URL and the endpoint behind it. `run` is a run, a checkpoint or an export."""
    spec, settings = serve_settings(run, flags, trust_code)
    key = read_key(settings.key_env)
    if not spec.is_complete:
        progress.note(f"{run} does not record its instructions and tags; repeat its `abbel train` to add them.")
    async with Clients(progress) as clients:
        clients.follow(settings, attempts=_UPSTREAM_ATTEMPTS)
        player = await (served_player if settings.is_served else local_player)(settings, clients)
        if not settings.is_served:  # A mode that fills its budget must not outgrow the model.
            room = cast("LocalEngine", player.engine).sampler.backend.context - (settings.max_reply_tokens or 0)
            settings = settings.model_copy(update={"max_prompt_tokens": min(settings.prompt_limit, room)})
        counter = (counter_for(run, settings) if run and settings.is_served else None) or player.counter
        endpoint = MemoryEndpoint(spec, settings, player, counter, progress)
        name = run.resolve().name if run and not settings.is_served else str(settings.model)
        server = ChatServer(endpoint.answer, name, key, pages={"/stats": lambda: dict(endpoint.totals)})
        async with server.listening(settings.host, settings.port) as url:
            yield url, endpoint


async def serve(run: Path | None, flags: Mapping[str, Any], progress: Progress, trust_code: bool = False) -> None:
    """Serves until it is interrupted."""
    async with serving(run, flags, progress, trust_code) as (url, endpoint):
        progress.note(f"Serving in mode {endpoint.settings.mode_name} at {url}")
        try:
            await asyncio.Event().wait()
        finally:
            progress.note(
                "Answered {requests:,} requests. Their histories held about {history_tokens:,} tokens; prompts took "
                "{prompt_tokens:,} and beliefs {belief_tokens:,}, which saved {saved_tokens:,}.".format(
                    **endpoint.totals
                )
            )
