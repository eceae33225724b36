"""The engine interface over a model in this process. Its replies carry the token ids that training needs."""

from dataclasses import dataclass, replace
from itertools import chain, islice

from abbel_cli.core.engine import Sampling
from abbel_cli.core.records import Message, Reply, Tokens
from abbel_cli.core.replies import THINK
from abbel_cli.engines.chat import ChatFormat
from abbel_cli.engines.sampler import Request, SampledTokens, Sampler
from abbel_cli.util.errors import PromptTooLong
from abbel_cli.util.hashing import derive_seed


@dataclass
class LocalEngine:
    sampler: Sampler
    counter: ChatFormat
    adapter: str | None = None

    def with_adapter(self, name: str | None) -> "LocalEngine":
        """Returns the same loaded model under another adapter, or none. Both may be used at once."""
        return replace(self, adapter=name)

    async def generate(self, messages: list[Message], sampling: Sampling) -> Reply:
        chat, context = self.counter, self.sampler.backend.context
        prompt = chat.encode(chat.render(messages))
        budget = sampling.max_tokens or max(context - len(prompt), 1)
        if len(prompt) > min(sampling.max_prompt_tokens or context, context - budget):
            raise PromptTooLong
        request = Request(prompt, budget, sampling.seed, sampling.temperature, chat.stop_ids, self.adapter)
        if sampling.reasoning_budget:
            done, inserted = await self._within_budget(request, sampling.reasoning_budget)
        else:
            done, inserted = await self.sampler.complete(request), range(0)
        stopped = done.ids[-1] in chat.stop_ids
        split = chat.read_reply(done.ids[:-1] if stopped else done.ids)
        return Reply(
            reply=split.text,
            answer=split.answer,
            prompt_tokens=len(prompt),
            reply_tokens=len(done.ids),
            cut_off=not stopped,
            tokens=Tokens(prompt, done.ids, done.logprobs, inserted),
        )

    async def _within_budget(self, request: Request, budget: int) -> tuple[SampledTokens, range]:
        """Samples `budget` tokens, closes the thought if it is still open, and samples the rest."""
        start = await self.sampler.complete(replace(request, max_tokens=budget))
        if start.ids[-1] in request.stop_ids:
            return start, range(0)
        unclosed = self.counter.read_reply(start.ids).unclosed
        closing = f"\n{THINK.close}\n\n" if unclosed == THINK else unclosed.close if unclosed else ""
        marker = self.counter.encode(closing)
        ids = start.ids + marker
        left = max(request.max_tokens - len(ids), 1)
        rest = await self.sampler.complete(
            replace(request, prompt=request.prompt + ids, max_tokens=left, seed=derive_seed(request.seed, "answer"))
        )
        logprobs = start.logprobs + [0.0] * len(marker) + rest.logprobs
        return SampledTokens(ids + rest.ids, logprobs), range(len(start.ids), len(ids))

    async def score(self, context: str, *targets: str) -> list[list[float]]:
        """Returns the log-probability of each token of each target, as plain text that continues `context` in order."""
        chat = self.counter
        before = chat.encode(chat.as_text(context), add_special_tokens=True) or [chat.end_of_turn]
        pieces = [chat.encode(chat.as_text(target)) for target in targets]
        scored = list(chain(*pieces))
        if len(before) + len(scored) >= self.sampler.backend.context:
            raise PromptTooLong
        request = Request(before + scored, 1, adapter=self.adapter, scored=len(scored))
        logprobs = iter((await self.sampler.complete(request)).logprobs if scored else [])
        return [list(islice(logprobs, len(piece))) for piece in pieces]
