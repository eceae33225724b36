"""The assumed call lengths of one lock step, and their replay through the engine and learner of `abbel train`."""

import random
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace

from abbel_cli.core.records import Tokens
from abbel_cli.engines.sampler import Request, Sampler
from abbel_cli.learner.hybrid_engine import HybridEngine
from abbel_cli.learner.learner import Update
from abbel_cli.learner.packing import TrainingSample
from abbel_cli.models.machine import Stopwatch
from abbel_cli.training.rollouts import RolloutPrefetcher
from abbel_cli.util.concurrency import gather
from abbel_cli.util.hashing import derive_seed

INSTRUCTION_TOKENS = 200
MAX_REPLY_TOKENS = 512
# Tokens of a call's own prompt, and the median of its reply.
_ACTION, _BELIEF = (170, 130), (230, 190)


@dataclass(frozen=True)
class PlannedCall:
    prompt: list[int]
    reply_tokens: int


@dataclass(frozen=True)
class PlannedEpisode:
    calls: list[PlannedCall]
    advantage: float
    keeps_history: bool = False
    """Whether each call's prompt follows the last prompt and reply."""


def lock_step(seed: int, vocabulary: int, episodes: int = 32, max_attempts: int = 12) -> list[PlannedEpisode]:
    """Returns alternating action and belief calls. Prompts share their instructions and nothing else."""
    rng, text = random.Random(derive_seed("lengths", seed)), random.Random(derive_seed("text", seed))

    def tokens(count: int) -> list[int]:
        return text.choices(range(vocabulary // 16, vocabulary // 2), k=count)

    instructions, planned = tokens(INSTRUCTION_TOKENS), []
    for number in range(episodes):
        # Of twelve attempts an episode takes 9.5 ± 3, and at least three; other limits keep those shares.
        attempts = max(round(min(12, max(3, rng.gauss(9.5, 3))) * max_attempts / 12), 1)
        calls = []
        for own, median in ([_ACTION, _BELIEF] * attempts)[:-1]:
            reply = min(MAX_REPLY_TOKENS, max(20, round(rng.lognormvariate(0, 0.5) * median)))
            calls.append(PlannedCall(instructions + tokens(own), reply))
        planned.append(PlannedEpisode(calls, 0.707 * (-1) ** number))
    return planned


async def replay_call(sampler: Sampler, call: PlannedCall, seed: int, adapter: str | None) -> Tokens:
    """Samples for real. With no stop token, the reply has exactly the planned length."""
    reply = await sampler.complete(Request(call.prompt, call.reply_tokens, seed, adapter=adapter))
    return Tokens(call.prompt, reply.ids, reply.logprobs)


async def replay_episodes(hybrid: HybridEngine, work: Sequence[PlannedEpisode]) -> list[TrainingSample]:
    async def play(seed: int, episode: PlannedEpisode) -> list[TrainingSample]:
        samples, history = [], list[int]()
        for call in episode.calls:
            tokens = await replay_call(
                hybrid.sampler, replace(call, prompt=history + call.prompt), seed, hybrid.adapter
            )
            samples.append(TrainingSample(tokens, episode.advantage))
            history = tokens.prompt + tokens.reply if episode.keeps_history else []
        return samples

    return [sample for samples in await gather(play(*numbered) for numbered in enumerate(work)) for sample in samples]


async def replay_steps(
    hybrid: HybridEngine, works: Sequence[Sequence[PlannedEpisode]], staleness: int = 0
) -> AsyncIterator[tuple[dict[str, float], Update]]:
    ahead = RolloutPrefetcher(lambda step: replay_episodes(hybrid, works[step]), staleness, len(works) - 1)
    for step in range(len(works)):
        watch = Stopwatch(hybrid.learner.policy.machine)
        with watch.timing("rollout"):
            samples = await ahead.take(step)
        with watch.timing("update"):
            hybrid.step(update := hybrid.backward(samples))
        with watch.timing("sync"):
            hybrid.sync()
        yield watch.result(), update
