"""Runs and evaluations are known by their content. Continuing one never loses what it holds."""

import json
import shutil
from pathlib import Path

import pytest

import abbel_cli
from abbel_cli.runs.folder import Run
from tests.support.models import write_model

CODE = """
from abbel_cli import ToolEnvironment
from scoring import length

class Quiz(ToolEnvironment):
    rewards = [length]
    files = ["facts.txt"]
"""
RECIPE = {"env": "quiz.py:Quiz", "data": "train.jsonl", "test_data": "test.jsonl", "model": "model", "max_turns": 1}
RECIPE |= {"precision": "fp32", "engine": "embedded", "steps": 1, "tasks_per_step": 1, "max_reply_tokens": 4}
RECIPE |= {"lora_rank": 2, "test": {"episodes": 2}}


def train(abbel, home="project", *flags, run="run"):
    return abbel("train", f"{home}/quiz.yaml", "--out", f"{home}/{run}", *flags)


@pytest.fixture
def project(abbel, tiny, tmp_path):
    shutil.copytree(tiny().folder, (home := tmp_path / "project") / "model")
    files = {"quiz.py": CODE, "scoring.py": "def length(attempt):\n    return len(attempt.replies[0])\n"}
    files |= {"quiz.yaml": json.dumps(RECIPE), "facts.txt": "facts"}
    for split in ("train", "test"):
        files[f"{split}.jsonl"] = "".join(f'{{"question": "{split} {n}", "answer": "a"}}\n' for n in range(4))
    for name, text in files.items():
        (home / name).write_text(text)
    assert train(abbel).code == 0 and abbel("eval", "--ckpts", "project/run", "--trust-code").code == 0
    return home


def test_a_project_that_is_moved_and_renamed_goes_on(abbel, project):
    before = (project / "run/eval/test/episodes.jsonl").read_text()
    project.rename("moved")
    Path("moved/run").rename("moved/renamed")
    assert "from step 1" in train(abbel, "moved", "--steps", 2, run="renamed").err
    rows = abbel("eval", "--ckpts", "moved/renamed", "--trust-code", "--json").json
    assert [(row["run"], row["step"], row["episodes"]) for row in rows] == [("renamed", step, 2) for step in range(3)]
    assert Path("moved/renamed/eval/test/episodes.jsonl").read_text().startswith(before)
    assert abbel("export", "moved/renamed", "--out", "plain").out.startswith("Wrote step 2")


def append(file):
    return lambda home: (home / file).write_text((home / file).read_text() + "\n ")


def swap(home):
    for old, new in (("train", "spare"), ("test", "train"), ("spare", "test")):
        (home / f"{old}.jsonl").rename(home / f"{new}.jsonl")


CHANGES = {
    "quiz.py": append("quiz.py"),
    "scoring.py": append("scoring.py"),
    "facts.txt": append("facts.txt"),
    "train.jsonl": swap,
    "chat template": lambda home: (home / "model/chat_template.jinja").write_text("{{ messages[-1].content }}"),
    "model": lambda home: write_model(home / "model", seed=1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changed_content_is_refused_by_name(abbel, project, name):
    CHANGES[name](project)
    assert train(abbel, "project", "--steps", 2).refused(name, "changed")
    assert abbel("eval", "--ckpts", "project/run", "--trust-code", "--episodes", 3).refused(name, "changed")


def test_a_run_whose_checkpoints_are_gone_keeps_its_history(abbel, project):
    shutil.rmtree(project / "run/checkpoints")
    assert train(abbel).refused("step_1", "gone") and len(Run(project / "run").metrics()) == 1


def test_two_scoring_rules_never_meet(abbel, project):
    more = ("--trust-code", "--out", "project/run/eval/test", "--mode", "full", "--matching", "published")
    assert abbel("eval", "--ckpts", "project/run", *more).refused("scoring rule")


def test_a_class_without_a_file_is_known_by_its_bytecode(tiny, tmp_path):
    def run(reward, steps):
        names = {"__name__": "notebook"}
        rows = "[{'question': str(n), 'answer': 'a'} for n in range(9)] if split == 'train' else None"
        source = f"class Quiz(ToolEnvironment):\n rewards = [lambda a: {reward}]\n def rows(self, split): return {rows}"
        exec(f"from abbel_cli import ToolEnvironment\n{source}", names)
        small = {name: value for name, value in RECIPE.items() if name not in ("env", "data", "test_data")}
        return abbel_cli.train(names["Quiz"], out=tmp_path / "run", **small | {"model": tiny().folder, "steps": steps})

    assert run(1, steps=1)["step"] == 1 and run(1, steps=2)["step"] == 2
    with pytest.raises(abbel_cli.UserError, match="code in Quiz has changed"):
        run(2, steps=3)


def test_files_of_one_name_get_a_copy_each(abbel, project):
    (project / "graders").mkdir()
    (project / "graders/quiz.py").write_text("def grade(case):\n    return 1\n")
    assert train(abbel, "project", "--grader", "project/graders/quiz.py:grade", run="graded").code == 0
    copies = {str(file.relative_to(project / "graded/code")) for file in project.glob("graded/code/**/*.py")}
    assert copies == {"quiz.py", "scoring.py", "graders/quiz.py"}
