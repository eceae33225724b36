"""The least time that a step could take on this machine: bandwidth limits decoding, and arithmetic the update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

import torch

from abbel_cli.bench.workload import PlannedEpisode
from abbel_cli.models.budget import Budget
from abbel_cli.models.machine import Machine
from abbel_cli.training.learner import Update

# The makers' dense bf16 TFLOP/s, and TB/s. The first name that a card's holds is taken.
_RATED = {
    "H100 PCIe": (756, 2.0),
    "H100 NVL": (835, 3.9),
    "H200 NVL": (835, 4.8),
    "H100": (989, 3.35),
    "H200": (989, 4.8),
    "B200": (2250, 8.0),
    "A100": (312, 2.0),
    "L40S": (362, 0.86),
}


@dataclass(frozen=True)
class Peaks:
    flops: float
    bytes_per_s: float
    basis: str

    @classmethod
    def of(cls, machine: Machine) -> "Peaks":
        rated = next((figures for name, figures in _RATED.items() if name in machine.name), None)
        if rated and machine.precision == "bf16":
            return cls(rated[0] * 1e12, rated[1] * 1e12, "the card's rating")
        size = 8192 if machine.has_gpu else 1024
        matrix, block = torch.randn(size, size).to(machine.device, machine.dtype), torch.rand(2**27).to(machine.device)

        def best(work: Callable[[], object]) -> float:
            def once() -> float:
                began = perf_counter()
                work()
                machine.synchronize()
                return perf_counter() - began

            return min(once() for _ in range(20))

        return cls(2 * size**3 / best(lambda: matrix @ matrix), block.nbytes / best(block.sum), "the best of 20 trials")


def update_flops(budget: Budget, update: Update) -> float:
    """The linear layers' work on the tokens really computed: the reference pass, forward and backward.

    Attention and adapters are left out, so this errs low. Frozen weights need no gradient of their own.
    """
    config = budget.source.config.get_text_config()
    head = config.vocab_size * config.hidden_size
    body = budget.source.parameters - head * (1 if config.tie_word_embeddings else 2)
    return 2 * (body * update.computed_tokens + head * update.trained_tokens) * (3 if budget.lora_rank else 4)


def decoding_bytes(budget: Budget, work: Sequence[PlannedEpisode]) -> int:
    """The weights, once for each token of the longest episode. Prompts and the cache are left out, so this errs low."""
    return budget.weights * max(sum(call.reply_tokens for call in episode.calls) for episode in work)
