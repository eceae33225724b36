"""What belief grading costs a real step, and what staleness saves. The last line printed is JSON."""

import json
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from abbel_cli.runs.folder import Run
from benchmarks.commands import HAS_GPU, abbel

VARIANTS = {
    "plain": ["--grader", "none"],
    "domain": ["--grader", "domain", *([] if HAS_GPU else ["--parser-model", "none"])],
    "reconstruction": ["--grader", "reconstruction"],
    "staleness-2": ["--grader", "none", "--staleness", 2],
}


def main(
    recipe: str = "lock-abbel" if HAS_GPU else "demo",
    model: str = typer.Option(None, help="In place of the recipe's, such as runs/demo/checkpoints/step_0."),
    steps: int = 4,
    only: Annotated[list[str] | None, typer.Option(help="Variants to set beside `plain`; by default all.")] = None,
) -> None:
    common = ["--steps", steps, "--warm-start-steps", 0, "--kl-coef", 0.01, "--entropy-coef", 0.001]
    results = {}
    for name in ["plain", *(only or list(VARIANTS)[1:])]:
        with TemporaryDirectory() as run:
            abbel("train", recipe, *common, *VARIANTS[name], "--out", run, *(["--model", model] if model else []))
            lines = Run(Path(run)).metrics()
        # Every step counts, since stale episodes are played in earlier steps than their own.
        means = {key: fmean(line[key] for line in lines) for key in ("step_s", "rollout_s", "computed_tokens")}
        plain = results.get("plain", means)
        results[name] = {**means, **{f"{key}_ratio": means[key] / plain[key] for key in means}}
        print(name, json.dumps(results[name]), flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    typer.run(main)
