"""How long a report takes to build, and its page to open in headless Chromium, for two sizes of evaluation.

The episodes are synthetic, and as long as the paper's lock test. The last line printed is JSON.
"""

import json
import os
import random
import shutil
import string
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from playwright.sync_api import sync_playwright

from abbel_cli.core.records import Call, Episode, Turn
from abbel_cli.evaluation.store import EvalStore, RowId

STEPS = range(0, 160, 20)
HORIZON = 16
OPENINGS = 3


def episode(index: int, rng: random.Random, words: list[str]) -> Episode:
    """About 11 turns, each with a belief of 60 random words of which 10 change."""
    length, belief = rng.randint(6, HORIZON), rng.choices(words, k=60)
    played = Episode(env="synthetic", mode="abbel", index=index, task={"secret": index}, end="finished")
    played.success, played.max_turns, played.metrics = length < HORIZON, HORIZON, {"regret": length}
    played.reward = 1 - length / HORIZON
    for turn in range(length):
        for place in rng.sample(range(len(belief)), 10):
            belief[place] = rng.choice(words)
        text, seen = " ".join(belief), " ".join(rng.choices(words, k=12))
        played.turns.append(Turn(action=rng.choice(words), observation=seen, belief=text, belief_tokens=100))
        for kind in ("action", "belief"):
            messages = [{"role": "user", "content": 3 * text}]
            sizes = {"prompt_tokens": rng.randint(300, 400), "reply_tokens": rng.randint(100, 200)}
            played.calls.append(Call(kind=kind, turn=turn, messages=messages, reply=text, **sizes))
    return played


def write_evaluation(folder: Path, episodes: int) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(2000)]
    with EvalStore.open(folder) as store:
        for place, step in enumerate(STEPS):
            cell = RowId("synthetic", "synthetic", "abbel", step, "run")
            store.begin(cell, {"seed": 0, "weights": str(step)}, [], {})
            for index in range(len(range(place, episodes, len(STEPS)))):
                cell.label(played := episode(index, rng, words))
                store.add(played)


def build(folder: Path) -> dict[str, float]:
    """The whole command, in a process of its own."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "abbel_cli", "report", folder], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("abbel report failed.")
    return {"build_s": time.perf_counter() - start, "peak_memory_mb": usage.ru_maxrss / 1e3}


def open_page(page_file: Path) -> dict[str, float]:
    """From navigation until the page has loaded and shows its first transcript; then the last episode, on a click."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        sys.exit("Chromium is not on PATH; install it.")
    seconds = []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        for _ in range(OPENINGS):
            page = browser.new_context(offline=True).new_page()
            start = time.perf_counter()
            page.goto(page_file.as_uri())
            page.wait_for_selector("#transcript tbody tr", state="attached")
            seconds.append(time.perf_counter() - start)
            listed = int(page.inner_text("#count").rpartition(" ")[2].replace(",", ""))
            start = time.perf_counter()
            page.select_option("#step", str(STEPS[-1]))
            page.wait_for_selector(f"#transcript h3:has-text('step {STEPS[-1]}')", state="attached")
            filter_s = time.perf_counter() - start
            page.context.close()
    return {"open_s": median(seconds), "filter_s": filter_s, "episodes_in_page": listed}


def measure(episodes: int) -> dict[str, float]:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch) / "evaluation"
        write_evaluation(folder, episodes)
        figures = {"episodes": episodes, "input_mb": (folder / "episodes.jsonl").stat().st_size / 1e6, **build(folder)}
        page = folder / "report" / "report.html"
        return {**figures, "page_mb": page.stat().st_size / 1e6, **open_page(page)}


def main(
    episodes: Annotated[int, typer.Option(min=32, help="The larger size; the other is a quarter.")] = 10_000,
) -> None:
    """Time `abbel report` and its page."""
    quarter, full = measure(episodes // 4), measure(episodes)
    growth = {f"{name}_growth": full[name] / quarter[name] for name in ("input_mb", "build_s", "peak_memory_mb")}
    print(json.dumps({**full, "quarter": quarter, **growth}))


if __name__ == "__main__":
    typer.run(main)
