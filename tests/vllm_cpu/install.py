"""Installs vLLM's ordinary wheel without its CUDA dependencies, and the plugin that lets it run on a CPU."""

import importlib
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import requires
from pathlib import Path

VERSION = "0.36.0"  # The plugin replaces private names of exactly this release.
GPU_ONLY = ("torch", "nvidia", "PyNv", "flashinfer", "tilelang", "nvtx", "fastsafetensors", "instanttensor", "quack")
GPU_ONLY += ("tokenspeed", "humming")


def install(*arguments):
    subprocess.run(
        [sys.executable, "-m", "uv", "pip", "install", "-q", "--python", sys.executable, *arguments], check=True
    )


if (sys.platform, platform.machine()) == ("linux", "x86_64"):
    install("--no-deps", f"vllm=={VERSION}")
    importlib.invalidate_caches()
    needed = [line for line in requires("vllm") if "extra ==" not in line and not line.startswith(GPU_ONLY)]
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as overrides:
        overrides.write('torch; sys_platform == "never"\ntriton; sys_platform == "never"\n')
        overrides.flush()
        install("--override", overrides.name, *needed, "--editable", str(Path(__file__).parent))
