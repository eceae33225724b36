"""The model being trained, and its frozen reference. With several ranks, all must call each method together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel

from abbel_cli.core.records import Tokens
from abbel_cli.learner.head import Projection
from abbel_cli.learner.packing import PrefixTree, TrainingSample, chain, pack
from abbel_cli.learner.sharding import shard, unshard
from abbel_cli.learner.tree_attention import BLOCKWISE, SharedPrefix, carries_state, choose_layout
from abbel_cli.models.adapters import add_lora, save_model
from abbel_cli.models.attention import Layout
from abbel_cli.models.compiling import compile_failure
from abbel_cli.models.layers import (
    RunLayer,
    hidden_states,
    layer_kinds,
    mixers,
    run_compiled,
    run_stock,
    text_decoder,
    use_layouts,
)
from abbel_cli.models.machine import GIB, Machine
from abbel_cli.models.probe import PLAIN_UPDATE, probe
from abbel_cli.models.rope import hold_rope
from abbel_cli.models.sharing import share_weights
from abbel_cli.models.source import ModelSource

_TRIAL_TOKENS = 1024

HeadInput = tuple[Tensor, Projection | None]
"""Hidden states and the output matrix, or else the logits and None."""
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
        lora_alpha: float | None = None,
        context: int = 0,
        served: Sequence[Tensor] = (),
    ) -> None:
        """Loads the model. `context` is the longest call, and `served` holds frozen weights that it need not copy."""
        self.source, self.machine, self.probe = source, machine, probe(source)
        self.notes: list[str] = []
        """Each slower path that it has had to take on this device."""
        self.model, self._recompute = self._load(context, served), False
        self.packs = not self.probe.failure and self._carries_state()
        self.peft: Any = None
        if lora_rank:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                self.peft = add_lora(self.model, lora_rank, lora_alpha or lora_rank)
        self._adapted = [layer for layer in self.model.modules() if isinstance(layer, BaseTunerLayer)]
        self.attention = "stock"
        if self.packs:
            self.attention, self._layout = choose_layout(
                machine.device, machine.dtype, frozenset(self.probe.attention.values())
            )
            if machine.has_gpu and self.attention == BLOCKWISE:
                self.notes.append(
                    "No variable-length kernel is right for this model and precision, so the update attends block by "
                    "block: a kernel call for every 128 tokens, in place of one for each layer."
                )
        self._use_trees(self.model)
        self.compile_failure = compile_failure(self._layer_results) if compile and self.packs else None
        self.compiled = compile and self.packs and not self.compile_failure
        if self.compile_failure:
            self.notes.append(
                f"Going on without compiled layers ({self.compile_failure}); an update takes about a third longer."
            )
        for layer in self.model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(self._run_layer, layer.forward)
        self.reference = self._spread(self.model)
        if reference and not lora_rank:
            self.reference = self._spread(self._use_trees(self._load(context).requires_grad_(False)))

    def _load(self, context: int, served: Sequence[Tensor] = ()) -> PreTrainedModel:
        machine = self.machine
        on_host = machine.ranks.size > 1 or served
        model = self.source.load(machine.dtype, torch.device("cpu") if on_host else machine.device)
        if served and (copied := share_weights(model, served, machine.device)) > GIB / 4:
            self.notes.append(
                f"The engine lays some weights out in its own way, so {copied / GIB:.1f} GiB are held twice."
            )
        model.requires_grad_(False)  # A vision tower stays so.
        for part in (text_decoder(model), model.get_output_embeddings()):
            part.requires_grad_(True)
        hold_rope(model, context)
        return model

    def _carries_state(self) -> bool:
        machine, width = self.machine, self.source.config.get_text_config().hidden_size
        copies = (deepcopy(mixer).to(machine.device) for mixer in mixers(self.model)[:1])
        works = all(carries_state(mixer, width, machine.device, machine.dtype) for mixer in copies)
        if not (works := all(machine.ranks.all_gather(works))):
            self.notes.append(f"The recurrent layers' kernels cannot share a prefix here, so {PLAIN_UPDATE}.")
        return works

    def _use_trees(self, model: PreTrainedModel) -> PreTrainedModel:
        if self.packs:
            use_layouts(model)
            model.forward = partial(_packed_forward, model)
        return model

    def _layer_results(self, compile: bool) -> list[Tensor]:
        """Returns the output and gradients of a copy of each kind of layer, on made-up states."""
        device, kinds, results = self.machine.device, layer_kinds(self.model), list[Tensor]()

        def trial(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], layout: Layout) -> Tensor:
            if layer in kinds:
                noise = torch.randn(2, *args[0].shape, generator=torch.Generator().manual_seed(0))
                hidden, weights = noise.to(device, args[0].dtype)
                copy, (rest, kwargs) = (
                    deepcopy(layer).to(device),
                    tree_map_only(Tensor, lambda x: x.to(device), (args[1:], kwargs)),
                )
                leaves = [hidden.clone().requires_grad_(), *(w for w in copy.parameters() if w.requires_grad)]
                output = (run_compiled if compile else run_stock)(copy, (leaves[0], *rest), kwargs, layout)
                inward, *own = torch.autograd.grad((output * weights).sum(), leaves)
                results.extend([output, inward, torch.cat([gradient.flatten() for gradient in own])])
            return args[0]

        tree = chain([0] * min(_TRIAL_TOKENS, self.source.context), device)
        ids, positions = tree.ids.to(self.model.device), tree.positions.to(self.model.device)
        hidden_states(self.model, ids, positions, self._layout(tree, None), trial)
        return results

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
            if self.machine.ranks.size > 1:  # Only a backward pass would free its embedding and head.
                self.reference.reshard()

    @torch.no_grad()
    def logprobs(self, tokens: Tokens) -> list[float]:
        """Returns the log-probabilities of one reply. It compiles nothing, and leaves sharded weights sharded."""
        tree = next(pack([TrainingSample(tokens, 0.0)], 0, self.machine.device))
        hidden, weight = self._pass(self.model, tree, None, compile=False)
        logprobs = (hidden if weight is None else weight(hidden)).log_softmax(-1, dtype=torch.float32)
        if self.machine.ranks.size > 1:
            self.model.reshard()
        return logprobs[tree.targets.read, tree.targets.token].tolist()

    def _pass(
        self, model: PreTrainedModel, tree: PrefixTree, prefix: SharedPrefix | None, compile: bool = True
    ) -> HeadInput:
        if self.packs:
            hidden = model(tree, self._layout(tree, prefix), run_compiled if compile and self.compiled else run_stock)
            if (head := model.get_output_embeddings()).bias is not None:
                return self.probe.logits(model, hidden), None
            return self.probe.scaled(hidden), Projection(head.weight, self.probe.logit_cap)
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


def _packed_forward(model: PreTrainedModel, tree: PrefixTree, layout: Layout, run_layer: RunLayer) -> Tensor:
    new = slice(tree.prefix, None)
    return hidden_states(model, tree.ids[new], tree.positions[new], layout, run_layer).index_select(
        0, tree.reads - tree.prefix
    )
