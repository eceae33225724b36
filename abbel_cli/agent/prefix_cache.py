"""Counts the tokens of each prompt that a perfect prefix cache would have held from the episode's earlier calls."""

from bisect import bisect_left
from typing import Any

from abbel_cli.core.messages import text_of
from abbel_cli.core.records import Call
from abbel_cli.util.sequences import common_prefix


class PrefixCounter:
    """Goes by token ids where the engine returns them, and otherwise prorates by characters."""

    def __init__(self) -> None:
        self._sorted: dict[type, list[Any]] = {list: [], str: []}

    def cached_tokens(self, call: Call) -> int:
        """Returns the call's count, and remembers the call. In sorted order, the longest match is a neighbour."""
        prompt: Any
        if call.tokens:
            prompt, whole = call.tokens.prompt, (call.tokens.prompt + call.tokens.reply)[:-1]
        else:
            prompt = "".join(map(text_of, call.messages))
            whole = prompt + call.reply
        known = self._sorted[type(prompt)]
        place = bisect_left(known, prompt)
        shared = max((common_prefix(other, prompt) for other in known[max(place - 1, 0) : place + 1]), default=0)
        place = bisect_left(known, whole)
        is_extension = place > 0 and whole[: len(known[place - 1])] == known[place - 1]
        known[place - is_extension : place] = [whole]
        return round(shared * call.prompt_tokens / max(len(prompt), 1))
