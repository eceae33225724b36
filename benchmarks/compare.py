"""abbel's step against upstream's schedule and TRL's, in turn, on the same model, precision and call lengths.

Takes the flags of `abbel bench`. Each of --steps rounds has call lengths of its own. The last line printed is JSON.
"""

import asyncio
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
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
from benchmarks.upstream import Upstream

Figures = dict[str, Any]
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
        await upstream.step(rig.warm_up())
        seconds = await upstream.step(rig.work(step))
        sampler.backend.wake()
        return seconds


def one_round(rig: Rig, step: int) -> dict[str, Figures]:
    found = {}

    def record(name: str, figures: Figures) -> None:
        found[name] = figures
        print(f"round {step + 1}, {name}: {json.dumps(figures)}", file=sys.stderr, flush=True)
        rig.budget.machine.release_memory()

    single_turn = single_turn_step(rig.options.seed + step, rig.size[0])
    lock, single = asyncio.run(time_steps(rig, [rig.work(step), single_turn], Progress()))
    record("abbel", lock)
    record("abbel_single_turn", single)
    record("upstream", asyncio.run(upstreams(rig, step)))
    warm_up = single_turn_step(-1, rig.size[0], median=2)
    record("trl", {"step_s": trl_step(rig.budget, warm_up, single_turn)})
    return found


def ratio(rounds: Sequence[dict[str, Figures]], theirs: str, ours: str, phase: str = "step") -> Figures:
    """Of the mean times, with each round's own."""
    other, own = ([one[name][f"{phase}_s"] for one in rounds] for name in (theirs, ours))
    each = [round(a / b, 3) for a, b in zip(other, own)]
    print(f"{theirs} {phase:<8}{fmean(other):8.2f} s, abbel{fmean(own):8.2f} s: {sum(other) / sum(own):.2f}x {each}")
    return {"theirs_s": fmean(other), "abbel_s": fmean(own), "ratio": sum(other) / sum(own), "each": each}


def compare(*, flags: Mapping[str, Any]) -> None:
    """Time abbel's step, upstream's schedule and TRL's step in turn, --steps times."""
    options = validate(BenchSettings, {**DEFAULTS, **flags})
    with open_rig(options) as rig:
        print(json.dumps(rig.describe()), file=sys.stderr)
        rounds = [one_round(rig, step) for step in range(options.steps)]
        ahead = replace(rig, settings=rig.settings.model_copy(update={"staleness": STALENESS}))
        stale = asyncio.run(time_steps(ahead, [rig.work(step) for step in range(options.steps)], Progress()))
        result = {**rig.describe(), "abbel": summarize(rig, [one["abbel"] for one in rounds])}
    phases = {phase: ratio(rounds, "upstream", "abbel", phase) for phase in PHASES}
    trl, stale_s = ratio(rounds, "trl", "abbel_single_turn"), fmean(step["step_s"] for step in stale)
    result |= {"upstream": phases, "trl": trl, "stale_step_s": stale_s}
    result |= {"peak_memory_gib": peak_memory(rig.budget.machine) / GIB}
    ratios = {"stale_ratio": phases["step"]["theirs_s"] / stale_s, "trl_ratio": trl["ratio"]}
    print(json.dumps({**result, **ratios, "upstream_ratio": phases["step"]["ratio"]}))


if __name__ == "__main__":
    app_for(compare, BenchSettings, hide=["staleness"], defaults=DEFAULTS)()
