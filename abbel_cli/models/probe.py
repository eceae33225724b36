"""Finds out whether an architecture can take the fast path, by sending a prefix tree through a stand-in for it.

The stand-in has the model's own class, layers and heads, with random fp32 weights, narrow MLPs and windows of a few
tokens. So the answer needs no download and no GPU, and is the same on every rank.
"""

import json
import re
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from abbel_cli.models.adapters import lora_layers
from abbel_cli.models.attention import Attention, as_bias, masked_attention, soft_cap
from abbel_cli.models.layers import hidden_states, use_layouts
from abbel_cli.models.recurrent import over_tree
from abbel_cli.models.source import ModelSource, model_class
from abbel_cli.util.errors import first_line

PLAIN_UPDATE = "the update takes one call at a time and shares no prefix (about twice the time, or more)"
_REACH = re.compile(r"(.*_)?window(_size)?|attention_chunk_size|index_topk|floor_scale")
"""Settings that count tokens. The probe must cross each, so they shrink."""
_WINDOW, _WIDTH, _VOCABULARY = 5, 32, 128
_TRUNK, _BRANCH = 9, 4
_TOLERANCE = 2e-4


@dataclass(frozen=True)
class AttentionShape:
    key_heads: int
    key_width: int
    value_width: int
    is_windowed: bool
    is_fusable: bool


@dataclass(frozen=True)
class Probe:
    failure: str | None = None
    """Why the architecture takes the plain path, one sequence at a time; None if it takes the fast one."""
    attention: dict[str, AttentionShape] = field(default_factory=dict)
    """By the module's name."""
    state_bytes: int = 0
    """What the recurrent layers hold for one sequence."""
    mixes_adapters: bool = False
    """Whether every linear layer reads the row of tokens as it is, so that each token may have its own adapter."""
    logit_scale: float = 1.0
    logit_cap: float | None = None

    def logits(self, model: PreTrainedModel, hidden_NC: Tensor) -> Tensor:
        return soft_cap(model.get_output_embeddings()(self.scaled(hidden_NC)), self.logit_cap)

    def scaled(self, hidden_NC: Tensor) -> Tensor:
        """Scales the head's input, which is far smaller than its output."""
        return hidden_NC if self.logit_scale == 1 else hidden_NC * self.logit_scale


_known: dict[str, Probe] = {}


def probe(source: ModelSource) -> Probe:
    if (key := json.dumps(source.architecture, sort_keys=True, default=str)) not in _known:
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.default_generator.manual_seed(0)
                _known[key] = _compare(_stand_in(source.config))
        except Exception as error:  # A model may fail in any way on a layout that it does not expect.
            _known[key] = Probe(f"it cannot take a prefix tree: {first_line(error)}")
        finally:
            transformers.logging.set_verbosity(verbosity)
    return _known[key]


def _stand_in(original: PreTrainedConfig) -> PreTrainedModel:
    text = (config := deepcopy(original)).get_text_config()
    vocabulary = text.vocab_size
    for name, value in list(vars(text).items()):
        if type(value) is int and value > 0:
            if _REACH.fullmatch(name):
                setattr(text, name, _WINDOW)
            elif name.endswith(("intermediate_size", "intermediate_size_mlp", "ffn_dim")):
                setattr(text, name, _WIDTH)
            elif "vocab_size" in name:
                setattr(text, name, _VOCABULARY - (value < vocabulary))
            elif name == "pad_token_id":
                setattr(text, name, 0)
    with init_empty_weights():
        model = model_class(config).from_config(config, dtype=torch.float32, attn_implementation="eager")
    # The matrices overlap in memory, so a model of any size costs as much as its largest.
    weights = dict(model.named_parameters(remove_duplicate=False))
    pool = torch.empty(max(map(Tensor.numel, weights.values())) + 64 * len(weights)).uniform_(-1, 1)
    pool *= text.hidden_size**-0.5
    for number, (name, weight) in enumerate(weights.items()):
        if weight.dim() == 2 or (weight.dim() > 2 and "conv" not in name):
            values = pool[64 * number :][: weight.numel()].view(weight.shape)
        else:
            values = (
                torch.empty(weight.shape).uniform_(0.2, 0.8) if "bias" not in name else torch.randn(weight.shape) / 20
            )
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, nn.Parameter(values, requires_grad=False))
    return model.eval()


def _compare(model: PreTrainedModel) -> Probe:
    """Compares the second of two branches with the same tokens as one sequence."""
    ids = torch.randperm(_VOCABULARY - 20)[: _TRUNK + 2 * _BRANCH] + 10
    plain = torch.cat([ids[:_TRUNK], ids[-_BRANCH:]])[None]
    expected = model(input_ids=plain, use_cache=False).logits[0, _TRUNK:]
    with model.get_output_embeddings().register_forward_hook(lambda _, __, logits: torch.full_like(logits, 1e12)):
        largest = model(input_ids=plain[:, :1], use_cache=False).logits.max().item()
    cap = largest if largest < 1e6 else None

    use_layouts(model)
    layout = _DenseLayout({module: name for name, module in model.named_modules()})
    rows = set[int]()
    for linear in lora_layers(model).values():
        linear.register_forward_pre_hook(lambda _, inputs: rows.add(inputs[0].shape[-2]))
    hidden = hidden_states(model, ids, layout.positions, layout)[-_BRANCH:]
    raw = model.get_output_embeddings()(hidden).double()
    uncapped = (expected.double() / cap).atanh() * cap if cap else expected.double()
    scale = ((uncapped * raw).sum() / raw.square().sum()).item()
    scale = 1.0 if abs(scale - 1) < _TOLERANCE else float(f"{scale:.6g}")
    found = Probe(None, layout.shapes, layout.state_bytes, rows == {len(ids)}, scale, cap)
    error = ((found.logits(model, hidden) - expected).norm() / expected.norm()).item()
    if not layout.shapes:
        return Probe("it has no attention that transformers lets abbel replace")
    return found if error < _TOLERANCE else Probe(f"a prefix tree changes its logits by {error:.2g} of their size")


class _DenseLayout:
    """A trunk with two branches, under one mask. It notes the shape of each layer."""

    def __init__(self, names: dict[nn.Module, str]) -> None:
        self.names, self.shapes, self.state_bytes = names, dict[str, AttentionShape](), 0
        index = torch.arange(_TRUNK + 2 * _BRANCH)
        second = index >= _TRUNK + _BRANCH
        self.positions = index - _BRANCH * second
        self.ancestors = (index <= index[:, None]) & ((index < _TRUNK) | (second == second[:, None]))

    def attend(self, layer: Attention, query_HND: Tensor, key_KND: Tensor, value_KND: Tensor) -> Tensor:
        heads, _, width = key_KND.shape
        shape = AttentionShape(heads, width, value_KND.shape[2], bool(layer.window), layer.is_fusable)
        self.shapes[self._name(layer.module)] = shape
        near = self.positions[:, None] - self.positions < (layer.window or len(self.positions))
        bias = as_bias(self.ancestors & near, query_HND.dtype)
        return masked_attention(layer, query_HND[None], key_KND[None], value_KND[None], bias[None])[0].transpose(0, 1)

    def recur(self, mixer: nn.Module, hidden_NC: Tensor) -> Tensor:
        self._name(mixer)
        output, state = over_tree(mixer, hidden_NC, [(_TRUNK, -1), (_BRANCH, 0), (_BRANCH, 0)], {})
        self.state_bytes += sum(part.nbytes for part in state.values())
        return output

    def _name(self, module: Any) -> str:
        if module not in self.names:
            raise NotImplementedError("it runs one layer twice")
        return self.names.pop(module)
