import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from abbel_cli.cli import COMMANDS
from abbel_cli.runs.recipe import load_recipe, shipped_recipes
from abbel_cli.util.files import lock_folder
from tests.support.models import write_model


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["combolock", "--stepz", 3], ["--stepz", "--steps"]),
        (["combolock", "--vocab", "0112"], ["vocab", "repeats", "'1'"]),
        (["--vocab", "01", "combolock"], ["3 distinct", "--vocab"]),
        (["combolock", "--group-size", 1], ["group_size", "2 or more"]),
        (["combolock", "--lr", "fast"], ["lr", "number"]),
        (["combolock", "--lr", "nan"], ["lr", "finite"]),
        (["combolock", "--temperature", 0], ["--temperature"]),
        (["combolock", "--mode", "ful"], ["mode", "full-beliefs"]),
        (["combolock", "--mode", "full", "--grader", "domain"], ["--grader"]),
        (["combolock", "--model", "./nowhere"], ["no model folder"]),
        (["combolock", "--model", "."], ["config.json"]),
        (["combolock", "--on-checkpoint", "echo 'a"], ["--on-checkpoint", "quot"]),
        (["combolok"], ["combolock"]),
        (["missing.yaml"], ["missing.yaml"]),
        (["missing.py:Env"], ["missing.py"]),
    ],
)
def test_a_mistake_gets_one_sentence_and_leaves_nothing(abbel, args, words):
    assert abbel("train", *args, "--out", "run").refused(*words)
    assert not Path("run").exists()


def test_a_model_that_is_not_on_the_hub(abbel, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert abbel("train", "combolock", "--model", "nobody/nothing").refused("nobody/nothing", "hub")


def test_a_model_without_a_chat_template(abbel, tmp_path):
    write_model(tmp_path / "base", template=None)
    assert abbel("train", "combolock", "--model", "base").refused("no chat template")


def test_a_rank_that_vllm_cannot_serve_fails_at_the_start(abbel, toy_recipe, monkeypatch):
    monkeypatch.setattr("abbel_cli.engines.launch.require", lambda *_: None)
    assert abbel("train", toy_recipe, "--engine", "vllm", "--lora-rank", 600).refused("512")


def test_a_missing_extra_names_its_install_command(abbel, toy_recipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert abbel("train", toy_recipe, "--wandb").refused("pip install 'abbel[wandb]'")


def test_folders_that_cannot_be_used(abbel, toy_recipe):
    Path("file").write_text("")
    assert abbel("train", toy_recipe, "--out", "file/run").refused("Cannot write")
    assert abbel("train", toy_recipe, "--out", ".").refused("already holds other files")
    with lock_folder(Path("busy"), "run.json"):
        assert abbel("train", toy_recipe, "--out", "busy").refused("Another abbel command")


@pytest.mark.parametrize(
    "content",
    [
        b"env: combolock\nvocab: 01234567\nlr: 1e-6\n",
        b"\xef\xbb\xbfenv: combolock\r\n\r\nvocab: '01234567'\r\nlr: 0.000001 # small\r\n",
        "env: combolock\nvocab: 01234567\nlr: 1E-6\n".encode("utf-16"),
    ],
)
def test_recipes_as_people_save_them(tmp_path, content):
    (tmp_path / "my recipe.yaml").write_bytes(content)
    setup = load_recipe(str(tmp_path / "my recipe.yaml")).for_training()
    assert (setup.env_settings.vocab, setup.settings.lr) == ("01234567", 1e-6)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"env: combolock\nstepz: 3", ["stepz", "steps"]),
        (b"env: combolock\ntest:\n  vocabb: abc", ["vocabb"]),
        (b"env: combolock\nprompts:\n  acton: x", ["prompts.acton"]),
        (b"env: combolock\nprompts:\n  action: '{secret}'", ["{secret}"]),
        (b"env: combolock\nsteps: 1\nsteps: 2", ["line 3", "twice"]),
        (b"env: combolock\n\tsteps: 1", ["line 2"]),
        (b"env: combolock\nvocab: caf\xe9s", ["UTF-8"]),
        (b"env: !!python/object/apply:os.getcwd []", ["line 1"]),
        (b"env: combolock\nx: " + b"[" * 5000, ["nests"]),
        (b"env: combolock\nx: &a [1]\ny: *a", ["aliases"]),
        (b"#" * 2**21, ["1 MiB"]),
        (b"extends: r.yaml", ["extends itself"]),
        (b"steps: 3", ["env:"]),
        (b"", ["no settings"]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else "",
)
def test_a_broken_recipe_is_named(abbel, content, words):
    Path("r.yaml").write_bytes(content)
    assert abbel("train", "r.yaml").refused(*words)


def test_defaults_then_recipe_then_flags_and_a_dry_run_writes_nothing(abbel, tiny):
    Path("r.yaml").write_text("extends: demo\nsteps: 7\nseed: 3\nprompts:\n  system: Mine")
    result = abbel("train", "r.yaml", "--seed", 4, "--model", tiny().folder, "--dry-run", "--out", "run")
    values = yaml.safe_load(result.out)
    assert [values[name] for name in ("steps", "seed", "vocab", "group_size")] == [7, 4, "01234", 2]
    assert (values["prompts"]["system"], values["prompts"]["tags"]) == ("Mine", False)
    assert "Chosen for" in result.err and not Path("run").exists()


def test_the_papers_lock_is_tested_on_its_own_vocabulary_and_any_other_as_it_is():
    assert load_recipe("combolock").for_evaluation({}).env_settings.vocab == "qawsedrftgyhujik"
    assert load_recipe("combolock").for_evaluation({"vocab": "abcd"}).env_settings.max_attempts == 16
    assert load_recipe("demo").for_evaluation({}).env_settings.vocab == "01234"


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_are_valid(name):
    recipe = load_recipe(name)
    recipe.check()
    assert recipe.name == name


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(abbel, command):
    result = abbel(command, "--help")
    assert result.code == 0 and f"abbel {command}" in result.out and "\x1b[" not in result.out


def test_help_and_mistakes_need_no_torch():
    code = "import sys; sys.modules['torch'] = None; from abbel_cli.cli import main; main(sys.argv[1:])"

    def run(*args):
        return subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True)

    assert "--max-attempts" in run("train", "combolock", "--help").stdout
    assert run("train", "combolock", "--group-size", "1").returncode == 2
