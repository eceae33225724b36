"""Attention over a prefix tree: each token sees its ancestors, and no work is spent on the rest."""

import importlib.util
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from abbel_cli.core.records import Tokens
from abbel_cli.learner.packing import PrefixTree, TrainingSample, pack
from abbel_cli.models.attention import Layout, as_bias, masked_attention
from abbel_cli.models.compiling import agree

Kernel = Callable[..., Tensor]
"""Variable-length attention, called as `_flash` is, whose causal mask is aligned to the end of the keys."""

_BLOCK = 128
_KEY_GRAIN = 32  # Keys are padded to a multiple of this, since each new shape makes the CPU's kernels compile again.


class BlockLayout:
    """Cuts the tree into blocks of queries, and gives each its own tokens and their ancestors. Runs anywhere."""

    def __init__(self, tree: PrefixTree, dtype: torch.dtype) -> None:
        # Each block copies its ancestors' keys, so long rows get large blocks.
        self.block = max(_BLOCK, int(tree.positions.max()) // 8)
        index = torch.arange(len(tree.ids), device=tree.ids.device)
        self.biases, self.keys = [], []
        for start in range(tree.prefix, len(index), self.block):
            queries = index[start : start + self.block, None]
            seen = index[: start + self.block][tree.end[: start + self.block] > start]
            bias = as_bias((seen <= queries) & (queries < tree.end[seen]), dtype)
            padding = (0, -len(seen) % _KEY_GRAIN)
            self.biases.append(nn.functional.pad(bias, padding, value=-torch.inf)[None])
            self.keys.append(nn.functional.pad(seen, padding))
        self._rows: Tensor | None = None

    def attend(self, layer: nn.Module, query_HND: Tensor, key_KND: Tensor, value_KND: Tensor, scale: float) -> Tensor:
        heads, tokens, width = key_KND.shape
        if self._rows is None:  # Head by head within each block, so that its matrix products need no further copy.
            firsts = torch.arange(heads, device=key_KND.device)[:, None] * tokens
            self._rows = torch.cat([(firsts + seen).flatten() for seen in self.keys])
        sizes, shape = [heads * len(seen) for seen in self.keys], (1, heads, -1, width)
        keys, values = (_Gather.apply(x.flatten(0, 1), self._rows).split(sizes) for x in (key_KND, value_KND))
        outputs = [
            masked_attention(layer, query[None], key.view(shape), value.view(shape), bias, scale)
            for query, key, value, bias in zip(query_HND.split(self.block, 1), keys, values, self.biases)
        ]
        return torch.cat([output.squeeze(0).transpose(0, 1) for output in outputs])


class VarlenLayout:
    """One call of a GPU kernel: each branch is a sequence whose keys are its whole path from the root."""

    def __init__(self, tree: PrefixTree, kernel: Kernel) -> None:
        device, self.kernel = tree.ids.device, kernel
        lengths = np.array([(0, 0)] + [(length, len(path)) for length, path in tree.branches])
        lengths[1, 0] -= tree.prefix
        self.starts = torch.tensor(lengths.cumsum(0).T.copy(), dtype=torch.int32, device=device).unbind(0)
        self.longest = lengths.max(0).tolist()
        self.keys = torch.as_tensor(np.concatenate([path for _, path in tree.branches]), device=device)

    def attend(self, layer: nn.Module, query_HND: Tensor, key_KND: Tensor, value_KND: Tensor, scale: float) -> Tensor:
        key, value = (_Gather.apply(x.transpose(0, 1), self.keys) for x in (key_KND, value_KND))
        return self.kernel(query_HND.transpose(0, 1).contiguous(), key, value, *self.starts, *self.longest, scale)


class _Gather(torch.autograd.Function):
    """`index_select` whose backward pass sums in fp32: a shared token collects gradients from every branch."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, source.shape
        return source.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        total = grad.new_zeros(ctx.shape, dtype=torch.float32).flatten(1)
        return total.index_add_(0, ctx.index, grad.flatten(1).float()).view(ctx.shape).to(grad.dtype), None


@cache
def choose_layout(device: torch.device, dtype: torch.dtype, width: int) -> tuple[str, Callable[[PrefixTree], Layout]]:
    """Returns the fastest layout that is seen to be right on this device, and its name."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        for name, kernel in _gpu_kernels():
            if agrees(kernel, device, dtype, width):
                return name, partial(VarlenLayout, kernel=kernel)
    return "blockwise", partial(BlockLayout, dtype=dtype)


def _gpu_kernels() -> Iterator[tuple[str, Kernel]]:
    if importlib.util.find_spec("flash_attn"):
        yield "flash-attn", _flash
    yield "torch varlen", _torch_varlen


def _flash(
    q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, k_starts: Tensor, q_max: int, k_max: int, scale: float
) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(q, k, v, q_starts, k_starts, q_max, k_max, softmax_scale=scale, causal=True)


def _torch_varlen(
    q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, k_starts: Tensor, q_max: int, k_max: int, scale: float
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    grouped = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
    return varlen_attn(q, k, v, q_starts, k_starts, q_max, k_max, scale=scale, window_size=(-1, 0), **grouped)  # type: ignore[arg-type,return-value]


def agrees(kernel: Kernel, device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Returns whether a kernel's output and gradients match dense attention on a small tree.

    Kernels differ in how they align a causal mask when keys outnumber queries, and the wrong way raises no error.
    """
    rows = [
        TrainingSample(Tokens([0] * shared + [n] * own, [1], []), 1)
        for n, (shared, own) in enumerate([(90, 70), (90, 9), (33, 140)], 1)
    ]
    tree = next(pack(rows, 1024, device))
    generator = torch.Generator(device).manual_seed(0)
    *inputs, weights = (
        torch.randn(heads, len(tree), width, generator=generator, device=device) for heads in (4, 2, 2, 4)
    )
    index = torch.arange(len(tree), device=device)
    mask = (index <= index[:, None]) & (index[:, None] < tree.end)

    def results(attend: Callable[..., Tensor], precision: torch.dtype) -> list[Tensor]:
        leaves = [x.to(dtype).to(precision).requires_grad_() for x in inputs]
        output = attend(*leaves).float()
        return [output, *torch.autograd.grad((output * weights).sum(), leaves)]

    layout = VarlenLayout(tree, kernel)
    dense = partial(nn.functional.scaled_dot_product_attention, attn_mask=mask, enable_gqa=True)
    with torch.enable_grad():
        expected = results(dense, torch.float32)
        try:
            found = results(lambda q, k, v: layout.attend(nn.Module(), q, k, v, width**-0.5).transpose(0, 1), dtype)
        except (ImportError, RuntimeError, TypeError, ValueError):
            return False
    return agree(found, expected)


@dataclass
class SharedPrefix:
    """One model's keys and values of those tokens, by attention layer."""

    _computed: dict[nn.Module, Tensor] = field(default_factory=dict)
    _leaves: dict[nn.Module, Tensor] = field(default_factory=dict)
    """Cut off from their graph and in fp32, to collect every micro-batch's gradient."""

    def joined(self, layer: nn.Module, key_KND: Tensor, value_KND: Tensor) -> tuple[Tensor, ...]:
        """Keeps the keys and values of the prefix's own pass, and puts them before each later one's."""
        if layer not in self._computed:
            self._computed[layer] = both = torch.stack([key_KND, value_KND])
            self._leaves[layer] = both.detach().float().requires_grad_(both.requires_grad)
            return key_KND, value_KND
        kept = self._leaves[layer].to(key_KND.dtype)
        return tuple(torch.cat(parts, 1) for parts in zip(kept, (key_KND, value_KND)))

    def leaves(self) -> list[Tensor]:
        return [leaf for leaf in self._leaves.values() if leaf.requires_grad]

    def backward(self) -> None:
        """Sends what the micro-batches have collected back through the prefix's own pass."""
        reached = {self._computed[layer]: leaf.grad for layer, leaf in self._leaves.items() if leaf.grad is not None}
        torch.autograd.backward(list(reached), [gradient.to(both.dtype) for both, gradient in reached.items()])


@dataclass(frozen=True)
class PrefixLayout:
    prefix: SharedPrefix
    layout: Layout

    def attend(self, layer: nn.Module, query_HND: Tensor, key_KND: Tensor, value_KND: Tensor, scale: float) -> Tensor:
        key_KND, value_KND = self.prefix.joined(layer, key_KND, value_KND)
        return self.layout.attend(layer, query_HND, key_KND, value_KND, scale)
