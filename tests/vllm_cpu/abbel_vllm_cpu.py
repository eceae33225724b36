"""Plain torch in place of the compiled CPU operators that vLLM's CUDA wheel lacks.

The scheduler, prefix cache, model code, LoRA and weight loading stay vLLM's own. Active only when
VLLM_TARGET_DEVICE is cpu. Speculative decoding is not supported.
"""

import os
from typing import get_type_hints
from unittest.mock import patch

import torch
import torch.nn.functional as F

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
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    gated_delta_layer.__annotations__ = get_type_hints(gdn_attention.cpu_gdn_attention_core) | {"return": None}
    gdn_attention.cpu_gdn_attention_core = gated_delta_layer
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
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    block_table,
    sliding_window,
    softcap,
    s_aux,
    **_,
):
    for place, length, span in spans(seq_lens, query_start_loc):
        if size(span):
            blocks = block_table[place, : (length - 1) // key_cache.shape[2] + 1]
            keys, values = (
                cache[blocks]
                .movedim(1, 0)
                .flatten(1, 2)[:, :length]
                .float()
                .nan_to_num()
                .repeat_interleave(query.shape[1] // cache.shape[1], 0)
                for cache in (key_cache, value_cache)
            )
            back = torch.arange(length - size(span), length)[:, None] - torch.arange(length)
            scores = query[span].movedim(1, 0).float() @ keys.mT * scale
            scores = (scores / softcap).tanh() * softcap if softcap else scores
            scores = scores.masked_fill(
                (back < 0) | (back >= (sliding_window if sliding_window > 0 else length)), -torch.inf
            )
            if s_aux is not None:
                scores = torch.cat([scores, s_aux.view(-1, 1, 1).expand(-1, size(span), 1)], -1)
            output[span] = (scores.softmax(-1)[..., :length] @ values).movedim(0, 1)


@operator
def cpu_prepack_moe_weight(weight, isa):
    return weight


@operator
def cpu_fused_moe(out, input, w13, w2, w13_bias, w2_bias, topk_weights, topk_ids, act, isa, skip_weighted=False):
    out.zero_()
    for expert in topk_ids.unique().tolist():
        tokens, choice = (topk_ids == expert).nonzero(as_tuple=True)
        both = F.linear(input[tokens], w13[expert], None if w13_bias is None else w13_bias[expert])
        if act == "swigluoai":
            gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
            inner = (up + 1) * gate * (1.702 * gate).sigmoid()
        else:
            gate, up = both.chunk(2, -1)
            inner = {"silu": F.silu}[act](gate) * up
        result = F.linear(inner, w2[expert], None if w2_bias is None else w2_bias[expert])
        out.index_add_(0, tokens, (result * topk_weights[tokens, choice, None]).to(out.dtype))


@operator
def causal_conv1d_weight_pack(weight):
    return weight


def gated_delta_layer(mixed_qkv, b, a, core_attn_out, layer_name):
    """The convolution and the delta rule, a token at a time. It keeps no state but each request's last."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[gdn_attention._resolve_layer_name(layer_name)]
    batch, (inputs, states) = context.attn_metadata[layer.prefix], layer.kv_cache
    inputs = inputs if gdn_attention.is_conv_state_dim_first() else inputs.mT
    for place, slot, span in spans(batch.non_spec_state_indices_tensor, batch.non_spec_query_start_loc):
        if batch.has_initial_state is not None and not batch.has_initial_state[place]:
            inputs[slot], states[slot] = 0, 0
        joined = torch.cat([inputs[slot].to(mixed_qkv), mixed_qkv[span].T], 1)
        inputs[slot] = joined[:, -inputs.shape[2] :]
        mixed = F.silu(F.conv1d(joined, layer.conv1d.weight.view(len(joined), 1, -1), groups=len(joined))).T
        query, key, value = (x[0].float() for x in layer.rearrange_mixed_qkv(mixed))
        query, key = (
            (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(value.shape[1] // x.shape[1], 1)
            for x in (query, key)
        )
        decay, state = (-layer.A_log.exp() * F.softplus(a[span].float() + layer.dt_bias)).exp(), states[slot].float()
        for step, beta in enumerate(b[span].sigmoid()):
            state = state * decay[step, :, None, None]
            change = (value[step] - (state @ key[step, ..., None])[..., 0]) * beta[:, None]
            state = state + change[..., None] * key[step, :, None]
            core_attn_out[span.start + step] = (state @ query[step, ..., None])[..., 0] * key.shape[-1] ** -0.5
        states[slot] = state
