import json

import pytest


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("train", ["--grader-weight", 3]),
        ("train", ["--max-belief-tokens", 5, "--belief-source", "history"]),
        ("train", ["--belief-penalty", 0.1, "--mode", "full"]),
        ("train", ["--eval-episodes", 4]),
        ("eval", ["--belief-every", 2, "--mode", "full"]),
        ("eval", ["--reasoning-effort", "low"]),
    ],
)
def test_a_setting_without_effect_is_refused(abbel, toy_recipe, command, flags):
    assert abbel(command, toy_recipe, *flags).refused(flags[0], "no effect")


def test_a_flag_may_switch_off_what_a_recipe_sets_up(abbel, toy_recipe):
    toy_recipe.write_text(json.dumps({**json.loads(toy_recipe.read_text()), "belief_every": 2}))
    assert abbel("train", toy_recipe, "--mode", "full", "--out", "run").code == 0
    assert abbel("train", "run/recipe.yaml", "--steps", 3, "--out", "run", "--trust-code").code == 0
    assert abbel("eval", "--ckpts", "run", "--trust-code").code == 0
