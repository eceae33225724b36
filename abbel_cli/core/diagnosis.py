"""Names the likely cause, and the flag, when figures show that episodes or training went wrong."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from abbel_cli.core.records import Episode
from abbel_cli.util.numbers import number, percent

Row = Mapping[str, Any]
TREND_STEPS = 5
"""Ties and entropy are judged over this many steps, since one step's few groups may tie by chance."""
_MANY, _NEARLY_ALL = 0.2, 0.9
_COLLAPSED = 0.2
_SYMPTOMS = {
    "end_overflow": (_MANY, "of episodes outgrew their prompt limit; raise --max-prompt-tokens"),
    "cut_off_replies": (_MANY, "of replies were cut off; raise --max-reply-tokens, or set --reasoning-budget"),
    "parse_failures": (
        _MANY,
        "of replies were not in the required format; see --warm-start-steps, or change --model or the prompts",
    ),
    "invalid_actions": (0.5, "of actions broke the rules, or gave a tool bad arguments; see --warm-start-steps"),
    "end_out_of_calls": (_MANY, "of episodes used up their tries on slips and invalid actions; see --max-calls"),
    "failed_tool_calls": (_MANY, "of tool calls raised an error or timed out; fix the tool, or raise --tool-timeout"),
    "end_fault": (
        1e-9,
        "of episodes met a fault in the environment's code, and count as failures at the lowest reward",
    ),
}


def diagnose(rows: Iterable[Row]) -> dict[str, str]:
    """Returns a sentence for each figure that is too high in some row. Among several rows, it names the worst."""
    rows = [{**row, "failed_tool_calls": (row.get("tool_errors") or 0) / (row.get("tool_calls") or 1)} for row in rows]
    found = {}
    for name, (threshold, advice) in _SYMPTOMS.items():
        worst = max(rows, key=lambda row: row.get(name) or 0, default={})
        if (share := worst.get(name) or 0) >= threshold:
            where = f"For {_row_name(worst, rows)}: " if len(rows) > 1 else ""
            found[name] = f"{where}{percent(share, 0)} {advice}."
    if found.keys() & {"cut_off_replies", "parse_failures", "invalid_actions"}:
        found.pop("end_out_of_calls", None)  # It follows from those, and more calls would not cure it.
    return found


def _row_name(row: Row, rows: Sequence[Row]) -> str:
    """Names a row by those of its leading columns in which the rows differ."""
    names = list(row)[: list(row).index("episodes")] if "episodes" in row else []
    implied = ("seeds", *(("model", "mode") if "setting" in row else ("model",) if row.get("run") else ()))
    differing = [name for name in names if name not in implied and any(one.get(name) != row[name] for one in rows)]
    parts = [row[name] if name == "setting" else f"{name}={row[name]}" for name in differing if row[name] is not None]
    return ", ".join(parts) or "one row"


def diagnose_training(lines: Sequence[Row]) -> dict[str, str]:
    """Returns the diagnosis of a run's latest step, given all its metrics lines so far."""
    found = diagnose(lines[-1:])
    if len(lines) < TREND_STEPS:
        return found
    recent, during = lines[-TREND_STEPS:], f"in the last {TREND_STEPS} steps"
    success = _mean(recent, "success")
    if (tied := _mean(recent, "tied_groups")) >= _NEARLY_ALL:
        found["tied_groups"] = f"{percent(tied, 0)} of groups tied {during}, and teach nothing; {_tie_advice(success)}."
    if (tied := _mean(recent, "pairs_tied")) >= _NEARLY_ALL:
        right = _mean(recent, "belief_accuracy") >= _NEARLY_ALL
        advice = "check --grader, --grade-ceiling and --grade-floor"
        advice = "nearly all beliefs are right already, so --grader none would save their cost" if right else advice
        found["pairs_tied"] = f"{percent(tied, 0)} of belief pairs tied {during}, and teach nothing; {advice}."
    start, now = _mean(lines[:TREND_STEPS], "entropy"), _mean(recent, "entropy")
    if now < _COLLAPSED * start and success < _NEARLY_ALL:  # A policy that has solved its task may well be sure.
        found["entropy"] = (
            f"Entropy collapsed from {number(start)} to {number(now)} with success at {percent(success, 0)}, "
            "so the policy has stopped exploring; lower --lr, or raise --entropy-coef or --kl-coef."
        )
    return found


def _mean(lines: Sequence[Row], name: str) -> float:
    return fmean([line[name] for line in lines if line.get(name) is not None] or [0])


def _tie_advice(success: float) -> str:
    if success >= _NEARLY_ALL:
        return "nearly every episode succeeds, so use harder tasks or fewer --steps"
    if success <= 1 - _NEARLY_ALL:
        return "hardly any episode succeeds, so raise --warm-start-steps or --group-size, or use easier tasks"
    return "a task's episodes all end alike, so raise --temperature or --group-size, or set --refill-ties"


def explain_end(episode: Episode) -> str | None:
    """Returns why an episode was stopped early, or None if it ran its course."""
    slips = Counter((call.kind, call.cut_off) for call in episode.calls if not call.parsed)
    causes = [
        f"{kind} replies {'cut off by --max-reply-tokens' if cut_off else 'not in the required format'}: {count}"
        for (kind, cut_off), count in slips.items()
    ]
    if invalid := sum(turn.action is not None and not turn.valid for turn in episode.turns):
        causes.append(f"invalid actions: {invalid}")
    counted = f" ({'; '.join(causes)})" if causes else ""
    return {
        "out_of_calls": f"It ran out of calls after {len(episode.calls)}{counted}; see --max-calls.",
        "parse_failure": f"A reply that did not parse ended it{counted}; see --on-slip.",
        "overflow": "Its next prompt was too long; raise --max-prompt-tokens.",
        "fault": "The environment's code failed, so it counts as a failure.",
        "error": "An outage ended it, so it is left out of the means.",
    }.get(episode.end)
