"""What `abbel serve` itself costs, in front of a model that answers at once.

python -m benchmarks.serve [--mode abbel]
"""

import argparse
import asyncio
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import aiohttp
import psutil
from aiohttp import web

from abbel_cli.core.messages import Message, ToolCall, turn_messages, user

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
CLIENTS, TURNS, LONG = 64, 50, 1000


async def model(request: web.BaseRequest) -> web.Response:
    text = await request.text()
    message = {"content": "The key is in none of the rooms so far. " * 8}
    usage = {"prompt_tokens": len(text) // 4, "completion_tokens": 80}
    return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})


def history(client: int, turns: int) -> list[Message]:
    """Returns a conversation with about 500 characters in each turn."""
    messages = [{"role": "system", "content": "Search the house. " * 20}, user(f"Find key {client}.")]
    for n in range(turns):
        call = ToolCall(f"call{n}", "look", json.dumps({"room": n}))
        messages += turn_messages("", [call], [f"Room {n:04} holds dust. " * 22], "")
    return messages


@contextmanager
def endpoint(upstream: str, mode: str) -> Iterator[tuple[str, psutil.Popen]]:
    """Yields the URL and the process, which is killed outright at the end."""
    flags = ["--model", "m", "--base-url", upstream, "--mode", mode, "--port", "0"]
    process = psutil.Popen([sys.executable, "-m", "abbel_cli", "serve", *flags], stderr=subprocess.PIPE, text=True)
    try:
        yield process.stderr.readline().split()[-1], process
    finally:
        process.kill()
        process.communicate()


async def measure(mode: str) -> dict[str, Any]:
    await (runner := web.ServerRunner(web.Server(model))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    upstream = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"

    async def ask(messages: list[Message]) -> dict[str, int]:
        async with http.post(f"{url}/chat/completions", json={"messages": messages, "tools": TOOLS}) as response:
            return (await response.json())["abbel"]

    async def converse(client: int, turns: range) -> list[dict[str, int]]:
        messages = history(client, turns[-1])
        return [await ask(messages[: 2 + 2 * n]) for n in turns]

    async with aiohttp.ClientSession() as http:
        with endpoint(upstream, mode) as (url, process):
            await asyncio.gather(*(converse(client, range(TURNS - 6, TURNS - 5)) for client in range(CLIENTS)))
            before = sum(process.cpu_times()[:2])
            await asyncio.gather(*(converse(client, range(TURNS - 5, TURNS + 6)) for client in range(CLIENTS)))
            cpu_ms = 1000 * (sum(process.cpu_times()[:2]) - before) / (11 * CLIENTS)
            figures = await converse(-1, range(LONG // 2))
        with endpoint(upstream, mode) as (url, process):
            figures += await converse(-1, range(LONG // 2, LONG + 1))
    await runner.cleanup()
    return {
        "mode": mode,
        "cpu_ms_per_request": round(cpu_ms, 2),
        "prompt_tokens_at_turn": {n: figures[n]["prompt_tokens"] for n in (1, 100, LONG // 2, LONG)},
        "largest_prompt": max(one["prompt_tokens"] for one in figures),
        "last_history_tokens": figures[-1]["history_tokens"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", default="abbel")
    print(json.dumps(asyncio.run(measure(parser.parse_args().mode))))
