import pytest

from abbel_cli.commands.display import LiveProgress
from abbel_cli.core.diagnosis import diagnose, diagnose_training
from abbel_cli.core.metrics import EpisodeResult, means, step_metrics, summarize
from abbel_cli.runs.monitor import FIRST_EPISODES, EvalMonitor, TrainingMonitor
from tests.reporting.folders import episode
from tests.support.scripted import act, play

HEALTHY = {"success": 0.5, "tied_groups": 0.5, "entropy": 1.0, "reward": 0.1, "grad_norm": 1.0, "tokens_per_s": 1}


def lines(count=10, **last_five):
    return [{"step": step, **HEALTHY, **(last_five if step > count - 5 else {})} for step in range(1, count + 1)]


@pytest.mark.parametrize(
    "figures, flag",
    [
        ({"parse_failures": 0.75, "end_out_of_calls": 0.9}, "--warm-start-steps"),
        ({"cut_off_replies": 0.3}, "--max-reply-tokens"),
        ({"end_overflow": 0.3}, "--max-prompt-tokens"),
        ({"end_out_of_calls": 0.3}, "--max-calls"),
        ({"invalid_actions": 0.8}, "bad arguments"),
        ({"tool_calls": 4, "tool_errors": 3}, "75% of tool calls"),
        ({"tied_groups": 1, "success": 0}, "--warm-start-steps"),
        ({"tied_groups": 1, "success": 1}, "harder tasks"),
        ({"tied_groups": 1}, "--temperature"),
        ({"pairs_tied": 1}, "--grade-ceiling"),
        ({"pairs_tied": 1, "belief_accuracy": 1}, "--grader none"),
        ({"entropy": 0.05}, "--entropy-coef"),
    ],
)
def test_each_symptom_names_its_cause(figures, flag):
    [sentence] = diagnose_training(lines(**figures)).values()
    assert flag in sentence


def test_health_luck_and_mastery_raise_no_alarm():
    one_tied_step = [*lines(), {**HEALTHY, "tied_groups": 1}]
    for history in ([], lines(), one_tied_step, lines(2, tied_groups=1), lines(entropy=0.01, success=0.98)):
        assert diagnose_training(history) == {}


def test_among_several_rows_the_worst_is_named():
    rows = [{"env": "toy", "step": step, "episodes": 9, "end_overflow": share} for step, share in ((0, 0.3), (5, 0.6))]
    assert diagnose(rows)["end_overflow"].startswith("For step=5: 60% of episodes")


def test_piped_output_has_the_share_the_cause_and_an_example(capsys, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sk-0123456789")
    rambling = f"\x1b[2J {'x' * 58} sk-0123456789 {'y' * 200}"
    episodes = [play([act("472")], mode="full"), play([rambling] * 6 + [act("472")], mode="full")]
    monitor = TrainingMonitor(LiveProgress(), [])
    for step in range(1, 27):
        monitor.step({**HEALTHY, **step_metrics(episodes), "step": step, "tied_groups": 0}, episodes)
    told = capsys.readouterr().err
    assert told.count("parse_failures 75%") == 26 and told.count("75% of replies were not in the required format") == 2
    assert told.count("| Task 0") == 4 and "6 action reply, not parsed: \\x1b[2J xxx" in told
    assert "\x1b" not in told and "sk-0" not in told


def test_a_continued_run_remembers_its_first_entropy(capsys):
    *earlier, latest = lines(entropy=0.05)
    TrainingMonitor(LiveProgress(), earlier).step(latest, [])
    assert "Step 10: Entropy collapsed from 1.000 to 0.050" in capsys.readouterr().err


def test_an_evaluation_speaks_once_and_early(capsys):
    monitor = EvalMonitor(LiveProgress())
    for count in (FIRST_EPISODES, 100):
        for index in range(count):
            monitor.add(episode(index, 0, end="overflow"))
        told = capsys.readouterr().err
        assert ("100% of episodes outgrew" in told, "| Task" in told) == (count == FIRST_EPISODES,) * 2


def test_a_real_training_shows_a_transcript(abbel, toy_recipe):
    assert abbel("train", toy_recipe, "--out", "run").err.count("  | Task ") >= 1


def test_a_cost_that_old_episodes_lack_is_not_averaged_over_the_rest():
    old, without_calls = episode(0, 1), episode(1, 0, turns=0)
    assert "uncached_tokens" not in summarize(map(EpisodeResult.of, [old, without_calls]))
    assert means([old])["total_tokens"] == 110 + 120 + 120 + 140 + 4 * 3
