"""Linear layers for serving: frozen, laid out for the CPU's kernels, and with a LoRA adapter chosen per token."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from abbel_cli.cpu.linear import packed_weight

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@dataclass(eq=False)
class Adapter:
    """Kept apart from the base weights: merging it in bf16 would round small updates away."""

    matrices: dict[str, tuple[Tensor, Tensor]]


class Product:
    """Linear layers that read the same input. On a CPU they are one matrix product, since each has a fixed cost."""

    def __init__(self, layers: dict[str, nn.Linear]) -> None:
        self.names, self.layers = list(layers), list(layers.values())
        self.adapters: list[tuple[int, Tensor, Tensor, Tensor | None]] = []
        """For each, which layer it adapts, its two matrices, and its tokens."""
        self._waiting: tuple[Tensor, list[Tensor]] | None = None
        self.refresh()

    def refresh(self) -> None:
        """Lays the weights out again. Call it after they change."""
        first, self.packed = self.layers[0], packed_weight([layer.weight for layer in self.layers])
        if self.packed is not None:
            self.bias = None if first.bias is None else torch.cat([layer.bias for layer in self.layers])
            self.widths = [layer.out_features for layer in self.layers]

    def each(self, input: Tensor) -> list[Tensor]:
        if self.packed is None:
            outputs = [F.linear(input, layer.weight, layer.bias) for layer in self.layers]
        else:
            joined = torch.ops.abbel.packed_linear.default(input, self.packed, self.bias)
            outputs = list(joined.split_with_sizes(self.widths, -1)) if len(self.widths) > 1 else [joined]
        for layer, down, up, tokens in self.adapters:
            if tokens is None:
                outputs[layer] = outputs[layer] + F.linear(F.linear(input, down), up)
            else:
                outputs[layer].index_add_(-2, tokens, F.linear(F.linear(input.index_select(-2, tokens), down), up))
        return outputs

    def output(self, layer: int, input: Tensor) -> Tensor:
        """Returns one layer's output. The others' wait until the model asks for them with the same input."""
        outputs = self._waiting[1] if self._waiting and self._waiting[0] is input else self.each(input)
        if len(outputs) > 1:
            self._waiting = (input, outputs) if layer + 1 < len(outputs) else None
        return outputs[layer]


class _Served(nn.Linear):
    """A class, since the compiler would make new graphs for every layer that had a `forward` of its own."""

    product: Product
    number: int

    def forward(self, input: Tensor) -> Tensor:
        return self.product.output(self.number, input)


class Linears:
    """Takes over the work of a model's linear layers, and leaves their weights where they are."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.by_name = {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear}
        self._products: list[Product] = []
        self._routed: list[tuple[Adapter, Tensor | None]] = []
        alone = dict(self.by_name)
        for path, _ in model.named_modules():
            for group in _SAME_INPUT:
                names = [f"{path}.{name}" for name in group]
                kinds = [(alone[name].in_features, alone[name].bias is None) for name in names if name in alone]
                if kinds and kinds == kinds[:1] * len(names):
                    self._take_over({name: alone.pop(name) for name in names})
        for name, layer in alone.items():
            self._take_over({name: layer})

    def _take_over(self, layers: dict[str, nn.Linear]) -> None:
        self._products.append(product := Product(layers))
        for number, layer in enumerate(layers.values()):
            layer.__class__ = _Served
            vars(layer).update(product=product, number=number)

    def refresh(self) -> None:
        for product in self._products:
            product.refresh()

    def route(self, active: list[tuple[Adapter, Tensor | None]]) -> None:
        """Sets the adapters of the next pass, each with its tokens; None stands for all of them."""
        if all(tokens is None for _, tokens in active + self._routed) and active == self._routed:
            return
        self._routed = active
        for product in self._products:
            product.adapters = [
                (layer, *one.matrices[name], tokens)
                for one, tokens in active
                for layer, name in enumerate(product.names)
                if name in one.matrices
            ]
