from pathlib import Path

import pytest

SOUND = """\
import asyncio, random, time
from abbel_cli import *

class Counting(Game):
    max_turns = 3
    def __init__(self, env, task, rng):
        self.env, self.row, self.seen = env, task, []
        self.secret = rng.randrange(10**6)
    async def step(self, action):
        self.seen.append(action.text)
        return Observation(f"{len(self.seen)} so far", done=len(self.seen) == 3)
    async def score(self, episode):
        return Score(1.0)

class Env(Environment):
    def tasks(self, split):
        return self.__dict__.setdefault("rows", [{"n": n} for n in range(9)])
    def start(self, task, rng):
        return Counting(self, task, rng)
"""
UNSEEDED, SHARED = "same seed, different task", "state shared between episodes"
FAULTS = {
    "hidden secret": ({"rng.randrange": "random.randrange"}, UNSEEDED, "`secret`"),
    "unseeded prompt": ({"self.secret = rng.randrange(10**6)": "self.task = str(time.time_ns())"}, UNSEEDED, "prompt"),
    "unseeded tasks": ({'{"n": n}': '{"n": random.random()}'}, UNSEEDED, "`tasks`"),
    "nan": ({"Score(1.0)": "Score(float('nan'))"}, "non-finite reward", "nan"),
    "none": ({"Score(1.0)": "Score(None)"}, "non-finite reward", "None"),
    "bare number": ({"Score(1.0)": "1.0"}, "wrong type", "Score"),
    "not async": ({"async def step": "def step"}, "wrong type", "async def"),
    "later draw": ({"def tasks": "draw = lambda *a: [{}][a[2]]\n    def tasks"}, "raises an error", "Index"),
    "task is no JSON": ({'{"n": n}': '{"n": {n}}'}, "wrong type", "JSON"),
    "no limit": ({"max_turns = 3": "max_turns = float('inf')", "== 3": "< 0"}, "never ending", "200 turns"),
    "never done": ({"max_turns = 3": "", "== 3": "< 0"}, "never ending", "done=True"),
    "busy step": ({"self.seen.append(action.text)": "while True: pass"}, "never ending", "line 10"),
    "waiting step": ({"self.seen.append(action.text)": "await asyncio.sleep(99)"}, "never ending", "respond"),
    "on the environment": ({"task, []": "task, env.__dict__.setdefault('seen', [])"}, SHARED, "the environment"),
    "on the class": ({"task, []": "task, SEEN", "class Counting": "SEEN = []\nclass Counting"}, SHARED, "module"),
    "reset at the start": ({"self.seen =": "env.seen =", "self.seen": "self.env.seen"}, SHARED, "beside"),
    "changed task": ({"return Score": "self.row['n'] += 1; return Score"}, SHARED, "changed"),
    "raises": ({"Score(1.0)": "1 / 0"}, "raises an error", "ZeroDivisionError"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_check_names_the_broken_rule_and_no_other(abbel, fault):
    edits, rule, evidence = FAULTS[fault]
    source = SOUND
    for old, new in edits.items():
        assert old in source
        source = source.replace(old, new)
    Path("env.py").write_text(source)
    patience = 1 if fault.endswith("step") else 60
    result = abbel("env", "check", "env.py:Env", "--check-tasks", 2, "--check-timeout", patience)
    named = [line.split(": ")[1] for line in result.out.splitlines() if line.startswith("Broken")]
    assert (result.code, named) == (1, [rule]) and evidence in result.out, result
    assert "abbel_cli" not in result.out


@pytest.mark.parametrize("target", [["env.py:Env"], ["combolock", "--length", 2], ["example-search"]])
def test_check_passes_sound_environments(abbel, target):
    Path("env.py").write_text(SOUND)
    assert abbel("env", "check", *target, "--json").json == {"broken": {}, "notes": [], "episodes": 32}


def test_check_says_when_it_found_no_legal_action(abbel):
    Path("env.py").write_text(SOUND.replace("done=", "valid=action.text == 'xyzzy', done=action.text == 'xyzzy' and "))
    assert "--action" in abbel("env", "check", "env.py:Env").out
    assert abbel("env", "check", "env.py:Env", "--action", "xyzzy", "--json").json["notes"] == []


@pytest.mark.parametrize("name", ["game", "envs here/My-game_2", "template.py", "random"])
def test_a_scaffold_is_sound_and_is_never_overwritten(abbel, name):
    files = abbel("env", "new", name, "--json").json
    assert abbel("env", "check", files["recipe"], "--json").json["broken"] == {}
    Path(files["environment"]).write_text("mine")
    assert abbel("env", "new", name).refused("already exists") and Path(files["environment"]).read_text() == "mine"


@pytest.mark.parametrize("name", ["2fast", "a b", "x'y", "."])
def test_a_name_that_cannot_be_a_class(abbel, name):
    assert abbel("env", "new", name).refused("cannot be called") and not list(Path().iterdir())
