"""The client for OpenAI-compatible servers: hosted agents, simulators, judges and parsers all use it."""

import asyncio
import random
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import count
from typing import Any
from urllib.request import getproxies, proxy_bypass
from uuid import uuid4

import aiohttp
from yarl import URL

from abbel_cli.core.engine import Sampling, TokenCounter
from abbel_cli.core.messages import split_fields
from abbel_cli.core.records import Message, Reply
from abbel_cli.core.replies import THINK, split_reply
from abbel_cli.engines.completions import Completion, RequestFailure, read_completion
from abbel_cli.engines.costs import CachedReply, CostTracker, EpisodeRequests
from abbel_cli.engines.endpoint import NEUTRAL, AcceptedParameters, Endpoint, provider_of
from abbel_cli.engines.throttle import Throttle
from abbel_cli.util.errors import AbbelError, PromptTooLong, ServiceError, UserError, first_line
from abbel_cli.util.progress import Progress
from abbel_cli.util.urls import excerpt

ATTEMPTS_UNTIL_ANSWERED = 6
"""A server that has never answered is more likely down, or the wrong one."""
LONGEST_WAIT_S = 600
_DOUBLINGS = 5
_SMALLEST_CONTEXT = 500
_MOST_CHARACTERS_PER_TOKEN = 6


class ServerCounter(TokenCounter):
    takes_tools = True


