"""The simulated user. It sees the description, the reference and the dialogue: never tests, reasoning or beliefs."""

import re

from abbel_cli import Engine, PromptTooLong, Sampling, Task, derive_seed

ANSWER_CHARACTERS = 400
NO_ANSWER = "(The user gave no answer. Try a simpler question.)"
_REPLY_TOKENS = 400
_TEMPERATURES = (0.0, 0.0, 0.7)
"""One for each attempt. The second adds a reminder and the third samples, so none repeats a request."""

_SYSTEM = "You play a person who has asked a programmer for help. Stay in that role."
_BRIEF = """\
This is what you asked the programmer for:
<request>
{description}
</request>

The code below does exactly what you want. The programmer cannot see it, and you must never quote or mention it:
<secret>
{reference}
</secret>

The conversation so far:
{dialogue}

Answer the programmer's last message in plain words, in two sentences at most, with no code. Say only what the \
secret code settles; if it does not settle the question, say that you do not know.{reminder}

Your answer:"""
_REMINDER = " You cannot read or write code, so use no code, no formulas and no variable names: describe what you want."


class SimulatedUser:
    """Serves one episode. A server's outage passes through as a ServiceError."""

    def __init__(self, engine: Engine, task: Task, seed: int) -> None:
        self.engine, self.seed = engine, seed
        self.description, self.reference = task["problem_description"], task["ground_truth"]
        self.guard = LeakGuard(self.description, self.reference)
        self.dialogue: list[str] = []
        self.withheld = self.unanswered = 0
        """Replies that quoted code and were not shown, and questions that ended with no answer."""

    async def answer(self, question: str) -> str:
        self.dialogue.append(f"Programmer: {question}")
        answer = await self._safe_reply()
        self.unanswered += not answer
        self.dialogue.append(f"You: {answer or '(no answer)'}")
        return answer or NO_ANSWER

    async def _safe_reply(self) -> str:
        for attempt, temperature in enumerate(_TEMPERATURES):
            brief = _BRIEF.format(
                description=self.description,
                reference=self.reference,
                dialogue="\n".join(self.dialogue),
                reminder=_REMINDER if attempt else "",
            )
            messages = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": brief}]
            sampling = Sampling(derive_seed(self.seed, len(self.dialogue), attempt), temperature, _REPLY_TOKENS)
            try:
                reply = await self.engine.generate(messages, sampling)
            except PromptTooLong:
                return ""  # The agent's own questions filled the context.
            text = reply.answer.strip()
            if not self.guard.leaks(text):
                return text[:ANSWER_CHARACTERS]
            self.withheld += 1
        return ""


_TOKEN = re.compile(r"\w+|[^\w\s'\"`\\]")
_TEXT = re.compile(r'''("""[\s\S]*?"""|\'\'\'[\s\S]*?\'\'\'|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#.*)''')
_DEFINITION = re.compile(r"\bdef \w+\([^\n]*\)[^\n:]*:\s+(?:return\b|[^\n]*\n[ \t]+\S)|\bdef \w+\([^\n]*:\n[ \t]+\S")
_RUN = 6
"""Tokens that must agree in a row."""
_FEWEST, _PLENTY = 2, 24


class LeakGuard:
    """Flags a code block, a function with its body, and a quotation of 24 tokens of the reference or half of it.

    What the description already shows does not count, and nor do strings and comments: the user has to be able to
    give an exact message, a constant or one short formula. An account of the code in words is the game itself.
    """

    def __init__(self, description: str, reference: str) -> None:
        public = " ".join(_TOKEN.findall(description))
        hidden = [line for line in reference.splitlines() if not _is_public_signature(line, public)]
        self.tokens, self.is_code = [], []
        for place, part in enumerate(_TEXT.split("\n".join(hidden))):
            found = _TOKEN.findall(part)
            self.tokens += found
            self.is_code += [place % 2 == 0] * len(found)
        self.run = max(min(_RUN, len(self.tokens)), 1)
        self.public = self._runs(_TOKEN.findall(description))
        self.limit = min(max(sum(self.is_code) / 2, _FEWEST), _PLENTY)

    def leaks(self, answer: str) -> bool:
        if "```" in answer or _DEFINITION.search(answer):
            return True
        said = self._runs(_TOKEN.findall(answer)) - self.public
        starts = [start for start in range(len(self.tokens)) if tuple(self.tokens[start : start + self.run]) in said]
        quoted = {place for start in starts for place in range(start, start + self.run) if self.is_code[place]}
        return len(quoted) >= self.limit

    def _runs(self, tokens: list[str]) -> set[tuple[str, ...]]:
        return set(zip(*(tokens[start:] for start in range(self.run))))


def _is_public_signature(line: str, public: str) -> bool:
    return line.startswith("def ") and " ".join(_TOKEN.findall(line.rstrip().removesuffix(":"))) in public
