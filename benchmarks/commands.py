"""Running `abbel` as users do, for benchmarks that time whole commands."""

import json
import os
import subprocess
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

ABBEL = str(Path(sys.executable).with_name("abbel"))
HAS_GPU = torch.cuda.is_available()
# Without a GPU, vLLM runs through the plugin that `make test` installs.
_VLLM_ON_CPU = {"VLLM_TARGET_DEVICE": "cpu", "TORCHDYNAMO_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_ENVIRONMENT = os.environ | {"VLLM_HOST_IP": "127.0.0.1"} | ({} if HAS_GPU else _VLLM_ON_CPU)


def abbel(*args: object) -> tuple[Any, float]:
    """The command's JSON result, and the seconds that it took."""
    began = perf_counter()
    command = [ABBEL, *map(str, args), "--json"]
    done = subprocess.run(command, env=_ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout), perf_counter() - began
