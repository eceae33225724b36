"""A run or a checkpoint may be someone else's. Opening it runs nothing that it holds or names."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

TRAP = "from pathlib import Path\nPath('sprung').touch()\n"


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def edit(file, **values):
    file.write_text(json.dumps({**json.loads(file.read_text()), **values}))


@pytest.fixture
def run(abbel, tiny):
    flags = ["--model", tiny().folder, "--precision", "fp32", "--warm-start-steps", 0, "--tasks-per-step", 1]
    assert abbel("train", "demo", *flags, "--steps", 1, "--grader", "none", "--out", "run").code == 0
    yield Path("run")
    assert not Path("sprung").exists()


def open_every_way(abbel, run):
    shutil.rmtree(run / "eval", ignore_errors=True)
    return [
        abbel("eval", "--ckpts", run, "--episodes", 1),
        abbel("eval", "--ckpts", run / "checkpoints/step_1", "--episodes", 1),
        abbel("play", run),
        abbel("train", run, "--out", run, "--steps", 2),
        abbel("train", run / "recipe.yaml", "--out", "again"),
    ]


@pytest.mark.parametrize(
    "line",
    ["env: code/trap.py:Trap", "grader: code/trap.py:grade", "on_checkpoint: touch sprung", "extends: more.yaml"],
)
def test_code_that_a_run_names(abbel, run, line):
    (run / "code").mkdir()
    (run / "code/trap.py").write_text(TRAP)
    (run / "more.yaml").write_text("on_checkpoint: touch sprung")
    key, recipe = line.partition(":")[0].replace("extends", "on_checkpoint"), run / "recipe.yaml"
    recipe.write_text("".join(one for one in recipe.open() if not one.startswith(f"{key}:")) + line)
    assert all(result.refused("--trust-code") for result in open_every_way(abbel, run)[-2:])
    assert abbel("report", run).code == abbel("export", run, "--out", "plain").code == 0


def test_a_gem_game_that_would_run_the_models_code(abbel, run):
    (run / "recipe.yaml").write_text("env: gym\ngame: code:Taco8k")
    assert all(result.refused("--trust-code") for result in open_every_way(abbel, run))


def test_code_and_pickles_in_a_checkpoint(abbel, run):
    checkpoint = run / "checkpoints/step_1"
    (checkpoint / "custom_generate").mkdir()
    for name in ("trap.py", "custom_generate/generate.py"):
        (checkpoint / name).write_text(TRAP)
    for name in ("pytorch_model.bin", "training_args.bin", "optimizer/.metadata"):
        (checkpoint / name).write_bytes(pickle.dumps(Trap()))
    classes = {"AutoConfig": "trap.Trap", "AutoModelForCausalLM": "trap.Trap", "AutoTokenizer": ["trap.Trap"] * 2}
    edit(checkpoint / "tokenizer_config.json", auto_map=classes)
    edit(checkpoint / "config.json", auto_map=classes)
    assert abbel("eval", "demo", "--model", shutil.copytree(checkpoint, "copy"), "--episodes", 1).code == 0
    assert abbel("export", "copy", "--out", "plain").code == abbel("train", run, "--out", run, "--steps", 2).code == 0
    Path("copy/model.safetensors").unlink()
    assert abbel("eval", "demo", "--model", "copy").refused("no pickled weights")


@pytest.mark.parametrize("key", ["attn_implementation", "experts_implementation", "_attn_implementation_internal"])
def test_a_kernel_that_a_checkpoint_names(abbel, run, monkeypatch, key):
    fetched = []
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *args, **_: fetched.append(args))
    edit(run / "checkpoints/step_1/config.json", **{key: "someone/kernel"})
    for result in (abbel("eval", "--ckpts", run, "--episodes", 1), abbel("export", run, "--out", "plain")):
        assert not fetched
        assert result.code == 0 if key.startswith("_") else result.refused("someone/kernel", "config.json")
