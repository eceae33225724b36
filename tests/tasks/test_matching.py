import pytest

from abbel_cli import exact_match, f1
from abbel_cli.tasks.aliases import read_aliases
from abbel_cli.tasks.answers import same_answer, term_f1

SAME = [
    *[("1,000", "1000.0"), ("1e3", "1000"), ("0.50", ".5"), ("1/2", "0.5"), ("½", "0.5"), ("−5", "-5"), ("+5", "5")],
    *[("The Beatles.", "beatles"), ("O’Neil", "O'Neil"), ("Jean–Paul", "jean paul"), ("U.S.A.", "USA"), ("１２", "12")],
    *[("**Paris**", "Paris"), (r"\boxed{42}", "42"), ('"yes"', "Yes"), ("(B)", "b"), ("cafe\u0301", "café")],
    *[("6.02e23", "602000000000000000000000"), ("Paris, France", "paris france")],
]
DIFFERENT = [
    *[
        ("5", "-5"),
        ("1.5", "15"),
        ("C", "C++"),
        ("C#", "C++"),
        ("A+", "A-"),
        ("50%", "50"),
        ("$5", "€5"),
        ("1/2", "12"),
    ],
    *[("x<3", "x>3"), ("10²", "102"), ("3:15", "315"), ("1.2.3", "12.3"), ("vitamin A", "vitamin"), ("", "A")],
    *[("9007199254740993", "9007199254740992"), ("(1+2)*3", "1+2*3"), ("1, 2", "12"), ("", "!!!")],
]


@pytest.mark.parametrize(("first", "second"), SAME)
def test_two_spellings_of_one_answer_match(first, second):
    assert same_answer(first, [second]) == same_answer(second, [first]) == term_f1(first, [second]) == 1


@pytest.mark.parametrize(("answer", "right"), DIFFERENT)
def test_answers_that_say_different_things_do_not(answer, right):
    assert same_answer(answer, [right]) == 0 and term_f1(answer, [right]) < 1


def test_the_public_functions_keep_the_published_rule():
    assert exact_match("5", "-5") == f1("1.5", "15") == 1


@pytest.mark.parametrize(
    ("cell", "aliases"),
    [
        (6.02e23, ["6.02e+23"]),
        (12.0, ["12"]),
        ("['US', 'U.S.A.']", ["US", "U.S.A."]),
        ("['US' \"it's\"]", ["US", "it's"]),
        ('["a", "b"]', ["a", "b"]),
        ("a|b", ["a|b"]),
        ({"value": "a", "aliases": ["b"]}, ["a", "b"]),
    ],
)
def test_a_cell_of_answers_is_read_as_it_was_meant(cell, aliases):
    assert read_aliases(cell, "answer", "here") == aliases
