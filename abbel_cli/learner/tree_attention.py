"""Attention over a prefix tree: each token sees its ancestors, and no work is spent on the rest."""

import importlib.util
import inspect
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from abbel_cli.core.records import Tokens
from abbel_cli.learner.packing import PrefixTree, TrainingSample, pack
from abbel_cli.models.attention import Attention, as_bias, masked_attention
from abbel_cli.models.compiling import agree
from abbel_cli.models.probe import AttentionShape
from abbel_cli.models.recurrent import Segment, State, over_tree

Kernel = Callable[..., Tensor]
"""Variable-length attention, called as FlashAttention is, whose causal mask is aligned to the end of the keys."""

BLOCKWISE = "blockwise"
_BLOCK = 128
_TRIAL_WINDOW = 8
_KEY_GRAIN = 32  # Keys are padded to a multiple of this, since each new shape makes the CPU's kernels compile again.


class TreeLayout:
    """One pass over a tree. Subclasses attend; recurrent layers take it a segment at a time."""

    def __init__(self, tree: PrefixTree, prefix: "SharedPrefix | None") -> None:
        self.tree, self.prefix = tree, prefix

    def attend(self, layer: Attention, query_HND: Tensor, key_KND: Tensor, value_KND: Tensor) -> Tensor:
        if self.prefix and self.tree.prefix:
            kept = self.prefix.read(layer.module)
            key_KND, value_KND = (
                torch.cat([kept[name].to(x.dtype), x], 1) for name, x in zip("kv", (key_KND, value_KND))
            )
        elif self.prefix:
            self.prefix.keep(layer.module, {"k": key_KND, "v": value_KND})
        return self._attend(layer, query_HND, key_KND, value_KND)

    def _attend(self, layer: Attention, query_HND: Tensor, key_KND: Tensor, value_KND: Tensor) -> Tensor:
        raise NotImplementedError

    def recur(self, mixer: nn.Module, hidden_NC: Tensor) -> Tensor:
        root = self.prefix.read(mixer) if self.prefix and self.tree.prefix else {}
        output, state = over_tree(mixer, hidden_NC, self._segments, root)
        if self.prefix and not self.tree.prefix:
            self.prefix.keep(mixer, state)
        return output

    @cached_property
    def _segments(self) -> list[Segment]:
        """The tokens to compute, cut at every fork."""
        tree = self.tree
        parents = {int(path[-own]): int(path[-own - 1]) if own < len(path) else -1 for own, path in tree.branches}
        cuts = sorted({tree.prefix, len(tree.ids), *parents, *(parent + 1 for parent in parents.values())})
        spans = list(pairwise(cut for cut in cuts if cut >= tree.prefix))
        ending_at = {tree.prefix - 1: -1} | {stop - 1: number for number, (_, stop) in enumerate(spans)}
        return [(stop - start, ending_at[parents.get(start, start - 1)]) for start, stop in spans]


MakeLayout = Callable[[PrefixTree, "SharedPrefix | None"], TreeLayout]


