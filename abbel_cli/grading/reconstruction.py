"""The paper's general grader: a good belief makes what was just observed easy to predict."""

from dataclasses import dataclass

from abbel_cli.grading.case import BeliefCase


@dataclass(frozen=True)
class Reconstruction:
    target: str
    divisor: int
    """0 takes the mean over the scored tokens."""

    async def __call__(self, case: BeliefCase) -> float:
        pieces = self._pieces(case)
        first = next(index for index, (_, scored) in enumerate(pieces) if scored)
        context = "".join(text for text, _ in pieces[:first])
        results = await case.score(context, *(text for text, _ in pieces[first:]))
        logprobs = [value for result, (_, scored) in zip(results, pieces[first:]) if scored for value in result]
        return sum(logprobs) / (self.divisor or len(logprobs))

    def _pieces(self, case: BeliefCase) -> list[tuple[str, bool]]:
        """The text in order, each piece with whether it is scored. A span's label is not; its closing tag is."""
        spans = [("Belief after the latest events", "belief", case.belief, False)]
        if self.target == "reference":
            spans.append(("The hidden solution", "solution", case.reference or "", True))
        else:
            spans.append(("Belief before them", "belief", case.previous_belief, self.target == "all"))
            for action, observation in case.exchanges:
                spans.append(("Action taken", "action", action, self.target != "observation"))
                spans.append(("What was observed", "observation", observation, True))
        pieces = [(f"{case.instructions}\n\n{case.task_text}".strip(), False)]
        for label, tag, text, scored in spans:
            pieces += [(f"\n\n{label}:\n<{tag}>\n", False), (f"{text}\n</{tag}>", scored)]
        return pieces
