"""The sampling parameters of a request, in the form that one server has been found to accept."""

import re
from typing import Any

NEUTRAL = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
"""Self-hosted servers apply the model's own values of these unless a request overrides them."""
_DROPPABLE = (*NEUTRAL, "top_p", "seed", "reasoning_effort", "reasoning", "temperature")
"""A complaint that names several costs the first."""
_OTHER_NAME = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_UNKNOWN = re.compile(r"unsupported|not supported|unknown|unrecogni|unexpected|not permitted|instead", re.IGNORECASE)


class AcceptedParameters:
    def __init__(self) -> None:
        self._replaced: dict[str, str | None] = {}

    def adapt(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Returns the parameters without those that were rejected, or under their other names."""
        return {new: value for name, value in parameters.items() if (new := self._replaced.get(name, name))}

    def learn(self, sent: dict[str, Any], complaint: str) -> str | None:
        """Drops or renames what a refusal names. Returns the change in words, or None if it names nothing."""
        named = [name for name in (*_DROPPABLE, *_OTHER_NAME) if name in sent and re.search(rf"\b{name}\b", complaint)]
        if not named:
            return None
        if (name := named[0]) in NEUTRAL:
            return self.drop_neutral(sent)
        if name in _DROPPABLE:
            self._replaced[name] = None
            return f"rejects {name}, so it is left to the server"
        if _UNKNOWN.search(complaint) and name not in self._replaced.values():  # A limit is never dropped.
            self._replaced[name] = _OTHER_NAME[name]
            return f"rejects {name}, so it is sent as {_OTHER_NAME[name]}"
        return None

    def drop_neutral(self, sent: dict[str, Any]) -> str | None:
        """Keeps to OpenAI's own parameters from now on. Returns the change in words, if it is one."""
        if not NEUTRAL.keys() & sent.keys():
            return None
        self._replaced |= dict.fromkeys(NEUTRAL)
        return f"rejects {', '.join(NEUTRAL)}, so they are left to the server"
