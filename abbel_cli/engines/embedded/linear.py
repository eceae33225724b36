"""Linear layers for serving: frozen, laid out for the CPU's kernels, and with a LoRA adapter chosen per token."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Under its own name, the compiler takes oneDNN's operator only for weights that never change.
torch.library.define("abbel::packed_linear", "(Tensor input, Tensor packed, Tensor? bias) -> Tensor")
torch.library.impl(
    "abbel::packed_linear",
    "default",
    lambda *args: torch.ops.mkldnn._linear_pointwise.default(*args, "none", [], ""),
)
torch.library.register_fake(
    "abbel::packed_linear", lambda input, packed, bias: input.new_empty(*input.shape[:-1], packed.shape[0])
)


@dataclass(eq=False)
class Adapter:
    """Kept apart from the base weights: merging it in bf16 would round small updates away."""

    matrices: dict[str, tuple[Tensor, Tensor]]


class ServingLinear:
    """Takes over a layer's `forward`, and leaves the module as it is."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer
        self.adapters: list[tuple[Tensor, Tensor, Tensor | None]] = []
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
            output = torch.ops.abbel.packed_linear.default(input, self.packed, self.bias)
        for down, up, tokens in self.adapters:
            if tokens is None:
                output += F.linear(F.linear(input, down), up)
            else:
                output.index_add_(-2, tokens, F.linear(F.linear(input.index_select(-2, tokens), down), up))
        return output


class Linears(dict[str, ServingLinear]):
    """A model's linear layers, by name."""

    def route(self, active: list[tuple[Adapter, Tensor | None]]) -> None:
        """Set the adapters of the next pass, each with its tokens; None stands for all of them."""
        for name, linear in self.items():
            linear.adapters = [(*one.matrices[name], tokens) for one, tokens in active if name in one.matrices]
