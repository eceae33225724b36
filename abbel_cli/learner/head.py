"""The output head, a chunk of tokens at a time, so that its memory does not grow with the micro-batch."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abbel_cli.learner.packing import Targets
from abbel_cli.models.attention import soft_cap
from abbel_cli.models.compiling import compile_failure, compiled
from abbel_cli.models.machine import Machine

_TRIAL_ROWS = 256

LossOf = Callable[[slice, Tensor, Tensor], Tensor]
"""The summed loss of a slice of the targets, given their log-probabilities and entropies."""


class Projection(NamedTuple):
    """The output matrix, and any soft cap on its logits."""

    matrix: Tensor
    cap: float | None = None

    def __call__(self, hidden_RC: Tensor) -> Tensor:
        return soft_cap(hidden_RC @ self.matrix.T, self.cap)


def _log_softmax(logits_RV: Tensor, temperature: float) -> Tensor:
    scaled = logits_RV if temperature == 1 else logits_RV.float() / temperature
    return scaled.log_softmax(-1, dtype=torch.float32)


class _TokenStats(torch.autograd.Function):
    """Log-probabilities and entropies, with a backward pass that makes one vocabulary-sized tensor, not five."""

    @staticmethod
    def forward(
        ctx: Any, logits_RV: Tensor, read_E: Tensor, token_E: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        logprobs_RV = _log_softmax(logits_RV, temperature)
        probs_RV = logprobs_RV.exp()
        entropy_R = -torch.linalg.vecdot(probs_RV, logprobs_RV)
        ctx.saved = (logprobs_RV, probs_RV, entropy_R, read_E, token_E, temperature, logits_RV.dtype)
        return logprobs_RV[read_E, token_E], entropy_R[read_E]

    @staticmethod
    def backward(ctx: Any, logprob_grad_E: Tensor, entropy_grad_E: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        logprobs_RV, probs_RV, entropy_R, read_E, token_E, temperature, dtype = ctx.saved
        del ctx.saved
        logprob_grad_E, entropy_grad_E = logprob_grad_E / temperature, entropy_grad_E / temperature
        on_logprob_R = torch.zeros_like(entropy_R).index_add_(0, read_E, logprob_grad_E)
        on_entropy_R = torch.zeros_like(entropy_R).index_add_(0, read_E, entropy_grad_E)
        # d logp[t] = onehot(t) - p, and d entropy = -p (logp + entropy).
        offset_R = -on_logprob_R - on_entropy_R * entropy_R
        grad_RV = torch.addcmul(offset_R[:, None], logprobs_RV, -on_entropy_R[:, None], out=logprobs_RV).mul_(probs_RV)
        return grad_RV.index_put_((read_E, token_E), logprob_grad_E, accumulate=True).to(dtype), None, None, None


def _fused_stats(logits_RV: Tensor, read_E: Tensor, token_E: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Computes what `_TokenStats` does, so that the compiler stores no vocabulary-sized tensor in fp32."""
    scaled_RV = logits_RV.float() / temperature
    top_R = scaled_RV.detach().amax(-1)
    below_RV = scaled_RV - top_R[:, None]
    total_R = below_RV.exp().sum(-1)
    entropy_R = total_R.log() - (below_RV.exp() * below_RV).sum(-1) / total_R
    return logits_RV[read_E, token_E].float() / temperature - (top_R + total_R.log())[read_E], entropy_R[read_E]


