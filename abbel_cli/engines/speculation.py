"""Turns suffix speculation on for the batch sizes at which a trial finds it exact and faster."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import hypot
from statistics import fmean, median, stdev
from time import perf_counter
from typing import Protocol

from abbel_cli.engines.sampler import Backend, Request, SampledTokens
from abbel_cli.util.errors import AbbelError, first_line

DRAFT_TOKENS = 4
BATCH_SIZES = (8, 32, 128)
TRIAL_CONTEXT = 128
_LEAST_GAIN = 1.2
"""Drafts cut the passes of the paper's model by this factor or more, so a pass with them may cost that much more."""
_PROMPT = list(range(40, 52)) * 4
"""It repeats itself, so that there is always something to draft."""
_REPLY_TOKENS, _STANDARD_ERRORS, _GAP_FLOOR = 48, 5, 0.01


class DraftingBackend(Backend, Protocol):
    def draft_up_to(self, calls: int) -> None:
        """Drafts tokens in the passes that have at most this many calls."""


@dataclass(frozen=True)
class _Trial:
    pass_s: float
    gap: float
    """Between the log-probabilities that sampling returned, and those of scoring the same tokens."""
    likelihoods: list[float]
    """Each reply's mean log-probability."""


def choose_speculation(backend: DraftingBackend, adapter: str | None) -> str:
    """Sets the backend's limit, and returns a sentence that says what was chosen."""
    limit, cause = 0, ""
    for calls in BATCH_SIZES:
        try:
            plain, drafted = (_trial(backend, adapter, calls, drafts) for drafts in (False, True))
        except Exception as error:  # After a failed pass, the engine cannot be trusted to go on.
            raise AbbelError(f"The trial of speculation failed ({first_line(error)}); pass --no-speculate.") from error
        if cause := _inexactness(plain, drafted):
            limit = 0
            break
        if (cost := drafted.pass_s / plain.pass_s) > _LEAST_GAIN:
            cause = f"a pass of {calls} calls takes {cost:.1f} times as long with it"
            break
        limit = calls
    backend.draft_up_to(limit)
    backend.clear_cache()
    chosen = f"on while at most {limit} calls are in flight" if limit else "off"
    return f"Suffix speculation is {chosen}" + (f" ({cause})." if cause else ".")


def _inexactness(plain: _Trial, drafted: _Trial) -> str:
    if not drafted.gap <= 3 * plain.gap + _GAP_FLOOR:
        return f"its log-probabilities are off by {drafted.gap:.2g}"
    error = hypot(stdev(plain.likelihoods), stdev(drafted.likelihoods)) / len(plain.likelihoods) ** 0.5
    if abs(fmean(plain.likelihoods) - fmean(drafted.likelihoods)) > _STANDARD_ERRORS * error + _GAP_FLOOR:
        return "it samples from another distribution"
    return ""


def _trial(backend: DraftingBackend, adapter: str | None, calls: int, drafts: bool) -> _Trial:
    backend.draft_up_to(calls * drafts)
    requests = [Request([seed % 256, *_PROMPT], _REPLY_TOKENS, seed, adapter=adapter) for seed in range(calls)]
    replies, passes = _complete(backend, requests)
    scoring = [
        replace(request, prompt=request.prompt + reply.ids, max_tokens=1, scored=len(reply.ids))
        for request, reply in zip(requests, replies)
    ]
    scores, _ = _complete(backend, scoring)
    gap = fmean(abs(a - b) for one, other in zip(replies, scores) for a, b in zip(one.logprobs, other.logprobs))
    return _Trial(median(passes), gap, [fmean(score.logprobs) for score in scores])


def _complete(backend: Backend, requests: Sequence[Request]) -> tuple[list[SampledTokens], list[float]]:
    """Returns the results, and the seconds of each pass that had all the requests in it."""
    results, passes = dict[int, SampledTokens](), list[float]()
    for key, request in enumerate(requests):
        backend.add(key, request)
    while len(results) < len(requests):
        began, is_full = perf_counter(), not results
        results |= backend.step()
        passes += [perf_counter() - began] * is_full
    return [results[key] for key in range(len(requests))], passes
