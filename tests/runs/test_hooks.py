import json
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from abbel_cli import Progress
from abbel_cli.runs.folder import Run
from abbel_cli.runs.hooks import CheckpointHook, split_command
from abbel_cli.runs.recipe import load_recipe
from abbel_cli.runs.tracking import Tracker

PYTHON = shlex.quote(sys.executable)
RECORD = "import json, os, sys; print('hi'); "
RECORD += "print(json.dumps([sorted(os.listdir(sys.argv[1])), *sys.argv[2:]]), file=open('calls', 'a'))"


def test_each_checkpoint_gets_one_launch_once_it_is_complete(abbel, toy_recipe):
    command = f'{PYTHON} -c "{RECORD}" {{checkpoint}} {{name}} at={{step}} {{run}} {{other}} $HOME'
    train = ["train", toy_recipe, "--out", "my {step}; run", "--save-every", 2, "--on-checkpoint", command]
    for steps in (4, 4, 5):
        assert abbel(*train, "--steps", steps).code == 0
    calls = sorted((json.loads(line) for line in Path("calls").open()), key=lambda call: call[2])  # noqa: SIM115
    run = str(Path("my {step}; run").resolve())
    assert [call[1:] for call in calls] == [
        [f"my {{step}}; run-step{n}", f"at={n}", run, "{other}", "$HOME"] for n in (2, 4, 5)
    ]
    assert all({"model.safetensors", "tokenizer.json"} <= set(call[0]) for call in calls)
    assert Path(run, "hooks/step_5.log").read_text() == "hi\n"


@pytest.mark.parametrize(
    ("command", "report"),
    [
        ("no-such-program", "could not start"),
        ("sh -c 'exit 3'", "status 3"),
        ("sh -c 'sleep 60 & echo $! > pid; wait'", "stopped after 1 s"),
    ],
)
def test_a_failing_command_is_reported_and_training_goes_on(abbel, toy_recipe, command, report):
    result = abbel(
        "train", toy_recipe, "--out", "run", "--save-every", 1, "--on-checkpoint", command, "--on-checkpoint-timeout", 1
    )
    assert result.code == 0 and result.err.count(report) == 2 and report in Path("run/hooks/step_2.log").read_text()
    if Path("pid").exists() and psutil.pid_exists(pid := int(Path("pid").read_text())):
        assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_command_can_ask_for_plain_weights(abbel, toy_recipe):
    command = "sh -c 'ls {model}'"
    assert abbel("train", toy_recipe, "--out", "run", "--lora-rank", 2, "--on-checkpoint", command).code == 0
    assert "\nmodel.safetensors" in Path("run/hooks/step_2.log").read_text()


def test_a_command_that_was_stopped_with_the_run_runs_again(abbel, toy_recipe):
    assert abbel("train", toy_recipe, "--out", "run").code == 0
    with pytest.raises(KeyboardInterrupt), CheckpointHook(Run(Path("run")), "sleep 60", 60, Progress()) as hook:
        hook.launch(2)
        raise KeyboardInterrupt
    assert abbel("train", toy_recipe, "--out", "run", "--on-checkpoint", "echo again").code == 0
    assert Path("run/hooks/step_2.log").read_text() == "again\n"


def test_each_row_of_an_evaluation_gets_its_own_wandb_key(tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr(Tracker, "_log", lambda self, figures, *table: logged.extend(figures))
    rows = [{"step": 0, "mode": mode, "episodes": 1, "reward": 1.0} for mode in ("abbel", "full")]
    Tracker(None, "", tmp_path, "", {}, Progress()).log_summary(rows)
    assert {"eval/mode=abbel/reward", "eval/mode=full/reward"} <= set(logged)


def test_the_olmo_eval_recipe_launches_at_high_priority():
    command = split_command(load_recipe("hook-olmo-eval").for_training().settings.on_checkpoint)
    assert command[:5] == ["olmo-eval", "beaker", "launch", "-m", "{model}"]
    assert "high" in command and "urgent" not in command and "{step}" not in " ".join(command)


def wandb_records(folder):
    """Everything that the real client wrote, offline."""
    return b"".join(file.read_bytes() for file in Path(folder).glob("wandb/offline-run-*/*.wandb"))


def test_wandb_gets_settings_metrics_transcripts_and_sweeps_and_a_resumed_run_continues(
    abbel, toy_recipe, monkeypatch, tmp_path
):
    import wandb

    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for steps in (1, 2):
        assert "wandb failed" not in abbel("train", toy_recipe, "--out", "run", "--wandb", "--steps", steps).err
    assert "wandb failed" not in abbel("eval", "--ckpts", "run", "--trust-code", "--wandb").err
    wandb.teardown()
    assert {file.stem for file in Path("run").glob("wandb/offline-run-*/*.wandb")} == {
        f"run-{Run(Path('run')).info()['id']}"
    }
    assert all(word in wandb_records("run") for word in (b"tasks_per_step", b"logprob_gap", b"transcripts"))
    assert b"eval/reward" in wandb_records("run/eval/test")
    assert "observation" in next(Path("run").glob("wandb/offline-run-*/files/media/table/*.json")).read_text()


def test_wandbs_failure_does_not_stop_training(abbel, toy_recipe, monkeypatch):
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    result = abbel("train", toy_recipe, "--wandb", "--json")
    assert result.json["step"] == 2 and "wandb failed" in result.err
