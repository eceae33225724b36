"""Checks that an engine computes with the weights that it was given. Some pass over what they do not know."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from abbel_cli.core.records import Tokens
from abbel_cli.distributed.ranks import RankGroup
from abbel_cli.engines.chat import ChatFormat
from abbel_cli.engines.sampler import Request, Sampler
from abbel_cli.util.errors import UserError

_PROBE = (
    "The lock has 3 wheels, and each shows a digit from 0 to 9. After guessing 472, I know that the 4 is right, "
    "that the 7 belongs elsewhere, and that there is no 2. What should I try next, and why?"
)
_PROBE_TOKENS = 64
_ROUNDING = {"fp32": 0.05, "bf16": 0.3}
"""Well above the mean gap in log-probabilities that rounding alone gives."""
_FLOOR = {"fp32": 1e-4, "bf16": 0.01}


def probe_tokens(chat: ChatFormat, context: int) -> Tokens:
    ids = chat.encode(_PROBE)[: min(_PROBE_TOKENS, context - 1)]
    return Tokens(ids[:2], ids[2:], [])


async def engine_logprobs(sampler: Sampler, probe: Tokens, adapter: str | None, ranks: RankGroup) -> list[float]:
    request = Request(probe.prompt + probe.reply, 1, adapter=adapter, scored=len(probe.reply))
    plays = ranks.local_share(range(ranks.size))
    return ranks.all_gather((await sampler.complete(request)).logprobs if plays else [])[0]


@dataclass(frozen=True)
class Scores:
    """The probe's log-probabilities under one set of weights."""

    engine: Sequence[float]
    reference: Sequence[float]

    @property
    def gap(self) -> float:
        return _distance(self.engine, self.reference)


def require_agreement(before: Scores, after: Scores, precision: str, what: str) -> None:
    """Raises a UserError unless the engine followed the reference through a change of weights."""
    effect = _distance(before.reference, after.reference)
    allowed = _FLOOR[precision] + 3 * before.gap + 0.05 * effect
    if not (before.gap <= _ROUNDING[precision] and after.gap <= allowed):
        raise UserError(
            f"The engine does not serve all of {what} (its log-probabilities are off by "
            f"{max(before.gap, after.gap):.2g}); use --engine embedded, or all weights with --lora-rank 0."
        )


def is_rounding(gap: float, precision: str, temperature: float) -> bool:
    """Returns whether rounding explains a gap between sampled and recomputed log-probabilities."""
    return gap * min(temperature, 1) <= _ROUNDING[precision]


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(first, second, strict=True))
