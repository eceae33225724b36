"""TRL's GRPOTrainer, and a single-turn task that both it and abbel can train on.

TRL gets the settings under which it is fastest here: bf16 weights with no fp32 copy, no gradient checkpointing, a fused
optimizer and the same KL term. It samples with transformers' `generate`, since it does not support our vLLM version.
"""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import LogitsProcessorList, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

from abbel_cli.bench.workload import PlannedCall, PlannedEpisode
from abbel_cli.models.memory_plan import MemoryPlan
from abbel_cli.util.hashing import derive_seed

PROMPT_TOKENS, GROUP, MAX_REPLY_TOKENS = 400, 8, 256
_IDS, _END = 256, "<end>"
ROWS_PER_PASS = {"cpu": 4, "mps": 8, "cuda": 8}


def digit_tokenizer(end: int) -> PreTrainedTokenizerFast:
    """It makes each number one token, so both trainers see the same ids, whatever the model."""
    core = Tokenizer(WordLevel({_END if n == end else str(n): n for n in range(max(_IDS, end + 1))}, unk_token=_END))
    core.pre_tokenizer = WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, pad_token=_END, padding_side="left")


def single_turn_step(seed: int, episodes: int, median: int = 64) -> list[PlannedEpisode]:
    rng = random.Random(derive_seed("single-turn", seed))
    work = []
    for _ in range(max(episodes // GROUP, 1)):
        prompt = rng.choices(range(_IDS // 2, _IDS), k=PROMPT_TOKENS)
        lengths = [min(max(round(rng.lognormvariate(0, 0.5) * median), 2), MAX_REPLY_TOKENS) for _ in range(GROUP)]
        work += [PlannedEpisode([PlannedCall(prompt, length)], (-1.0) ** n) for n, length in enumerate(lengths)]
    return work


def trl_step(
    memory_plan: MemoryPlan,
    warm_up: Sequence[PlannedEpisode],
    work: Sequence[PlannedEpisode],
    around_pass: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> float:
    """Seconds for the step of `work`, after that of `warm_up` if it has any episodes."""
    from trl import GRPOConfig, GRPOTrainer

    source, machine, steps = memory_plan.source, memory_plan.machine, [step for step in (warm_up, work) if step]
    tokenizer, marks = digit_tokenizer(source.config.eos_token_id or 0), []
    prompts = [" ".join(map(str, e.calls[0].prompt)) for step in steps for e in step[::GROUP]]

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            machine.synchronize()
            marks.append(perf_counter())

    def planned_lengths() -> list[int]:
        return [episode.calls[0].reply_tokens for episode in steps[len(marks)]]

    def end_as_planned(start: int, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        last = torch.tensor(planned_lengths(), device=ids.device) == ids.shape[1] - start + 1
        scores[:, tokenizer.eos_token_id] = torch.where(last, 1e4, -torch.inf)
        return scores

    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        assert list(map(len, completion_ids)) == planned_lengths(), "TRL did other work than abbel"
        return [episode.advantage for episode in steps[len(marks)]]

    def around_pass_each(training_step: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any) -> Any:
            with around_pass():
                return training_step(*args)

        return watched

    rows = min(ROWS_PER_PASS[machine.device.type], len(work))
    with TemporaryDirectory() as out:
        folder = source.folder
        if source.random_weights:  # TRL loads its reference model from the policy's folder.
            source.load(machine.dtype, machine.device).save_pretrained(folder := Path(out, "model"))
        config = GRPOConfig(
            output_dir=out,
            max_steps=len(steps),
            num_generations=GROUP,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=len(work) // rows,
            max_completion_length=MAX_REPLY_TOKENS,
            beta=0.01,
            use_cpu=machine.device.type == "cpu",
            bf16=False,
            model_init_kwargs={"dtype": machine.dtype},
            activation_checkpointing=False,
            optim="adamw_torch_fused",
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rank = memory_plan.lora_rank
        trainer = GRPOTrainer(
            model=str(folder),
            reward_funcs=reward,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            processing_class=tokenizer,
            callbacks=[Clock()],
            peft_config=LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear") if rank else None,
        )
        trainer.remove_callback(PrinterCallback)
        generate = trainer.model.generate

        def generate_as_planned(**inputs: Any) -> torch.Tensor:
            processor = partial(end_as_planned, inputs["input_ids"].shape[1])
            return generate(**inputs, logits_processor=LogitsProcessorList([processor]))

        trainer.model.generate = generate_as_planned
        trainer.training_step = around_pass_each(trainer.training_step)
        began = perf_counter()
        trainer.train()
    return marks[-1] - [began, *marks][-2]
