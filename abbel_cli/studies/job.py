"""One `abbel study`: each run in a process of its own, as many at once as fit."""

import asyncio
import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from abbel_cli.agent.episode import check_budget
from abbel_cli.distributed.ranks import RankGroup
from abbel_cli.engines.clients import Clients
from abbel_cli.evaluation.sweep import EvalRequest, evaluate
from abbel_cli.runs.folder import Run
from abbel_cli.studies.design import Arm, Design
from abbel_cli.util.concurrency import gather
from abbel_cli.util.errors import UserError
from abbel_cli.util.files import lock_folder, write_text
from abbel_cli.util.progress import Progress
from abbel_cli.util.yaml_file import to_yaml

if TYPE_CHECKING:
    from abbel_cli.runs.plan import Plan

_MARKER = "study.json"
_GIB, _OPTIMIZER_BYTES = 2**30, 12


@dataclass(frozen=True)
class _Run:
    arm: Arm
    seed: int
    folder: Path


@dataclass(frozen=True)
class StudyResult:
    folders: list[Path]
    report: Path
    """Where its report belongs."""
    problems: list[str]


async def run_study(
    design: Design, out: Path | None, progress: Progress, workers: int | None = None, gpus: int = 1
) -> StudyResult:
    """Does what `out` still lacks. A run that fails is named among the problems, and the others go on."""
    out = (out or Path("runs") / design.name).resolve()
    with lock_folder(out, _MARKER):
        if design.is_served:
            return StudyResult(await _evaluate_served(design, out, progress), out / "report", [])
        return await _train_all(design, out, workers, gpus, progress)


def _begin(design: Design, out: Path) -> None:
    about = {"format": 1, "settings": [arm.name for arm in design.arms], "seeds": design.seeds}
    write_text(out / _MARKER, json.dumps({**about, "test_vary": design.test_vary}, indent=2, default=str))
    for folder in ("recipes", "logs"):
        (out / folder).mkdir(exist_ok=True)


def _write_recipe(arm: Arm, file: Path, **more: int) -> Path:
    values = {"env": arm.recipe.target, **arm.recipe.values, **more, "test": arm.recipe.test}
    write_text(file, to_yaml(json.loads(json.dumps(values, default=str))))
    return file


async def _evaluate_served(design: Design, out: Path, progress: Progress) -> list[Path]:
    """Evaluates a hosted model in each setting. Seeds then decide the tasks and samples."""
    _begin(design, out)
    folders = []
    for arm in design.arms:
        recipe = _write_recipe(arm, out / "recipes" / f"{arm.name}.yaml")
        cap = arm.recipe.for_evaluation({}).settings.max_cost
        share = {"max_cost": cap / len(design.arms) / len(design.seeds or [0])} if cap else {}
        for seed in design.seeds or [0]:
            folders.append(out / f"{arm.name}-seed{seed}")
            request = EvalRequest(str(recipe), flags={"seed": seed, **share}, out=folders[-1], vary=design.test_vary)
            await evaluate(request, progress)
    return folders


async def _train_all(design: Design, out: Path, workers: int | None, gpus: int, progress: Progress) -> StudyResult:
    runs = [
        _Run(arm, seed, out / f"{arm.name}-seed{seed}")
        for arm in design.arms
        for seed in design.seeds or [arm.recipe.for_training().settings.seed]
    ]
    slots = await _check_resources(runs, out, workers, gpus, progress)
    _begin(design, out)
    progress.begin(f"Runs, {len(slots)} at a time", len(runs))
    waiting, problems = iter(runs), list[str]()

    async def worker(variables: dict[str, str]) -> None:
        for run in waiting:
            alike = [one for one in runs if (one.seed, keys[one.arm.name]) == (run.seed, keys[run.arm.name])]
            log = out / "logs" / f"{run.folder.name}.log"
            progress.note(f"{run.folder.name} begins; see {log}.")
            if await _in_a_process(run, design, [one.folder for one in alike], variables, gpus, log):
                cause = log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("Error: ")
                problems.append(f"{run.folder.name} failed, as {log} shows: {cause[:300] or 'it was killed'}")
                progress.note(problems[-1])
            progress.advance()

    keys = {arm.name: arm.warm_start_key() for arm in design.arms}
    await gather(map(worker, slots))
    if not (folders := [run.folder for run in runs if run.folder.joinpath("eval").exists()]):
        raise UserError("\nError: ".join(problems))
    return StudyResult(folders, out / "report", problems)


