"""Each command on a small job and on a much larger one. The last line printed is JSON.

The model is a tiny one, so that abbel's own costs show, and not the model's. `work` counts the job: tokens of all
calls for training, and otherwise episodes, steps, calls, turns or rows.
"""

import json
import os
import subprocess
import sys
import tarfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated, Any

import typer

from abbel_cli.runs.folder import Run
from benchmarks.report import write_evaluation
from tests.support.colbench import write_tasks
from tests.support.provider import serving
from tests.support.qa import free_port, write_corpus, write_questions

Figures = dict[str, float]
ABBEL = str(Path(sys.executable).with_name("abbel"))
CALLS_PER_EPISODE = 22
ROOT = Path(__file__).resolve().parents[1]
WRITE_MODEL = "from tests.support.models import write_model; write_model('./tiny', max_position_embeddings=32768)"
LOCK = ["demo", "--model", "warm/checkpoints/step_0", "--warm-start-steps", 0, "--parser-model", "none"]


def timed(*args: object) -> Figures:
    began = perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, args)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    said = process.stderr.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(said)
    return {"seconds": perf_counter() - began, "peak_mb": usage.ru_maxrss / 1e3}


def abbel(*args: object) -> Figures:
    return timed(ABBEL, *args)


def written(write: Callable[[Path, int], Path], rows: int) -> Path:
    """By another process, since every child's peak starts from this one's."""
    with ProcessPoolExecutor(1) as apart:
        return apart.submit(write, Path(f"{write.__name__}-{rows}.jsonl"), rows).result()


def one_step(name: str, *args: object) -> Figures:
    figures = abbel("train", *args, "--steps", 1, "--out", name)
    (line,) = Run(Path(name)).metrics()
    return {**figures, "step_s": line["step_s"], "work": line["batch_tokens"]}


def full_context(turns: int) -> Figures:
    lock = ["--vocab", "0123456789", "--length", 8, "--max-attempts", turns, "--tasks-per-step", 4]
    return one_step(f"full-{turns}", *LOCK, *lock, "--mode", "full", "--grader", "none", "--kl-coef", 0.01)


def qa(objectives: int) -> Figures:
    flags = ["--data", write_questions(Path("qa.jsonl"), 2000), "--objectives", objectives, "--tasks-per-step", 4]
    model = ["--model", "tiny", "--warm-start-steps", 2, "--max-reply-tokens", 16, "--max-prompt-tokens", 8192]
    return one_step(f"qa-{objectives}", "qa", *flags, *model)


def graded(tasks: int) -> Figures:
    return one_step(f"graded-{tasks}", *LOCK, "--tasks-per-step", tasks, "--grader", "reconstruction")


def api_train(tasks: int) -> Figures:
    settings = f"model={LOCK[2]!r}, warm_start_steps=0, grader=None, steps=1, tasks_per_step={tasks}"
    return {**timed("-c", f"import abbel_cli; abbel_cli.train('demo', {settings})"), "work": tasks}


def saving(steps: int) -> Figures:
    flags = ["--tasks-per-step", 1, "--save-every", 1, "--steps", steps]
    return {**abbel("train", *LOCK, *flags, "--out", f"saved-{steps}"), "work": steps}


def resume(steps: int) -> Figures:
    return {**abbel("train", f"saved-{steps}", "--steps", steps + 1, "--out", f"saved-{steps}"), "work": steps}


def sweep(episodes: int) -> Figures:
    flags = ["--steps", "0,1,2", "--episodes", episodes, "--out", f"sweep-{episodes}"]
    return {**abbel("eval", "--ckpts", "warm", *flags), "work": episodes}


def api_evaluate(episodes: int) -> Figures:
    call = f"abbel_cli.evaluate(ckpts='warm', steps=[0, 1, 2], episodes={episodes}, out='evaluated-{episodes}')"
    return {**timed("-c", f"import abbel_cli; {call}"), "work": episodes}


