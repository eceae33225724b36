"""Writes beliefs for an agent that has a loop of its own."""

from dataclasses import dataclass, field, replace

from abbel_cli.agent.memory import Memory, draft_belief
from abbel_cli.core.engine import Engine, Sampling, TokenCounter
from abbel_cli.core.records import Call, Message
from abbel_cli.core.settings import PlaySettings
from abbel_cli.util.hashing import derive_seed

ATTEMPTS = 3


@dataclass
class BeliefWriter:
    engine: Engine
    counter: TokenCounter
    settings: PlaySettings
    sampling: Sampling
    attempts: int = ATTEMPTS
    turn: int = 0
    calls: list[Call] = field(default_factory=list)
    written: list[tuple[str, str] | None] = field(default_factory=list)
    """The whole reply and the belief of each update, or None where no attempt gave one."""

    async def __call__(self, memory: Memory) -> None:
        """Updates the belief. If no attempt yields one, the memory keeps its recent turns word for word."""
        first = len(self.calls)

        async def ask(messages: list[Message]) -> Call:
            messages = self.settings.with_template_arguments(messages)
            # The seed follows from the prompt, so that a belief which is written again comes out the same.
            seed = derive_seed(self.settings.seed, len(self.calls) - first, messages[-1]["content"])
            reply = await self.engine.generate(messages, replace(self.sampling, seed=seed))
            self.calls.append(Call(**vars(reply), kind="belief", turn=self.turn, messages=messages))
            return self.calls[-1]

        draft = await draft_belief(memory, ask, self.counter, self.attempts)
        self.written.append((draft.call.reply, draft.belief) if draft else None)
        if draft:
            memory.believe(draft.call, draft.belief)
