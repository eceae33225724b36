"""One flat row of tokens through an unmodified transformers model, with a layout deciding which tokens see which.

That is exact only where attention and recurrent layers are all that mixes tokens, which `probe.py` finds out.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, GradientCheckpointingLayer, PreTrainedModel

from abbel_cli.models.attention import Attention, Layout
from abbel_cli.models.compiling import compiled
from abbel_cli.models.recurrent import is_mixer

RunLayer = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Layout], Any]
"""Runs a decoder layer on the arguments that the stock model gives it."""
_IMPLEMENTATION = "abbel"


def text_decoder(model: PreTrainedModel) -> PreTrainedModel:
    """Returns the layers from the embedding to the last norm, without any vision tower around them."""
    return model.get_decoder()


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [layer for layer in text_decoder(model).modules() if isinstance(layer, GradientCheckpointingLayer)]


def mixers(model: PreTrainedModel) -> list[nn.Module]:
    return [part for layer in decoder_layers(model) for part in layer.children() if is_mixer(part)]


def use_layouts(model: PreTrainedModel) -> None:
    """Hands the model's attention and recurrent layers over to the layout that `hidden_states` is given."""
    text_decoder(model).config._attn_implementation = _IMPLEMENTATION
    for layer in decoder_layers(model):
        layer.forward = partial(_layer, layer)
    for mixer in mixers(model):
        mixer.__class__ = _under_layouts(type(mixer))  # type: ignore[arg-type]


def run_stock(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], layout: Layout) -> Any:
    return type(layer).forward(layer, *args, **kwargs, layout=layout)


def run_compiled(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], layout: Layout) -> Any:
    """Runs a layer as two graphs, on either side of the layout. They treat each token alone, so they serve any layout.

    Each graph traces the whole stock layer, and the compiler drops the half that its result does not need.
    """
    method, inputs = compiled(_before_mixing)(layer, args, kwargs)
    return compiled(_after_mixing)(layer, args, kwargs, getattr(layout, method)(*inputs).contiguous())


def hidden_states(
    model: PreTrainedModel, ids_N: Tensor, positions_N: Tensor, layout: Layout, run_layer: RunLayer = run_stock
) -> Tensor:
    """Returns what the output head reads, [N, C]."""
    inputs = {"input_ids": ids_N[None], "position_ids": positions_N[None], "use_cache": False}
    return text_decoder(model)(**inputs, layout=layout, run_layer=run_layer).last_hidden_state[0]


def layer_kinds(model: PreTrainedModel) -> list[nn.Module]:
    """Returns the first layer of each kind. Layers of one kind share their compiled graphs."""
    layers, kinds = decoder_layers(model), dict[Any, nn.Module]()
    for layer, kind in zip(layers, getattr(text_decoder(model).config, "layer_types", None) or [None] * len(layers)):
        kinds.setdefault((kind, *(name for name, _ in layer.named_parameters())), layer)
    return list(kinds.values())


def _layer(layer: nn.Module, *args: Any, layout: Layout, run_layer: RunLayer, **kwargs: Any) -> Any:
    return run_layer(layer, args, kwargs, layout)


@cache
def _under_layouts(stock: Any) -> Any:
    """Returns a subclass. With a `forward` of its own, each layer would be compiled apart."""

    def forward(
        mixer: nn.Module, hidden_states: Tensor, *args: Any, layout: Layout | None = None, **kwargs: Any
    ) -> Any:
        if layout is None:
            return stock.forward(mixer, hidden_states, *args, **kwargs)
        return layout.recur(mixer, hidden_states.squeeze(0))[None]

    return type(stock.__name__, (stock,), {"forward": forward})


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = [name for name, other in others.items() if isinstance(other, Tensor) and name != "position_ids"]
    if unknown or attention_mask is not None:
        raise NotImplementedError(f"its attention takes {unknown[0] if unknown else 'a mask of its own'}")
    layer = Attention(module, scaling or query.shape[-1] ** -0.5, sliding_window, softcap, s_aux)
    return layout.attend(layer, query.squeeze(0), key.squeeze(0), value.squeeze(0))[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)


class _Cut:
    """A layout that only notes what it is asked, and answers with `mixed`, or else with zeros."""

    def __init__(self, mixed: Tensor | None = None) -> None:
        self.mixed = mixed
        self.calls: list[tuple[str, tuple[Any, ...]]] = []

    def attend(self, layer: Attention, query_HND: Tensor, key_KND: Tensor, value_KND: Tensor) -> Tensor:
        self.calls.append(("attend", (layer, query_HND, key_KND, value_KND)))
        shape = query_HND.shape[1], query_HND.shape[0], value_KND.shape[2]
        return query_HND.new_zeros(shape) if self.mixed is None else self.mixed

    def recur(self, mixer: nn.Module, hidden_NC: Tensor) -> Tensor:
        self.calls.append(("recur", (mixer, hidden_NC)))
        return torch.zeros_like(hidden_NC) if self.mixed is None else self.mixed


def _before_mixing(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, tuple[Any, ...]]:
    run_stock(layer, args, kwargs, cut := _Cut())
    (call,) = cut.calls
    return call


def _after_mixing(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], mixed: Tensor) -> Any:
    return run_stock(layer, args, kwargs, _Cut(mixed))
