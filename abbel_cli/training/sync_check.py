"""Before training, changes the learner's weights for a moment, to see that a sync carries the change to the engine."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from abbel_cli.agent.records import Tokens
from abbel_cli.engines.agreement import Scores, engine_logprobs, probe_tokens, require_agreement
from abbel_cli.engines.chat import ChatFormat
from abbel_cli.ranks.world import WORLD
from abbel_cli.training.policy import Policy
from abbel_cli.training.stack import Stack

_NEGATED_ROWS = 256
_ADAPTER_SCALE = 0.1


async def check_sync(stack: Stack, chat: ChatFormat) -> None:
    """Call it before any stored state is loaded. The learner is left as it was, and the engine needs a new sync."""
    policy, probe = stack.learner.policy, probe_tokens(chat, stack.sampler.backend.context)
    before = await _scores(stack, probe)
    with _perturbed(policy):
        stack.sync()
        after = await _scores(stack, probe)
    require_agreement(before, after, policy.machine.precision, "the adapter" if policy.peft else "the trained weights")


async def _scores(stack: Stack, probe: Tokens) -> Scores:
    plays = WORLD.mine(range(WORLD.size))
    served = WORLD.gather(await engine_logprobs(stack.sampler, probe, stack.adapter) if plays else [])[0]
    return Scores(served, stack.learner.policy.logprobs(probe))


@contextmanager
def _perturbed(policy: Policy) -> Iterator[None]:
    """Fills the adapter's B matrices, which start at zero, or negates some rows of every matrix. Both undo exactly."""
    weights = {name: _local(weight) for name, weight in policy.trainable().items() if weight.dim() > 1}
    generator = torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if not policy.peft:
            weight[..., ::_NEGATED_ROWS, :].neg_()
        elif "lora_B" in name:
            weight.copy_(torch.randn(weight.shape, generator=generator) * _ADAPTER_SCALE * weight.shape[-1] ** -0.5)
    try:
        yield
    finally:
        for name, weight in weights.items():
            if not policy.peft:
                weight[..., ::_NEGATED_ROWS, :].neg_()
            elif "lora_B" in name:
                weight.zero_()


def _local(weight: Tensor) -> Tensor:
    return weight.detach().to_local() if isinstance(weight, DTensor) else weight.detach()  # type: ignore[attr-defined]
