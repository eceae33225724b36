"""What prompt-lookup speculation would save, counted on a run's own replies. The last line printed is JSON.

A draft is what followed the last earlier occurrence of the reply's final tokens. Sampling accepts it as far as it
equals what was sampled, so stored replies give the count exactly, whatever the hardware.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from abbel_cli.core.records import Episode
from abbel_cli.engines.chat import ChatFormat
from abbel_cli.runs.folder import Run
from abbel_cli.util.sequences import common_prefix

MATCHED = (4, 3, 2)


def draft(tokens: list[int], length: int) -> list[int]:
    for size in MATCHED:
        for start in range(len(tokens) - size - 1, -1, -1):
            if tokens[start : start + size] == tokens[-size:]:
                return tokens[start + size : start + size + length]
    return []


def decoding(prompt: list[int], reply: list[int], length: int) -> Counter[str]:
    """The passes that a reply takes, and the tokens that they compute."""
    cost, done = Counter[str](), 0
    while done < len(reply):
        guess = draft(prompt + reply[:done], length) if done else []
        done += 1 + common_prefix(guess, reply[done:])
        cost.update(passes=1, tokens=1 + len(guess))
    return cost


def main(
    run: Path,
    steps: Annotated[int, typer.Option(min=1, help="The run's last steps to count.")] = 10,
    length: Annotated[int, typer.Option(min=1, help="Tokens in a draft.")] = 3,
) -> None:
    stored = Run.open(run)
    chat = ChatFormat(stored.checkpoints.path(stored.checkpoints.latest), stored.name)
    totals = {0: Counter[str](), length: Counter[str]()}
    for file in list(stored.episode_files().values())[-steps:]:
        episodes = [
            [(chat.encode(chat.render(c.messages)), [*chat.encode(c.reply), chat.end_of_turn]) for c in episode.calls]
            for episode in map(Episode.model_validate_json, file.read_bytes().splitlines())
        ]
        for size, total in totals.items():
            costs = [sum((decoding(*call, size) for call in calls), Counter[str]()) for calls in episodes]
            total.update(passes=max(cost["passes"] for cost in costs), tokens=sum(cost["tokens"] for cost in costs))
    plain, drafted = totals.values()
    print(json.dumps({"plain": plain, "drafted": drafted, **{f"{k}_ratio": drafted[k] / plain[k] for k in plain}}))


if __name__ == "__main__":
    typer.run(main)
