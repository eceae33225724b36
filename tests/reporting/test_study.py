"""The headline, and the figures that lead the report of a study."""

import json
from itertools import combinations

import pytest
from matplotlib.text import Annotation

from abbel_cli.reporting import drawing
from abbel_cli.reporting.charts import Chart, Panel, ScatterSeries
from abbel_cli.reporting.pooling import Estimate
from abbel_cli.runs.folder import Run
from abbel_cli.util.numbers import number, percent
from tests.reporting.folders import episode, scored, write_eval, write_run

WINS = {"abbel": (20, 19), "window": (20, 4), "full": (20, 18)}


def played(mode, wins, long):
    """`abbel` has the smallest calls, and none of them is cached."""
    episodes = scored(*[1] * wins, *[0] * (20 - wins), mode=mode)
    for call in (call for one in episodes for call in one.calls):
        call.prompt_tokens = {"abbel": 100, "window": 120, "full": 2000 if long else 200}[mode]
        call.cached_tokens = 0 if mode == "abbel" else call.prompt_tokens - 10
    return episodes


def study(folder, horizons=(6, 60)):
    runs = [write_run(folder / f"{mode}-seed{seed}", {}, seed, mode=mode) for mode in WINS for seed in (1, 2)]
    for run in runs:
        mode = run.name.partition("-")[0]
        for long, turns in enumerate(horizons):
            episodes = played(mode, WINS[mode][long] + (long and mode == "full" and run.name[-1] == "2"), long)
            about = {"step": 5, "run": run.name, "weights": run.name.replace("-", ""), "variant": {"turns": turns}}
            write_eval(run / "eval" / "test", episodes, **about)
    return runs


def test_a_study_leads_with_horizon_costs_and_one_sentence(abbel, report, charts, tmp_path):
    result = report(*(runs := study(tmp_path)))
    assert result["figures"][:2] == ["success_by_horizon", "success_by_cost"]
    assert result["headline"] == (
        "On toy, turns=60, abbel (success 95.0%) is within error of full (92.5%), and beats window (20.0%) "
        "by over two standard errors, and uses fewer peak and total tokens but more uncached tokens than full."
    )
    [panel] = charts["success_by_horizon"].panels
    lines = {series.label: {x: y.mean for x, y in series.points.items()} for series in panel.series}
    assert panel.is_log and lines["window"] == {6: 1, 60: 0.2} and lines["abbel"] == {6: 1, 60: 0.95}
    costs = [{s.label: s.marks[0][0].mean for s in panel.scatters} for panel in charts["success_by_cost"].panels]
    assert [(cost["abbel"], cost["full"]) for cost in costs] == [(103, 2003), (412, 4006), (412, 26)]
    assert result["headline"] in abbel("report", *runs).out
    assert json.loads((tmp_path / "report" / "report.json").read_text())["headline"] == result["headline"]


def test_a_varied_setting_and_the_figure_of_that_name_are_both_kept(abbel, report, tmp_path):
    write_eval(tmp_path / "eval", scored(1, 0))
    for turns in (6, 60):
        write_eval(tmp_path / "eval", scored(1, 0), variant={"turns": turns})
    for rows in (json.loads((tmp_path / "eval" / "summary.json").read_text()), report(tmp_path / "eval")["rows"]):
        assert [(row.get("turns"), row["mean_turns"]) for row in rows] == [(None, 2), (6, 2), (60, 2)]
    lines = [line.split()[:2] for line in abbel("report", "eval").out.splitlines()]
    assert ["setting", "turns"] in lines and ["model", "60"] in lines


def test_a_short_span_of_horizons_is_linear(report, charts, tmp_path):
    report(*study(tmp_path, (6, 59)))
    assert not charts["success_by_horizon"].panels[0].is_log


def test_a_mode_or_budget_in_the_variant_makes_settings_that_are_compared(report, charts, tmp_path):
    for turns in (4, 8):
        for budget, rewards in ((64, (0, 0, 0)), (128, (1, 1, 1))):
            write_eval(tmp_path / "eval", scored(*rewards), variant={"max_prompt_tokens": budget, "turns": turns})
    result = report(tmp_path / "eval")
    assert [(row["turns"], row["success"]) for row in result["comparisons"]] == [(4, 1), (8, 1)]
    assert len(charts["success_by_horizon"].panels[0].series) == 2
    assert [panel.x.split()[0] for panel in charts["success_by_cost"].panels] == ["peak", "total"]  # As in old data.


