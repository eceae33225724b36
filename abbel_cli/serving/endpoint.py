"""Answers an agent's request from the memory of its history, and counts the tokens that this saves."""

import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from abbel_cli.agent.belief_writer import BeliefWriter
from abbel_cli.agent.memory import Memory
from abbel_cli.agent.memory_cache import MemoryCache
from abbel_cli.agent.players import ModelPlayer
from abbel_cli.agent.spec import AgentSpec
from abbel_cli.core.engine import Sampling, TokenCounter
from abbel_cli.core.history import History
from abbel_cli.core.messages import Message, characters
from abbel_cli.core.records import Call, Reply
from abbel_cli.engines.chat_server import ApiError, ChatRequest
from abbel_cli.serving.settings import ServeSettings
from abbel_cli.util.errors import AbbelError, PromptTooLong, ServiceError, UserError
from abbel_cli.util.hashing import derive_seed
from abbel_cli.util.progress import Progress
from abbel_cli.util.tracebacks import describe_failure

_PASSED_ON = (
    *("tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"),
    *("top_p", "presence_penalty", "frequency_penalty"),
)
_FIGURES = ("requests", "history_tokens", "prompt_tokens", "belief_tokens", "saved_tokens", "failed_beliefs")


class MemoryEndpoint:
    def __init__(
        self, spec: AgentSpec, settings: ServeSettings, player: ModelPlayer, counter: TokenCounter, progress: Progress
    ) -> None:
        self.settings, self.player, self.counter, self.progress = settings, player, counter, progress
        self.cache = MemoryCache(spec, settings, counter, settings.cache_mb)
        self.totals = Counter(dict.fromkeys(_FIGURES, 0))
        self._sampling = Sampling.of(settings, 0)
        if settings.is_served:  # A reply that has been paid for is not thrown away over an estimate.
            self._sampling = replace(self._sampling, max_prompt_tokens=None)
        self._told: set[str] = set()

    async def answer(self, asked: ChatRequest, history: History) -> tuple[Reply, Mapping[str, Any]]:
        if history.tools and not self.player.counter.takes_tools:
            raise ApiError(400, "This model has no format for tool calls; serve one that has.", param="tools")
        try:
            return await self._answer(asked, history)
        except (AbbelError, ServiceError) as error:
            is_refusal = isinstance(error, UserError) and not self.settings.is_served  # By the chat template.
            raise ApiError(400 if is_refusal else 502, str(error)) from None
        except PromptTooLong:
            raise
        except Exception as error:
            self.progress.note(f"A request failed with\n{describe_failure(error)}")
            raise ApiError(500, "The request failed; the server's log has the cause.") from None

    async def _answer(self, asked: ChatRequest, history: History) -> tuple[Reply, Mapping[str, Any]]:
        engine, failed = self.player.engine, False
        writer = BeliefWriter(self.player.belief_writer or engine, self.counter, self.settings, self._sampling)

        async def believe(memory: Memory) -> None:
            """After an outage, this request's turns stay word for word, for a later belief to take in."""
            nonlocal failed
            try:
                if not failed:
                    await writer(memory)
            except (AbbelError, ServiceError, PromptTooLong):
                failed = True

        memory = await self.cache.follow(history, believe, partial(self._measure, None))
        messages = self.settings.with_template_arguments(memory.action_prompt(""))
        reply = await engine.generate(messages, self._sampling_for(asked))
        if self.settings.is_served and memory.fits_budget:  # The next estimate starts from the server's own count.
            memory.measure = partial(self._measure, Call(**vars(reply), kind="action", turn=0, messages=messages))
        whole = round(history.characters * reply.prompt_tokens / max(characters(messages), 1))
        spent = sum(call.prompt_tokens + call.reply_tokens for call in writer.calls)
        figures = {"history_tokens": whole, "prompt_tokens": reply.prompt_tokens, "belief_tokens": spent}
        figures["saved_tokens"] = whole - reply.prompt_tokens - spent
        figures["failed_beliefs"] = failed + writer.written.count(None)
        self.totals.update(figures, requests=1)
        if figures["failed_beliefs"]:
            self._tell(
                "A belief could not be written, so its turns stay in the prompt; see failed_beliefs in /v1/stats."
            )
        return reply, {"abbel": figures}

    def _measure(self, latest: Call | None, messages: list[Message]) -> int:
        return self.counter.count_messages(self.settings.with_template_arguments(messages), latest)

    def _sampling_for(self, asked: ChatRequest) -> Sampling:
        extra, usual = asked.model_extra or {}, self._sampling
        options = {name: extra[name] for name in _PASSED_ON if extra.get(name) is not None}
        length = asked.max_completion_tokens or asked.max_tokens
        if not self.settings.is_served:
            for name in (name for name, value in options.items() if value != "auto"):
                self._tell(f"A request sets {name}, which a local model ignores.")
            length = min(filter(None, [length, usual.max_tokens]))
        return replace(
            usual,
            seed=random.getrandbits(63) if asked.seed is None else derive_seed(asked.seed),
            temperature=usual.temperature if asked.temperature is None else asked.temperature,
            max_tokens=length or usual.max_tokens,
            stop=asked.stop_texts,
            options=options,
        )

    def _tell(self, news: str) -> None:
        if news not in self._told:
            self._told.add(news)
            self.progress.note(news)
