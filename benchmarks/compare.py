"""abbel's step against upstream's schedule and TRL's, in one run, on the same model, precision and call lengths.

Takes the flags of `abbel bench`. The last line printed is JSON.
"""

import asyncio
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from abbel_cli.bench.job import Rig, open_rig, peak_memory
from abbel_cli.bench.replay import replay_step
from abbel_cli.bench.settings import BenchSettings
from abbel_cli.bench.workload import PlannedEpisode
from abbel_cli.commands.options import app_for
from abbel_cli.engines.launch import open_sampler
from abbel_cli.models.machine import GIB
from abbel_cli.settings.recipe import validate
from abbel_cli.training.stack import open_stack
from benchmarks.trl_peer import single_turn_step, trl_step
from benchmarks.upstream import Upstream

Seconds = dict[str, float]


async def ours(rig: Rig, step: int, work: list[PlannedEpisode] | None = None) -> Seconds:
    with open_stack(rig.engine, rig.budget, rig.settings) as stack:
        stack.sync()
        await replay_step(stack, rig.warm_up())
        return (await replay_step(stack, work or rig.work(step)))[0]


def against_trl(rig: Rig) -> dict[str, Any]:
    """TRL needs a tokenizer, so a random-weight shape has no ratio."""
    if rig.budget.source.random_weights:
        return {"trl_ratio": None}
    pairs = []
    for step in range(rig.options.steps):
        work = single_turn_step(rig.budget, rig.options.seed + step, rig.size[0])
        mine = asyncio.run(ours(rig, step, work))["step_s"]
        rig.budget.machine.release_memory()
        pairs.append((mine, trl_step(rig.budget, single_turn_step(rig.budget, -1, rig.size[0], median=2), work)))
        rig.budget.machine.release_memory()
    mine, theirs = map(fmean, zip(*pairs))
    print(f"single turn: TRL {theirs:.2f} s, abbel {mine:.2f} s, ratio {theirs / mine:.2f}")
    seconds = {"abbel_s": mine, "trl_s": theirs}
    return {"single_turn": seconds, "trl_ratio_each": [b / a for a, b in pairs], "trl_ratio": theirs / mine}


async def upstreams(rig: Rig, step: int) -> Seconds:
    sleeps = rig.budget.machine.has_gpu
    with (
        TemporaryDirectory() as scratch,
        open_sampler(rig.engine, rig.budget, rig.settings.context, 1, sleeps) as sampler,
    ):
        sampler.backend.sleep()
        upstream = Upstream(rig.budget, sampler, Path(scratch))
        await upstream.step(rig.warm_up())
        seconds = await upstream.step(rig.work(step))
        sampler.backend.wake()
        return seconds


def compare(*, flags: Mapping[str, Any]) -> None:
    """Time abbel's step and upstream's schedule in turn, --steps times."""
    options = validate(BenchSettings, flags)
    times: dict[str, list[Seconds]] = {"abbel": [], "upstream": []}
    with open_rig(options) as rig:
        print(json.dumps(rig.describe()), file=sys.stderr)
        for step in range(options.steps):
            for name, contestant in (("abbel", ours), ("upstream", upstreams)):
                times[name].append(asyncio.run(contestant(rig, step)))
                print(f"{name}, step {step + 1}: {times[name][-1]['step_s']:.1f} s", file=sys.stderr, flush=True)
                rig.budget.machine.release_memory()
        calls = fmean(sum(len(episode.calls) for episode in rig.work(step)) for step in range(options.steps))
        trl = against_trl(rig)
    mean = {name: {phase: fmean(run[phase] for run in runs) for phase in runs[0]} for name, runs in times.items()}
    ratios = {phase.removesuffix("_s"): mean["upstream"][phase] / mean["abbel"][phase] for phase in mean["abbel"]}
    print(f"{'phase':<10}{'upstream s':>12}{'abbel s':>12}{'ratio':>8}")
    for phase, ratio in ratios.items():
        print(f"{phase:<10}{mean['upstream'][f'{phase}_s']:>12.2f}{mean['abbel'][f'{phase}_s']:>12.2f}{ratio:>8.2f}")
    each = [theirs["step_s"] / mine["step_s"] for mine, theirs in zip(*times.values())]
    result = {**rig.describe(), "calls": calls, **mean, "ratios": ratios, "upstream_ratio_each": each, **trl}
    print(
        json.dumps(
            {**result, "peak_memory_gib": peak_memory(rig.budget.machine) / GIB, "upstream_ratio": ratios["step"]}
        )
    )


if __name__ == "__main__":
    app_for(compare, BenchSettings)()
