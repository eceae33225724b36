"""One copy of the frozen weights: the learner's become views of the engine's."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_SIGNATURE = 16


@torch.no_grad()
def share_weights(model: nn.Module, served: Sequence[Tensor], device: torch.device) -> int:
    """Moves a model from the host to the device, without copying what `served` holds. Returns the bytes copied.

    Engines rename, fuse and pad matrices, so a weight is found by its values, as a run of rows, and compared in full.
    """
    by_width = defaultdict[tuple[int, torch.dtype], list[Tensor]](list)
    for tensor in served:
        if tensor.dim() > 1 and tensor.numel() and tensor.is_contiguous():
            by_width[tensor.shape[-1], tensor.dtype].append(_alias(tensor).flatten(0, -2))
    copied = 0
    for weight in model.parameters():
        own = weight.data.to(device)
        view = _find(own.flatten(0, -2), by_width[own.shape[-1], own.dtype]) if own.dim() > 1 else None
        weight.data = own if view is None else view.view(own.shape)
        copied += own.nbytes if view is None else 0
    model.to(device)
    return copied


def _find(rows: Tensor, candidates: list[Tensor]) -> Tensor | None:
    for place, matrix in enumerate(candidates):
        starts = matrix[: max(len(matrix) - len(rows) + 1, 0), :_SIGNATURE]
        for start in (starts == rows[0, :_SIGNATURE]).all(1).nonzero()[:, 0].tolist():
            if torch.equal(view := matrix[start : start + len(rows)], rows):
                candidates[:] = candidates[place:] + candidates[:place]  # The next weight lies in or after this one.
                return view
    return None


def _alias(tensor: Tensor) -> Tensor:
    """Returns a plain tensor on the same memory. Autograd cannot keep one that was made in inference mode."""
    plain = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return plain.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
