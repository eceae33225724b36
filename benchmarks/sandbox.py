"""How fast ColBench submissions are scored, and whether scoring holds up anything else.

Each submission is its task's own reference. The last line printed is JSON.
"""

import asyncio
import json
import os
import time
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

from abbel_cli import Task
from abbel_cli.tasks.colbench.data import read_tasks
from abbel_cli.tasks.colbench.scoring import Scorer
from abbel_cli.util.concurrency import cancel, gather

TICK_S = 0.005
ENDLESS = "while True: pass"


def made_up(number: int) -> Task:
    source = f"def tally(words):\n    return {{word: (words.count(word), len(word) / {number}) for word in words}}"
    tests = {f"test{n}": f"tally({list('abracadabra'[:n])})" for n in range(1, 11)}
    return {"row": number, "ground_truth": source, "test_cases": tests}


async def timed_pass(scorer: Scorer, tasks: list[Task]) -> dict[str, float]:
    """Scores all the tasks at once, while a timer stands for the other episodes and records how late it wakes."""
    start, delays = time.perf_counter(), []
    scoring = asyncio.create_task(gather(scorer.score(task, task["ground_truth"]) for task in tasks))
    while not scoring.done():
        before = time.perf_counter()
        await asyncio.sleep(TICK_S)
        delays.append(time.perf_counter() - before - TICK_S)
    return {
        "per_second": len(tasks) / (time.perf_counter() - start),
        "solved": sum(verdict.pass_rate == 1 for verdict in scoring.result()),
        "median_loop_delay_ms": 1000 * median(delays),
        "worst_loop_delay_ms": 1000 * max(delays),
    }


async def measure(tasks: list[Task]) -> dict[str, object]:
    scorer = Scorer()
    await scorer.sandbox.check()
    uncached, cached = await timed_pass(scorer, tasks), await timed_pass(scorer, tasks)
    endless = [asyncio.create_task(scorer.score(tasks[0], ENDLESS)) for _ in range(2)]
    beside = await timed_pass(scorer, tasks[:100])
    await cancel(endless)
    passes = {"uncached": uncached, "cached": cached, "beside_two_endless_loops": beside}
    cores = len(os.sched_getaffinity(0))
    return {"submissions": len(tasks), "cores": cores, **passes, "submissions_per_second": cached["per_second"]}


def main(
    data: Annotated[Path | None, typer.Option(help="A file of ColBench tasks; by default, made-up ones.")] = None,
    submissions: Annotated[int, typer.Option(min=1, help="Tasks to score in each pass.")] = 500,
) -> None:
    tasks = read_tasks(data)[:submissions] if data else [made_up(number + 1) for number in range(submissions)]
    print(json.dumps(asyncio.run(measure(tasks))))


if __name__ == "__main__":
    typer.run(main)
