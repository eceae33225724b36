"""How long a report takes to build, and its page to open and search in headless Chromium, for two sizes of evaluation.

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
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from playwright.sync_api import Page, sync_playwright

from abbel_cli.core.records import Call, Episode, Turn
from abbel_cli.evaluation.store import EvalStore, RowId
from abbel_cli.runs.fingerprint import Fingerprint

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
            fingerprint = asdict(Fingerprint(models={"model": str(step)}))
            store.begin(cell, {"settings": {"seed": 0}, "fingerprint": fingerprint, "baselines": {}})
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


def timed(page: Page, action: Callable[[], object], done: str) -> float:
    """From an action until the page has drawn something that matches the selector `done`."""
    start = time.perf_counter()
    action()
    page.wait_for_function("done => document.querySelector(done)", arg=done)
    return time.perf_counter() - start


def use_page(page: Page, page_file: Path) -> dict[str, float]:
    """The first search includes unpacking all the text. The second finds nothing, so it reads every episode whole."""
    seconds = {"open_s": timed(page, lambda: page.goto(f"{page_file.as_uri()}#view=episodes"), ".turn")}
    listed = int(page.inner_text("#count").rpartition(" ")[2].replace(",", ""))
    word = page.locator('[data-name="observation"] .text').first.inner_text().split()[0]
    return seconds | {
        "calls_s": timed(page, page.locator(".turn-head").first.click, ".call"),
        "first_search_s": timed(page, lambda: page.fill("#search", word), "mark"),
        "next_search_s": timed(page, lambda: page.fill("#search", "nowhere at all"), "#list:empty"),
        "episodes_in_page": listed,
    }


def open_page(page_file: Path) -> dict[str, float]:
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        sys.exit("Chromium is not on PATH; install it.")
    trials = []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        for _ in range(OPENINGS):
            with browser.new_context(offline=True, bypass_csp=True) as context:  # The waiting runs a script.
                trials.append(use_page(context.new_page(), page_file))
    return {name: median(trial[name] for trial in trials) for name in trials[0]}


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
