"""Tiny random models with a byte-level tokenizer, built offline in a moment."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from abbel_cli.models.machine import Machine
from abbel_cli.models.source import ModelSource

CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 320}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 4096}
END = 258
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"num_attention_heads": 4, "num_key_value_heads": 2},
    "glm": {},
    "glm4": {},
    "mistral": {"sliding_window": None},
    # These take the plain paths: a sliding window, capped logits, convolutional state.
    "windowed": {"model_type": "mistral", "sliding_window": 6},
    "gemma2": {"sliding_window": 6, "final_logit_softcapping": 2.0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
PLAIN = ["windowed", "gemma2", "lfm2"]
PACKED = [name for name in ARCHITECTURES if name not in PLAIN]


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
    values |= ARCHITECTURES[architecture] | overrides
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**values))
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
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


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
