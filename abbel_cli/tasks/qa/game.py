"""One episode of question answering, and its teacher."""

import random
from collections.abc import Sequence

from abbel_cli import Action, Episode, Game, Observation, Score, Task, exact_match, f1, normalize
from abbel_cli.retrieval.base import Hit, Retriever

INSTRUCTIONS = """\
You answer questions with the help of a search engine. On each turn you either search or answer.
- While a question is still open, search: send one short keyword query, about one question only.
- Once every question is settled, answer them all at once, in order, separated by semicolons. Give only the few words \
of each answer, with no explanation and no semicolon inside it.
Answering ends the task. You have {turns} turns, and the answer takes one of them."""


def score_answers(answer: str, targets: Sequence[Sequence[str]]) -> tuple[float, float]:
    """Returns EM and F1, each summed over the questions. Missing parts earn nothing, and extra ones are ignored."""
    pairs = list(zip(answer.split(";"), targets))
    return sum(exact_match(*pair) for pair in pairs), sum(f1(*pair) for pair in pairs)


class Quiz(Game):
    action_tags = ("search", "answer")
    action_format = "Write either <search>keywords</search> or <answer>first answer; second answer; ...</answer>."

    def __init__(self, task: Task, retriever: Retriever, max_turns: int, topk: int) -> None:
        self.source, self.questions, self.targets = task["source"], task["questions"], task["answers"]
        self.retriever, self.max_turns, self.topk = retriever, max_turns, topk
        self.instructions = INSTRUCTIONS.format(turns=max_turns)
        self.task = f"Question{'s' * (len(self.questions) > 1)}: {'; '.join(self.questions)}"
        self.reference = "; ".join(aliases[0] for aliases in self.targets)
        self.answer, self.searches, self.retries = "", 0, 0
        self.unread: tuple[str, Sequence[Hit]] = "", ()

    @property
    def turns_left(self) -> int:
        """The turns left, counting the one about to be played."""
        return self.max_turns - self.searches

    def hint(self) -> str:
        if self.turns_left == 1:
            return self.answer_hint()
        return f"You have {self.turns_left} turns left, counting this one. Answer by the last." if self.searches else ""

    def answer_hint(self) -> str:
        return "This is your last turn: answer now, inside <answer></answer>."

    async def step(self, action: Action) -> Observation:
        if action.tag == "answer":
            self.answer = action.text
            return Observation("", done=True)
        if self.turns_left == 1:
            return Observation("No turn is left to use a search.")
        [hits] = await self.retriever.search([action.text], self.topk, self._count_retry)
        self.searches += 1
        self.unread = action.text, hits
        lines = (f"Doc {rank}(Title: {hit.title}) {' '.join(hit.text.split())}" for rank, hit in enumerate(hits, 1))
        return Observation("\n".join(lines) or "No passage matches that query.")

    def _count_retry(self) -> None:
        self.retries += 1

    async def score_answer(self, action: Action) -> float:
        return score_answers(action.text, self.targets)[0] if action.tag == "answer" else 0.0

    async def score(self, episode: Episode) -> Score:
        em, overlap = score_answers(self.answer, self.targets)
        metrics = {
            "em": em,
            "f1": overlap,
            "em_per_question": em / len(self.targets),
            f"em_{self.source}": em,
            "searches": self.searches,
            "retriever_retries": self.retries,
        }
        if em:  # The paper averages its token figures over these episodes alone.
            metrics["scored_peak_tokens"] = max(episode.peak_tokens - episode.fixed_tokens, 0)
            if episode.peak_belief_tokens:
                metrics["scored_peak_belief_tokens"] = episode.peak_belief_tokens
        return Score(em, em == len(self.targets), metrics)


class TaughtQuiz(Quiz):
    """The teacher searches for a question, then for its gold titles. It claims an answer only after reading it."""

    def __init__(self, task: Task, retriever: Retriever, max_turns: int, topk: int) -> None:
        super().__init__(task, retriever, max_turns, topk)
        self.gold: list[list[str]] = task["gold"]
        self.untried = [[question, *titles] for question, titles in zip(self.questions, self.gold)]
        self.tries = [0] * len(self.questions)
        self.found: dict[int, str] = {}
        self.titles_read: set[str] = set()

    def _next(self) -> int | None:
        """Returns the open question that has had the fewest searches."""
        open_ones = [n for n, queries in enumerate(self.untried) if queries and n not in self.found]
        return min(open_ones, key=self.tries.__getitem__, default=None)

    def shown(self, text: str) -> None:
        (query, hits), self.unread = self.unread, ("", ())
        passages = [line.partition("(Title: ")[2] for line in text.splitlines()]
        if (n := self._next()) is None or query != self.untried[n][0]:
            return
        self.titles_read |= {hit.title.removeprefix('"').removesuffix('"') for hit, _ in zip(hits, passages)}
        self.untried[n] = [title for title in self.untried[n][1:] if title not in self.titles_read]
        self.tries[n] += 1
        text = f" {normalize(' '.join(passages))} "
        for alias in self.targets[n]:
            is_inferred = normalize(alias) in ("yes", "no")
            if self.titles_read >= set(self.gold[n]) if is_inferred else f" {normalize(alias)} " in text:
                self.found.setdefault(n, " ".join(alias.replace(";", "").split()))

    def teacher_action(self, rng: random.Random) -> Action:
        if (n := self._next()) is not None and self.turns_left > 1:
            return Action("search", self.untried[n][0])
        return Action("answer", "; ".join(self.found.get(n, "unknown") for n in range(len(self.questions))))

    def teacher_belief(self) -> str:
        return "\n".join(f"{n + 1}. {self.found.get(n) or self._state(n)}" for n in range(len(self.questions)))

    def _state(self, n: int) -> str:
        if not self.untried[n]:
            return "(not found)"
        return f"(open; nothing read yet on {self.untried[n][0]})" if self.tries[n] else "(open)"
