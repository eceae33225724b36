"""The client for OpenAI-compatible servers: hosted agents, simulators, judges and parsers all use it."""

import asyncio
import random
import resource
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import count
from typing import Any
from urllib.request import getproxies, proxy_bypass
from uuid import uuid4

import aiohttp
from yarl import URL

from abbel_cli.agent.records import Message, Reply
from abbel_cli.agent.thoughts import THINK, split_reply
from abbel_cli.engines.base import Ruler, Sampling
from abbel_cli.engines.completions import Completion, Fault, read_completion
from abbel_cli.engines.endpoint import Endpoint, provider_of
from abbel_cli.engines.parameters import NEUTRAL, AcceptedParameters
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
_SMALLEST_CONTEXT = 500
_MOST_CHARACTERS_PER_TOKEN = 6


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
        self._accepted = AcceptedParameters()
        self._answered = self._opens_thoughts = False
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
        parameters = {"temperature": sampling.temperature, "top_p": 1, "seed": sampling.seed % 2**31}
        parameters |= self.endpoint.options(sampling.max_tokens, self.effort)
        tab = Tab.current()
        name = tab.name({"model": self.model, "messages": messages, **parameters}) if tab else ""
        if kept := tab.receipts.earlier.get(name) if tab else None:
            completion, self._answered = kept.completion, True
        else:
            parameters |= {} if provider_of(self.endpoint.url) else NEUTRAL
            completion = await self._with_retries(partial(self._buy, messages, parameters, tab, name))
        cost = self.wallet.cost_of(self.model, completion)
        if tab and cost is not None:
            tab.costs.append(cost)
        self._check_prompt(completion, messages, sampling.max_prompt_tokens)
        return completion.as_reply(cost=cost, answer=self._answer_in(completion))

    async def _buy(self, messages: list[Message], parameters: dict[str, Any], tab: Tab | None, name: str) -> Completion:
        """Makes one attempt, which goes on for as long as the server names parameters that it rejects."""

        def record(request: str, completion: Completion) -> None:
            if tab:
                tab.receipts.add(Receipt(request=request, model=self.model, completion=completion))
            self.wallet.count(self.model, completion)

        while True:
            sent = self._accepted.adapt(parameters)
            try:
                completion = await self._post({"model": self.model, "messages": messages, **sent})
            except Fault as fault:
                if fault.billed:
                    record(f"failed-{uuid4().hex}", fault.billed)
                if self._adapts_to(fault, sent) or (fault.refused and sent != self._accepted.adapt(parameters)):
                    continue
                raise
            completion.dropped_parameters = tuple(name for name in parameters if name not in sent)
            self._answered = True
            record(name, completion)
            return completion

    def _adapts_to(self, fault: Fault, sent: dict[str, Any]) -> bool:
        if fault.status not in (400, 422) or fault.overflow or fault.moderated:
            return False
        change = self._accepted.learn(sent, fault.said)
        if not change and not self._answered:  # A strict server may not say what it objects to.
            change = self._accepted.drop_neutral(sent)
        if change:
            self._tell(f"{self.model} at {self.endpoint.url} {change}.")
        return bool(change)

    def _check_prompt(self, completion: Completion, messages: list[Message], limit: int | None) -> None:
        """Raises PromptTooLong if the server's count shows that the prompt passed its limit, or was cut."""
        read, characters = completion.prompt_tokens, sum(len(message["content"]) for message in messages)
        if completion.estimated:
            self._tell(f"{self.endpoint.url} reports no token counts, so they are estimated from the text's length.")
        if limit and read > limit:
            raise PromptTooLong
        if read >= _SMALLEST_CONTEXT and characters > _MOST_CHARACTERS_PER_TOKEN * read and _words(messages) > read:
            self._tell(
                f"{self.endpoint.url} counts far fewer tokens than a prompt has, so it must have cut the prompt. "
                "Such episodes end as overflow; raise the server's context length."
            )
            raise PromptTooLong

    def _answer_in(self, completion: Completion) -> str:
        """Once a reply has closed a thought that it did not open, the server's template is known to open them."""
        text = completion.reply
        self._opens_thoughts |= THINK.close in text and THINK.open not in text
        return split_reply(text, opened=THINK if self._opens_thoughts and completion.cut_off else None).answer

    async def _with_retries(self, send: Callable[[], Coroutine[Any, Any, Completion]]) -> Completion:
        attempts = count(1)
        while True:
            async with self.throttle:
                try:
                    completion = await self.wallet.pay(self.model, send)
                except Fault as fault:
                    if fault.refused and not self._answered:  # Other prompts show whether it refuses all, or this one.
                        await self.wallet.settle(self.model)
                    wait_s = self._wait_after(fault, next(attempts))
                    if fault.overloaded:
                        self.throttle.refused()
                        self._tell(f"{self.endpoint.url} is overloaded, so {self.model} gets fewer requests at once.")
                    # The place stays taken, so that other requests do not rush into it.
                    await asyncio.sleep(wait_s)
                else:
                    self.throttle.answered()
                    return completion

    def _wait_after(self, fault: Fault, attempt: int) -> float:
        """Raises, unless another attempt may help."""
        url, said = self.endpoint.url, self.endpoint.quote(fault.said)
        cause = f"HTTP {fault.status}: {said}" if fault.status else said
        if fault.overflow:
            raise PromptTooLong from None
        if fault.no_money:
            raise UserError(
                f"The account at {url} is out of credit ({cause}); add some, and repeat the command."
            ) from None
        if fault.moderated or (fault.refused and self._answered):
            raise ServiceError(f"{url} did not accept a prompt ({cause})") from None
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


def _words(messages: list[Message]) -> int:
    return sum(len(message["content"].split()) for message in messages)


def _allow_sockets() -> None:
    """Each request in flight is an open file, and a process often starts with a limit of 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES, hard))
