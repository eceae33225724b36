"""What saving and abbel's own Python cost a real training step. The last line printed is JSON."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from abbel_cli.runs.folder import Run
from benchmarks.commands import ABBEL, abbel

SAMPLES_PER_S = 20
_IN_A_STEP = re.compile(r"abbel_cli/(training/(loop|passes)|engines/sampler|agent/batch)\.py")


def saving(train: list[object], scratch: Path) -> dict[str, float]:
    """Both runs do the same work, so the difference is all that a checkpoint costs, the cores that it takes too."""
    lines = []
    for every in (1, 10**6):
        abbel(*train, "--save-every", every, "--keep-checkpoints", 1, "--out", scratch / str(every))
        lines.append(Run(scratch / str(every)).metrics()[1:])
    saved, unsaved = (fmean(line["step_s"] for line in steps) for steps in lines)
    return {"step_s": unsaved, "checkpoint_s": saved - unsaved, "waited_s": fmean(line["save_s"] for line in lines[0])}


def own_python(train: list[object], scratch: Path) -> dict[str, object]:
    """The samples whose innermost frame, native ones included, is abbel's, among those of all threads in steps."""
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--native", "--full-filenames", "--nolineno"]
    options = ["--format", "raw", "--rate", SAMPLES_PER_S, "--output", scratch / "stacks"]
    command = [*spy, *options, "--", ABBEL, *train, "--out", scratch / "sampled"]
    subprocess.run(list(map(str, command)), capture_output=True)
    samples, own = 0, Counter[str]()
    for line in (scratch / "stacks").read_text().splitlines():
        stack, count = line.rsplit(" ", 1)
        if _IN_A_STEP.search(stack):
            samples += int(count)
            if "/abbel_cli/" in (innermost := stack.rpartition(";")[2]):
                own[innermost.partition(" ")[0]] += int(count)
    return {"samples": samples, "share": own.total() / samples, "most": dict(own.most_common(5))}


def main(
    model: Annotated[str, typer.Argument(help="A model that can play, such as runs/demo/checkpoints/step_0.")],
    recipe: str = "demo",
    steps: Annotated[int, typer.Option(min=2)] = 10,
) -> None:
    train: list[object] = ["train", recipe, "--model", model, "--warm-start-steps", 0, "--steps", steps]
    train += ["--parser-model", "none"]
    with TemporaryDirectory() as scratch:
        print(json.dumps({"saving": saving(train, Path(scratch)), "own_python": own_python(train, Path(scratch))}))


if __name__ == "__main__":
    typer.run(main)
