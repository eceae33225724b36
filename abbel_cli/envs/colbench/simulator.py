"""The simulated user. It sees the description, the reference and the dialogue: never tests, reasoning or beliefs."""

from abbel_cli import Engine, PromptTooLong, Sampling, Task, derive_seed
from abbel_cli.envs.colbench.leaks import LeakGuard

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
