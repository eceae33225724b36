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

from abbel_cli.bench.job import BenchSetup, open_bench, peak_memory, summarize, time_steps
from abbel_cli.bench.settings import BenchSettings
from abbel_cli.commands.options import app_for
from abbel_cli.core.schema import validate
from abbel_cli.cpu.allocator import keep_freed_memory
from abbel_cli.engines.launch import open_sampler
from abbel_cli.models.machine import GIB
from abbel_cli.util.progress import Progress
from benchmarks.trl_peer import TOOL_TURNS, group_step, trl_step
from benchmarks.upstream import MICRO_BATCH, Upstream

Figures = dict[str, Any]
Contestant = Callable[[BenchSetup, int], dict[str, Figures]]
DEFAULTS = {"steps": 3}
PHASES = ("rollout", "sync", "update", "step")
STALENESS = 2
TRL_TASKS = {"trl": 1, "trl_tools": TOOL_TURNS}


async def upstreams(setup: BenchSetup, step: int) -> Figures:
    sleeps = setup.memory_plan.machine.has_gpu
    with (
        TemporaryDirectory() as scratch,
        open_sampler(setup.engine, setup.memory_plan, setup.settings.context, 1, sleeps) as sampler,
    ):
        sampler.backend.sleep()
        upstream = Upstream(setup.memory_plan, sampler, Path(scratch))
        await upstream.step(setup.warm_up(), rows_trained=2 * MICRO_BATCH)
        seconds = await upstream.step(setup.work(step))
        sampler.backend.wake()
        return seconds


def ours(setup: BenchSetup, step: int) -> dict[str, Figures]:
    groups = [group_step(setup.options.seed + step, setup.size[0], turns) for turns in TRL_TASKS.values()]
    lock, *others = asyncio.run(time_steps(setup, [setup.work(step), *groups], Progress()))
    memory = {"peak_memory_gib": peak_memory(setup.memory_plan.machine) / GIB}
    return {"abbel": lock | memory, **{f"abbel_as_{name}": figures for name, figures in zip(TRL_TASKS, others)}}


def upstream(setup: BenchSetup, step: int) -> dict[str, Figures]:
    return {"upstream": asyncio.run(upstreams(setup, step))}


def trl(setup: BenchSetup, step: int) -> dict[str, Figures]:
    found, warm_up = {}, group_step(-1, setup.size[0], median=2)
    for name, turns in TRL_TASKS.items():
        work = group_step(setup.options.seed + step, setup.size[0], turns)
        found[name] = {"step_s": trl_step(setup.memory_plan, warm_up, work)}
    return found


def stale(setup: BenchSetup, steps: int) -> dict[str, Figures]:
    ahead = replace(setup, settings=setup.settings.model_copy(update={"staleness": STALENESS}))
    timed = asyncio.run(time_steps(ahead, [setup.work(step) for step in range(steps)], Progress()))
    return {"stale": {f"{phase}_s": fmean(step[f"{phase}_s"] for step in timed) for phase in PHASES}}


def alone(contestant: Contestant, options: BenchSettings, step: int) -> dict[str, Figures]:
    """In a process of its own, so that none runs in the heap, or under the patches, that another has left."""
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        found = fresh.submit(_timed, contestant, options, step).result()
    print(json.dumps(found), file=sys.stderr, flush=True)
    return found


def unless_it_fails(peer: Contestant, options: BenchSettings, step: int) -> dict[str, Figures]:
    """Returns no figures for a peer that fails, as by running out of memory, so that the others' are kept."""
    try:
        return alone(peer, options, step)
    except Exception as error:
        print(f"{peer.__name__} failed, and is left out: {error!r}", file=sys.stderr, flush=True)
        return {}


def _timed(contestant: Contestant, options: BenchSettings, step: int) -> dict[str, Figures]:
    keep_freed_memory()  # As `abbel train` does, and for every contestant alike.
    with open_bench(options) as setup:
        return contestant(setup, step)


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
        alone(ours, options, step) | alone(upstream, options, step) | unless_it_fails(trl, options, step)
        for step in range(options.steps)
    ]
    ahead = alone(stale, options, options.steps)["stale"]
    phases = {phase: ratio(rounds, "upstream", "abbel", phase) for phase in PHASES}
    has_trl = all("trl" in one for one in rounds)
    peers = {name: ratio(rounds, name, f"abbel_as_{name}") if has_trl else {"ratio": None} for name in TRL_TASKS}
    own = [one["abbel"] for one in rounds]
    with open_bench(options) as setup:
        memory = {"peak_memory_gib": max(step["peak_memory_gib"] for step in own)}
        result = {**setup.describe(), "abbel": summarize(setup, own) | memory, "upstream": phases, **peers}
    ratios = {"stale_ratio": phases["step"]["theirs_s"] / ahead["step_s"]}
    ratios |= {f"{name}_ratio": peer["ratio"] for name, peer in peers.items()}
    print(json.dumps({**result, "stale": ahead, **ratios, "upstream_ratio": phases["step"]["ratio"]}))


if __name__ == "__main__":
    app_for(compare, BenchSettings, hide=["staleness"], defaults=DEFAULTS)()
