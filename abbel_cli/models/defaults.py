"""The models that abbel picks by itself, and the shapes that it can build with random weights."""

import json
from pathlib import Path

from abbel_cli.models.machine import GIB, Machine
from abbel_cli.models.source import ModelSource

PAPER_MODEL = "Qwen/Qwen2.5-7B-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BY_GPU_MEMORY = ((44, PAPER_MODEL), (22, "Qwen/Qwen2.5-3B-Instruct"), (14, "Qwen/Qwen2.5-1.5B-Instruct"))

_QWEN = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "num_hidden_layers": 28,
    "max_position_embeddings": 32768,
}
SHAPES = {
    "smollm2-135m": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 30}
    | {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    | {"vocab_size": 49152, "tie_word_embeddings": True, "max_position_embeddings": 8192},
    "qwen2.5-1.5b": _QWEN
    | {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
    | {"vocab_size": 151936, "tie_word_embeddings": True},
    "qwen2.5-7b": _QWEN
    | {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    | {"vocab_size": 152064, "tie_word_embeddings": False},
}


def default_model(machine: Machine) -> str:
    """Returns the paper's model where it can be trained at all, and otherwise the largest that can."""
    memory = machine.memory / GIB * 2 / machine.dtype.itemsize if machine.has_gpu else 0
    return next((name for least, name in _BY_GPU_MEMORY if memory >= least), SMALL_MODEL)


def random_model(shape: str, folder: Path) -> ModelSource:
    (folder / "config.json").write_text(json.dumps(SHAPES[shape]))
    return ModelSource(shape, folder, random_weights=True)
