import asyncio
import json
import re
from types import SimpleNamespace

import pytest

from abbel_cli.core.components import build_settings
from abbel_cli.core.settings import TrainSettings
from abbel_cli.engines.clients import Clients
from abbel_cli.grading.base import make_grader
from abbel_cli.grading.domain import BeliefParser, _known_belief
from abbel_cli.grading.pairs import PairGrading
from abbel_cli.tasks.lock import LockPosterior
from abbel_cli.util.errors import ServiceError, UserError
from abbel_cli.util.plugins import provided
from tests.support.scripted import ScriptedEngine, act, believe, play, seen

# The secret is 472. These are the true beliefs after guessing 135, then 689, then 027.
TRUE = [
    "first:0246789\nsecond:0246789\nthird:0246789",
    "first:0247\nsecond:0247\nthird:0247",
    "first:247\nsecond:47\nthird:24",
]
WRONG = "first:1\nsecond:2\nthird:3"
GUESSES = ["135", "689", "027", "472"]
DIGITS = "0123456789"


class Policy(ScriptedEngine):
    """Makes the guesses in order. Each turn has its two belief replies: the episode's own, then the second."""

    def __init__(self, beliefs, guesses=GUESSES, answer=None):
        super().__init__(self.respond)
        self.guesses, self.answer, self.scored = iter(guesses), answer, []
        self.beliefs = {guess: iter(replies) for guess, replies in zip(guesses, beliefs)}

    def respond(self, messages, sampling):
        if last := re.search(r"Your action: (\w+)", seen(messages)):
            return next(self.beliefs[last[1]])
        return self.answer(seen(messages)) if "last turn" in seen(messages) else act(next(self.guesses))

    async def score(self, context, *targets):
        """Each character costs 1, or 0.5 after a belief that says GOOD."""
        self.scored.append((context, targets))
        return [
            [-0.5 if "after the latest events:\n<belief>\nGOOD" in context else -1.0] * len(target)
            for target in targets
        ]


def graded(beliefs, policy=None, parser=None, /, **settings):
    policy = policy or Policy([[believe(text) if text else "no tags" for text in texts] for texts in beliefs])
    grader = make_grader(checked := build_settings(TrainSettings, **settings))
    grader.parser = parser
    episode = play(policy, observer=PairGrading(grader, policy, checked), **settings)
    return episode, policy


def grades(episode):
    assert episode.error is None
    return [pair.grades for pair in episode.pairs]


def test_domain_drops_the_pairs_after_the_first_wrong_belief_without_sampling_them():
    episode, policy = graded([(TRUE[0], WRONG), (WRONG, TRUE[1]), (TRUE[2],)], grader="domain")
    assert grades(episode) == [(1, 0), (0, 1)] and len(policy.calls) == 7 + 2
    assert [turn.belief for turn in episode.turns[:3]] == [TRUE[0], WRONG, TRUE[2]] and len(episode.calls) == 7
    assert all(pair.second.messages == episode.calls[pair.first].messages for pair in episode.pairs)
    assert len({sampling.seed for _, sampling in policy.calls}) == 9


@pytest.mark.parametrize(("settings", "expected"), [({}, [(1, 0), (0, -1)]), ({"invalid_grade": 0}, [(1, 0), (0, 0)])])
def test_an_invalid_belief_ranks_below_its_partner_unless_it_has_a_grade(settings, expected):
    episode, _ = graded([(TRUE[0], None), (WRONG, None), (WRONG,)], grader="domain", **settings)
    assert grades(episode) == expected


def test_a_belief_that_needed_a_retry_is_not_paired():
    episode, _ = graded([(None, TRUE[0]), (TRUE[1], WRONG), (TRUE[2], TRUE[2])], grader="domain")
    assert [(pair.turn, pair.grades) for pair in episode.pairs] == [(1, (1, 0)), (2, (1, 1))]


@pytest.mark.parametrize(("name", "pairs"), [("domain", 1), ("reconstruction", 0)])
def test_only_reconstruction_skips_a_pair_after_an_invalid_action(name, pairs):
    policy = Policy([[believe("a"), believe("b")]], ["111", "472"])
    assert len(grades(graded(None, policy, grader=name)[0])) == pairs


OBSERVED = len("first:1 absent\nsecond:3 absent\nthird:5 absent\n</observation>")
ACTED, BELIEVED = len("135\n</action>"), len("Nothing is known yet.\n</belief>")


