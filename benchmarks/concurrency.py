"""Many episodes that mostly wait for a tool: how much longer than the waiting itself do they take?

A scripted engine answers at once, so all that is measured is the episode loop and the tool environment.
Run it as `python -m benchmarks.concurrency`. The last line is JSON.
"""

import argparse
import asyncio
import json
import time
from collections.abc import Iterable
from typing import Any

from abbel_cli import Message, Reply, Sampling, Task, ToolEnvironment, format_reward
from abbel_cli.agent.episode import EpisodeRunner, play_all
from abbel_cli.agent.players import ModelPlayer
from abbel_cli.core.engine import TokenCounter
from abbel_cli.core.settings import PlaySettings

TARGET = 1.2


class Scripted:
    """One reply serves both kinds of call."""

    counter = TokenCounter()

    async def generate(self, messages: list[Message], sampling: Sampling) -> Reply:
        await asyncio.sleep(0)
        return Reply(reply="<wait>now</wait><belief>I have waited.</belief>", prompt_tokens=100, reply_tokens=12)


class Waiting(ToolEnvironment):
    rewards = [format_reward]

    def rows(self, split: str) -> Iterable[Task]:
        return ({"question": f"{split} question {number}", "answer": "none"} for number in range(100))


async def measure(episodes: int, turns: int, sleep: float, mode: str, blocking: bool) -> dict[str, Any]:
    async def wait_async(reason: str) -> str:
        await asyncio.sleep(sleep)
        return "Done."

    def wait_blocking(reason: str) -> str:
        time.sleep(sleep)
        return "Done."

    tool = wait_blocking if blocking else wait_async
    tool.__name__ = "wait"
    env, settings = Waiting(Waiting.Settings(max_turns=turns)), PlaySettings(mode=mode)
    env.tools = [tool]
    player = ModelPlayer(Scripted(), settings)
    began, cpu_began = time.perf_counter(), time.process_time()
    plays = [EpisodeRunner(env, player, settings, "test", index) for index in range(episodes)]
    await play_all(plays, episodes, lambda episode: None)
    wall, cpu = time.perf_counter() - began, time.process_time() - cpu_began
    played = [play.episode for play in plays]
    if any(e.failed or e.metrics["tool_calls"] != turns or e.metrics["tool_errors"] for e in played):
        raise SystemExit("Some episodes did not make all their tool calls.")
    calls = sum(len(episode.calls) for episode in played)
    return {
        **{"episodes": episodes, "turns": turns, "mode": mode, "blocking": blocking, "calls": calls},
        **{"waiting_s": turns * sleep, "wall_s": round(wall, 2), "cpu_us_per_call": round(1e6 * cpu / calls)},
        **{"ratio": round(wall / (turns * sleep), 3), "target": TARGET, "met": wall <= TARGET * turns * sleep},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--sleep", type=float, default=1.0, help="Seconds that each tool call waits.")
    parser.add_argument("--mode", default="abbel", choices=["abbel", "full", "full-beliefs", "mem1", "both"])
    parser.add_argument("--blocking", action="store_true", help="Use time.sleep in a plain function.")
    print(json.dumps(asyncio.run(measure(**vars(parser.parse_args())))))


if __name__ == "__main__":
    main()
