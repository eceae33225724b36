"""Linear layers for serving: frozen, laid out for the CPU's kernels, and with a LoRA adapter chosen per token."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(eq=False)
class Adapter:
    """Kept apart from the base weights: merging it in bf16 would round small updates away."""

    matrices: dict[str, tuple[Tensor, Tensor]]


@dataclass
class Routing:
    """The adapters of the pass under way, each with its tokens; None stands for all of them."""

    active: list[tuple[Adapter, Tensor | None]] = field(default_factory=list)


class ServingLinear:
    """Takes over a layer's `forward`, and leaves the module as it is."""

    def __init__(self, name: str, layer: nn.Linear, routing: Routing) -> None:
        self.name, self.layer, self.routing = name, layer, routing
        self.refresh()
        layer.forward = self.forward  # type: ignore[method-assign]

    def refresh(self) -> None:
        """Call after the weight changes."""
        weight, self.bias = self.layer.weight, self.layer.bias
        packs = weight.is_cpu and torch.backends.mkldnn.is_available()
        if packs and weight.dtype == torch.bfloat16:
            packs = torch.ops.mkldnn._is_mkldnn_bf16_supported()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 32) if packs else None

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is None:
            output = F.linear(input, self.layer.weight, self.bias)
        else:
            output = torch.ops.mkldnn._linear_pointwise.default(input, self.packed, self.bias, "none", [], "")
        for adapter, tokens in self.routing.active:
            if matrices := adapter.matrices.get(self.name):
                down, up = matrices
                if tokens is None:
                    output += F.linear(F.linear(input, down), up)
                else:
                    output.index_add_(-2, tokens, F.linear(F.linear(input.index_select(-2, tokens), down), up))
        return output
