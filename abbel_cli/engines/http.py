"""The client for OpenAI-compatible servers: hosted agents, simulators, judges and parsers all use it."""

import asyncio
import random
import resource
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import count
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from abbel_cli.agent.records import Message, Reply
from abbel_cli.engines.base import Ruler, Sampling
from abbel_cli.engines.completions import Completion, Fault, read_completion
from abbel_cli.engines.endpoint import Endpoint
from abbel_cli.engines.receipts import Receipt, Tab
from abbel_cli.engines.throttle import Throttle
from abbel_cli.engines.wallet import Wallet
from abbel_cli.errors import AbbelError, PromptTooLong, ServiceError, UserError, first_line
from abbel_cli.progress import Progress

ATTEMPTS_UNTIL_ANSWERED = 6
"""A server that has never answered is more likely down, or the wrong one."""
LONGEST_WAIT_S = 600
_DOUBLINGS = 5
_OPEN_FILES = 10_240


class HttpEngine:
    """Use as an async context manager. It cannot be trained, since it returns no token ids."""

    ruler = Ruler()

    def __init__(
        self,
        base_url: str,
        model: str,
        key_env: str | None = None,
        *,
        effort: str | None = None,
        timeout_s: float = 900,
        wallet: Wallet | None = None,
        attempts: int = 16,
        backoff_s: float = 0.25,
    ) -> None:
        """With three requests in ten failing, about one in 200 million runs out of 16 attempts."""
        self.attempts, self.backoff_s = attempts, backoff_s
        self.endpoint, self.model, self.effort = Endpoint.at(base_url, key_env), model, effort
        self.timeout_s, self.wallet, self.throttle = timeout_s, wallet or Wallet(Progress()), Throttle()
        self._url = URL(f"{self.endpoint.url}/chat/completions")
        self._answered = False
        self._told: set[str] = set()

    async def __aenter__(self) -> "HttpEngine":
        _allow_sockets()
        # Only HTTPS takes a proxy, which then cannot read the key.
        direct = self._url.scheme == "http" or proxy_bypass(self._url.host or "")
        self._http = aiohttp.ClientSession(
            proxy=None if direct else getproxies().get("https"),
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=self.timeout_s, sock_connect=20),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.wallet.drop(self.model)
        await self._http.close()

    async def generate(self, messages: list[Message], sampling: Sampling) -> Reply:
        body = {"model": self.model, "messages": messages, "temperature": sampling.temperature, "top_p": 1}
        body |= {"seed": sampling.seed % 2**31, **self.endpoint.options(sampling.max_tokens, self.effort)}
        tab = Tab.current()
        name = tab.name(body) if tab else ""

        async def buy() -> Completion:
            completion = await self._post(body)
            if tab:
                tab.receipts.add(Receipt(request=name, model=self.model, completion=completion))
            self.wallet.count(self.model, completion)
            return completion

        kept = tab.receipts.earlier.get(name) if tab else None
        completion = kept.completion if kept else await self._with_retries(partial(self.wallet.pay, self.model, buy))
        if completion.estimated:
            self._tell(f"{self.endpoint.url} reports no token counts, so they are estimated from the text's length.")
        cost = self.wallet.cost_of(self.model, completion)
        if tab and cost is not None:
            tab.costs.append(cost)
        return completion.as_reply(cost)

    async def _with_retries(self, send: Callable[[], Coroutine[Any, Any, Completion]]) -> Completion:
        attempts = count(1)
        while True:
            async with self.throttle:
                try:
                    completion = await send()
                except Fault as fault:
                    wait_s = self._wait_after(fault, next(attempts))
                    if fault.overloaded:
                        self.throttle.refused()
                        self._tell(f"{self.endpoint.url} is overloaded, so {self.model} gets fewer requests at once.")
                    # The place stays taken, so that other requests do not rush into it.
                    await asyncio.sleep(wait_s)
                else:
                    self._answered = True
                    self.throttle.answered()
                    return completion

    def _wait_after(self, fault: Fault, attempt: int) -> float:
        """Raises, unless another attempt may help."""
        url, said = self.endpoint.url, self.endpoint.quote(fault.said)
        cause = f"HTTP {fault.status}: {said}" if fault.status else said
        if fault.overflow:
            raise PromptTooLong from None
        if fault.moderated:
            raise ServiceError(f"{url} refused a prompt for its content ({cause})") from None
        if fault.no_money:
            raise UserError(
                f"The account at {url} is out of credit ({cause}); add some, and repeat the command."
            ) from None
        if not fault.passing:
            fix = (
                "check the key and the variable that holds it"
                if fault.status in (401, 403)
                else "check the URL and the model's name"
            )
            raise UserError(f"{url} refused {self.model} ({cause}); {fix}.") from None
        if (fault.wait_s or 0) > LONGEST_WAIT_S:
            raise AbbelError(
                f"{url} asks for a wait of {fault.wait_s:.0f} s ({cause}); repeat the command then."
            ) from None
        alive = self._answered or fault.status == 429
        if attempt >= self.attempts or (attempt >= ATTEMPTS_UNTIL_ANSWERED and not alive):
            raise ServiceError(f"{url} failed {attempt} times, the last with: {cause}") from None
        return (fault.wait_s or 0) + self.backoff_s * 2 ** min(attempt - 1, _DOUBLINGS) * random.uniform(0.5, 1)

    async def _post(self, body: dict[str, Any]) -> Completion:
        try:
            # A redirect is refused like any other status, so that prompts and keys go only where the user said.
            async with self._http.post(
                self._url, json=body, headers=self.endpoint.headers, allow_redirects=False
            ) as response:
                text = (await response.read()).decode(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            # The text of a proxy's refusal holds the proxy's URL, with any password in it.
            said = error.message if isinstance(error, aiohttp.ClientResponseError) else first_line(error)
            raise Fault(said) from None
        return read_completion(response.status, response.headers, text, body["messages"])

    def _tell(self, news: str) -> None:
        if news not in self._told:
            self._told.add(news)
            self.wallet.progress.note(news)


def _allow_sockets() -> None:
    """Each request in flight is an open file, and a process often starts with a limit of 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES, hard))
