"""A small world of facts to search and ask about, and servers on this machine."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[3] / "shared" / "data" / "qa"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the QA samples are not in ../shared/data/qa")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Indexes and server records go in the test's folder. Downloaded models stay where they are."""
    from huggingface_hub.constants import HF_HOME

    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def passage(n):
    return {"id": str(n), "contents": f'"Land{n}"\nThe capital of Land{n} is Town{n}.'}


def write_corpus(path, size=20):
    return write_rows(path, map(passage, range(size)))


def write_questions(path, size=40):
    """In the format of NQ with gold passages."""
    rows = [
        {
            "question": f"what is the capital of Land{n}",
            "answers": [f"Town{n}"],
            "ctxs": [{"title": f"Land{n}", "text": f"The capital of Land{n} is Town{n}.", "isgold": True}],
        }
        for n in range(size)
    ]
    return write_rows(path, rows)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def mock_server(answer):
    """Yields the URL of a server on which `answer(request, body)` gives a status, content and perhaps a length."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, content, *length = answer(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(length[0] if length else len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