@pytest.mark.parametrize(
    ("target", "divisor", "cost"),
    [
        ("observation", 64, OBSERVED / 64),
        ("action-observation", 64, (ACTED + OBSERVED) / 64),
        ("all", 64, (BELIEVED + ACTED + OBSERVED) / 64),
        ("all", 0, 1),
    ],
)
def test_reconstruction_scores_its_spans_and_their_closing_tags(target, divisor, cost):
    episode, policy = graded([("GOOD", "bad")] * 3, grader="reconstruction", reconstruct=target, grade_divisor=divisor)
    assert grades(episode)[0] == pytest.approx((-cost / 2, -cost))
    context, targets = policy.scored[0]
    order = ["combination lock", "<belief>\nGOOD", "Nothing is known", "<action>\n135", "<observation>\nfirst:1"]
    assert sorted(order, key=(context + "".join(targets)).index) == order


def test_the_papers_clipping_and_cut_off():
    paper = {
        "grader": "reconstruction",
        "grade_floor": -1.8,
        "grade_ceiling": -1.0,
        "grade_cutoff": -1.4,
        "invalid_grade": -5,
    }
    episode, _ = graded([("GOOD", None), ("bad", "GOOD"), ("GOOD",)], **paper, grade_divisor=32)
    assert grades(episode) == [(-1.0, -5), (-1.8, -1.0)]
    by_default, _ = graded([("bad", "GOOD")] * 3, grader="reconstruction", grade_divisor=32)
    assert grades(by_default)[0] == pytest.approx((-OBSERVED / 32, -OBSERVED / 64)) and len(by_default.pairs) == 3


def test_outcome_answers_at_once_from_each_belief_and_leaves_the_game_alone():
    def answer(prompt):
        return act("472") if "sure" in prompt else act("012") if "vague" in prompt else "no action"

    policy = Policy(
        [[believe("sure"), believe("vague")], [believe("mute"), believe("sure")]], ["135", "689", "472"], answer
    )
    episode, _ = graded(None, policy, grader="outcome")
    assert grades(episode) == [(1, 0), (0, 1)] and episode.metrics["regret"] == 3


@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_users_function_grades_or_abstains(tmp_path, prefix):
    file = tmp_path / "mine.py"
    file.write_text(
        f"{prefix}def grade(case):\n    return None if case.belief == 'skip' else len(case.belief + case.action)"
    )
    episode, _ = graded([("a", "bcd"), ("a", "skip"), ("skip", None)], grader=f"{file}:grade")
    assert grades(episode) == [(4, 6), (4, None), (None, None)]


def test_a_grader_that_raises_drops_its_pairs_and_names_the_cause():
    async def broken(case):
        raise KeyError("oops")

    with provided(broken) as name:
        episode, _ = graded([("a", "b")] * 3, grader=name)
    assert "oops" in episode.error and episode.success and not any(pair.used for pair in episode.pairs)


def test_second_beliefs_do_not_hold_up_the_episode():
    events = []

    async def slow(case):
        for _ in range(200):
            await asyncio.sleep(0)
        events.append(len(policy.calls))
        return 0.0

    policy = Policy([[believe("a"), believe("b")]] * 3)
    with provided(slow) as name:
        graded(None, policy, grader=name)
    assert events == [10] * 6


def test_free_text_goes_to_the_parser_whose_failures_drop_the_pair():
    right = json.dumps({name: list("0246789") for name in ("first", "second", "third")})

    def parse(messages, sampling):
        notes = seen(messages).partition("<notes>\n")[2]
        return (
            f"```json\n{right}\n```"
            if notes.startswith("no 1")
            else ServiceError()
            if notes.startswith("down")
            else "{}"
        )

    parser = ScriptedEngine(parse)
    beliefs = [("no 1, 3 or 5", TRUE[0]), (TRUE[1], "down"), ("no 1, 3 or 5", "garbled")]
    episode, _ = graded(beliefs, None, BeliefParser(parser), grader="domain")
    assert grades(episode) == [(1, 1), (1, None), (0, None)]
    assert len(parser.calls) == 3, "the teacher's notation needs no call, and a repeated belief is cached"


@pytest.mark.parametrize(("misread", "refused"), [(2, False), (3, True)])
def test_a_parser_must_read_nine_known_beliefs_in_ten(misread, refused):
    import random

    posterior = LockPosterior(DIGITS, [DIGITS] * 3)
    known = dict(_known_belief(posterior, random.Random(seed)) for seed in range(misread, 20))
    engine = ScriptedEngine(
        lambda messages, _: json.dumps(next((v for k, v in known.items() if k in seen(messages)), {}))
    )
    grader = make_grader(build_settings(TrainSettings, grader="domain", parser_model="start"))
    opening = grader.open(SimpleNamespace(posterior=lambda: posterior), Clients(), lambda: engine)
    if refused:
        with pytest.raises(UserError, match="read 85%"):
            asyncio.run(opening)
    else:
        asyncio.run(opening)
        assert grader.parser.engine is engine
