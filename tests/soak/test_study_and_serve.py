"""A study and an endpoint are killed at random moments. Neither may lose or change anything."""

import json
import signal
import time
from pathlib import Path

import openai
import pytest

from tests.soak.processes import command, finish
from tests.soak.results import contents
from tests.support.provider import serving
from tests.support.qa import free_port, is_open


def results(out):
    """Each run's metrics, episodes and weights, and the study's table."""
    files = {name: value for name, value in contents(out).items() if "/" in name and name.split("/")[0][-1].isdigit()}
    kept = {name: value for name, value in files.items() if "/checkpoints/" in name or "metrics" in name}
    return kept, json.loads((out / "report/report.json").read_text())["rows"]


def test_a_killed_study_ends_as_an_unbroken_one_does(toy_recipe, soak, rng):
    if not soak:
        pytest.skip("each run imports torch anew, so only `make soak` has the time")
    args = ["study", toy_recipe, "--seeds", "1,2", "--steps", 4, "--save-every", 1, "--workers", 2]
    began = time.monotonic()
    finish(*args, "--out", "unbroken")
    seconds = time.monotonic() - began
    for _ in range(5):
        process = command(*args, "--out", "broken")
        if process.wait(rng.uniform(0.3, 0.9) * seconds) is None:
            process.stop(rng.choice([signal.SIGKILL, signal.SIGTERM]))
            time.sleep(2)  # A run notices that its study is gone, and saves.
    finish(*args, "--out", "broken")
    assert results(Path("broken")) == results(Path("unbroken"))


def test_an_agent_does_not_notice_that_its_endpoint_was_killed(soak, rng):
    def model(body):
        """Its belief depends on all that it has been shown."""
        return f"<belief>{hash(json.dumps(body['messages']))}</belief>"

    def converse(url, turns, killed_at):
        port, messages, process = free_port(), [{"role": "user", "content": "Find the key."}], None
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
        for turn in range(turns):
            if process is None:
                process = command("serve", "--model", "m", "--base-url", url, "--port", port)
                assert process.until(lambda: is_open(port)), process.output
            reply = client.chat.completions.create(model="m", messages=messages).choices[0].message.content
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": f"Room {turn} is empty."}]
            if turn in killed_at or turn == turns - 1:
                process.stop()
                process = None
        return messages

    turns, kills = (300, 10) if soak else (12, 2)
    with serving(model) as server:
        unbroken = converse(server.url, turns, [])
        assert converse(server.url, turns, rng.sample(range(turns), kills)) == unbroken
    assert len({message["content"] for message in unbroken}) == len(unbroken)
