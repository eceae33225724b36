"""What this machine has, and what it can train."""

import asyncio
import platform
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from abbel_cli.core.settings import PAPER_SETTINGS, TrainSettings
from abbel_cli.engines.launch import choose_engine
from abbel_cli.models.defaults import SHAPES, default_model, random_model
from abbel_cli.models.machine import GIB, Machine
from abbel_cli.runs.folder import RECORDED_PACKAGES
from abbel_cli.runs.plan import DEFAULT_LORA_RANK, training_memory
from abbel_cli.sandbox import Sandbox
from abbel_cli.util.errors import UserError, install_command
from abbel_cli.util.plugins import installed_versions

_PACKAGES = (*RECORDED_PACKAGES, "wandb", "pyserini", "faiss-cpu", "faiss-gpu-cu12")


def examine() -> dict[str, Any]:
    machine = Machine.detect()
    engine = choose_engine("auto", machine)
    advice = ["abbel train combolock" if machine.has_gpu else "abbel train demo"]
    if machine.has_gpu:
        advice.insert(0, "abbel doctor --check, which tries the training path on this card")
    if machine.has_gpu and engine != "vllm":
        advice.insert(0, f"{install_command('vllm')}, for several times faster sampling")
    if not machine.has_gpu and shutil.which("nvidia-smi"):
        advice.insert(0, "torch sees no GPU although NVIDIA's driver is installed: install a CUDA build of torch")
    missing = {name: f"not installed; {install_command(name)}" for name in _PACKAGES}
    return {
        "machine": {
            "device": machine.name,
            "memory": f"{machine.memory / GIB:.0f} GiB",
            "free disk": f"{shutil.disk_usage('.').free / GIB:.0f} GiB",
            "precision": machine.precision,
            "engine": engine,
            "default model": default_model(machine),
            "sandbox": _sandbox(),
        },
        "packages": {"python": platform.python_version(), **missing, **installed_versions(_PACKAGES)},
        "memory to train": _needs(machine),
        "next": dict(enumerate(advice, 1)),
    }


def _sandbox() -> str:
    try:
        asyncio.run((sandbox := Sandbox()).check())
    except UserError as problem:
        return str(problem)
    return f"works, with {sandbox.jail}"


def _needs(machine: Machine) -> dict[str, str]:
    needs = {}
    for shape in SHAPES:
        with TemporaryDirectory() as folder:
            source = random_model(shape, Path(folder))
            for how, rank in (("all weights", 0), ("LoRA", DEFAULT_LORA_RANK)):
                memory_plan = training_memory(source, machine, TrainSettings(**PAPER_SETTINGS), rank)
                needs[f"{shape}, {how}"] = (
                    f"about {memory_plan.min_bytes / GIB:.0f} GiB: {'fits' if memory_plan.fits else 'does not fit'}"
                )
    return needs
