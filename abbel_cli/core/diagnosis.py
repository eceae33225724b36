"""Names the likely cause, and the flag, when a row of figures shows that many episodes went wrong."""

from collections.abc import Iterable, Mapping
from typing import Any

_MANY = 0.2
_SYMPTOMS = {
    "end_overflow": (_MANY, "of episodes outgrew their prompt limit; raise --max-prompt-tokens"),
    "cut_off_replies": (_MANY, "of replies were cut off; raise --max-reply-tokens, or set --reasoning-budget"),
    "parse_failures": (
        _MANY,
        "of replies were not in the required format; see --warm-start-steps, or change --model or the prompts",
    ),
    "end_out_of_calls": (_MANY, "of episodes used up their tries on slips and invalid actions; see --max-calls"),
    "pairs_tied": (0.9, "of belief pairs tied, and teach nothing; check --grader, --grade-ceiling and --grade-floor"),
    "end_fault": (
        1e-9,
        "of episodes met a fault in the environment's code, and count as failures at the lowest reward",
    ),
}


def diagnose(rows: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Returns a sentence for each figure that is too high in some row."""
    rows, found = list(rows), {}
    for name, (threshold, advice) in _SYMPTOMS.items():
        if (worst := max((row.get(name) or 0 for row in rows), default=0)) >= threshold:
            found[name] = f"{'Up to ' if len(rows) > 1 else ''}{max(worst, 0.01):.0%} {advice}."
    return found
