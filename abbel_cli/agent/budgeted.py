"""The modes that keep as much of the conversation as fits in `--max-prompt-tokens`."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

from abbel_cli.agent.memory import Exchange, Memory
from abbel_cli.agent.modes import Block, FullHistory, messages_of
from abbel_cli.core.records import Kind, Message, Reply
from abbel_cli.core.schema import option


class Window(FullHistory):
    """`window`: the task and the latest whole turns."""

    class Settings(Memory.Settings):
        keep_turns: int | None = option(
            None, "Turns that a window keeps, by default all that fit; or that follow a summary.", "Episodes", ge=0
        )

    fits_budget = True

    def record(self, reply: Reply | None, exchange: Exchange) -> None:
        super().record(reply, exchange)
        self.recent = []
        self.drop_oldest(self.turns - self.settings.prompt_limit)  # A turn is at least a token.

    def action_messages(self, hint: str) -> list[Message]:
        if self.settings.keep_turns is not None:
            self.drop_oldest(self.turns - self.settings.keep_turns)
        super().action_messages(hint)
        self.fit(least=1)
        return messages_of(self.blocks)

    @property
    def turns(self) -> int:
        return sum(len(block.observations) for block in self.blocks)

    def fits(self, blocks: Sequence[Block]) -> bool:
        return self.measure(messages_of(blocks)) <= self.settings.prompt_limit

    def fit(self, least: int) -> None:
        """Drops the fewest turns with which the prompt fits, but leaves `least`."""
        self.drop_oldest(fewest(self.turns - least, lambda count: self.fits(self._without_oldest(count))))

    def drop_oldest(self, count: int) -> None:
        self.blocks = self._without_oldest(count)

    def _without_oldest(self, count: int) -> Sequence[Block]:
        """Returns the blocks without so many turns. A reply goes with its own observation."""
        if count <= 0:
            return self.blocks
        first, *rest = self.blocks
        orphans, values = first.observations, first.values
        while rest and len(orphans) < count:
            orphans += rest.pop(0).observations
        if not rest:  # The latest hint must not be lost with its turn.
            values = {**values, "hint": self.blocks[-1].values.get("hint", "")}
        opening = Block(None, orphans[count:], self.prompts.chat_action, {"belief": "", "hint": "", **values})
        return [self.rendered(opening), *rest]


def fewest(most: int, is_enough: Callable[[int], bool]) -> int:
    """Returns the least number up to `most` that is enough, or else `most`. Small ones are tried first."""
    low, high = 0, 0
    while high < most and not is_enough(high):
        low, high = high + 1, 2 * high + 1
    return bisect_left(range(max(min(high, most), 0)), True, low if low < most else max(most, 0), key=is_enough)


class Mask(Window):
    """`mask`: old observations become a placeholder. When that is not enough, old turns go."""

    class Settings(Window.Settings):
        keep_observations: int | None = option(
            None, "Observations that masking keeps; by default all that fit.", "Episodes", ge=1
        )

    def fit(self, least: int) -> None:
        hidden = (self.prompts.masked,)
        shown = [n for n, block in enumerate(self.blocks) if block.reply is None or block.observations != hidden]
        most = sum(len(self.blocks[n].observations) for n in shown)
        count = fewest(most - least, lambda count: self.fits(self._masked(shown, count)))
        self.blocks = self._masked(shown, max(count, most - (self.settings.keep_observations or most)))
        super().fit(least)

    def _masked(self, shown: list[int], count: int) -> list[Block]:
        """Returns the blocks with so many observations hidden. Passive ones need no placeholder, and just go."""
        blocks = list(self.blocks)
        for place in shown:
            if count > 0:
                block, left = blocks[place], blocks[place].observations[count:]
                placeholder = () if left or block.reply is None else (self.prompts.masked,)
                blocks[place] = self.rendered(block, observations=(*placeholder, *left))
                count -= len(block.observations)
        return blocks


class Summary(Window):
    """`summary`: a growing conversation, which restarts from a belief whenever the next call would not fit."""

    class Settings(Window.Settings):
        compact_at: int | None = option(
            None, "Summarise once a prompt passes this many tokens; by default the budget.", "Episodes", ge=1
        )

    writes_beliefs = True
    _belief_tokens = _largest_growth = 0

    @classmethod
    def check(cls, settings: Any) -> None:
        super().check(settings)
        if (getattr(settings, "compact_at", None) or 0) > settings.prompt_limit:
            raise ValueError("--compact-at is over the budget; lower it, or raise --max-prompt-tokens")

    def record(self, reply: Reply | None, exchange: Exchange) -> None:
        before = self._belief_tokens if self.recent else self._request_tokens([])
        FullHistory.record(self, reply, exchange)
        self._belief_tokens = self._request_tokens(self.recent)
        self._largest_growth = max(self._largest_growth, self._belief_tokens - before)

    def action_messages(self, hint: str) -> list[Message]:
        FullHistory.action_messages(self, hint)
        self.fit(least=len(self.recent))  # Only turns that the summary covers may go.
        return messages_of(self.blocks)

    def belief_to_repeat(self) -> str:
        return "" if len(self.blocks) > 1 else self.belief or ""

    @property
    def belief_due(self) -> bool:
        """Whether the next action call would not fit, or after one more turn, the request to summarise."""
        if not self.recent:
            return False
        limit, asked = self.settings.prompt_limit, FullHistory.action_messages(self, self.next_hint)
        is_full = self.measure(asked) > (self.settings.compact_at or limit)
        return is_full or self._belief_tokens + self._largest_growth > limit

    @property
    def to_fold(self) -> list[Exchange]:
        """All the recent exchanges, unless a large one leaves no room for that. The rest wait for the next belief."""
        size, limit = len(self.recent), self.settings.prompt_limit
        left_out = fewest(size - 1, lambda count: self._request_tokens(self.recent[: size - count]) <= limit)
        return self.recent[: size - left_out]

    def believe(self, reply: Reply, belief: str) -> None:
        self.recent, self.belief = self.recent[len(self.to_fold) :], belief
        self.drop_oldest(self.turns - max(len(self.recent), self.settings.keep_turns or 0))
        first, *rest = self.blocks
        self.blocks = [self.rendered(first, values={"belief": belief, "hint": ""}), *rest]
        self._belief_tokens = self._request_tokens(self.recent)

    def contents(self, kind: Kind) -> list[str]:
        if kind == "belief":
            return Memory.contents(self, kind)
        return [*super().contents(kind)[:-1], self.belief or ""]

    def _request_tokens(self, exchanges: list[Exchange]) -> int:
        return self.measure(self.belief_request(exchanges))
