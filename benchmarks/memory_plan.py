"""The memory plan for a GPU, against the real update on a scale model. It needs no GPU, and prints a JSON line a case.

Widths, vocabulary, LoRA rank and tokens are all 1/16 of the real ones, so every tensor is 1/256 of its size. Several
ranks use torch's fake process group. The engine's share is the plan's own: it is not measured here.
"""

import json
import random
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import typer
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from abbel_cli.bench.allocations import with_peak_bytes
from abbel_cli.core.records import Tokens
from abbel_cli.core.settings import PAPER_SETTINGS, TrainSettings
from abbel_cli.distributed.ranks import RankGroup
from abbel_cli.learner import gradients, policy
from abbel_cli.learner.learner import Learner
from abbel_cli.learner.objective import Objective
from abbel_cli.learner.optimizer import Optimizer
from abbel_cli.learner.packing import TrainingSample
from abbel_cli.learner.tree_attention import VarlenLayout
from abbel_cli.models.defaults import SHAPES
from abbel_cli.models.machine import GIB, Machine
from abbel_cli.models.memory_plan import MemoryPlan, head_logits
from abbel_cli.models.source import ModelSource
from abbel_cli.runs.plan import training_memory
from abbel_cli.training.losses import clipped

SCALE = 16
_14B = {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 48, "num_attention_heads": 40}
MODELS = SHAPES | {"qwen2.5-14b": SHAPES["qwen2.5-7b"] | _14B | {"num_key_value_heads": 8}}
CASES = [
    "qwen2.5-7b,23,1,32",
    "qwen2.5-7b,79,1,32",
    "qwen2.5-7b,39,2,32",
    "qwen2.5-1.5b,79,1,0",
    "qwen2.5-7b,79,4,0",
    "qwen2.5-14b,79,8,0",
]


class _Flash(torch.autograd.Function):
    """Keeps what FlashAttention keeps. Its values do not matter here."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value, output := query.clone())
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient.clone(), *map(torch.zeros_like, ctx.saved_tensors[1:3])


@contextmanager
def _fake_ranks(size: int) -> Iterator[RankGroup]:
    ranks = RankGroup()
    with ExitStack() as stack:
        if size > 1:
            dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
            stack.callback(dist.destroy_process_group)
            ranks.size, ranks.all_gather = size, lambda value: [value] * size
        yield ranks


def _source(folder: Path, config: dict[str, Any]) -> ModelSource:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return ModelSource(folder.name, folder, random_weights=True)


def _scaled_learner(plan: MemoryPlan, source: ModelSource) -> Learner:
    sleeps, machine = plan.must_sleep(), Machine(torch.device("cpu"), torch.bfloat16, GIB, "cpu", plan.machine.ranks)
    layout = partial(VarlenLayout, kernel=lambda *arguments, **_: _Flash.apply(*arguments[:3]))
    with (
        patch.object(policy, "choose_layout", lambda *_: ("varlen", layout)),
        patch.object(gradients, "head_logits", lambda _: head_logits(plan.machine) // SCALE**2),
    ):
        model = policy.Policy(source, machine, plan.lora_rank // SCALE, True, compile=plan.compile)
        assert model.compiled == plan.compile, model.compile_failure
        sizes = plan.micro_batch_tokens(sleeps) // SCALE, plan.stored_tokens(sleeps) // SCALE
        accumulator = gradients.GradientAccumulator(model, Objective(clipped, 0.01, 0.001), *sizes)
    return Learner(accumulator, Optimizer(model.trainable(), 0.0, 0.0, 1.0, machine.ranks))


def _held(learner: Learner, without_frozen: bool) -> int:
    models, optimizer = {learner.policy.model, learner.policy.reference}, learner.optimizer
    tensors = [w for model in models for w in model.parameters() if w.requires_grad or not without_frozen]
    tensors += [*optimizer.masters.values(), *(x for state in optimizer.adam.state.values() for x in state.values())]
    return sum((x.to_local() if hasattr(x, "to_local") else x).nbytes for x in tensors)


def measure(case: str, compile: bool = False) -> dict[str, Any]:
    """Returns the planned and measured GiB of a case: a shape, the card's free GiB, the ranks and the LoRA rank."""
    shape, gib, size, rank = case.split(",")
    config, rng = MODELS[shape], random.Random(0)
    small = config | {name: config[name] // SCALE for name in ("hidden_size", "intermediate_size", "vocab_size")}
    with (
        TemporaryDirectory() as folder,
        _fake_ranks(int(size)) as ranks,
        patch.object(gradients, "_SHORTEST_PREFIX", 2),
    ):
        card = Machine(torch.device("cuda"), torch.bfloat16, int(float(gib) * GIB), "a card", ranks)
        settings = TrainSettings(**PAPER_SETTINGS, engine="vllm", compile=compile)
        plan = training_memory(_source(Path(folder, "real"), config), card, settings, int(rank))
        learner, sleeps = _scaled_learner(plan, _source(Path(folder, "small"), small)), plan.must_sleep()

        def some(tokens: int) -> list[int]:
            return rng.choices(range(small["vocab_size"]), k=tokens // SCALE)

        rules, calls = some(200), 2 * plan.micro_batch_tokens(sleeps) // 350 * ranks.size
        samples = [TrainingSample(Tokens(rules + some(150), some(250), []), 1.0) for _ in range(calls)]
        held = _held(learner, plan.shares_weights) * SCALE**2 + (0 if sleeps else plan.engine)
        added = with_peak_bytes(learner.policy.machine, lambda: learner.backward(samples))[1] * SCALE**2
    planned_held = plan.learner + (0 if sleeps else plan.engine)
    figures = {"planned_update": plan.peak(sleeps) - planned_held, "measured_update": added}
    figures |= {"planned": plan.peak(sleeps), "measured": held + added}
    about = {"case": case, "compile": compile, "fits": plan.fits, "sleeps": sleeps}
    return about | {name: round(value / GIB, 2) for name, value in figures.items()}


def main(case: list[str] = CASES, compile: bool = False) -> None:
    """Measure each --case SHAPE,GIB,RANKS,LORA_RANK."""
    for one in case:
        with ProcessPoolExecutor(1, get_context("fork")) as fresh:  # A second profile in one process counts too little.
            print(json.dumps(fresh.submit(measure, one, compile).result()), flush=True)


if __name__ == "__main__":
    typer.run(main)
