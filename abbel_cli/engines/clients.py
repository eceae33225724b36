"""The other models that a job needs (simulators, judges, parsers), opened on demand and closed with the job."""

from contextlib import AsyncExitStack

from abbel_cli.engines.base import Engine
from abbel_cli.progress import Progress


class Clients(AsyncExitStack):
    """Also an exit stack: whatever an environment enters on it is closed when the job ends."""

    def __init__(self, progress: Progress | None = None) -> None:
        super().__init__()
        self.progress = progress or Progress()
        self._engines: dict[tuple[str, str | None, str | None], Engine] = {}

    async def model(self, name: str, url: str | None = None, key_env: str | None = None) -> Engine:
        """The model `name` behind an OpenAI-compatible `url`, or without one, loaded in this process."""
        if (name, url, key_env) not in self._engines:
            self._engines[name, url, key_env] = await self._open(name, url, key_env)
        return self._engines[name, url, key_env]

    async def _open(self, name: str, url: str | None, key_env: str | None) -> Engine:
        if url:
            from abbel_cli.engines.http import HttpEngine

            return await self.enter_async_context(HttpEngine(url, name, key_env))
        from abbel_cli.engines.launch import open_helper

        return self.enter_context(open_helper(name))
