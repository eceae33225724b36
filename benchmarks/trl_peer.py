"""TRL's GRPOTrainer, and a task that both it and abbel can train on: one turn, or several with a tool.

TRL gets the settings under which it is fastest here: bf16 weights with no fp32 copy, no gradient checkpointing, a fused
optimizer and the same KL term. It samples with transformers' `generate`, since it does not support our vLLM version.
Its own tool loop runs. Only the reading of a reply is scripted, so that any model calls the tool as planned.
"""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest.mock import patch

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
TOOL_TURNS, RESULT_TOKENS = 4, 150
_IDS, _END = 256, "<end>"
_TEMPLATE = (
    "{% for m in messages %}{{ m.content }} {% if m.tool_calls %}{{ m.tool_calls }} <end> {% endif %}{% endfor %}"
)
ROWS_PER_PASS = {"cpu": 4, "mps": 8, "cuda": 8}


def digit_tokenizer(end: int) -> PreTrainedTokenizerFast:
    """It makes each number one token, so both trainers see the same ids, whatever the model."""
    core = Tokenizer(WordLevel({_END if n == end else str(n): n for n in range(max(_IDS, end + 1))}, unk_token=_END))
    core.pre_tokenizer = WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, pad_token=_END, padding_side="left")
    tokenizer.chat_template, tokenizer.response_template = _TEMPLATE, {}
    return tokenizer


def _text(ids: Sequence[int]) -> str:
    return " ".join(map(str, ids))


def group_step(seed: int, episodes: int, most_turns: int = 1, median: int = 64) -> list[PlannedEpisode]:
    """Returns groups that share a prompt. An episode has from half of `most_turns` up, with a tool's result between."""
    rng = random.Random(derive_seed("group", seed))

    def call(prompt: list[int]) -> PlannedCall:
        return PlannedCall(prompt, min(max(round(rng.lognormvariate(0, 0.5) * median), 2), MAX_REPLY_TOKENS))

    def tokens(count: int) -> list[int]:
        return rng.choices(range(_IDS // 2, _IDS), k=count)

    work = []
    for _ in range(max(episodes // GROUP, 1)):
        prompt = tokens(PROMPT_TOKENS)
        for member in range(GROUP):
            results = [tokens(RESULT_TOKENS) for _ in range(rng.randint(-(-most_turns // 2), most_turns) - 1)]
            work.append(PlannedEpisode([*map(call, [prompt, *results])], (-1.0) ** member, keeps_history=True))
    return work


def _rounds(steps: Sequence[Sequence[PlannedEpisode]]) -> list[list[list[PlannedCall]]]:
    """Returns, for each batch that TRL generates, the calls that each of its episodes has left."""
    return [
        [episode.calls[turn:] for episode in step if turn < len(episode.calls)]
        for step in steps
        for turn in range(max(len(episode.calls) for episode in step))
    ]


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
    prompts = [[{"role": "user", "content": _text(e.calls[0].prompt)}] for step in steps for e in step[::GROUP]]
    batches, unread = iter(_rounds(steps)), chain(*_rounds(steps))

    def look_up(result: str) -> str:
        """Looks something up.

        Args:
            result: What will be found.
        """
        return result

    def read_as_planned(*args: Any, **kwargs: Any) -> dict[str, Any]:
        functions = [{"name": "look_up", "arguments": {"result": _text(call.prompt)}} for call in next(unread)[1:2]]
        return {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": f} for f in functions],
        }

    def completion_tokens(episode: PlannedEpisode) -> int:
        return sum(len(call.prompt) + call.reply_tokens for call in episode.calls) - PROMPT_TOKENS

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            machine.synchronize()
            marks.append(perf_counter())

    def end_as_planned(lengths: list[int], start: int, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        last = torch.tensor(lengths, device=ids.device) == ids.shape[1] - start + 1
        scores[:, tokenizer.eos_token_id] = torch.where(last, 1e4, -torch.inf)
        return scores

    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        planned = list(map(completion_tokens, steps[len(marks)]))
        assert list(map(len, completion_ids)) == planned, "TRL did other work than abbel"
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
            max_completion_length=max(map(completion_tokens, chain(*steps))),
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
            tools=[look_up],
            callbacks=[Clock()],
            peft_config=LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear") if rank else None,
        )
        trainer.remove_callback(PrinterCallback)
        generate = trainer.model.generate

        def generate_as_planned(**inputs: Any) -> torch.Tensor:
            processor = partial(
                end_as_planned, [left[0].reply_tokens for left in next(batches)], inputs["input_ids"].shape[1]
            )
            return generate(**inputs, logits_processor=LogitsProcessorList([processor]))

        trainer.model.generate = generate_as_planned
        trainer.training_step = around_pass_each(trainer.training_step)
        began = perf_counter()
        with patch("trl.trainer.grpo_trainer.parse_response", read_as_planned):
            trainer.train()
    return marks[-1] - [began, *marks][-2]