def _chunks(targets: Targets, rows: int, size: int) -> Iterator[tuple[slice, slice]]:
    """Slices of about equal size of the logits' rows, each with the slice of the targets that read them."""
    pieces = -(-rows // max(size, 1))
    edges = [rows * piece // pieces for piece in range(pieces + 1)]
    bounds = torch.searchsorted(targets.read, torch.tensor(edges, device=targets.read.device)).tolist()
    for piece in range(pieces):
        yield slice(*edges[piece : piece + 2]), slice(*bounds[piece : piece + 2])


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient at once, so its logits are neither kept nor computed twice.

    Without a weight, the input is the logits themselves.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        cap: float | None,
        head: "ChunkedHead",
        targets: Targets,
        loss_of: LossOf,
    ) -> Tensor:
        total, input_grad = input.new_zeros((), dtype=torch.float32), torch.empty_like(input)
        weight_grad = None
        for rows, entries, logits in head.logits(input, None if weight is None else Projection(weight, cap), targets):
            with torch.enable_grad():
                read, token = targets.read[entries] - rows.start, targets.token[entries]
                loss = loss_of(entries, *head.stats(logits.requires_grad_(), read, token, head.temperature))
                (grad,) = torch.autograd.grad(loss, logits)
            total += loss
            if cap:
                grad *= 1 - (logits.detach() / cap).square()
            input_grad[rows] = grad if weight is None else grad @ weight
            if ctx.needs_input_grad[1]:
                part = grad.T @ input[rows]
                weight_grad = part.float() if weight_grad is None else weight_grad.add_(part)
        ctx.grads = (input_grad, None if weight_grad is None else weight_grad.to(input.dtype))
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grads, ctx.grads = ctx.grads, None
        return (*(grad if grad is None else grad.mul_(scale) for grad in grads), None, None, None, None)


class ChunkedHead:
    def __init__(self, temperature: float, chunk_logits: int) -> None:
        self.temperature, self.chunk_logits, self.compiled = temperature, chunk_logits, False

    @property
    def stats(self) -> Callable[..., Any]:
        return compiled(_fused_stats) if self.compiled else _TokenStats.apply

    def compile(self, vocabulary: int, machine: Machine) -> None:
        """Uses compiled code if it is seen to be right. It needs half the memory, so chunks grow."""
        logits = 4 * torch.randn(_TRIAL_ROWS, vocabulary, generator=torch.Generator().manual_seed(0))
        read = torch.arange(_TRIAL_ROWS + 1, device=machine.device).clamp(min=1) - 1

        def results(compile: bool) -> list[Tensor]:
            leaf = logits.to(machine.device, machine.dtype).requires_grad_()
            logprob, entropy = (compiled(_fused_stats) if compile else self.stats)(
                leaf, read, read % 7, self.temperature
            )
            return [logprob, entropy, *torch.autograd.grad((logprob + entropy).sum(), leaf)]

        if not compile_failure(results):
            self.compiled, self.chunk_logits = True, 2 * self.chunk_logits

    def logits(
        self, input: Tensor, weight: Projection | None, targets: Targets
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        vocabulary = input.shape[1] if weight is None else len(weight.matrix)
        for rows, entries in _chunks(targets, len(input), self.chunk_logits // vocabulary):
            # A model that bans a token with -inf would make its share of the entropy 0 * inf.
            yield rows, entries, input[rows].clamp(min=-1e9) if weight is None else weight(input[rows])

    @torch.no_grad()
    def logprobs(self, input: Tensor, weight: Projection | None, targets: Targets) -> Tensor:
        parts = []
        for rows, entries, logits in self.logits(input, weight, targets):
            read, token = targets.read[entries] - rows.start, targets.token[entries]
            if self.compiled:  # It must round as the training pass does, and its entropy costs next to nothing.
                parts.append(self.stats(logits, read, token, self.temperature)[0])
            else:
                parts.append(_log_softmax(logits, self.temperature)[read, token])
        return torch.cat(parts)

    def linearized(self, input: Tensor, weight: Projection | None, targets: Targets, loss_of: LossOf) -> LossOf:
        """Returns a loss that can be taken a chunk at a time, with the gradient of one that needs all the targets."""
        with torch.no_grad():
            chunks = [
                self.stats(logits, targets.read[entries] - rows.start, targets.token[entries], self.temperature)
                for rows, entries, logits in self.logits(input, weight, targets)
            ]
        stats = [torch.cat(parts).requires_grad_() for parts in zip(*chunks)]
        on_logprob, on_entropy = torch.autograd.grad(loss_of(slice(None), *stats), stats, materialize_grads=True)
        return lambda entries, logprob, entropy: logprob @ on_logprob[entries] + entropy @ on_entropy[entries]

    def loss(self, input: Tensor, weight: Projection | None, targets: Targets, loss_of: LossOf) -> Tensor:
        return _ChunkedLoss.apply(input, *(weight or (None, None)), self, targets, loss_of)
