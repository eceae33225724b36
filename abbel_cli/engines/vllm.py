"""vLLM in this process, sharing the card with the learner, and driven one step at a time."""

import gc
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from itertools import count, groupby
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from abbel_cli.engines.sampler import Request, SampledTokens
from abbel_cli.engines.speculation import BATCH_SIZES, DRAFT_TOKENS, TRIAL_CONTEXT
from abbel_cli.models.adapters import lora_layers
from abbel_cli.models.memory_plan import STATES_PER_CALL, MemoryPlan
from abbel_cli.models.source import ModelSource
from abbel_cli.util.errors import UserError, first_line
from abbel_cli.util.process import undo_after_call

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MOST_CALLS = 256
_COMPILES = torch.__version__ >= "2.14"
_VARIABLES = {"VLLM_LOGGING_LEVEL": "WARNING", "VLLM_LOGGING_STREAM": "ext://sys.stderr", "VLLM_NO_USAGE_STATS": "1"}


def served_rank(rank: int) -> int:
    if rank > LORA_RANKS[-1]:
        raise UserError(f"vLLM serves LoRA ranks up to {LORA_RANKS[-1]}; lower --lora-rank, or use --engine embedded.")
    return next(size for size in LORA_RANKS if size >= rank)


def _is_no_warmup_warning(record: logging.LogRecord) -> bool:
    """Filters out vLLM's traceback on warming up a tokenizer that it was told not to load."""
    return record.msg != "Chat template warmup failed"


