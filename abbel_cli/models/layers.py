"""One flat row of tokens through a stock model's own modules, with abbel deciding which tokens attend to which.

That is exact only where attention is the one thing that mixes tokens, and is plain, causal and global. Other
architectures take the plain paths.
"""

import sys
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from abbel_cli.models.attention import Layout
from abbel_cli.models.compiling import compiled

PACKABLE = frozenset({"llama", "qwen2", "qwen3", "mistral", "glm", "glm4"})
_STATIC_ROPE = frozenset({"default", "linear", "llama3", "yarn"})
QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
"""Linear layers that read one input. An engine gives their block a function `joined`, which returns all outputs."""

Rotation = tuple[Tensor, Tensor]


def is_packable(config: PreTrainedConfig) -> bool:
    if config.model_type not in PACKABLE or config.rope_parameters["rope_type"] not in _STATIC_ROPE:
        return False
    if kinds := getattr(config, "layer_types", None):
        return set(kinds) == {"full_attention"}
    return getattr(config, "sliding_window", None) is None


def before_attention(layer: Any, hidden_NC: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [N, heads, D]."""
    attention, normed = layer.self_attn, layer.input_layernorm(hidden_NC)
    projected = (
        attention.joined(normed) if hasattr(attention, "joined") else [getattr(attention, n)(normed) for n in QKV]
    )
    query, key, value = (x.unflatten(1, (-1, attention.head_dim)) for x in projected)
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    return *attention.rotate(query, key, cos, sin), value


def after_attention(layer: Any, hidden_NC: Tensor, attended_NHD: Tensor) -> Tensor:
    sandwiched = hasattr(layer, "post_mlp_layernorm")
    change = layer.self_attn.o_proj(attended_NHD.flatten(1))
    hidden_NC = hidden_NC + (layer.post_self_attn_layernorm(change) if sandwiched else change)
    change = _mlp(layer.mlp, layer.post_attention_layernorm(hidden_NC))
    return hidden_NC + (layer.post_mlp_layernorm(change) if sandwiched else change)


def _mlp(mlp: Any, normed_NC: Tensor) -> Tensor:
    if not hasattr(mlp, "joined"):
        return mlp(normed_NC)
    gate, up = mlp.joined(normed_NC)
    return mlp.down_proj(mlp.act_fn(gate) * up)


def _forward(layer: Any, hidden_NC: Tensor, rotation: Rotation, layout: Layout, compile: bool) -> Tensor:
    """Runs a layer. The work on either side of attention treats each token alone, so one graph serves any layout."""
    halves: list[Any] = [before_attention, after_attention]
    before, after = map(compiled, halves) if compile else halves
    query, key, value = (x.transpose(0, 1) for x in before(layer, hidden_NC, *rotation))
    attended = layout.attend(layer.self_attn, query, key, value, layer.self_attn.scaling)
    return after(layer, hidden_NC, attended.contiguous())


def use_layouts(model: PreTrainedModel) -> None:
    rotate = sys.modules[type(model).__module__].apply_rotary_pos_emb
    for layer in model.model.layers:
        layer.self_attn.rotate = getattr(rotate, "forward", rotate)
        layer.forward = partial(_forward, layer)


def embed(model: PreTrainedModel, ids_N: Tensor, positions_N: Tensor) -> tuple[Tensor, Rotation]:
    hidden_NC = model.model.embed_tokens(ids_N)
    cos, sin = model.model.rotary_emb(hidden_NC, positions_N[None])
    return hidden_NC, (cos[0], sin[0])


def hidden_states(
    model: PreTrainedModel, ids_N: Tensor, positions_N: Tensor, layout: Layout, compile: bool = False
) -> Tensor:
    """Returns the last layer's states, [N, C]."""
    hidden_NC, rotation = embed(model, ids_N, positions_N)
    for layer in model.model.layers:
        hidden_NC = layer(hidden_NC, rotation, layout, compile)
    return model.model.norm(hidden_NC)
