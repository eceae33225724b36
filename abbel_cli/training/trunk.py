"""The start that all of a step's calls share, such as the instructions: computed once, for every micro-batch."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from abbel_cli.models.attention import Layout


@dataclass
class Trunk:
    """One model's keys and values of those tokens, by attention layer."""

    _computed: dict[nn.Module, Tensor] = field(default_factory=dict)
    _leaves: dict[nn.Module, Tensor] = field(default_factory=dict)
    """Cut off from their graph and in fp32, to collect every micro-batch's gradient."""

    def joined(self, layer: nn.Module, key_KND: Tensor, value_KND: Tensor) -> tuple[Tensor, ...]:
        """The first pass is the trunk's own, and is kept. Each later one gets it put before its keys and values."""
        if layer not in self._computed:
            self._computed[layer] = both = torch.stack([key_KND, value_KND])
            self._leaves[layer] = both.detach().float().requires_grad_(both.requires_grad)
            return key_KND, value_KND
        kept = self._leaves[layer].to(key_KND.dtype)
        return tuple(torch.cat(parts, 1) for parts in zip(kept, (key_KND, value_KND)))

    def leaves(self) -> list[Tensor]:
        return [leaf for leaf in self._leaves.values() if leaf.requires_grad]

    def backward(self) -> None:
        """Send what the micro-batches have collected back through the trunk's own pass."""
        reached = {self._computed[layer]: leaf.grad for layer, leaf in self._leaves.items() if leaf.grad is not None}
        torch.autograd.backward(list(reached), [gradient.to(both.dtype) for both, gradient in reached.items()])


@dataclass(frozen=True)
class OnTrunk:
    trunk: Trunk
    layout: Layout

    def attend(self, layer: nn.Module, query_HND: Tensor, key_KND: Tensor, value_KND: Tensor, scale: float) -> Tensor:
        key_KND, value_KND = self.trunk.joined(layer, key_KND, value_KND)
        return self.layout.attend(layer, query_HND, key_KND, value_KND, scale)
