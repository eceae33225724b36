"""How the device's memory is shared between the learner, the engine and a micro-batch.

These are estimates. `benchmarks/memory_plan.py` holds them against the real update on a scale model.
"""

from dataclasses import dataclass, replace

import torch

from abbel_cli.models.adapters import lora_layers
from abbel_cli.models.machine import GIB, Machine
from abbel_cli.models.probe import Probe, probe
from abbel_cli.models.source import ModelSource

_OPTIMIZER_BYTES = 12  # An fp32 weight and Adam's two moments.
_GRADIENT_BYTES = 4
_USABLE = 0.92
# Past these sizes a pass is no faster: a GPU is full, and a CPU's tensors leave its cache.
_BEST_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 16384}
_FEWEST_TOKENS = 2048
_FEWEST_CACHED_CALLS = 4
_HEAD_LOGITS = {"cpu": 2**24, "mps": 2**25, "cuda": 2**28}
_BYTES_PER_LOGIT = 14
STATE_SNAPSHOTS = 32
"""The recurrent states that a prefix cache keeps."""
STATES_PER_CALL = 3
"""The recurrent states that a call in flight may hold."""
HELPER_CACHE_SHARE = 0.05


def head_logits(machine: Machine) -> int:
    """Returns the logits in one chunk of the output head. A small card gets small chunks."""
    most = _HEAD_LOGITS[machine.device.type]
    return most // 4 if machine.has_gpu and machine.memory < 60 * GIB else most


