"""Real vLLM runs in a process of its own, since on a CPU it replaces parts of torch for the whole process."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ON_CPU = {"VLLM_TARGET_DEVICE": "cpu", "TORCHDYNAMO_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
ENVIRONMENT = os.environ | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
ROOT = Path(__file__).parents[2]
ENVIRONMENT |= {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests' / 'vllm_cpu'}"}
ENVIRONMENT |= {} if torch.cuda.is_available() else ON_CPU

needs_vllm = pytest.mark.skipif(
    not os.environ.get("CI") and importlib.util.find_spec("vllm") is None,
    reason="vLLM is not installed; `make test` installs it on Linux",
)


def run_python(*args, timeout=600, **variables):
    """Returns the standard output of a Python command that must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, args)], env=ENVIRONMENT | variables, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout
