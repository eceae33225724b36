import json
from pathlib import Path

import pytest

from abbel_cli.engines.chat import ChatFormat
from abbel_cli.runs.folder import episode_files
from abbel_cli.training.warm_start import stored_episodes
from abbel_cli.util.errors import UserError
from tests.support.models import plain_logprobs, stock
from tests.support.provider import serving, write_games


@pytest.fixture
def hosted(abbel):
    write_games(Path("data/games"))
    with serving() as server:
        games = ["wordle", "mastermind", "--episodes", 8, "--split", "train"]
        assert abbel("frontier-eval", *games, "--model", "m", "--base-url", server.url, "--out", "e").code == 0
    return Path("e")


def test_a_local_model_learns_the_replies_of_won_episodes(abbel, hosted, tiny, monkeypatch):
    shown, demonstration = [], ChatFormat.demonstration
    monkeypatch.setattr(ChatFormat, "demonstration", lambda *args: shown.append(args[1:]) or demonstration(*args))
    flags = ["--model", tiny().folder, "--warm-start-from", hosted, "--warm-start-steps", 6, "--warm-start-lr", 0.01]
    result = abbel("train", "wordle", *flags, "--steps", 0, "--lora-rank", 0, "--precision", "fp32", "--out", "run")
    assert result.code == 0, result.err
    stored = map(json.loads, (hosted / "episodes.jsonl").read_bytes().splitlines())
    won = [e for e in stored if e["success"] and (e["env"], e["mode"]) == ("wordle", "abbel")]
    assert {json.dumps([call.messages, call.reply]) for (call,) in shown} == {
        json.dumps([c["messages"], c["reply"]]) for e in won for c in e["calls"]
    }
    tokens = demonstration(ChatFormat(tiny().folder, "tiny"), *shown[0])
    before, after = (
        sum(plain_logprobs(stock(m), tokens.prompt, tokens.reply)) for m in (tiny().folder, "run/checkpoints/step_0")
    )
    assert after > 0.8 * before
    episodes = (hosted / "episodes.jsonl").read_text()
    (hosted / "episodes.jsonl").write_text(episodes.replace('"secret":"tiger"', '"secret":"toast"'))
    assert abbel("train", "wordle", *flags, "--out", "leaky").refused("test tasks", "--split train")
    assert abbel("train", "combolock", *flags, "--out", "other").refused("none of combolock")


def test_the_order_of_the_file_does_not_matter_and_losses_alone_are_refused(hosted):
    (file,) = episode_files(hosted)
    lines = file.read_bytes().splitlines(keepends=True)
    Path("reversed.jsonl").write_bytes(b"".join(reversed(lines)))
    assert stored_episodes(Path("reversed.jsonl")) == stored_episodes(hosted)
    file.write_bytes(b"".join(line for line in lines if not json.loads(line)["success"]))
    with pytest.raises(UserError, match="no successful episode"):
        stored_episodes(hosted)
    with pytest.raises(UserError, match="holds no episodes"):
        stored_episodes(Path("data"))
