"""Tells the user, while a job runs, what its episodes look like and what seems to be going wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

from abbel_cli.core.diagnosis import diagnose, diagnose_training, explain_end
from abbel_cli.core.metrics import means, task_text
from abbel_cli.core.records import Episode
from abbel_cli.util.numbers import number
from abbel_cli.util.progress import Progress
from abbel_cli.util.secrets import mask
from abbel_cli.util.tracebacks import fault_site

TRANSCRIPT_EVERY, REMINDER_EVERY = 10, 25
FIRST_EPISODES = 16
_LAST_TURNS = 3
_LINE_CHARACTERS = 140


class TrainingMonitor:
    """Shows a transcript every few steps, and a diagnosis when it first holds and then now and again."""

    def __init__(self, progress: Progress, earlier_lines: Sequence[Mapping[str, Any]]) -> None:
        self.progress, self._lines = progress, list(earlier_lines)
        self._told: dict[str, int] = {}
        self._transcript_due = 0

    def step(self, metrics: Mapping[str, Any], episodes: Sequence[Episode]) -> None:
        step = metrics["step"]
        self._lines.append(metrics)
        self.progress.step(metrics)
        if metrics["grad_norm"] is None:
            self.progress.note(f"Step {step}'s gradient was not finite, so its update was skipped.")
        faults = {fault_site(one.error): f"an episode failed with\n{one.error}" for one in episodes if one.error}
        found = {**faults, **diagnose_training(self._lines)}
        news = [name for name in found if name not in self._told or step - self._told[name] >= REMINDER_EVERY]
        for name in news:
            self._told[name] = step
            self.progress.note(f"Step {step}: {found[name]}")
        if episodes and (news or step >= self._transcript_due):
            self._transcript_due = step + TRANSCRIPT_EVERY
            self.progress.transcript(excerpt(max(episodes, key=_trouble) if news else episodes[0]))


class EvalMonitor:
    """Shows a transcript, and any diagnosis, once an evaluation's first episodes have ended."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._first: list[Episode] | None = []

    def add(self, episode: Episode) -> None:
        self.progress.advance()
        if self._first is None:
            return
        self._first.append(episode)
        if len(self._first) == FIRST_EPISODES:
            first, self._first = self._first, None
            found = diagnose([means(first)])
            for text in found.values():
                self.progress.note(f"In the first {FIRST_EPISODES} episodes to end, {text}")
            self.progress.transcript(excerpt(max(first, key=_trouble) if found else episode))


def _trouble(episode: Episode) -> float:
    """Counts what went wrong in an episode, so that a diagnosis comes with an example."""
    slips = sum(call.cut_off or not call.parsed for call in episode.calls)
    invalid = sum(not turn.valid for turn in episode.turns)
    return slips + invalid + episode.metrics.get("tool_errors", 0) + bool(explain_end(episode))


def excerpt(episode: Episode) -> str:
    """Returns an episode's task and last turns in a few lines. A reply that did not parse is shown raw."""
    reward = "none" if episode.reward is None else number(episode.reward, 2, "+")
    end = episode.end.replace("_", " ")
    lines = [f"Task {episode.index}, reward {reward}, {end}: {_line(task_text(episode.task))}"]
    slips = {(call.turn, str(call.kind)): call for call in episode.calls if not call.parsed}
    for place, turn in list(enumerate(episode.turns))[-_LAST_TURNS:]:
        for name, text in (("action", turn.action), ("observation", turn.observation), ("belief", turn.belief)):
            if slip := slips.get((place, name)):
                problem = "cut off" if slip.cut_off else "not parsed"
                lines.append(f"  {place + 1} {name} reply, {problem}: {_line(slip.reply)}")
            if text:
                lines.append(f"  {place + 1} {name}: {_line(text)}")
    return "\n".join([*lines, *([f"  {cause}"] if (cause := explain_end(episode)) else [])])


def _line(text: str) -> str:
    text, half = " ".join(mask(text).split()), _LINE_CHARACTERS // 2  # Masking must see a secret whole.
    return text if len(text) <= _LINE_CHARACTERS else f"{text[:half]} … {text[-half:]}"
