"""When each run of a study first reaches a success rate, from its own training episodes.

A run has reached it at the first step from which three steps running average that much. Its episodes and seconds are
those spent before that step. A `>` marks a run that ended first.
"""

from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import typer

from abbel_cli.runs.folder import Run

WINDOW = 3


def reached(lines: list[dict[str, Any]], success: float) -> str:
    starts = range(len(lines) - WINDOW + 1)
    first = next((n for n in starts if fmean(line["success"] for line in lines[n : n + WINDOW]) >= success), None)
    before, mark = (lines[: starts[-1]], ">") if first is None else (lines[:first], "")
    return f"{mark}{sum(line['episodes'] for line in before)} in {mark}{sum(line['step_s'] for line in before):.0f} s"


def main(study: Path, success: float = 0.9) -> None:
    for setting, folders in groupby(sorted(study.glob("*-seed*")), lambda folder: folder.name.rpartition("-seed")[0]):
        print(f"{setting}: {'; '.join(reached(Run(folder).metrics(), success) for folder in folders)}")


if __name__ == "__main__":
    typer.run(main)
