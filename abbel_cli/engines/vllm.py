"""vLLM in this process, sharing the card with the learner, and driven one step at a time."""

import gc
import logging
import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from abbel_cli.engines.sampler import Request, SampledTokens
from abbel_cli.models.memory_plan import MemoryPlan
from abbel_cli.models.source import ModelSource
from abbel_cli.util.errors import UserError
from abbel_cli.util.process import undo_after_call

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_VARIABLES = {"VLLM_LOGGING_LEVEL": "WARNING", "VLLM_LOGGING_STREAM": "ext://sys.stderr", "VLLM_NO_USAGE_STATS": "1"}


def served_rank(rank: int) -> int:
    if rank > LORA_RANKS[-1]:
        raise UserError(f"vLLM serves LoRA ranks up to {LORA_RANKS[-1]}; lower --lora-rank, or use --engine embedded.")
    return next(size for size in LORA_RANKS if size >= rank)


def _is_no_warmup_warning(record: logging.LogRecord) -> bool:
    """Filters out vLLM's traceback on warming up a tokenizer that it was told not to load."""
    return record.msg != "Chat template warmup failed"


class VllmBackend:
    def __init__(self, memory_plan: MemoryPlan, context: int, adapters: int = 1, sleeps: bool = False) -> None:
        source, machine = memory_plan.source, memory_plan.machine
        self.context, self._sleeps, self.ranks = min(context, source.context), sleeps, machine.ranks
        variables = {name: value for name, value in _VARIABLES.items() if name not in os.environ}
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Weights are handed over in memory.
        (patched := patch.dict(os.environ, variables)).start()
        undo_after_call(patched.stop)
        from vllm import LLM

        logging.getLogger("vllm.renderers.base").addFilter(_is_no_warmup_warning)
        options: dict[str, Any] = {}
        if memory_plan.lora_rank:
            options |= {"enable_lora": True, "max_lora_rank": served_rank(memory_plan.lora_rank), "max_loras": adapters}
        if not machine.has_gpu:
            options |= {"enforce_eager": True, "block_size": 32}
        else:
            # vLLM's compiler needs the torch that it pins. CUDA graphs over prefills too pay on any version.
            compiled = {} if torch.__version__ >= "2.14" else {"mode": 0}
            options |= {"compilation_config": {"cudagraph_mode": "FULL", **compiled}, "enable_sleep_mode": sleeps}
        if self.ranks.size > 1:
            options["distributed_executor_backend"] = "external_launcher"
        if not source.random_weights:
            source.weight_files()
        self._llm = LLM(
            str(source.folder),
            load_format="dummy" if source.random_weights else "safetensors",
            dtype=str(machine.dtype).removeprefix("torch."),
            seed=0,
            skip_tokenizer_init=True,
            generation_config="vllm",
            logprobs_mode="processed_logprobs",
            enable_prefix_caching=True,
            max_model_len=self.context,
            max_num_seqs=256,
            tensor_parallel_size=memory_plan.tensor_parallel,
            kv_cache_memory_bytes=max(memory_plan.cache, (self.context + 256) * memory_plan.cache_per_token),
            gpu_memory_utilization=min(memory_plan.engine / machine.memory, 0.9),
            **options,
        )
        self._engine = self._llm.llm_engine
        self._adapters: dict[str, Any] = {}
        self._adapter_ids = count(1)
        self._requests: dict[int, Request] = {}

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

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights)})
        self.clear_cache()

    def load_model(self, source: ModelSource) -> None:
        self.load_weights(source.tensors())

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
        if self._sleeps:
            self._engine.sleep(level=1, mode="keep")

    def wake(self) -> None:
        if self._sleeps:
            torch.cuda.empty_cache()
            self._engine.wake_up()

    def close(self) -> None:
        if self.ranks.size > 1:  # vLLM destroys every process group as it goes, the ranks' own included.
            self.ranks.on_exit.callback(self._shut_down)
        else:
            self._shut_down()

    def _shut_down(self) -> None:
        self._engine.engine_core.shutdown()
        del self._engine, self._llm
        gc.collect()