@dataclass(frozen=True)
class MemoryPlan:
    source: ModelSource
    machine: Machine
    lora_rank: int = 0
    reference: bool = True
    helpers: tuple[ModelSource, ...] = ()
    """Further whole models on the device, such as a belief parser."""
    cache_tokens: int = 32 * 2560
    cache_share: float = 1 / 6
    """The most of the device that the cache may take."""
    ranks: int = 1
    tensor_parallel: int = 1
    compile: bool = False
    context: int = 0
    """The longest call."""
    calls: int = 256
    """The most that are in flight at once."""
    can_sleep: bool = False
    """Whether the engine is one that can lend its memory."""

    def _dimension(self, name: str, default: int = 1) -> int:
        config = self.source.config.get_text_config()
        value = vars(config).get(config.attribute_map.get(name, name))
        return value if isinstance(value, int) else default

    @property
    def _probe(self) -> Probe:
        """The layers' shapes, for a model whose layers differ. Others are spared the probe's second or two."""
        kinds = getattr(self.source.config.get_text_config(), "layer_types", None) or ()
        return probe(self.source) if len(set(kinds)) > 1 or self._dimension("kv_lora_rank", 0) else Probe()

    @property
    def weights(self) -> int:
        return self.source.parameters * self.machine.dtype.itemsize

    @property
    def shares_weights(self) -> bool:
        """Whether the learner's frozen weights are the engine's own. Sharded ones cannot be."""
        return self.lora_rank > 0 and self.ranks == 1

    @property
    def trained_parameters(self) -> int:
        if not self.lora_rank:
            return self.source.parameters
        return self.lora_rank * sum(sum(layer.weight.shape) for layer in lora_layers(self.source.skeleton).values())

    @property
    def cache_per_token(self) -> int:
        heads = self._dimension("num_attention_heads")
        width = self._dimension("head_dim", self._dimension("hidden_size") // heads)
        uniform = 2 * self._dimension("num_hidden_layers") * self._dimension("num_key_value_heads", heads) * width
        probed = sum(one.key_heads * (one.key_width + one.value_width) for one in self._probe.attention.values())
        return (probed or uniform) * self.machine.dtype.itemsize

    @property
    def state_bytes(self) -> int:
        """What recurrent layers hold for one sequence."""
        return self._probe.state_bytes

    @property
    def cache(self) -> int:
        states = (STATES_PER_CALL * self.calls + STATE_SNAPSHOTS) * self.state_bytes
        return min(self.cache_tokens * self.cache_per_token + states, int(self.machine.memory * self.cache_share))

    @property
    def engine(self) -> int:
        copies = 2 if self.machine.device.type == "cpu" else 1  # A CPU's kernels have a layout of their own.
        return copies * self.weights // self.tensor_parallel + self.cache + (2 * GIB if self.machine.has_gpu else 0)

    @property
    def learner(self) -> int:
        """The learner's and the helpers' bytes between updates, so without gradients or the engine's weights."""
        copies = 0 if self.shares_weights else 2 if self.reference and not self.lora_rank else 1
        adapter = self.machine.dtype.itemsize if self.lora_rank else 0
        sharded = copies * self.weights + self.trained_parameters * (_OPTIMIZER_BYTES + adapter)
        helpers = (MemoryPlan(source, self.machine, cache_share=HELPER_CACHE_SHARE) for source in self.helpers)
        return sharded // self.ranks + sum(helper.weights + helper.cache for helper in helpers)

    @property
    def activations_per_token(self) -> int:
        """What a training pass keeps for its backward pass, without recomputation."""
        hidden = self._dimension("hidden_size")
        mlp = self._dimension("intermediate_size", 4 * hidden)
        if experts := self._dimension("num_experts_per_tok", 0):
            mlp = experts * (self._dimension("moe_intermediate_size", mlp) + hidden)
        of_hidden, of_mlp = (6, 2.1) if self.compile else (13, 4)
        return (
            int(of_hidden * hidden + of_mlp * mlp) * self._dimension("num_hidden_layers") * self.machine.dtype.itemsize
        )

    def update(self, tokens: int, recomputed: bool = False) -> int:
        """Returns what an update adds at its peak, with micro-batches of this size."""
        layers, hidden = self._dimension("num_hidden_layers"), self._dimension("hidden_size")
        size, per_token = self.machine.dtype.itemsize, self.activations_per_token
        if recomputed:  # Each layer's input, and one layer's activations with their gradients.
            per_token = layers * hidden * size + 2 * per_token // layers
        matrix = self._dimension("vocab_size") * hidden
        whole = 0 if self.lora_rank else matrix * (4 + size)  # The head's gradient, as a sum and one chunk's.
        if self.ranks > 1:  # The embedding and the head are gathered for the whole pass, and two layers at a time.
            tied = getattr(self.source.config.get_text_config(), "tie_word_embeddings", False)
            whole += matrix * size * (1 if tied else 2) + 2 * self.weights // layers
        gradients = self.trained_parameters * _GRADIENT_BYTES // self.ranks
        return gradients + whole + _BYTES_PER_LOGIT * head_logits(self.machine) + tokens * per_token

    def _room(self, sleeps: bool) -> int:
        """Returns the bytes that are left for an update."""
        return int(self.machine.memory * _USABLE) - self.learner - (0 if sleeps else self.engine)

    @property
    def _may_sleep(self) -> bool:
        return self.can_sleep and not self.shares_weights  # Asleep, the engine would take the learner's weights away.

    def must_sleep(self) -> bool:
        """Returns whether the engine has to lend its memory for even a small micro-batch to fit."""
        return self._may_sleep and self._room(False) < self.update(_FEWEST_TOKENS)

    def stored_tokens(self, sleeps: bool) -> int:
        """Returns the largest micro-batch whose activations fit. A larger one has them recomputed."""
        return max((self._room(sleeps) - self.update(0)) // self.activations_per_token, 0)

    def micro_batch_tokens(self, sleeps: bool) -> int:
        return max(min(self.stored_tokens(sleeps), _BEST_TOKENS[self.machine.device.type]), _FEWEST_TOKENS)

    def peak(self, sleeps: bool) -> int:
        """Returns the bytes in use at the peak of an update."""
        tokens = self.micro_batch_tokens(sleeps)
        return self.learner + (0 if sleeps else self.engine) + self.update(tokens, tokens > self.stored_tokens(sleeps))

    @property
    def lanes(self) -> int:
        """Micro-batches that run side by side."""
        alone = self.compile and self.machine.device.type == "cpu" and self.ranks == 1
        return 2 if alone and torch.get_num_threads() % 2 == 0 else 1

    def with_cache_that_fits(self) -> "MemoryPlan":
        """Returns the plan with its cache cut, down to a few calls' worth, if the smallest update needs the room."""
        lacking = self.update(_FEWEST_TOKENS, recomputed=True) - self._room(self._may_sleep)
        least = _FEWEST_CACHED_CALLS * (self.context * self.cache_per_token + STATES_PER_CALL * self.state_bytes)
        if lacking <= 0 or self._may_sleep or self.cache <= least:
            return self
        return replace(self, cache_share=max(self.cache - lacking - 2**20, least) / self.machine.memory)

    @property
    def min_bytes(self) -> int:
        """The least memory that training can do with: sleeping if it can, and recomputing activations."""
        update = self.update(_FEWEST_TOKENS, recomputed=True)
        return int((self.learner + (max(self.engine, update) if self._may_sleep else self.engine + update)) / _USABLE)

    @property
    def fits(self) -> bool:
        return self.min_bytes <= self.machine.memory
