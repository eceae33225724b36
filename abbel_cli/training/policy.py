"""The model being trained, and its frozen reference."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig, GradientCheckpointingLayer, PreTrainedModel

from abbel_cli.models.attention import hidden_states, is_packable, use_layouts
from abbel_cli.models.machine import Machine
from abbel_cli.models.source import ModelSource
from abbel_cli.training.packing import Tree
from abbel_cli.training.tree_attention import choose_layout

HeadInput = tuple[Tensor, Tensor | None]
"""Hidden states and the output matrix, or, on the plain path, the logits and None."""


class Policy:
    def __init__(self, source: ModelSource, machine: Machine, lora_rank: int, reference: bool, seed: int = 0) -> None:
        self.source, self.machine, self.packs = source, machine, is_packable(source.config)
        self.model = self._load()
        self.peft: Any = None
        if lora_rank:
            config = LoraConfig(task_type="CAUSAL_LM", r=lora_rank, lora_alpha=lora_rank, target_modules="all-linear")
            with torch.random.fork_rng():
                torch.manual_seed(seed)
                self.peft = get_peft_model(self.model, config, autocast_adapter_dtype=False).eval()
        self.frozen = self._load().requires_grad_(False) if reference and not lora_rank else None
        self.attention = "stock"
        if self.packs:
            width = self.model.model.layers[0].self_attn.head_dim
            self.attention, self._layout = choose_layout(machine.device, machine.dtype, width)
        self._recompute = False
        for layer in self.model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(self._run_layer, layer.forward)

    def _load(self) -> PreTrainedModel:
        model = self.source.load(self.machine.dtype, self.machine.device)
        if self.packs:
            use_layouts(model)
        return model

    def _run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # transformers' own checkpointing needs training mode, which would switch dropout on.
        if self._recompute and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def forward(self, tree: Tree, recompute: bool = False) -> HeadInput:
        self._recompute = recompute
        return self._pass(self.model, tree)

    @torch.no_grad()
    def reference_forward(self, tree: Tree) -> HeadInput:
        with self.peft.disable_adapter() if self.peft else nullcontext():
            return self._pass(self.model if self.peft else self.frozen, tree)

    def _pass(self, model: PreTrainedModel, tree: Tree) -> HeadInput:
        if not self.packs:
            # One whole row through the stock model, whose head may cap or scale its logits.
            kept = len(tree) - int(tree.reads[0])
            logits = model(input_ids=tree.ids[None], use_cache=False, logits_to_keep=kept).logits
            return logits[0, tree.reads - len(tree)], None
        hidden = hidden_states(model, tree.ids, tree.positions, self._layout(tree))
        return hidden.index_select(0, tree.reads), model.lm_head.weight

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, weight.detach()) for name, weight in self.model.named_parameters())

    def save(self, folder: Path) -> None:
        """The adapter, or without one the whole model, as stock peft and transformers load them."""
        if self.peft:
            config = self.peft.peft_config["default"]
            config.base_model_name_or_path, config.revision = self.source.name, self.source.revision
            self.peft.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)
        else:
            save_model(self.model, folder)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        saved = ModelSource(str(folder), folder)
        if self.peft:
            set_peft_model_state_dict(self.peft, dict(saved.tensors()))
        else:
            self.model.load_state_dict(saved.load(self.machine.dtype, torch.device("cpu")).state_dict())


def save_model(model: PreTrainedModel, folder: Path) -> None:
    """Only the special tokens of the generation config are kept: the model was trained without the rest."""
    old = model.generation_config
    ids = {name: getattr(old, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    model.generation_config = GenerationConfig(**ids)
    model.save_pretrained(folder)
