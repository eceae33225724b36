"""The numbers of one episode that a report keeps, so that its text need not stay in memory."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

from abbel_cli.agent.records import Call, Episode
from abbel_cli.evaluation.metrics import EpisodeResult, Figures

Curves = dict[str, dict[int, float]]


@dataclass(frozen=True, slots=True)
class Digest:
    result: EpisodeResult
    curves: Curves
    """Token counts by name, then by turn from 1. A turn that lacks the thing counted is absent."""
    horizon: int
    """The game's most turns; 0 where that is not known."""

    @property
    def figures(self) -> Figures:
        """Empty after an outage."""
        return self.result.figures

    @classmethod
    def of(cls, episode: Episode) -> "Digest":
        curves = {} if episode.failed else {**_call_curves(episode), **_belief_curves(episode)}
        return cls(EpisodeResult.of(episode), curves, episode.max_turns)


def _call_curves(episode: Episode) -> Curves:
    curves: Curves = defaultdict(lambda: defaultdict(float))
    for call in episode.calls:
        turn, thought = call.turn + 1, _reasoning_tokens(call)
        working = max(call.prompt_tokens + call.reply_tokens - episode.fixed_tokens, 0)
        curves["context"][turn] = max(curves["context"][turn], call.prompt_tokens)
        curves["memory"][turn] = max(curves["memory"][turn], working)
        curves["total"][turn] += working
        curves["reasoning"][turn] += thought
        curves[f"{call.kind}_reasoning"][turn] += thought
    return curves


def _reasoning_tokens(call: Call) -> float:
    """What a server counted, or else the thought's share of the reply's characters."""
    if call.reasoning_tokens or not call.reply:
        return call.reasoning_tokens
    return call.reply_tokens * (1 - len(call.answer) / len(call.reply))


def _belief_curves(episode: Episode) -> Curves:
    """No call of a belief mode holds the history, so its tokens are estimated, at the beliefs' tokens per character."""
    written = {number: turn for number, turn in enumerate(episode.turns, 1) if turn.belief is not None}
    tokens = sum(turn.belief_tokens for turn in written.values())
    if not tokens:
        return {}
    density = tokens / max(sum(len(turn.belief or "") for turn in written.values()), 1)
    characters = list(accumulate(len(turn.action or "") + len(turn.observation) for turn in episode.turns))
    belief = {number: float(turn.belief_tokens) for number, turn in written.items()}
    history = {number: characters[number - 1] * density for number in written}
    ratio = {number: belief[number] / history[number] for number in written if history[number]}
    return {"belief": belief, "history": history, "belief_ratio": ratio}
