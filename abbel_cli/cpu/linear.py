"""A matrix product on weights that are laid out for oneDNN."""

import torch
from torch import Tensor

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


def packed_weight(weights: list[Tensor]) -> Tensor | None:
    """Returns the matrices as one, for `torch.ops.abbel.packed_linear`; None where oneDNN cannot take them."""
    usable = weights[0].is_cpu and torch.backends.mkldnn.is_available()
    if usable and (weights[0].dtype != torch.bfloat16 or torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return torch.ops.mkldnn._reorder_linear_weight(torch.cat(weights), 32)
    return None
