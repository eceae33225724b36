"""The model being trained, and its frozen reference. With several ranks, all must call each method together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel

from abbel_cli.core.records import Tokens
from abbel_cli.learner.packing import PrefixTree, TrainingSample, chain, pack
from abbel_cli.learner.sharding import shard, unshard
from abbel_cli.learner.tree_attention import PrefixLayout, SharedPrefix, choose_layout
from abbel_cli.models.adapters import save_model
from abbel_cli.models.attention import Layout
from abbel_cli.models.compiling import compile_failure
from abbel_cli.models.layers import embed, hidden_states, is_packable, use_layouts
from abbel_cli.models.machine import Machine
from abbel_cli.models.source import ModelSource

_TRIAL_TOKENS = 1024

HeadInput = tuple[Tensor, Tensor | None]
"""Hidden states and the output matrix, or, on the plain path, the logits and None."""
Forward = Callable[[PrefixTree, SharedPrefix | None], HeadInput]


class Policy:
    def __init__(
        self,
        source: ModelSource,
        machine: Machine,
        lora_rank: int,
        reference: bool,
        seed: int = 0,
        compile: bool = False,
    ) -> None:
        self.source, self.machine, self.packs = source, machine, is_packable(source.config)
        self.model = self._load()
        self.peft: Any = None
        if lora_rank:
            config = LoraConfig(task_type="CAUSAL_LM", r=lora_rank, lora_alpha=lora_rank, target_modules="all-linear")
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                self.peft = get_peft_model(self.model, config, autocast_adapter_dtype=False).eval()
        self._adapted = [layer for layer in self.model.modules() if isinstance(layer, BaseTunerLayer)]
        self.attention, self._recompute = "stock", False
        if self.packs:
            width = self.model.model.layers[0].self_attn.head_dim
            self.attention, self._layout = choose_layout(machine.device, machine.dtype, width)
        self.compile_failure = compile_failure(self._layer_results) if compile and self.packs else None
        self.compiled = compile and self.packs and not self.compile_failure
        for layer in self.model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(self._run_layer, layer.forward)
        self._spread(self.model)
        self.reference = self._spread(self._load().requires_grad_(False)) if reference and not lora_rank else self.model

    def _layer_results(self, compile: bool) -> list[Tensor]:
        """Returns the output and gradients of a copy of the first layer, on made-up states."""
        device = self.machine.device
        layer = deepcopy(self.model.model.layers[0]).to(device)
        tree = chain([0] * _TRIAL_TOKENS, device)
        hidden, rotation = embed(self.model, tree.ids.to(self.model.device), tree.positions.to(self.model.device))
        noise = torch.randn(2, *hidden.shape, generator=torch.Generator().manual_seed(0))
        hidden, weights = noise.to(device, hidden.dtype)
        leaves = [hidden.clone().requires_grad_(), *(weight for weight in layer.parameters() if weight.requires_grad)]
        output = layer(leaves[0], [x.to(device) for x in rotation], self._layout(tree), compile)
        inward, *own = torch.autograd.grad((output * weights).sum(), leaves)
        return [output, inward, torch.cat([gradient.flatten() for gradient in own])]

    def _load(self) -> PreTrainedModel:
        model = self.source.load(
            self.machine.dtype, self.machine.device if self.machine.ranks.size == 1 else torch.device("cpu")
        )
        if self.packs:
            use_layouts(model)
            model.forward = partial(_packed_forward, model)
        return model

    def _spread(self, model: PreTrainedModel) -> PreTrainedModel:
        if self.machine.ranks.size > 1:
            shard(model, self.machine.device, self.machine.ranks)
        return model

    def _run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # transformers' own checkpointing needs training mode, which would switch dropout on.
        if self._recompute and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def forward(self, tree: PrefixTree, recompute: bool = False, prefix: SharedPrefix | None = None) -> HeadInput:
        self._recompute = recompute
        return self._pass(self.model, tree, prefix)

    @contextmanager
    def as_reference(self) -> Iterator[Forward]:
        """Yields the reference's forward pass. With LoRA that is this model, with its adapter off for the block."""
        # peft's own switch also freezes the adapter, which FSDP would take to be for good.
        for layer in self._adapted:
            layer._disable_adapters = True
        try:
            yield torch.no_grad()(partial(self._pass, self.reference))
        finally:
            for layer in self._adapted:
                layer._disable_adapters = False

    @torch.no_grad()
    def logprobs(self, tokens: Tokens) -> list[float]:
        """Returns the log-probabilities of one reply. It compiles nothing, and leaves sharded weights sharded."""
        tree = next(pack([TrainingSample(tokens, 0.0)], 0, self.machine.device))
        hidden, weight = self._pass(self.model, tree, None, compile=False)
        logprobs = (hidden if weight is None else hidden @ weight.T).log_softmax(-1, dtype=torch.float32)
        if self.machine.ranks.size > 1:
            self.model.reshard()
        return logprobs[tree.targets.read, tree.targets.token].tolist()

    def _pass(
        self, model: PreTrainedModel, tree: PrefixTree, prefix: SharedPrefix | None, compile: bool = True
    ) -> HeadInput:
        if self.packs:
            layout = PrefixLayout(prefix, self._layout(tree)) if prefix else self._layout(tree)
            return model(tree, layout, compile and self.compiled), model.lm_head.weight
        # One whole row through the stock model, whose head may cap or scale its logits.
        kept = len(tree) - int(tree.reads[0])
        logits = model(input_ids=tree.ids[None], use_cache=False, logits_to_keep=kept).logits
        return logits[0, tree.reads - len(tree)], None

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, unshard(weight)) for name, weight in self.model.named_parameters())

    def save(self, folder: Path, write: bool = True) -> None:
        """Writes the adapter, or without one the whole model, as stock peft and transformers load them."""
        named = self.peft.named_parameters() if self.peft else self.model.state_dict(keep_vars=True).items()
        gathered: dict[int, Tensor] = {}
        state = {}
        for name, weight in named:
            if not self.peft or weight.requires_grad:
                full = unshard(weight)
                if write:  # Tied weights must stay one tensor.
                    state[name] = gathered.setdefault(id(weight), full.cpu())
        if write and self.peft:
            config = self.peft.peft_config["default"]
            config.base_model_name_or_path, config.revision = self.source.name, self.source.revision
            self.peft.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)
        elif write:
            save_model(self.model, folder, state)


def _packed_forward(model: PreTrainedModel, tree: PrefixTree, layout: Layout, compile: bool) -> Tensor:
    new = slice(tree.prefix, None)
    return hidden_states(model, tree.ids[new], tree.positions[new], layout, compile).index_select(
        0, tree.reads - tree.prefix
    )