@pytest.mark.parametrize(
    "ours, theirs, options, words",
    [
        ((1, 1, 1), (0, 0, 0), {}, "a (success 100.0%) beats b (0.0%)"),
        ((1,), (0,), {}, "is within error of b"),
        ((1, 1, 0), (0, 1, 0), {}, "is within error of b"),
        ((1, 1), (0, 0), {"seed": 1}, "shares no tasks with b"),
        ((-3, -3), (-1, -1), {}, "b (reward -1.000) beats a (-3.000)"),
        ((0, 0, 1, 1, 1, 1, 1, 1, 1, 1), (1, 1, *[None] * 8, 0, 0), {}, "loses to b (50.0%) on the tasks that both"),
        ((1, 0), (None, None), {}, "a has success 50.0% ± 50.0%"),
    ],
)
def test_the_headline_claims_no_more_than_the_data_shows(report, tmp_path, ours, theirs, options, words):
    folders = (
        write_eval(tmp_path / "a", scored(*ours), "a"),
        write_eval(tmp_path / "b", scored(*theirs), "b", **options),
    )
    assert words in report(*folders)["headline"]


def test_a_certain_difference_is_marked_and_no_difference_is_not(report, tmp_path):
    report(write_run(tmp_path / "run", {0: scored(0, 0, 0), 1: scored(1, 1, 1)}))
    page = (tmp_path / "out" / "report.html").read_text()
    assert 'clear">+100.0% <span class="error-bar">± 0.0%' in page and 'number">+0.0 <span' in page


def test_rounding_never_makes_all_or_nothing():
    shares = [percent(0.996, 0), percent(0.9996), percent(0.0004), percent(1, 0), percent(-0.0, 1, "+")]
    assert shares == ["99.6%", "99.96%", "0.04%", "100%", "+0.0%"]
    assert [number(value) for value in (0.00033, -0.0, 1e-17, 0.5)] == ["0.00033", "0.000", "0.000", "0.500"]


def test_each_setting_has_a_history_of_its_own(report, charts, tmp_path):
    wordy = episode(0, 1)
    for turn in wordy.turns:
        turn.observation = "o" * 76
    report(write_eval(tmp_path / "a", scored(1), "a"), write_eval(tmp_path / "b", [wordy], "b"))
    series = charts["belief_against_history"].panels[0].series
    assert {one.label: one.points[2].mean for one in series if one.role == "history"} == {"a": 40, "b": 80}


def test_flat_and_repeated_figures_are_not_drawn(report, tmp_path):
    figures = report(write_run(tmp_path / "run", {0: scored(0, 1), 1: scored(1, 1)}))["figures"]
    assert [name for name in figures if name.endswith("_by_step")] == ["success_by_step"]


def test_labels_of_points_do_not_overprint():
    scatters = [ScatterSeries(str(n), [(Estimate(1 + n / 999, 0), Estimate(1, 0), "step 100")]) for n in range(6)]
    scatters.append(ScatterSeries("far", [(Estimate(0, 0), Estimate(0, 0), ""), (Estimate(2, 0), Estimate(2, 0), "")]))
    figure = drawing._figure(Chart("c", "", "", "", [Panel("", "", "", scatters=scatters)]), {})
    drawing._separate_labels(figure)
    boxes = [t.get_window_extent() for t in figure.axes[0].texts if isinstance(t, Annotation) and t.get_visible()]
    assert len(boxes) > 1 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_a_report_says_why_training_went_nowhere(report, tmp_path):
    run = write_run(tmp_path / "run", {})
    for step in range(1, 6):
        Run(run).log_step({"step": step, "reward": 0, "success": 0, "tied_groups": 1.0}, scored(0))
    assert "Training of run, step 5: 100% of groups tied" in report(run)["notes"][1]
