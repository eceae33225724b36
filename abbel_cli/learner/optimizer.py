"""AdamW on fp32 copies of the weights, so that bf16 arithmetic cannot swallow small updates."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from abbel_cli.distributed.ranks import RankGroup
from abbel_cli.learner.sharding import unshard
from abbel_cli.util.errors import AbbelError, first_line

_FILE_BYTES = 2**27


class Optimizer:
    def __init__(
        self,
        weights: Mapping[str, nn.Parameter],
        lr: float,
        weight_decay: float,
        max_grad_norm: float,
        ranks: RankGroup,
    ) -> None:
        self.weights, self.max_grad_norm, self.ranks = weights, max_grad_norm, ranks
        self.masters: dict[str, Tensor] = {}
        for name, weight in weights.items():
            self.masters[name] = weight if weight.dtype == torch.float32 else weight.detach().float()
            if self.masters[name] is not weight:
                weight.register_post_accumulate_grad_hook(partial(_move_gradient, master=self.masters[name]))
        self.adam = torch.optim.AdamW(list(self.masters.values()), lr=lr, weight_decay=weight_decay, fused=True)
        for master in self.masters.values():
            moments = {kind: torch.zeros_like(master) for kind in ("exp_avg", "exp_avg_sq")}
            self.adam.state[master] = {"step": torch.zeros((), device=master.device), **moments}

    def set_lr(self, lr: float) -> None:
        self.adam.param_groups[0]["lr"] = lr

    def _gradients(self) -> list[Tensor]:
        return [master.grad for master in self.masters.values() if master.grad is not None]

    def gradient_norm(self) -> float:
        return float(unshard(nn.utils.get_total_norm(self._gradients())))

    @torch.no_grad()
    def step(self, norm: float) -> None:
        if norm > self.max_grad_norm:
            torch._foreach_mul_(self._gradients(), self.max_grad_norm / norm)
        self.adam.step()
        self._publish()

    def zero_grad(self) -> None:
        for tensor in (*self.masters.values(), *self.weights.values()):
            tensor.grad = None

    def save(self, folder: Path) -> None:
        """Writes this rank's share of the fp32 weights and moments, as safetensors. Any number can load them."""
        # The writer holds a file's content in memory twice over, so files are kept small.
        state = self._state()
        ends = accumulate(tensor.numel() * tensor.element_size() // self.ranks.size for tensor in state.values())
        files = {name: end // _FILE_BYTES + 1 for name, end in zip(state, ends)}
        writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
        self._transfer(dcp.save, folder, storage_writer=writer)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        self._transfer(dcp.load, folder, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
        self._publish()

    def _state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{kind}": tensor.detach()
            for name, master in self.masters.items()
            for kind, tensor in {"weight": master, **self.adam.state[master]}.items()
        }

    def _transfer(self, direction: Callable[..., Any], folder: Path, **storage: Any) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                direction(self._state(), process_group=self.ranks.group, no_dist=self.ranks.size == 1, **storage)
        except dcp.CheckpointException as error:
            cause = first_line(next(iter(error.failures.values()))[0])
            raise AbbelError(f"Could not {direction.__name__} the optimizer's state in {folder}: {cause}") from None

    def _publish(self) -> None:
        for name, weight in self.weights.items():
            if self.masters[name] is not weight:
                weight.copy_(self.masters[name])


def _move_gradient(weight: Tensor, master: Tensor) -> None:
    """Adds a micro-batch's gradient to the fp32 copy's."""
    if weight.grad is None:  # A compiled half of a layer reaches the other half's weights, with nothing for them.
        return
    master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
    weight.grad = None
