import pytest
from hypothesis import given
from hypothesis import strategies as st

from abbel_cli import exact_match, f1, normalize


@pytest.mark.parametrize(
    ("answer", "aliases", "matches", "overlap"),
    [
        ("beatles!", ["The Beatles"], 1, 1),
        ("U.S.", "US", 1, 1),
        ("1969", ["July 1969"], 0, 2 / 3),
        ("new new york", ["Paris", "New York"], 0, 0.8),
        ("cafe", ["café"], 0, 0),
        ("caf\u00e9", ["cafe\u0301"], 1, 1),
        ("cafe\u0301", ["caf\u00e9"], 1, 1),
        ("", ["The", "!!!", " "], 0, 0),
        ("the", ["A"], 0, 0),
        ("a", ["A"], 1, 1),
        ("x", [], 0, 0),
    ],
)
def test_scores(answer, aliases, matches, overlap):
    assert (exact_match(answer, aliases), f1(answer, aliases)) == (matches, pytest.approx(overlap))


def test_normalisation_keeps_accents_and_other_dashes():
    assert normalize("  The  Théâtre–an A-B, another ") == "théâtre– ab another"


@given(st.text("ab the.", max_size=12), st.text("ab the.", max_size=12))
def test_a_match_has_full_overlap(answer, alias):
    assert 0 <= exact_match(answer, [alias]) <= f1(answer, [alias]) <= 1
