"""Runs every sample of the API's pages in order, with a tiny model and one step in place of the real ones."""

import importlib.util
import re
import shlex
import shutil
from pathlib import Path

import abbel_cli
from tests.support.belief_server import belief_server

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "recipes" / "examples"
SERVER = "http://localhost:8000/v1"


def samples(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def small(tiny):
    model = {"model": tiny().folder, "precision": "fp32", "engine": "embedded", "max_reply_tokens": 4}
    return {**model, "steps": 1, "tasks_per_step": 1, "group_size": 2}


def test_the_guide(abbel, tiny):
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True)
    (_, code), (_, recipe), *rest = samples("your-environment.md")
    assert [code, recipe] == [(EXAMPLE / name).read_text() for name in ("search.py", "example-search.yaml")]
    assert len(code.splitlines()) <= 60 and len(recipe.splitlines()) <= 20
    shrink = {"train": [f"--{k.replace('_', '-')}={v}" for k, v in small(tiny).items()], "eval": ["--episodes=2"]}
    for language, text in rest:
        if language == "python":
            Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
            continue
        assert language == "sh"
        for program, *args in map(shlex.split, text.splitlines()):
            if {"gym", "example-gem"} & set(args) and not importlib.util.find_spec("gem"):
                continue
            warm = ["--warm-start-steps=1"] if args[:2] == ["train", "guess.yaml"] else []
            result = abbel(*args, *shrink.get(args[0], []), *warm)
            assert (program, result.code) == ("abbel", 0), result
    assert "reward_format" in Path("runs/search/eval/test/summary.json").read_text()
    assert Path("runs/guess/eval/test/summary.json").exists()


def test_the_reference(tiny, tmp_path, monkeypatch, capsys):
    def train(target, **settings):
        return real(target, **{**settings, **small(tiny), "warm_start_steps": 1})

    real = abbel_cli.train
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(vars(abbel_cli), "train", train)
    with belief_server(["<belief>A spoon is in the drawer.</belief>"]) as (url, _):
        for language, text in samples("api.md"):
            assert language == "python" and "://" not in text.replace(SERVER, "")
            exec(text.replace(SERVER, url), {"__name__": "notebook"})
    assert capsys.readouterr().out.endswith("A spoon is in the drawer.\n")
    assert Path("runs/graded/checkpoints/step_1").exists()


def test_the_agents_guide_shows_the_shipped_example():
    assert ("python", (EXAMPLE / "shop_agent.py").read_text()) in samples("agents.md")


def test_the_reference_lists_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in abbel_cli.__all__ if not re.search(rf"`{name}\b", page)] == []
