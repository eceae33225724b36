"""Question answering with a search tool and a format reward. Train it with `abbel train example-search`."""

import re
from pathlib import Path
from statistics import fmean

from abbel_cli import Attempt, Reward, ToolEnvironment, exact_match_reward, normalize

HERE = Path(__file__).parent
FACTS = (HERE / "facts.txt").read_text(encoding="utf-8").splitlines()


def search(query: str) -> str:
    """Looks up a fact."""
    words = set(normalize(query).split())
    return max(FACTS, key=lambda fact: len(words & set(normalize(fact).split())))


def format_reward(attempt: Attempt) -> float:
    """1 for replies that are one tagged action and nothing else. Partial credit lets a small model begin."""
    return fmean([tidiness(reply.strip()) for reply in attempt.replies] or [0])


def tidiness(reply: str) -> float:
    return fmean(
        [
            reply.startswith("<"),
            bool(re.search(r"<(search|answer)>", reply)),
            bool(re.search(r"<(search|answer)>[^<]+</\1>", reply)),
            bool(re.fullmatch(r"<(search|answer)>[^<]+</\1>", reply)),
        ]
    )


class Search(ToolEnvironment):
    """Answer questions about invented islands, which no model can know without searching."""

    class Settings(ToolEnvironment.Settings):
        data: str = str(HERE / "questions.csv")

    instructions = "Reply with tags only, like <search>capital of Peru</search> or <answer>Lima</answer>."
    tools = [search]
    rewards = [Reward(exact_match_reward, 1.0), Reward(format_reward, 0.5)]
