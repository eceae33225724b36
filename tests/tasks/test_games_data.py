import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from abbel_cli.runs.recipe import load_recipe
from abbel_cli.tasks.games import data as games_prepare
from abbel_cli.tasks.games.data import GAMES
from tests.support.provider import game_file, write_games


def bound(abbel, *args):
    return abbel("frontier-eval", *args, "--model", "m", "--mode", "history", "--episodes", 1, "--dry-run", "--json")


def test_prepared_games_are_found_by_default_and_a_run_records_where(abbel):
    assert bound(abbel, "guess_my_city").refused("abbel prepare-data games")
    assert bound(abbel, "wordle").json[0]["max_calls"] == 6
    made = abbel("prepare-data", "games", "--from", write_games(Path("raw")), "--json").json
    assert made["games"] == {game: {"train": 1, "eval": 4} for game in GAMES}
    assert [row["max_calls"] for row in bound(abbel, "wordle", "guess-my-city").json] == [3, 9]
    assert load_recipe("wordle").for_training().values()["data"] == str(Path("data/games").resolve())
    Path("My Wordle.json").write_text(json.dumps(game_file("wordle", max_turns=5)), encoding="utf-8-sig")
    assert abbel("prepare-data", "games", "--from", "My Wordle.json").code == 0
    assert [row["max_calls"] for row in bound(abbel, "wordle", "guess_my_city").json] == [5, 9]


def test_a_download_is_checked_and_a_failed_one_changes_nothing(abbel, monkeypatch):
    raw = write_games(Path("raw")).resolve()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=raw)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(games_prepare, "PAPRIKA", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            assert list(abbel("prepare-data", "games", "--json").json["games"]) == list(GAMES)
            (raw / "mastermind.json").unlink()
            assert abbel("prepare-data", "games").refused("mastermind.json", "--from")
        finally:
            server.shutdown()
    assert json.loads(Path("data/games/mastermind.json").read_text()) == game_file("mastermind")


@pytest.mark.parametrize(
    ("game", "changes", "key"),
    [
        ("wordle", {"eval": []}, "key eval:"),
        ("wordle", {"eval": [{"env": "toast", "agent": ""}, {"agent": "word"}]}, "key eval[1].env:"),
        ("wordle", {"train": [{"env": "toasts", "agent": ""}]}, "key train[0].env: 'toasts'"),
        ("mastermind", {"eval": [{"env": 12, "agent": ""}]}, "key eval[0].env:"),
        ("mastermind", {"max_turns": 0}, "key max_turns:"),
        ("mastermind", {"agent": None}, "key agent:"),
        ("guess_my_city", {"agent": "Guess {env}."}, "is the secret"),
        ("guess_my_city", {"env": "It is {env.upper}."}, "key env: it uses {env.upper}"),
        ("guess_my_city", {"judge_prompt_suffix": "a } b"}, "key judge_prompt_suffix:"),
        ("guess_my_city", {"judge_prompt_agent": None}, "key judge_prompt_agent:"),
    ],
)
def test_a_broken_file_is_named_by_key(abbel, game, changes, key):
    (file := Path(f"{game}.json")).write_text(json.dumps(game_file(game, **changes)))
    assert bound(abbel, file).refused(file.name, key)
    assert abbel("prepare-data", "games", "--from", file).refused(key) and not Path("data/games").exists()


def test_the_user_or_the_files_name_says_which_game_it_is(abbel):
    raw = write_games(Path("raw"))
    (raw / "wordle.json").rename("mine.json")
    assert bound(abbel, "mine.json").refused("--data mine.json")
    assert bound(abbel, "wordle", "--data", "mine.json").json[0]["max_calls"] == 3
    assert bound(abbel, "wordle", "--data", raw).refused("has no wordle.json")
    assert bound(abbel, "murder_mystery", "--data", raw / "guess_my_city.json").refused("is the game guess_my_city")
    Path("wordle.json").write_text('{\n"eval": [')
    assert bound(abbel, "wordle.json").refused("line 2", "not valid JSON")
