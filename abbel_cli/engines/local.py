"""The engine interface over a model in this process. Its replies carry the token ids that training needs."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import chain, islice

from abbel_cli.core.engine import Sampling
from abbel_cli.core.messages import ToolCall
from abbel_cli.core.records import Message, Reply, Tokens
from abbel_cli.core.replies import THINK, SplitReply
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
        chat, context = self.counter.for_prompt(messages), self.sampler.backend.context
        prompt = chat.encode(chat.render(messages))
        budget = sampling.max_tokens or max(context - len(prompt), 1)
        if len(prompt) > min(sampling.max_prompt_tokens or context, context - budget):
            raise PromptTooLong
        request = Request(prompt, budget, sampling.seed, sampling.temperature, chat.stop_ids, self.adapter)
        if sampling.reasoning_budget:
            done, inserted = await self._within_budget(chat, request, sampling.reasoning_budget)
        else:
            done, inserted = await self.sampler.complete(request), range(0)
        done, stop = _until_stop(chat, done, sampling.stop)
        ended = done.ids[-1] in chat.stop_ids
        split = chat.read_reply(done.ids[:-1] if ended else done.ids)
        calls, malformed = list[tuple[str, str]](), False
        if (tools := messages[0].get("tools")) and (ended or stop):
            try:
                split, calls = chat.read_calls(done.ids, tools)
            except ValueError:
                malformed = True
        if stop and stop in split.answer:
            split = SplitReply(split.text.rpartition(stop)[0], split.answer.partition(stop)[0])
        return Reply(
            reply=split.text,
            answer=split.answer,
            # Some templates insist on ids of nine letters or digits.
            tool_calls=tuple(
                ToolCall(f"{derive_seed(sampling.seed, n):09x}"[-9:], *call) for n, call in enumerate(calls)
            ),
            malformed_call=malformed,
            prompt_tokens=len(prompt),
            reply_tokens=len(done.ids),
            cut_off=not (ended or stop),
            tokens=Tokens(prompt, done.ids, done.logprobs, inserted),
        )

    async def _within_budget(self, chat: ChatFormat, request: Request, budget: int) -> tuple[SampledTokens, range]:
        """Samples `budget` tokens, closes the thought if it is still open, and samples the rest."""
        start = await self.sampler.complete(replace(request, max_tokens=budget))
        if start.ids[-1] in request.stop_ids:
            return start, range(0)
        unclosed = chat.read_reply(start.ids).unclosed
        closing = f"\n{THINK.close}\n\n" if unclosed == THINK else unclosed.close if unclosed else ""
        marker = chat.encode(closing)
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
        logprobs = iter(await self.logprobs(before, list(chain(*pieces))))
        return [list(islice(logprobs, len(piece))) for piece in pieces]

    async def logprobs(self, before: list[int], scored: list[int]) -> list[float]:
        if len(before) + len(scored) >= self.sampler.backend.context:
            raise PromptTooLong
        request = Request(before + scored, 1, adapter=self.adapter, scored=len(scored))
        return (await self.sampler.complete(request)).logprobs if scored else []


def _until_stop(chat: ChatFormat, done: SampledTokens, stops: tuple[str, ...]) -> tuple[SampledTokens, str | None]:
    """Drops the tokens that were sampled after the first stop text outside a thought, and returns that text."""

    def found(length: int) -> str | None:
        answer = chat.read_reply(done.ids[:length]).answer
        return min((stop for stop in stops if stop in answer), key=answer.index, default=None)

    if not stops or not found(len(done.ids)):
        return done, None
    length = bisect_left(range(len(done.ids)), True, key=lambda length: bool(found(length)))
    return SampledTokens(done.ids[:length], done.logprobs[:length]), found(length)
