"""The call lengths of one lock step. They are assumed, not measured on a trained model."""

import random
from dataclasses import dataclass

from abbel_cli.seeds import derive_seed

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


def lock_step(seed: int, vocabulary: int, episodes: int = 32, max_attempts: int = 12) -> list[PlannedEpisode]:
    """Alternating action and belief calls. Prompts share their instructions and nothing else."""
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
