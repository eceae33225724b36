"""A grader that needs no domain code: a good belief makes the right answer likely."""

from collections.abc import Mapping
from math import exp
from statistics import fmean

from abbel_cli.grading.base import BeliefCase, BeliefGrader


class Likelihood(BeliefGrader):
    """Grades by probabilities and not by their logarithms, so two beliefs that both miss the answer nearly tie."""

    weight = 16.0
    scales_pairs = False

    def idle_settings(self) -> Mapping[str, str]:
        return {"pair_scaling": "another --grader"}

    async def __call__(self, case: BeliefCase) -> float | None:
        answer = case.reference or await case.hindsight()
        return fmean(map(exp, await case.score_answer(answer))) if answer else None