async def _check_resources(
    runs: list[_Run], out: Path, workers: int | None, gpus: int, progress: Progress
) -> list[dict[str, str]]:
    """Refuses a run that cannot start, or a study too large for the disk. Returns each worker's variables."""
    import torch

    from abbel_cli.training.job import checked_job

    progress.begin("Checking the settings")
    disk = memory = 0
    plans = {}
    for run in runs:
        if run.arm.name not in plans or Run(run.folder).exists:
            async with Clients(ranks=RankGroup(size=gpus)) as clients:
                job = await checked_job(run.arm.recipe.overridden({"seed": run.seed}), Run(run.folder), clients)
                check_budget(job.game, job.settings, job.plan.chat)
            plans[run.arm.name] = job.plan
        need, sizes = _checkpoint_bytes(plans[run.arm.name]), plans[run.arm.name].memory_plan
        disk += max(need - sum(file.stat().st_size for file in run.folder.glob("checkpoints/**/*.safetensors")), 0)
        memory = max(memory, sizes.min_bytes + _GIB)
    if disk > (free := shutil.disk_usage(out).free):
        raise UserError(
            f"The study's checkpoints need about {disk / _GIB:.1f} GiB, and {free / _GIB:.1f} are free; "
            "free some, use LoRA or --keep-checkpoints, or pass another --out."
        )
    if cards := torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(cards)))).split(",")
        shares = [visible[start : start + gpus] for start in range(0, max(cards - gpus, 0) + 1, gpus)]
        return [{"CUDA_VISIBLE_DEVICES": ",".join(share)} for share in shares[: workers or len(runs)]]
    cores = torch.get_num_threads()
    count = min(workers or max(min(cores, psutil.virtual_memory().available // memory), 1), len(runs))
    return [{"OMP_NUM_THREADS": str(max(cores // count // gpus, 1))}] * count


def _checkpoint_bytes(plan: "Plan") -> int:
    settings, sizes = plan.settings, plan.memory_plan
    every = min(settings.save_every, settings.eval_every or settings.save_every)
    saved = min(-(-settings.steps // every), (settings.keep_checkpoints or settings.steps) + 1)
    optimizers = saved if settings.keep_optimizer == "all" else min(saved, 1)
    trained = sizes.trained_parameters * (saved * plan.machine.dtype.itemsize + optimizers * _OPTIMIZER_BYTES)
    return trained + (sizes.weights if settings.warm_start_steps else 0)


async def _in_a_process(
    run: _Run, design: Design, alike: list[Path], variables: dict[str, str], gpus: int, log: Path
) -> int:
    """Trains and evaluates one run. Returns the exit status."""
    recipe = _write_recipe(run.arm, run.folder.parent / "recipes" / f"{run.folder.name}.yaml", seed=run.seed)
    order = {"recipe": recipe, "out": run.folder, "alike": alike, "vary": design.test_vary}
    command = [
        sys.executable,
        "-P",
        "-m",
        "abbel_cli.studies.worker",
        json.dumps(order, default=str),
        str(os.getpid()),
        str(gpus),
    ]
    with log.open("ab") as output:
        streams: dict[str, Any] = {"stdin": asyncio.subprocess.DEVNULL, "stdout": output, "stderr": output}
        # In a session of its own, it gets one signal and not the terminal's too, which would cut its saving short.
        child = await asyncio.create_subprocess_exec(
            *command, env=os.environ | variables, start_new_session=True, **streams
        )
    try:
        return await child.wait()
    finally:
        if child.returncode is None:
            child.terminate()
            await child.wait()