def report(calls: int) -> Figures:
    write_evaluation(folder := Path(f"calls-{calls}"), calls // CALLS_PER_EPISODE)
    figures = abbel("report", folder)
    (folder / "episodes.jsonl").unlink()
    return {**figures, "work": calls}


def prepare(questions: int) -> Figures:
    source = written(write_questions, questions)
    return {**abbel("prepare-data", "qa", "--from", source, "--out", f"data-{questions}"), "work": questions}


def prepare_colbench(tasks: int) -> Figures:
    source = write_tasks(Path(f"tasks-{tasks}.jsonl"), range(tasks))
    return {**abbel("prepare-data", "colbench", "--from", source, "--check", "--out", f"cb-{tasks}"), "work": tasks}


def prepare_wiki(passages: int) -> Figures:
    (folder := Path(f"wiki-{passages}")).mkdir()
    with tarfile.open(folder / "wiki-18.jsonl.gz", "w:gz", compresslevel=1) as archive:
        archive.add(written(write_corpus, passages), "wiki_dump.jsonl")
    flags = ["--from", folder, "--index", "none", "--out", folder / "out"]
    return {**abbel("prepare-data", "wiki18", *flags), "work": passages}


def retriever(passages: int) -> Figures:
    """Indexing and starting. The server's memory is its own, and is not in the peak."""
    port = ["--port", free_port()]
    figures = abbel("retriever", "up", "--corpus", written(write_corpus, passages), *port)
    try:
        return {**figures, "search_s": abbel("retriever", "search", "Land7", *port)["seconds"], "work": passages}
    finally:
        abbel("retriever", "down", *port)


def colbench(episodes: int) -> Figures:
    """Each episode asks one question, and submits code that the sandbox scores."""

    def answer(body: dict[str, Any]) -> str:
        if body["model"] == "user":
            return "It depends on the weight."
        asked = "depends on the weight" in json.dumps(body)
        return "<code>def shipping(weight, express): return weight</code>" if asked else "<ask>How?</ask>"

    with serving(answer) as server:
        models = ["--model", "m", "--base-url", server.url, "--simulator-model", "user", "--simulator-url", server.url]
        flags = ["--data", write_tasks(Path("tasks.jsonl"), range(episodes)), "--episodes", episodes, "--mode", "full"]
        return {**abbel("eval", "colbench", *models, *flags, "--out", f"colbench-{episodes}"), "work": episodes}


def frontier(episodes: int) -> Figures:
    with serving(lambda body: "<answer>xylyl</answer><belief>Not xylyl.</belief>") as server:
        flags = ["--model", "m", "--base-url", server.url, "--episodes", episodes, "--out", f"frontier-{episodes}"]
        return {**abbel("frontier-eval", "wordle", *flags), "work": episodes}


def belief_memory(turns: int) -> Figures:
    with serving(lambda body: "<belief>Nothing so far.</belief>") as server:
        memory = f"abbel_cli.BeliefMemory({server.url!r}, 'm', instructions='Explore.', task='Find the key.')"
        loop = f"for turn in range({turns}): memory.observe('look', f'Room {{turn}} is empty.')"
        return {**timed("-c", f"import abbel_cli; memory = {memory}\n{loop}"), "work": turns}


def env_check(tasks: int) -> Figures:
    return {**abbel("env", "check", "combolock", "--check-tasks", tasks), "work": tasks}


JOBS: dict[Callable[[int], Figures], tuple[int, int]] = {
    full_context: (12, 120),
    qa: (2, 16),
    graded: (16, 160),
    api_train: (16, 160),
    saving: (14, 140),
    resume: (14, 140),
    sweep: (102, 1024),
    api_evaluate: (102, 1024),
    report: (100_000, 1_000_000),
    prepare: (50_000, 500_000),
    prepare_colbench: (100, 1000),
    prepare_wiki: (100_000, 1_000_000),
    retriever: (100_000, 1_000_000),
    colbench: (102, 1024),
    frontier: (40, 400),
    belief_memory: (100, 1000),
    env_check: (8, 80),
}


def main(only: Annotated[list[str] | None, typer.Option(help="Jobs to time; by default all.")] = None) -> None:
    results: dict[str, object] = {}
    with TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["XDG_CACHE_HOME"] = scratch
        # Not in this process, whose size every child's peak would start from.
        timed("-c", f"import sys; sys.path.append({str(ROOT)!r}); {WRITE_MODEL}")
        warm = ["--warm-start-steps", 60, "--warm-start-lr", 0.02, "--steps", 2, "--save-every", 1]
        abbel("train", "demo", "--model", "tiny", *warm, "--out", "warm")
        for job, sizes in JOBS.items():
            if job.__name__ in (only or [job.__name__]):
                results[job.__name__] = {size: job(size) for size in sizes}
                print(job.__name__, json.dumps(results[job.__name__]), file=sys.stderr, flush=True)
        for args in (["play", "warm"], ["export", "warm", "--out", "plain"], ["doctor"], ["env", "list"]):
            results[args[0]] = abbel(*args)
    for usage in ("--help", "train combolock --help", "train qa --help", "frontier-eval --help", "train combolock --x"):
        command = [ABBEL, *usage.split()]
        results[usage] = sorted(_seconds(command) for _ in range(5))[2]
    print(json.dumps(results))


def _seconds(command: list[str]) -> float:
    began = perf_counter()
    subprocess.run(command, capture_output=True)
    return perf_counter() - began


if __name__ == "__main__":
    typer.run(main)
