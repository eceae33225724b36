import json
from pathlib import Path

import pytest

from abbel_cli.util.secrets import mask
from tests.support.provider import serving

SECRET = "sk-made/up+4815162342"
LEAKY = """
import os
from abbel_cli import ToolEnvironment

def fetch(query: str) -> str:
    raise RuntimeError("401 for key " + os.environ["SEARCH_API_KEY"])

def reward(attempt):
    return {"q0": 1, "q1": 1}.get(attempt.task["question"]) or {}[os.environ["SEARCH_API_KEY"]]

class Leaky(ToolEnvironment):
    tools, rewards = [fetch], [reward]

    def rows(self, split):
        return [{"question": f"q{n}", "answer": "a"} for n in range(3)] if split == "test" else []
"""


def test_a_secret_reaches_no_prompt_no_file_and_no_screen(abbel, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", SECRET)
    Path("leaky.py").write_text(LEAKY)
    with serving(lambda body: "<fetch>x</fetch>") as provider:
        server = ("--model", "m", "--base-url", provider.url)
        result = abbel("eval", "leaky.py:Leaky", *server, "--mode", "full", "--episodes", 3, "--out", "out")
    stored = "".join(file.read_text() for file in Path("out").iterdir())
    for text in (json.dumps(provider.requests), stored, result.err):
        assert "[SEARCH_API_KEY]" in text and SECRET not in text


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        *[(name, SECRET, True) for name in ("X_API_KEY", "HF_TOKEN", "DB_PASSWORD", "AWS_SECRET_ACCESS_KEY")],
        *[("MAX_TOKENS", "123456789012345", False), ("X_TOKEN", "1", False), ("EOS_TOKEN", "<|endoftext|>", False)],
    ],
)
def test_short_values_and_other_names_are_left_alone(monkeypatch, name, value, is_secret):
    monkeypatch.setenv(name, value)
    assert mask(f"a {value} b") == (f"a [{name}] b" if is_secret else f"a {value} b")
