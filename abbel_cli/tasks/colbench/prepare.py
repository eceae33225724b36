"""`abbel prepare-data colbench`: write the three splits, and on request find the tasks that cannot be solved."""

from pathlib import Path
from typing import Any

from abbel_cli.core.records import Task
from abbel_cli.tasks.colbench import data as colbench
from abbel_cli.tasks.colbench.scoring import Scorer
from abbel_cli.tasks.prepared import preparing
from abbel_cli.util.concurrency import gather
from abbel_cli.util.progress import Progress


async def prepare_colbench(
    source: Path | None, test_source: Path | None, out: Path, check: bool, progress: Progress
) -> dict[str, Any]:
    """Returns each split's size and, after a check, the tasks whose own reference does not score 1."""
    with preparing(out, colbench.KIND) as draft:
        progress.begin("Reading the tasks")
        splits = colbench.load(source, progress, test_source).splits
        draft.facts["tasks"] = {split: draft.write_rows(f"{split}.jsonl", tasks) for split, tasks in splits.items()}
        if check:
            draft.facts["faulty"] = await _faulty(splits, progress)
    return draft.facts


async def _faulty(splits: dict[str, list[Task]], progress: Progress) -> list[dict[str, Any]]:
    scorer = Scorer()
    await scorer.sandbox.check()
    progress.begin("Scoring each reference against itself", sum(map(len, splits.values())))

    async def verdict(split: str, task: Task) -> dict[str, Any]:
        result = await scorer.score(task, task["ground_truth"])
        progress.advance()
        return {"split": split, "row": task["row"], "pass_rate": result.pass_rate, "cause": result.cause}

    verdicts = await gather(verdict(split, task) for split, tasks in splits.items() for task in tasks)
    return [found for found in verdicts if found["cause"]]