def engine_options(
    plan: MemoryPlan, context: int, adapters: int, sleeps: bool, speculates: bool = False
) -> dict[str, Any]:
    """Returns the arguments of vLLM's `LLM`."""
    source, machine = plan.source, plan.machine
    # A recurrent state is as large as a block of keys and values, and every call in flight needs its own.
    per_call = STATES_PER_CALL * plan.state_bytes
    cache = max(plan.cache, (context + 256) * plan.cache_per_token + 2 * per_call)
    options: dict[str, Any] = {
        "model": str(source.folder),
        "load_format": "dummy" if source.random_weights else "safetensors",
        "dtype": str(machine.dtype).removeprefix("torch."),
        "seed": 0,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "enable_prefix_caching": True,
        "max_model_len": context,
        "max_num_seqs": min(plan.calls, _MOST_CALLS, cache // per_call) if per_call else _MOST_CALLS,
        "tensor_parallel_size": plan.tensor_parallel,
        "kv_cache_memory_bytes": cache,
    }
    if source.config.get_text_config() is not source.config:
        options["language_model_only"] = True
    if plan.lora_rank:
        options |= {"enable_lora": True, "max_lora_rank": served_rank(plan.lora_rank), "max_loras": adapters}
        if any(".experts" in name for name, _ in source.skeleton.named_parameters()):
            # Experts get no adapter, so they need not take vLLM's slower kernels for one.
            names = {name.rpartition(".")[2] for name in lora_layers(source.skeleton)}
            options["lora_target_modules"] = sorted(names)
    if machine.ranks.size > 1:
        options["distributed_executor_backend"] = "external_launcher"
    # vLLM wants this share of the device's whole memory to be free.
    options["gpu_memory_utilization"] = min(plan.engine, 0.9 * machine.memory) / machine.capacity
    if not machine.has_gpu:
        return options | {"enforce_eager": True, "block_size": 32}
    # Each rank of a split engine would decide by its own clock, and recurrent layers need a state for each draft.
    if speculates and context >= TRIAL_CONTEXT and plan.tensor_parallel == 1 and not plan.state_bytes:
        schedule = [(1, BATCH_SIZES[-1], DRAFT_TOKENS), (BATCH_SIZES[-1] + 1, _MOST_CALLS, 0)]
        options["speculative_config"] = {
            "method": "suffix",
            "num_speculative_tokens": DRAFT_TOKENS,
            "num_speculative_tokens_per_batch_size": schedule,
        }
    # vLLM's compiler needs the torch that it pins. CUDA graphs over prefills too pay on any version.
    compiled = {} if _COMPILES else {"mode": 0}
    return options | {"compilation_config": {"cudagraph_mode": "FULL", **compiled}, "enable_sleep_mode": sleeps}


def _adapting_fused_layers() -> AbstractContextManager[Any]:
    """Has vLLM adapt a `qkv_proj` that is one layer in the checkpoint too, as Phi-3's is. It would pass over it."""
    from vllm.lora import model_manager

    known = model_manager.process_packed_modules_mapping
    fused = {name: [name] for name in ("qkv_proj", "gate_up_proj")}
    return patch.object(model_manager, "process_packed_modules_mapping", lambda *a, **k: fused | known(*a, **k))


def _take_text_model_names(wrapper: Any) -> None:
    """Has a vision wrapper take weights and adapters under the names of its text model alone."""
    from vllm.model_executor.models.utils import WeightsMapper

    parts = {f"model.{part}.": f"language_model.model.{part}." for part in ("layers", "embed_tokens", "norm")}
    wrapper.hf_to_vllm_mapper = wrapper.hf_to_vllm_mapper | WeightsMapper(orig_to_new_prefix=parts)


class VllmBackend:
    def __init__(
        self, memory_plan: MemoryPlan, context: int, adapters: int = 1, sleeps: bool = False, speculates: bool = False
    ) -> None:
        source, machine = memory_plan.source, memory_plan.machine
        self.context, self.ranks, self._source = min(context, source.context), machine.ranks, source
        # Where all weights are trained, the next sync overwrites them, so they need no copy on the host.
        self._sleep_level = 0 if not sleeps else 1 if memory_plan.lora_rank else 2
        self.notes = list[str]()
        if machine.has_gpu and not _COMPILES:
            self.notes.append(
                "vLLM runs without its compiled kernels, which need torch 2.14; it keeps its CUDA graphs."
            )
        variables = {name: value for name, value in _VARIABLES.items() if name not in os.environ}
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Weights are handed over in memory.
        (patched := patch.dict(os.environ, variables)).start()
        undo_after_call(patched.stop)
        logging.getLogger("vllm.renderers.base").addFilter(_is_no_warmup_warning)
        if not source.random_weights:
            source.weight_files()
        with _adapting_fused_layers():
            self._start(engine_options(memory_plan, self.context, adapters, sleeps, speculates))
        if type(source.skeleton.config) is not type(source.config):  # The learner has no wrapper, as with Qwen3.5.
            self._llm.apply_model(_take_text_model_names)
        self._engine = self._llm.llm_engine
        self._adapters: dict[str, Any] = {}
        self._adapter_ids = count(1)
        self._requests: dict[int, Request] = {}

    def _start(self, options: dict[str, Any]) -> None:
        from vllm import LLM

        self.can_draft = "speculative_config" in options
        if self.can_draft:
            try:
                self._llm = LLM(**options)
                return
            except Exception as error:  # Whatever refused it, the job can go on without.
                self.notes.append(f"Suffix speculation is off (vLLM did not start with it: {first_line(error)}).")
            self.can_draft = False
            gc.collect()
            torch.cuda.empty_cache()
        self._llm = LLM(**{**options, "speculative_config": None})

    def draft_up_to(self, calls: int) -> None:
        lookup = self._engine.engine_core.engine_core.scheduler.dynamic_sd_lookup
        lookup[:] = [DRAFT_TOKENS * (size <= calls) for size in range(len(lookup))]

    def add(self, key: int, request: Request) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            top_p=1.0,
            top_k=0,
            seed=request.seed,
            stop_token_ids=list(request.stop_ids),
            ignore_eos=True,
            detokenize=False,
            logprobs=0,
            prompt_logprobs=0 if request.scored else None,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        adapter = self._adapters[request.adapter] if request.adapter else None
        self._engine.add_request(str(key), {"prompt_token_ids": request.prompt}, params, lora_request=adapter)
        self._requests[key] = request

    def abort(self, key: int) -> None:
        if self._requests.pop(key, None):
            self._engine.abort_request([str(key)])

    def step(self) -> dict[int, SampledTokens]:
        finished = {}
        for output in self._engine.step():
            if output.finished and (request := self._requests.pop(key := int(output.request_id), None)):
                if request.scored:
                    ids, tables = request.prompt[-request.scored :], output.prompt_logprobs[-request.scored :]
                else:
                    ids, tables = list(output.outputs[0].token_ids), output.outputs[0].logprobs
                finished[key] = SampledTokens(
                    ids, [table[token].logprob for token, table in zip(ids, tables, strict=True)]
                )
        return finished

    def weights(self) -> list[Tensor]:
        return self._llm.apply_model(lambda model: list(model.parameters()))[0]

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        # vLLM reads a checkpoint's names and shapes, in which experts, for one, lie apart. A layer converts at a time.
        layers = groupby(weights, lambda item: re.split(r"(?<=\d)\.", item[0])[0])
        converted = (revert_weight_conversion(self._source.skeleton, dict(layer)) for _, layer in layers)
        self._reload(item for layer in converted for item in layer.items())

    def load_model(self, source: ModelSource) -> None:
        self._reload(source.tensors())

    def _reload(self, stored: Iterator[tuple[str, Tensor]]) -> None:
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": stored})
        self.clear_cache()

    def load_adapter(self, name: str, folder: Path) -> None:
        from vllm.lora.request import LoRARequest

        # vLLM knows an adapter's weights by its id, and its cached prefixes by its name: both must be new.
        number = next(self._adapter_ids)
        self._adapters[name] = LoRARequest(f"adapter-{number}", number, str(folder))
        self._engine.add_lora(self._adapters[name])

    def drop_adapter(self, name: str) -> None:
        self._engine.remove_lora(self._adapters.pop(name).lora_int_id)

    def clear_cache(self) -> None:
        if not self._engine.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM kept its prefix cache, so it would sample from old weights")

    def sleep(self) -> None:
        if self._sleep_level:
            self._engine.sleep(level=self._sleep_level, mode="keep")

    def wake(self) -> None:
        if self._sleep_level:
            torch.cuda.empty_cache()
            self._engine.wake_up()

    def close(self) -> None:
        from vllm.v1.engine import core

        with ExitStack() as stack:
            if self.ranks.size > 1:  # vLLM would destroy every process group as it goes, the ranks' own included.
                self.ranks.on_exit.callback(core.cleanup_dist_env_and_memory)
                stack.enter_context(patch.object(core, "cleanup_dist_env_and_memory"))
            self._engine.engine_core.shutdown()
        del self._engine, self._llm
        gc.collect()
