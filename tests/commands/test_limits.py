"""Input past a stated limit is refused by name, in a process that may use only 1 GiB."""

import gzip
import os
import resource
import subprocess
import sys

import pytest

from tests.support.qa import free_port

HUGE = 3 * 2**30


def sparse(path):
    with path.open("wb") as file:
        file.truncate(HUGE)


def bomb(path):
    path.write_bytes(gzip.compress(b"a" * 2**24, 1) * (HUGE // 2**24))


def holding(text):
    return lambda path: path.write_text(text)


def nested(depth):
    return holding('{"question": "q", "answer": "a", "more": ' + "[" * depth + "]" * depth + "}")


PREPARE = ["prepare-data", "qa", "--from"]
LAUGHS = "a: &a [x, x]\n" + "".join(f"{n}: &n{n} [*a, *a]\n" for n in range(40))


@pytest.mark.parametrize(
    ("command", "name", "write", "cause"),
    [
        (["train"], "r.yaml", sparse, "1 MiB limit"),
        (["train"], "r.yaml", holding("a: " + "[" * 100_000), "over 16 deep"),
        (["train"], "r.yaml", holding(LAUGHS), "aliases"),
        (PREPARE, "q.jsonl", sparse, "16 MiB limit"),
        (PREPARE, "q.csv", sparse, "16 MiB limit"),
        (PREPARE, "q.json", sparse, "1 GiB limit"),
        (PREPARE, "q.jsonl.gz", bomb, "16 MiB limit"),
        (PREPARE, "q.jsonl", nested(64), "limit of 64 deep"),
        (PREPARE, "q.json", nested(100_000), "limit of 64 deep"),
        (PREPARE, "q.jsonl", nested(100_000), "limit of 64 deep"),
        (PREPARE, "q.json", holding('{"answer": ' + "1" * 5000 + "}"), "digits"),
        (["serve-retriever", "--port", str(free_port()), "--corpus"], "c.jsonl", sparse, "16 MiB limit"),
        (["prepare-data", "games", "--from"], "wordle.json", sparse, "64 MiB limit"),
        (["prepare-data", "games", "--from"], "wordle.json", nested(100_000), "nests too deeply"),
        (["report", ".", "--published"], "p.csv", sparse, "16 MiB limit"),
    ],
)
def test_a_file_past_its_limit(tmp_path, command, name, write, cause):
    write(tmp_path / name)
    done = subprocess.run(
        [sys.executable, "-m", "abbel_cli", *command, name],
        cwd=tmp_path,
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and all(word in done.stderr.splitlines()[-1] for word in (name, cause)), done.stderr