class BlockLayout(TreeLayout):
    """Cuts the tree into blocks of queries, and gives each its own tokens and their ancestors. Runs anywhere."""

    def __init__(self, tree: PrefixTree, prefix: "SharedPrefix | None") -> None:
        super().__init__(tree, prefix)
        # Each block copies its ancestors' keys, so long rows get large blocks.
        self.block = max(_BLOCK, int(tree.positions.max()) // 8)
        self._known: dict[tuple[int | None, int], tuple[list[Tensor], Tensor]] = {}

    def _blocks(self, window: int | None, heads: int, dtype: torch.dtype) -> tuple[list[Tensor], Tensor]:
        """Returns each block's mask, and the rows of their keys: head by head, so that they need no further copy."""
        tree, biases, rows = self.tree, [], []
        index = torch.arange(len(tree.ids), device=tree.ids.device)
        firsts = torch.arange(heads, device=index.device)[:, None] * len(index)
        for start in range(tree.prefix, len(index), self.block):
            queries = index[start : start + self.block, None]
            seen = index[: start + self.block][tree.end[: start + self.block] > start]
            visible = (seen <= queries) & (queries < tree.end[seen])
            if window:
                visible &= tree.positions[queries] - tree.positions[seen] < window
                seen, visible = seen[visible.any(0)], visible[:, visible.any(0)]
            padding = (0, -len(seen) % _KEY_GRAIN)
            biases.append(nn.functional.pad(as_bias(visible, dtype), padding, value=-torch.inf)[None])
            rows.append((firsts + nn.functional.pad(seen, padding)).flatten())
        return biases, torch.cat(rows)

    def _attend(self, layer: Attention, query_HND: Tensor, key_KND: Tensor, value_KND: Tensor) -> Tensor:
        if (kind := (layer.window, heads := len(key_KND))) not in self._known:
            self._known[kind] = self._blocks(*kind, query_HND.dtype)
        biases, rows = self._known[kind]
        sizes = [heads * bias.shape[2] for bias in biases]
        keys, values = (
            [part.view(1, heads, -1, x.shape[2]) for part in _Gather.apply(x.flatten(0, 1), rows).split(sizes)]
            for x in (key_KND, value_KND)
        )
        outputs = [
            masked_attention(layer, query[None], key, value, bias)
            for query, key, value, bias in zip(query_HND.split(self.block, 1), keys, values, biases)
        ]
        return torch.cat([output.squeeze(0).transpose(0, 1) for output in outputs])


class VarlenLayout(TreeLayout):
    """One call of a GPU kernel: each branch is a sequence whose keys are its whole path from the root."""

    def __init__(self, tree: PrefixTree, prefix: "SharedPrefix | None", kernel: Kernel) -> None:
        super().__init__(tree, prefix)
        device, self.kernel = tree.ids.device, kernel
        lengths = np.array([(0, 0)] + [(length, len(path)) for length, path in tree.branches])
        lengths[1, 0] -= tree.prefix
        self.starts = torch.tensor(lengths.cumsum(0).T.copy(), dtype=torch.int32, device=device).unbind(0)
        self.longest = lengths.max(0).tolist()
        self.keys = torch.as_tensor(np.concatenate([path for _, path in tree.branches]), device=device)

    def _attend(self, layer: Attention, query_HND: Tensor, key_KND: Tensor, value_KND: Tensor) -> Tensor:
        key, value = (_Gather.apply(x.transpose(0, 1), self.keys) for x in (key_KND, value_KND))
        query, left = query_HND.transpose(0, 1).contiguous(), (layer.window or 0) - 1
        return self.kernel(query, key, value, *self.starts, *self.longest, scale=layer.scale, window=(left, 0))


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
def choose_layout(
    device: torch.device, dtype: torch.dtype, shapes: frozenset[AttentionShape]
) -> tuple[str, MakeLayout]:
    """Returns the fastest layout that is seen to be right on this device for every shape, and its name."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        for name, kernel in _gpu_kernels():
            if all(shape.is_fusable and agrees(kernel, device, dtype, shape) for shape in shapes):
                return name, partial(VarlenLayout, kernel=kernel)
    return BLOCKWISE, BlockLayout


def _gpu_kernels() -> Iterator[tuple[str, Kernel]]:
    if importlib.util.find_spec("flash_attn"):
        yield "flash-attn", _flash
    yield "torch varlen", _torch_varlen


def _flash(*arguments: Any, scale: float, window: tuple[int, int]) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(*arguments, softmax_scale=scale, causal=True, window_size=window)


def _torch_varlen(*arguments: Any, scale: float, window: tuple[int, int]) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    grouped: Any = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
    return varlen_attn(*arguments, scale=scale, window_size=window, **grouped)  # type: ignore[misc]


def _trial_tree(device: torch.device) -> PrefixTree:
    sizes = enumerate([(90, 70), (90, 9), (33, 140), (34, 3)], 1)
    rows = [TrainingSample(Tokens([0] * shared + [n] * own, [1], []), 1) for n, (shared, own) in sizes]
    return next(pack(rows, 1024, device))


@torch.enable_grad()
def agrees(kernel: Kernel, device: torch.device, dtype: torch.dtype, shape: AttentionShape) -> bool:
    """Returns whether a kernel's output and gradients match dense attention on a small tree.

    Kernels differ in how they align a causal mask when keys outnumber queries, and the wrong way raises no error.
    """
    tree, generator = _trial_tree(device), torch.Generator(device).manual_seed(0)
    *inputs, weights = (
        torch.randn(heads, len(tree), width, generator=generator, device=device)
        for heads, width in zip((4, 2, 2, 4), [shape.key_width] * 2 + [shape.value_width] * 2)
    )
    layer = Attention(nn.Module(), shape.key_width**-0.5, _TRIAL_WINDOW if shape.is_windowed else None)
    index = torch.arange(len(tree), device=device)
    mask = (index <= index[:, None]) & (index[:, None] < tree.end)
    mask &= tree.positions[:, None] - tree.positions < (layer.window or len(tree))

    def results(attend: Callable[..., Tensor], precision: torch.dtype) -> list[Tensor]:
        leaves = [x.to(dtype).to(precision).requires_grad_() for x in inputs]
        output = attend(*leaves).float()
        return [output, *torch.autograd.grad((output * weights).sum(), leaves)]

    expected = results(
        partial(nn.functional.scaled_dot_product_attention, attn_mask=mask, enable_gqa=True), torch.float32
    )
    try:
        found = results(lambda *x: VarlenLayout(tree, None, kernel).attend(layer, *x).transpose(0, 1), dtype)
    except (ImportError, RuntimeError, TypeError, ValueError):
        return False
    return agree(found, expected)


@torch.enable_grad()
def carries_state(mixer: nn.Module, width: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether a recurrent layer's kernels on this device take a state, and send its gradient back.

    The measure is the last branch of a small tree, as one sequence through the stock layer.
    """
    tree, generator = _trial_tree(device), torch.Generator(device).manual_seed(0)
    hidden, weights = torch.randn(2, len(tree), width, generator=generator, device=device).to(dtype)
    own, path = tree.branches[-1]

    def results(output_of: Callable[[Tensor], Tensor]) -> list[Tensor]:
        output = output_of(leaf := hidden.clone().requires_grad_())[-own:]
        (gradient,) = torch.autograd.grad((output * weights[-own:]).sum(), leaf)
        return [output, gradient[-own:], gradient[:-own]]

    expected = results(lambda leaf: type(mixer).forward(mixer, leaf[path][None])[0])
    try:
        return agree(results(partial(TreeLayout(tree, None).recur, mixer)), expected)
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return False


class SharedPrefix:
    """What the tokens that all calls start with leave in each layer of one model: keys and values, or a state."""

    def __init__(self) -> None:
        self._computed: list[tuple[Tensor, Tensor]] = []
        self._leaves: dict[nn.Module, State] = {}
        """Cut off from their graph and in fp32, to collect every micro-batch's gradient."""

    def keep(self, layer: nn.Module, tensors: State) -> None:
        self._leaves[layer] = {name: x.detach().float().requires_grad_(x.requires_grad) for name, x in tensors.items()}
        self._computed += zip(tensors.values(), self._leaves[layer].values())

    def read(self, layer: nn.Module) -> State:
        return self._leaves[layer]

    def leaves(self) -> list[Tensor]:
        return [leaf for _, leaf in self._computed if leaf.requires_grad]

    def backward(self) -> None:
        """Sends what the micro-batches have collected back through the prefix's own pass."""
        reached = [(tensor, leaf.grad.to(tensor.dtype)) for tensor, leaf in self._computed if leaf.grad is not None]
        torch.autograd.backward([tensor for tensor, _ in reached], [gradient for _, gradient in reached])
