from itertools import product

from matplotlib.image import imread
from pytest import approx

from abbel_cli.runs.folder import Run
from tests.reporting.folders import episode, scored, write_eval, write_run
from tests.support.scripted import act, believe, play


def means(chart, label, role="measured", panel=0):
    [series] = [one for one in chart.panels[panel].series if (one.label, one.role) == (label, role)]
    return {x: estimate.mean for x, estimate in series.points.items()}


def test_only_figures_that_the_data_supports_are_drawn(report, tmp_path):
    figures = report(write_eval(tmp_path / "eval", scored(0, 0, mode="full")))["figures"]
    assert figures == ["context_by_turn", "memory_by_turn"]  # With one call a turn, the total would repeat the memory.


def test_curves_by_turn_cover_the_episodes_still_running(report, charts, tmp_path):
    episodes = [episode(0, 1, turns=1, thought=10), episode(1, 1, turns=2, thought=30), episode(2, None, turns=3)]
    report(write_eval(tmp_path / "eval", episodes))
    assert means(charts["context_by_turn"], "model") == {1: 120, 2: 140}
    assert means(charts["memory_by_turn"], "model") == {1: 20 + 3 + 20, 2: 40 + 3 + 30}
    assert means(charts["total_by_turn"], "model") == {1: 30 + 6 + 40, 2: 60 + 6 + 60}
    assert means(charts["reasoning_by_turn"], "model") == {1: 40, 2: 60}
    assert means(charts["action_reasoning_by_turn"], "model") == {1: 20, 2: 30}
    assert means(charts["belief_against_history"], "model") == {1: 5, 2: 10}
    assert means(charts["belief_against_history"], "model", "history") == {1: 20, 2: 40}


def test_curves_of_a_played_episode(report, charts, tmp_path):
    """The scripted engine counts one token for each character."""
    thought = "<think>hmm</think>"
    played = play([thought + act("427"), believe("a 4"), act("123"), believe("a 4, a 2"), act("472")])
    report(write_eval(tmp_path / "eval", [played]))
    assert means(charts["reasoning_by_turn"], "model") == approx({1: len(thought), 2: 0, 3: 0})
    assert means(charts["belief_by_turn"], "model") == {1: 3, 2: 8}
    history = sum(len(turn.action + turn.observation) for turn in played.turns[:2])
    assert means(charts["belief_against_history"], "model", "history")[2] == history
    assert "success_by_attempt" not in charts


def test_success_by_attempt_ends_at_the_success_rate(report, charts, tmp_path):
    episodes = [episode(0, 1, turns=1), episode(1, 1, turns=3), episode(2, 0, turns=2), episode(3, None)]
    for seeds in ([1], [2, 3]):
        runs = [write_run(tmp_path / f"a-seed{s}", {5: episodes[: s + 1] if s > 1 else episodes}, s) for s in seeds]
        [row] = report(*runs)["rows"]
        assert means(charts["success_by_attempt"], row["setting"]) == approx({1: 1 / 3, 2: 1 / 3, 3: 2 / 3})
        assert charts["success_by_attempt"].panels[0].series[0].points[3] == approx(
            (row["success"], row["success_sem"])
        )


def test_models_and_modes_get_a_panel_for_each_game(report, charts, tmp_path):
    for (env, wins), model, mode in product({"one": 11, "two": 10}.items(), ("x/big", "x/small"), ("full", "abbel")):
        write_eval(tmp_path / "eval", scored(*[1] * wins, 0, mode=mode, env=env, turns=2 + (model == "x/small")), model)
    write_eval(tmp_path / "eval", scored(0, env="one"), "x/worst")
    report(tmp_path / "eval")
    panels = charts["success"].panels
    assert [panel.title for panel in panels] == ["one", "two", "all together"]
    assert list(panels[0].bars) == ["big, full", "big, abbel", "small, full", "small, abbel", "worst, abbel"]
    assert panels[2].bars["big, abbel"].mean == approx(21 / 23)
    [enough_wins] = charts["steps_to_win"].panels
    assert (enough_wins.title, enough_wins.bars["big, full"].mean) == ("one", 2 / 4)
    assert means(charts["belief_against_history"], "big, abbel", panel=2) == {1: 0.25, 2: 0.25}


def test_variants_are_one_setting_and_one_line(report, charts, tmp_path):
    for size in (1, 2, 4):
        write_eval(tmp_path / "eval", scored(size / 2, turns=size), variant={"objectives": size})
    assert [(row["setting"], row["objectives"]) for row in report(tmp_path / "eval")["rows"]] == [
        ("model", size) for size in (1, 2, 4)
    ]
    [scatter] = charts["score_by_memory"].panels[0].scatters
    assert [(x.mean, y.mean, text) for x, y, text in scatter.marks] == [
        (5, 0.5, "1"),
        (10, 1, "2"),
        (20, 2, "objectives 4"),
    ]
    assert means(charts["score_by_variant"], "model") == {1: 0.5, 2: 1, 4: 2}


def test_runs_that_were_never_evaluated_still_show_their_training(report, charts, tmp_path):
    runs = [write_run(tmp_path / f"a-seed{seed}", {}, seed) for seed in (1, 3)]
    for (seed, run), step in product(zip((1, 3), runs), (1, 2)):
        Run(run).log_step({"step": step, "reward": seed * step, "grad_norm": None}, scored(1))
    result = report(*runs)
    assert (result["rows"], result["figures"]) == ([], ["training"]) and "abbel eval" in result["notes"][0]
    [panel] = charts["training"].panels
    assert panel.series[0].points == {1: approx((2, 1)), 2: approx((4, 2))}


def test_a_second_report_replaces_only_its_own_figures(report, tmp_path):
    report(write_run(tmp_path / "run", {0: scored(1), 1: scored(1)}))
    (tmp_path / "out" / "figures" / "mine.png").touch()
    figures = report(write_eval(tmp_path / "eval", scored(0, mode="full")))["figures"]
    assert {file.stem for file in (tmp_path / "out" / "figures").iterdir()} == {*figures, "mine"}


def test_every_kind_of_figure_is_drawn_whatever_the_names(abbel, tmp_path):
    odd = {"turns": 1, "metrics": {"../$\\broken{$ 中": 1.0}}
    later = {**odd, "metrics": dict.fromkeys(odd["metrics"], 2.0)}
    runs = [
        write_run(tmp_path / name, {0: scored(1, 0, **odd), 5: scored(1, 0.5, **later)}, lr=lr)
        for lr, name in enumerate(["_$\\frac{$", "b"])
    ]
    write_eval(runs[0] / "eval" / "untrained", scored(0, 1, **odd), baselines={"random_success": 0.1})
    (tmp_path / "theirs.csv").write_text("setting,step,success\nb,0,0.1\nb,5,0.2\n")
    figures = abbel("report", *runs, "--published", "theirs.csv", "--json").json["figures"]
    assert {"success_by_step", "success", "score_by_peak_tokens", "_broken_by_step"} <= set(figures)
    for name in figures:
        stem = tmp_path / "report" / "figures" / name
        pixels = imread(stem.with_suffix(".png"))
        assert (pixels[..., 2] - pixels[..., 0] > 0.4).any(), f"{name} lacks the first setting's blue"
        assert stem.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
