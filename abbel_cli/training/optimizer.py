"""AdamW on fp32 copies of the weights, so that bf16 arithmetic cannot swallow small updates."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn


class Optimizer:
    def __init__(
        self, weights: Mapping[str, nn.Parameter], lr: float, weight_decay: float, max_grad_norm: float
    ) -> None:
        self.weights, self.max_grad_norm = weights, max_grad_norm
        self.masters: dict[str, Tensor] = {}
        for name, weight in weights.items():
            self.masters[name] = weight if weight.dtype == torch.float32 else weight.detach().float()
            if self.masters[name] is not weight:
                weight.register_post_accumulate_grad_hook(partial(_move_gradient, master=self.masters[name]))
        self.adam = torch.optim.AdamW(list(self.masters.values()), lr=lr, weight_decay=weight_decay, fused=True)

    def set_lr(self, lr: float) -> None:
        self.adam.param_groups[0]["lr"] = lr

    def gradient_norm(self) -> float:
        gradients = [master.grad for master in self.masters.values() if master.grad is not None]
        return float(nn.utils.get_total_norm(gradients))

    @torch.no_grad()
    def step(self, norm: float) -> None:
        if norm > self.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self.masters.values(), self.max_grad_norm, torch.tensor(norm))
        self.adam.step()
        self._publish()

    def zero_grad(self) -> None:
        for tensor in (*self.masters.values(), *self.weights.values()):
            tensor.grad = None

    def state(self) -> dict[str, Tensor]:
        """All that the published weights do not hold."""
        state = {}
        for name, master in self.masters.items():
            if master is not self.weights[name]:
                state[f"{name}/master"] = master
            state |= {f"{name}/{kind}": value for kind, value in self.adam.state.get(master, {}).items()}
        return state

    @torch.no_grad()
    def load_state(self, state: Mapping[str, Tensor]) -> None:
        for name, master in self.masters.items():
            master.copy_(state.get(f"{name}/master", self.weights[name]))
            if f"{name}/step" in state:
                kinds = ("step", "exp_avg", "exp_avg_sq")
                self.adam.state[master] = {kind: state[f"{name}/{kind}"].to(master.device, copy=True) for kind in kinds}
        self._publish()

    def _publish(self) -> None:
        for name, weight in self.weights.items():
            if self.masters[name] is not weight:
                weight.copy_(self.masters[name])


def _move_gradient(weight: Tensor, master: Tensor) -> None:
    """Micro-batches are summed in fp32."""
    assert weight.grad is not None
    master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
    weight.grad = None
