from pathlib import Path

import pytest

from abbel_cli.core.metrics import means
from abbel_cli.envs.registry import load_environment
from tests.support.scripted import FixedLock, act, play

SOURCE = """\
from __future__ import annotations
from abbel_cli import Environment
from tests.support.toy_env import Letters

class Mine(Letters):
    class Settings(Letters.Settings):
        door_count: int = 3
"""


@pytest.mark.parametrize("target", ["site/my_pack.py:Mine", "my_pack:Mine", "mine"])
def test_by_file_module_and_entry_point(abbel, tiny, monkeypatch, target):
    info = Path("site/my_pack-1.0.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-pack\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[abbel.environments]\nmine = my_pack:Mine\n")
    Path("site/my_pack.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(Path("site").resolve())
    result = abbel("train", target, "--door-count", 5, "--model", tiny().folder, "--dry-run", "--json")
    assert result.json["settings"]["door_count"] == 5
    assert abbel("env", "list", "--json").json["environments"]["mine"] == "my_pack:Mine"


def test_an_edited_file_is_loaded_anew(tmp_path):
    for count in (3, 4):
        (tmp_path / "mine.py").write_text(SOURCE.replace("3", str(count)))
        assert load_environment(f"{tmp_path}/mine.py:Mine").Settings().door_count == count


@pytest.mark.parametrize(
    ("addition", "words"),
    [
        ("1 / 0", ["line 9", "ZeroDivisionError"]),
        ("def (", ["line 9", "SyntaxError"]),
        ("import nothing_of_the_kind", ["line 9", "nothing_of_the_kind"]),
        ("try: {}['k']\nexcept KeyError as e: raise ValueError('mine') from e", ["KeyError", "ValueError: mine"]),
        ("Mine.tasks = lambda self, split: [][0]", ["line 9", "IndexError"]),
    ],
)
def test_an_error_in_the_users_file_shows_only_their_frames(abbel, addition, words):
    Path("mine.py").write_text(f"{SOURCE}\n{addition}\n")
    result = abbel("env", "check", "mine.py:Mine")
    frames = [line for line in result.err.splitlines() if line.lstrip().startswith("File ")]
    assert result.code == 2 and all(word in result.err for word in words)
    assert frames and all("mine.py" in frame for frame in frames)


@pytest.mark.parametrize(
    ("addition", "target", "words"),
    [
        ("", "mine.py:Other", ["Other"]),
        ("", "mine.py:", ["names no code"]),
        ("", "no_such_module:Mine", ["no module"]),
        ("class Half(Environment): pass", "mine.py:Half", ["`start`"]),
        ("class Plain(Mine):\n    class Settings: size = 1", "mine.py:Plain", ["Environment.Settings"]),
        ("class Clash(Mine):\n    class Settings(Mine.Settings): seed: int = 1", "mine.py:Clash", ["'seed'"]),
    ],
)
def test_a_class_that_cannot_be_used(abbel, addition, target, words):
    Path("mine.py").write_text(f"{SOURCE}\n{addition}\n")
    assert abbel("train", target).refused(*words)


def test_an_environment_that_raises_once_costs_that_episode_and_one_that_keeps_raising_stops(abbel, toy_recipe):
    flaky = """
from tests.support.toy_env import LettersGame
class Flaky(Mine):
    started = 0
    def start(self, task, rng):
        self.started += 1
        if 1 < self.started <= 1 + self.settings.door_count:
            raise RuntimeError("the door is stuck")
        return LettersGame(self.settings, task)
"""
    Path("mine.py").write_text(SOURCE + flaky)
    Path("r.yaml").write_text(f"extends: {toy_recipe}\nenv: mine.py:Flaky\nsteps: 1")
    once = abbel("train", "r.yaml", "--door-count", 1, "--json").json
    assert (once["episodes"], once["errors"], once["end_fault"]) == (6, 0, 1 / 6)
    always = abbel("train", "r.yaml", "--door-count", 99)
    assert always.code == 1 and "the door is stuck" in always.err and "abbel_cli" not in always.err


def test_a_step_that_returns_the_wrong_type_is_a_fault(monkeypatch):
    async def step(self, action):
        return "text", 1.0

    monkeypatch.setattr("abbel_cli.tasks.lock.Lock.step", step)
    episode = play([act("012")], FixedLock(FixedLock.Settings()))
    assert "return Observation(" in episode.error and "File" not in episode.error
    assert means([episode])["end_fault"] == 1
