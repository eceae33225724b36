"""The paper's general grader: a good belief makes what was just observed easy to predict."""

from collections.abc import Mapping
from typing import Literal

from abbel_cli.core.records import Pair
from abbel_cli.core.schema import option
from abbel_cli.envs.base import Game
from abbel_cli.grading.base import BeliefCase, BeliefGrader
from abbel_cli.util.errors import UserError


class Reconstruction(BeliefGrader):
    class Settings(BeliefGrader.Settings):
        reconstruct: Literal["observation", "action-observation", "all", "reference"] = option(
            "observation", "What the reconstruction grader scores.", "Belief grading"
        )
        grade_divisor: int = option(64, "Divides the summed log-probability; 0 takes the mean.", "Belief grading", ge=0)
        pair_penalty_above: int = option(
            200, "Reconstruction pairs that are both longer are penalised too.", "Belief grading", ge=0
        )
        pair_penalty_cap: int | None = option(
            70, "The most tokens that such a belief counts from its pair's mean.", "Belief grading", ge=0
        )
        pair_penalty_tie: int = option(
            20, "The tokens that two equally long ones each count as over.", "Belief grading", ge=0
        )

    needs_valid_action = True

    def check(self, game: Game) -> None:
        if self.settings.reconstruct == "reference" and game.reference is None:
            raise UserError("This environment has no hidden reference to reconstruct; use --reconstruct observation.")

    def idle_settings(self) -> Mapping[str, str]:
        penalty = [name for name in self.Settings.model_fields if name.startswith("pair_penalty")]
        return {} if self.settings.belief_penalty else dict.fromkeys(penalty, "--belief-penalty")

    def excess_tokens(self, pair: Pair) -> tuple[float, float]:
        """Holds long pairs back by their length, since reconstruction rewards a belief for holding more."""
        settings, (first, second) = self.settings, pair.belief_tokens
        if min(first, second) <= settings.pair_penalty_above:
            return 0.0, 0.0
        if first == second:
            return settings.pair_penalty_tie, settings.pair_penalty_tie
        cap = float("inf") if settings.pair_penalty_cap is None else settings.pair_penalty_cap
        excess = max(-cap, min(cap, (first - second) / 2))
        return excess, -excess

    async def __call__(self, case: BeliefCase) -> float:
        pieces = self._pieces(case)
        first = next(index for index, (_, scored) in enumerate(pieces) if scored)
        context = "".join(text for text, _ in pieces[:first])
        results = await case.score(context, *(text for text, _ in pieces[first:]))
        logprobs = [value for result, (_, scored) in zip(results, pieces[first:]) if scored for value in result]
        return sum(logprobs) / (self.settings.grade_divisor or len(logprobs))

    def _pieces(self, case: BeliefCase) -> list[tuple[str, bool]]:
        """Returns the text in order, each piece with whether it is scored. A label is not; its closing tag is."""
        target = self.settings.reconstruct
        spans = [("Belief after the latest events", "belief", case.belief, False)]
        if target == "reference":
            spans.append(("The hidden solution", "solution", case.reference or "", True))
        else:
            spans.append(("Belief before them", "belief", case.previous_belief, target == "all"))
            for action, observation in case.exchanges:
                spans.append(("Action taken", "action", action, target != "observation"))
                spans.append(("What was observed", "observation", observation, True))
        pieces = [(f"{case.instructions}\n\n{case.task_text}".strip(), False)]
        for label, tag, text, scored in spans:
            pieces += [(f"\n\n{label}:\n<{tag}>\n", False), (f"{text}\n</{tag}>", scored)]
        return pieces
