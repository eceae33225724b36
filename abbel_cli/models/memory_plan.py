"""How the device's memory is shared between the learner, the engine and a micro-batch. These are estimates."""

from dataclasses import dataclass

import torch

from abbel_cli.models.machine import GIB, Machine
from abbel_cli.models.source import ModelSource

_OPTIMIZER_BYTES = 12  # An fp32 weight and Adam's two moments.
_GRADIENT_BYTES = 4
_USABLE = 0.92
# Past these sizes a pass is no faster: a GPU is full, and a CPU's tensors leave its cache.
_BEST_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 16384}
_FEWEST_TOKENS = 2048
HEAD_LOGITS = {"cpu": 2**24, "mps": 2**25, "cuda": 2**28}
"""The logits in one chunk of the output head."""


@dataclass(frozen=True)
class MemoryPlan:
    source: ModelSource
    machine: Machine
    lora_rank: int = 0
    reference: bool = True
    frozen_copies: int = 0
    """Further whole models on the device, such as a belief parser."""
    cache_tokens: int = 32 * 2560
    cache_share: float = 1 / 6
    """The most of the device that the cache may take."""
    ranks: int = 1
    tensor_parallel: int = 1
    compile: bool = False

    def _dimension(self, name: str, default: int = 1) -> int:
        value = getattr(self.source.config.get_text_config(), name, None)
        return value if isinstance(value, int) else default

    @property
    def weights(self) -> int:
        return self.source.parameters * self.machine.dtype.itemsize

    @property
    def trained_parameters(self) -> int:
        if not self.lora_rank:
            return self.source.parameters
        hidden = self._dimension("hidden_size")
        per_layer = 11 * hidden + 3 * self._dimension("intermediate_size", 4 * hidden)
        return self.lora_rank * per_layer * self._dimension("num_hidden_layers")

    @property
    def cache_per_token(self) -> int:
        heads = self._dimension("num_attention_heads")
        width = self._dimension("num_key_value_heads", heads) * self._dimension(
            "head_dim", self._dimension("hidden_size") // heads
        )
        return 2 * self._dimension("num_hidden_layers") * width * self.machine.dtype.itemsize

    @property
    def cache(self) -> int:
        return min(self.cache_tokens * self.cache_per_token, int(self.machine.memory * self.cache_share))

    @property
    def engine(self) -> int:
        return self.weights // self.tensor_parallel + self.cache + (2 * GIB if self.machine.has_gpu else 0)

    @property
    def learner(self) -> int:
        """The learner's bytes between updates, so without gradients."""
        copies = 2 if self.reference and not self.lora_rank else 1
        sharded = copies * self.weights + self.trained_parameters * _OPTIMIZER_BYTES
        return sharded // self.ranks + self.frozen_copies * (self.weights + self.cache)

    @property
    def activations_per_token(self) -> int:
        """What a training pass keeps for its backward pass, without recomputation."""
        hidden = self._dimension("hidden_size")
        per_layer = 12 * hidden + 4 * self._dimension("intermediate_size", 4 * hidden)
        return per_layer * self._dimension("num_hidden_layers") * self.machine.dtype.itemsize

    def _free_in_update(self, engine_awake: bool) -> int:
        head = 16 * HEAD_LOGITS[self.machine.device.type]
        held = self.learner + self.trained_parameters * _GRADIENT_BYTES // self.ranks + head
        return int(self.machine.memory * _USABLE) - held - (self.engine if engine_awake else 0)

    def must_sleep(self) -> bool:
        """Returns whether the engine has to lend its memory for even a small micro-batch to fit."""
        return self.machine.has_gpu and self._free_in_update(True) < _FEWEST_TOKENS * self.activations_per_token

    def stored_tokens(self, sleeps: bool) -> int:
        """Returns the largest micro-batch whose activations fit. A larger one has them recomputed."""
        return max(self._free_in_update(not sleeps) // self.activations_per_token, 0)

    def micro_batch_tokens(self, sleeps: bool) -> int:
        return max(min(self.stored_tokens(sleeps), _BEST_TOKENS[self.machine.device.type]), _FEWEST_TOKENS)

    @property
    def lanes(self) -> int:
        """Micro-batches that run side by side."""
        alone = self.compile and self.machine.device.type == "cpu" and self.ranks == 1
        return 2 if alone and torch.get_num_threads() % 2 == 0 else 1

    @property
    def min_bytes(self) -> int:
        """The least memory that training can do with: sleeping if it can, and recomputing activations."""
        recomputed = _FEWEST_TOKENS * self.activations_per_token // 6
        update = int(self.machine.memory * _USABLE) - self._free_in_update(not self.machine.has_gpu) + recomputed
        return int(max(self.learner + self.engine, update) / _USABLE)

    @property
    def fits(self) -> bool:
        return self.min_bytes <= self.machine.memory
