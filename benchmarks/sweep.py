"""One sweep of eight LoRA checkpoints on vLLM, against one launch for each. The last line printed is JSON."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from benchmarks.commands import HAS_GPU, abbel

CHECKPOINTS = 8


def main(
    recipe: str = "lock-abbel" if HAS_GPU else "demo",
    model: str = typer.Option(None, help="In place of the recipe's, such as runs/demo/checkpoints/step_0."),
    episodes: int = 128 if HAS_GPU else 16,
) -> None:
    with TemporaryDirectory() as scratch:
        run, steps = Path(scratch, "run"), range(1, CHECKPOINTS + 1)
        training = [
            "--steps",
            CHECKPOINTS,
            "--save-every",
            1,
            "--tasks-per-step",
            1,
            "--lora-rank",
            32,
            "--grader",
            "none",
        ]
        abbel("train", recipe, *training, "--warm-start-steps", 0, "--out", run, *(["--model", model] if model else []))

        def evaluate(name: str, *chosen: int) -> float:
            flags = ["--engine", "vllm", "--episodes", episodes, "--steps", ",".join(map(str, chosen))]
            return abbel("eval", "--ckpts", run, *flags, "--out", Path(scratch, name))[1]

        launches = sum(evaluate(f"alone-{step}", step) for step in steps)
        sweep = evaluate("sweep", *steps)
    print(json.dumps({"episodes": episodes, "launches_s": launches, "sweep_s": sweep, "ratio": launches / sweep}))


if __name__ == "__main__":
    typer.run(main)
