"""A real OpenAI-compatible server on loopback: `transformers serve`, which starts in a third of vLLM's time."""

import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from abbel_cli.models.defaults import SMALL_MODEL

needs_real_server = pytest.mark.skipif(
    importlib.util.find_spec("openai") is None, reason="`transformers serve` needs openai; `make test` installs it"
)


@contextmanager
def real_server(model=SMALL_MODEL, patience_s=300):
    """Yields a base URL. The model must be downloaded already (the `smol` fixture), and is asked for by this name."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model, "--device", "cpu"]
    command += ["--dtype", "float32", "--host", "127.0.0.1", "--port", str(port), "--log-level", "warning"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, env=offline, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + patience_s
            while not _answers(f"http://127.0.0.1:{port}/health"):
                assert server.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()[-4000:]
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def _answers(url):
    with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=5):
        return True
    return False