class HttpEngine:
    """Use as an async context manager. It cannot be trained, since it returns no token ids."""

    counter = ServerCounter()

    def __init__(
        self,
        base_url: str,
        model: str,
        key_env: str | None = None,
        *,
        effort: str | None = None,
        timeout_s: float = 900,
        costs: CostTracker | None = None,
        attempts: int = 16,
        backoff_s: float = 0.25,
    ) -> None:
        """Checks the address. With three requests in ten failing, one in 200 million runs out of 16 attempts."""
        self.attempts, self.backoff_s = attempts, backoff_s
        self.endpoint, self.model, self.effort = Endpoint.at(base_url, key_env), model, effort
        self.timeout_s, self.costs, self.throttle = timeout_s, costs or CostTracker(Progress()), Throttle()
        self._url = URL(f"{self.endpoint.url}/chat/completions")
        self._accepted = AcceptedParameters()
        self._answered = self._opens_thoughts = False
        self._told: set[str] = set()

    async def __aenter__(self) -> "HttpEngine":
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
        await self.costs.drop(self.model)
        await self._http.close()

    async def generate(self, messages: list[Message], sampling: Sampling) -> Reply:
        parameters: dict[str, Any] = {"temperature": sampling.temperature, "top_p": 1, "seed": sampling.seed % 2**31}
        messages, fields = split_fields(messages)
        parameters |= self.endpoint.options(sampling.max_tokens, self.effort) | fields | dict(sampling.options)
        parameters |= {"stop": sampling.stop} if sampling.stop else {}
        requests = EpisodeRequests.current()
        name = requests.name({"model": self.model, "messages": messages, **parameters}) if requests else ""
        if kept := requests.reply_cache.earlier.get(name) if requests else None:
            completion, self._answered = kept.completion, True
        else:
            parameters |= {} if provider_of(self.endpoint.url) else NEUTRAL
            completion = await self._with_retries(partial(self._buy, messages, parameters, requests, name))
        cost = self.costs.cost_of(self.model, completion)
        if requests and cost is not None:
            requests.costs.append(cost)
        self._check_prompt(completion, messages, sampling.max_prompt_tokens)
        return completion.as_reply(cost=cost, answer=self._answer_in(completion))

    async def _buy(
        self, messages: list[Message], parameters: dict[str, Any], requests: EpisodeRequests | None, name: str
    ) -> Completion:
        """Makes one attempt, which goes on for as long as the server names parameters that it rejects."""

        def record(request: str, completion: Completion) -> None:
            if requests:
                requests.reply_cache.add(CachedReply(request=request, model=self.model, completion=completion))
            self.costs.count(self.model, completion)

        while True:
            sent = self._accepted.adapt(parameters)
            try:
                completion = await self._post({"model": self.model, "messages": messages, **sent})
            except RequestFailure as failure:
                if failure.billed:
                    record(f"failed-{uuid4().hex}", failure.billed)
                if self._adapts_to(failure, sent) or (failure.refused and sent != self._accepted.adapt(parameters)):
                    continue
                raise
            completion.dropped_parameters = tuple(name for name in parameters if name not in sent)
            self._answered = True
            record(name, completion)
            return completion

    def _adapts_to(self, failure: RequestFailure, sent: dict[str, Any]) -> bool:
        if failure.status not in (400, 422) or failure.overflow or failure.moderated:
            return False
        change = self._accepted.learn(sent, failure.said)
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
        """Returns the text outside thoughts. One that is closed but never opened shows that the template opens it."""
        text = completion.reply
        self._opens_thoughts |= THINK.close in text and THINK.open not in text
        return split_reply(text, opened=THINK if self._opens_thoughts and completion.cut_off else None).answer

    async def _with_retries(self, send: Callable[[], Coroutine[Any, Any, Completion]]) -> Completion:
        attempts = count(1)
        while True:
            async with self.throttle:
                try:
                    completion = await self.costs.pay(self.model, send)
                except RequestFailure as failure:
                    if (
                        failure.refused and not self._answered
                    ):  # Other prompts show whether it refuses all, or this one.
                        await self.costs.settle(self.model)
                    wait_s = self._wait_after(failure, next(attempts))
                    if failure.overloaded:
                        self.throttle.refused()
                        self._tell(f"{self.endpoint.url} is overloaded, so {self.model} gets fewer requests at once.")
                    # The place stays taken, so that other requests do not rush into it.
                    await asyncio.sleep(wait_s)
                else:
                    self.throttle.answered()
                    return completion

    def _wait_after(self, failure: RequestFailure, attempt: int) -> float:
        """Raises, unless another attempt may help."""
        url, said = self.endpoint.url, excerpt(failure.said, self.endpoint.key)
        cause = f"HTTP {failure.status}: {said}" if failure.status else said
        if failure.overflow:
            raise PromptTooLong from None
        if failure.no_money:
            raise UserError(
                f"The account at {url} is out of credit ({cause}); add some, and repeat the command."
            ) from None
        if failure.moderated or (failure.refused and self._answered):
            raise ServiceError(f"{url} did not accept a prompt ({cause})") from None
        if not failure.passing:
            fix = (
                "check the key and the variable that holds it"
                if failure.status in (401, 403)
                else "enable tool calls on the server, or pass --tool-format tags"
                if failure.refused and "tool" in said.lower()
                else "check the URL and the model's name"
            )
            raise UserError(f"{url} refused {self.model} ({cause}); {fix}.") from None
        if (failure.wait_s or 0) > LONGEST_WAIT_S:
            raise AbbelError(
                f"{url} asks for a wait of {failure.wait_s:.0f} s ({cause}); repeat the command then."
            ) from None
        alive = self._answered or failure.status == 429
        if attempt >= self.attempts or (attempt >= ATTEMPTS_UNTIL_ANSWERED and not alive):
            raise ServiceError(f"{url} failed {attempt} times, the last with: {cause}") from None
        return (failure.wait_s or 0) + self.backoff_s * 2 ** min(attempt - 1, _DOUBLINGS) * random.uniform(0.5, 1)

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
            raise RequestFailure(said) from None
        return read_completion(response.status, response.headers, text, body["messages"])

    def _tell(self, news: str) -> None:
        if news not in self._told:
            self._told.add(news)
            self.costs.progress.note(news)


def _words(messages: list[Message]) -> int:
    return sum(len(message["content"].split()) for message in messages)
