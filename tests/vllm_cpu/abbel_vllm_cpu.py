"""Plain torch in place of the compiled CPU operators that vLLM's CUDA wheel lacks.

The scheduler, prefix cache, model code, LoRA and weight loading stay vLLM's own. Active only when
VLLM_TARGET_DEVICE is cpu. Speculative decoding is not supported.
"""

import os
from unittest.mock import patch

import torch

OPERATORS = []


def operator(function):
    OPERATORS.append(function)
    return function


def register():
    if os.environ.get("VLLM_TARGET_DEVICE") != "cpu" or not OPERATORS:
        return
    from vllm import _cpu_ops, triton_utils
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.sample.ops import topk_topp_sampler

    while OPERATORS:
        setattr(_cpu_ops, OPERATORS[-1].__name__, OPERATORS.pop())
    configure = CpuPlatform.check_and_update_config

    def configure_without_kernels(cls, config):
        with patch.object(triton_utils, "HAS_TRITON", True):
            configure(config)
        config.compilation_config.custom_ops = ["none"]

    CpuPlatform.check_and_update_config = classmethod(configure_without_kernels)
    CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda cls: True)
    torch.ops._C.init_cpu_memory_env = lambda *arguments: None
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch


def spans(requests, starts):
    """Each scheduled request's place in the batch, its row in the state, and its slice of the flat tokens."""
    edges = starts.tolist()
    for place, request in enumerate(requests.tolist()):
        yield place, request, slice(edges[place], edges[place + 1])


def size(span):
    return span.stop - span.start


@operator
def prepare_prefill_inputs_cpu(input_ids, next_tokens, requests, starts, all_tokens, prompt_lengths, computed):
    for _, request, span in spans(requests, starts):
        if computed[request] < prompt_lengths[request]:
            input_ids[span] = all_tokens[request, int(computed[request]) :][: size(span)]


@operator
def get_prompt_logprobs_token_ids_cpu(count, starts, requests, computed, all_tokens):
    following = torch.zeros(count, dtype=torch.int64)
    for _, request, span in spans(requests, starts):
        following[span] = all_tokens[request, int(computed[request]) + 1 :][: size(span)]
    return following


@operator
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for place, request, span in spans(requests, starts):
        positions[span] = torch.arange(size(span)) + computed[request]
        lengths[place] = computed[request] + size(span)


@operator
def combine_sampled_and_draft_tokens_cpu(input_ids, requests, last_sampled, starts, lengths, prompt_lengths, *drafts):
    ends = starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prompt_lengths[requests.long()]
    input_ids[ends[decoding]] = last_sampled.view(-1)[requests.long()[decoding]].to(input_ids.dtype)
    return ends


@operator
def post_update_cpu(requests, computed, last_sampled, counts, sampled, accepted, rejected, starts, all_tokens, totals):
    for place, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        scheduled = 0 if starts is None else starts[place + 1] - starts[place]
        computed[request] += scheduled - rejected[place]
        if accepted[place]:
            token = int(sampled[place, 0])
            last_sampled.view(-1)[request] = all_tokens[request, int(totals[request])] = token
            totals[request] += 1
            if counts is not None:
                counts[request, token] += 1


@operator
def gather_block_table_cpu(tables, out, requests, *sizes):
    out[: len(requests)] = tables[requests.long()]


@operator
def compute_slot_mapping_cpu(tables, slots, requests, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    for _, request, span in spans(requests, starts):
        slots[span] = tables[request, positions[span] // block_size] * block_size + positions[span] % block_size


@operator
def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, apply_temperature, *unused):
    chosen = logits.argmax(-1)
    for place, request in enumerate(requests.tolist()):
        if temperature := float(temperatures[request]):
            stream = torch.Generator().manual_seed(hash((int(seeds[request]), int(positions[place]))) % 2**63)
            probabilities = (logits[place].float() / (temperature if apply_temperature else 1)).softmax(-1)
            chosen[place] = torch.multinomial(probabilities, 1, generator=stream)[0]
    return chosen


@operator
def cpu_attn_get_scheduler_metadata(**arguments):
    return None


@operator
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *unused, **options):
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    blocks, offsets = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = keys[tokens], values[tokens]


@operator
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    for place, length, span in spans(seq_lens, query_start_loc):
        if size(span):
            blocks = block_table[place, : (length - 1) // key_cache.shape[2] + 1]
            keys, values = (
                cache[blocks].movedim(1, 0).flatten(1, 2)[None, :, :length] for cache in (key_cache, value_cache)
            )
            visible = torch.arange(length) <= torch.arange(length - size(span), length)[:, None]
            attended = torch.nn.functional.scaled_dot_product_attention(
                query[span].movedim(1, 0)[None], keys, values, visible, scale=scale, enable_gqa=True
            )
            output[span] = attended[0].movedim(0, 1)
