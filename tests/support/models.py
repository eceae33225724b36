"""Tiny random models with a byte-level tokenizer, built offline in a moment."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from abbel_cli.models.machine import Machine
from abbel_cli.models.source import ModelSource, model_class

CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 320}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 4096}
END = 258
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
ROPE_FACTORS = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "original_max_position_embeddings": 1024}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"num_attention_heads": 4, "num_key_value_heads": 2},
    "glm4": {},
    "windowed": {"model_type": "mistral", "sliding_window": 6},
    "gemma2": {"sliding_window": 6, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5},
    "granite": {"logits_scaling": 3.0, "residual_multiplier": 0.5},
    "gpt_oss": WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": DELTA,
    "gemma3": WINDOW | {"vision": VISION | {"image_size": 28, "patch_size": 14}},
    "chunked": {"model_type": "llama4_text", "attention_chunk_size": 6, "moe_layers": [], "intermediate_size_mlp": 96},
}
"""One of each kind. The last takes the plain paths."""
MORE_ARCHITECTURES = {
    **{name: {} for name in ("glm", "smollm3", "phi3", "phi", "ministral3", "gpt2")},
    **dict.fromkeys(("olmo3", "gemma3_text", "cohere2"), WINDOW),
    **dict.fromkeys(("qwen3_moe", "olmoe"), EXPERTS),
    "longrope": {"model_type": "phi3", "original_max_position_embeddings": 1024}
    | {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **ROPE_FACTORS}},
    "mixtral": {"num_local_experts": 4},
    "granitemoehybrid": {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 96}
    | {"position_embedding_type": "rope", "logits_scaling": 4},
    "gemma4_text": {"sliding_window": 6, "layer_types": WINDOW["layer_types"] * 2, "num_hidden_layers": 4}
    | {"vocab_size_per_layer_input": 320, "global_head_dim": 64, "num_kv_shared_layers": 2},
    "deepseek_v3": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1}
    | {"topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 2}
    | {"qk_rope_head_dim": 32, "qk_nope_head_dim": 16, "v_head_dim": 24},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_5_moe_text": DELTA | EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_5": DELTA | {"vision": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}},
    "mistral3": {"sliding_window": None, "vision": VISION | {"model_type": "pixtral", "head_dim": 16}},
}
PLAIN = ["chunked"]


def tokenizer(template=CHAT_TEMPLATE):
    """One token per byte, and "ab" as well, so that some text has two spellings. The end token also pads."""
    vocabulary = {piece: n for n, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    core = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )


def write_model(folder, architecture="llama", seed=0, template=CHAT_TEMPLATE, **overrides):
    """The output layer is larger than the vocabulary, as Qwen's is."""
    ids = {"eos_token_id": END, "pad_token_id": END, "bos_token_id": None}
    values = {"model_type": architecture, **SIZE, **HEADS, **ids, "initializer_range": 0.1}
    values |= (ARCHITECTURES | MORE_ARCHITECTURES)[architecture] | overrides
    auto = AutoModelForCausalLM
    if vision := values.pop("vision", None):
        values = {"model_type": values.pop("model_type"), "text_config": values, "vision_config": vision}
        auto = AutoModelForImageTextToText
    torch.manual_seed(seed)
    model = auto.from_config(AutoConfig.for_model(**values))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("bias"):
                weight.normal_(0, 0.1)
    model.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return ModelSource.find(str(folder))


def cpu(precision="fp32"):
    return Machine(torch.device("cpu"), torch.float32 if precision == "fp32" else torch.bfloat16, 2**34, "cpu")


def stock(folder):
    auto = model_class(AutoConfig.from_pretrained(folder))
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def plain_distributions(model, prompt, reply, temperature=1.0):
    """The reference for every fast path: one whole sequence through the stock model, with no cache."""
    logits = model(input_ids=torch.tensor([prompt + reply], device=model.device), use_cache=False).logits[0]
    return (logits[len(prompt) - 1 : -1] / temperature).log_softmax(-1)


@torch.no_grad()
def plain_logprobs(model, prompt, reply, temperature=1.0):
    return plain_distributions(model, prompt, reply, temperature)[range(len(reply)), reply].tolist()


def write_adapter(folder, base, seed=0, rank=4):
    """An adapter that moves the model a long way. Returns the adapted stock model."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear", init_lora_weights=False
    )
    model = get_peft_model(stock(base), config).eval()
    model.save_pretrained(folder, save_embedding_layers=False)
    return model
