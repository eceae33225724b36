"""abbel's step against upstream's schedule and TRL's, in turn, on the same model, precision and call lengths.

Takes the flags of `abbel bench`. Each of --steps rounds has call lengths of its own. The last line printed is JSON.
"""

import asyncio
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from abbel_cli.bench.job import Rig, open_rig, peak_memory, summarize, time_steps
from abbel_cli.bench.settings import BenchSettings
from abbel_cli.commands.options import app_for
from abbel_cli.engines.launch import open_sampler
from abbel_cli.models.machine import GIB
from abbel_cli.progress import Progress
from abbel_cli.settings.recipe import validate
from benchmarks.trl_peer import single_turn_step, trl_step
from benchmarks.upstream import MICRO_BATCH, Upstream

Figures = dict[str, Any]
Contestant = Callable[[Rig, int], dict[str, Figures]]
DEFAULTS = {"steps": 3}
PHASES = ("rollout", "sync", "update", "step")
STALENESS = 2


async def upstreams(rig: Rig, step: int) -> Figures:
    sleeps = rig.budget.machine.has_gpu
    with (
        TemporaryDirectory() as scratch,
        open_sampler(rig.engine, rig.budget, rig.settings.context, 1, sleeps) as sampler,
    ):
        sampler.backend.sleep()
        upstream = Upstream(rig.budget, sampler, Path(scratch))
        await upstream.step(rig.warm_up(), rows_trained=2 * MICRO_BATCH)
        seconds = await upstream.step(rig.work(step))
        sampler.backend.wake()
        return seconds


def ours(rig: Rig, step: int) -> dict[str, Figures]:
    single_turn = single_turn_step(rig.options.seed + step, rig.size[0])
    lock, single = asyncio.run(time_steps(rig, [rig.work(step), single_turn], Progress()))
    return {"abbel": {**lock, "peak_memory_gib": peak_memory(rig.budget.machine) / GIB}, "abbel_single_turn": single}


def upstream(rig: Rig, step: int) -> dict[str, Figures]:
    return {"upstream": asyncio.run(upstreams(rig, step))}


def trl(rig: Rig, step: int) -> dict[str, Figures]:
    warm_up, work = single_turn_step(-1, rig.size[0], median=2), single_turn_step(rig.options.seed + step, rig.size[0])
    return {"trl": {"step_s": trl_step(rig.budget, warm_up, work)}}


def stale(rig: Rig, steps: int) -> dict[str, Figures]:
    ahead = replace(rig, settings=rig.settings.model_copy(update={"staleness": STALENESS}))
    timed = asyncio.run(time_steps(ahead, [rig.work(step) for step in range(steps)], Progress()))
    return {"stale": {f"{phase}_s": fmean(step[f"{phase}_s"] for step in timed) for phase in PHASES}}


def alone(contestant: Contestant, options: BenchSettings, step: int) -> dict[str, Figures]:
    """In a process of its own, so that none runs in the heap, or under the patches, that another has left."""
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        found = fresh.submit(_on_a_rig, contestant, options, step).result()
    print(json.dumps(found), file=sys.stderr, flush=True)
    return found


def _on_a_rig(contestant: Contestant, options: BenchSettings, step: int) -> dict[str, Figures]:
    with open_rig(options) as rig:
        return contestant(rig, step)


def ratio(rounds: Sequence[dict[str, Figures]], theirs: str, ours: str, phase: str = "step") -> Figures:
    """Of the mean times, with each round's own."""
    other, own = ([one[name][f"{phase}_s"] for one in rounds] for name in (theirs, ours))
    each = [round(a / b, 3) for a, b in zip(other, own)]
    print(f"{theirs} {phase:<8}{fmean(other):8.2f} s, abbel{fmean(own):8.2f} s: {sum(other) / sum(own):.2f}x {each}")
    return {"theirs_s": fmean(other), "abbel_s": fmean(own), "ratio": sum(other) / sum(own), "each": each}


def compare(*, flags: Mapping[str, Any]) -> None:
    """Time abbel's step, upstream's schedule and TRL's step in turn, --steps times."""
    options = validate(BenchSettings, {**DEFAULTS, **flags})
    rounds = [
        {name: found for one in (ours, upstream, trl) for name, found in alone(one, options, step).items()}
        for step in range(options.steps)
    ]
    ahead = alone(stale, options, options.steps)["stale"]
    phases = {phase: ratio(rounds, "upstream", "abbel", phase) for phase in PHASES}
    peer, own = ratio(rounds, "trl", "abbel_single_turn"), [one["abbel"] for one in rounds]
    with open_rig(options) as rig:
        memory = {"peak_memory_gib": max(step["peak_memory_gib"] for step in own)}
        result = {**rig.describe(), "abbel": summarize(rig, own) | memory, "upstream": phases, "trl": peer}
    ratios = {"stale_ratio": phases["step"]["theirs_s"] / ahead["step_s"], "trl_ratio": peer["ratio"]}
    print(json.dumps({**result, "stale": ahead, **ratios, "upstream_ratio": phases["step"]["ratio"]}))


if __name__ == "__main__":
    app_for(compare, BenchSettings, hide=["staleness"], defaults=DEFAULTS)()
