"""`abbel frontier-eval` against a loopback server with a fixed latency.

The whole command is timed, start-up included, against the time that its longest episode spends waiting for replies.
No episode is won, so all run to the horizon. The last line printed is JSON.
"""

import asyncio
import json
import os
import resource
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
from aiohttp import web

PROSE = "The secret is none of those tried so far. " * 20
TWENTY_QUESTIONS = {
    "agent": PROSE,
    "env": "SIMULATE {env}",
    "env_optional_message": "(Remember that the answer is {env}, and reply with yes or no.)",
    "judge_prompt_agent": "JUDGE {env}",
    "eval": [{"env": f"topic {number}", "agent": "thing"} for number in range(500)],
}


async def timed(game: str, url: str, episodes: int, latency: float, folder: Path) -> dict[str, Any]:
    out = folder / Path(game).stem
    flags = ["--model", "m", "--mode", "belief", "--base-url", url, "--episodes", episodes, "--concurrency", episodes]
    command = [sys.executable, "-m", "abbel_cli", "frontier-eval", game, *map(str, flags), "--out", str(out), "--json"]
    start, cpu_before = time.perf_counter(), os.times()
    process = await asyncio.create_subprocess_exec(*command, cwd=folder, stdout=asyncio.subprocess.PIPE)
    (row,) = json.loads((await process.communicate())[0])
    wall_s, cpu_s = time.perf_counter() - start, sum(os.times()[2:4]) - sum(cpu_before[2:4])
    if (row["episodes"], row["errors"]) != (episodes, 0):
        raise SystemExit(f"{game} did not finish its episodes: {row}")
    played = map(json.loads, (out / "episodes.jsonl").read_bytes().splitlines())
    # A move's simulator and judge are asked side by side, so they are one wait.
    waits = max(len(e["calls"]) + len(e["turns"]) * (e["env"] == "twenty_questions") for e in played)
    requests = (out / "replies.jsonl").read_bytes().count(b"\n")
    return {
        "requests": requests,
        "longest_wait_s": waits * latency,
        "wall_s": round(wall_s, 2),
        "ratio": round(wall_s / (waits * latency), 3),
        "cpu_ms_per_request": round(1000 * cpu_s / requests, 3),
    }


async def compare(episodes: int, latency: float) -> dict[str, Any]:
    async def answer(request: web.Request) -> web.Response:
        due = time.perf_counter() + latency
        role = (await request.json())["messages"][0]["content"].split()[0]
        text = {"SIMULATE": "No", "JUDGE": "<NOTVALID>"}.get(role, f"<answer>xylyl</answer><belief>{PROSE}</belief>")
        await asyncio.sleep(due - time.perf_counter())
        usage = {"prompt_tokens": 400, "completion_tokens": 200, "cost": 1e-4}
        return web.json_response({"choices": [{"message": {"content": text}, "finish_reason": "stop"}], "usage": usage})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        with TemporaryDirectory() as scratch:
            (folder := Path(scratch)).joinpath("twenty_questions.json").write_text(json.dumps(TWENTY_QUESTIONS))
            games = ("wordle", "twenty_questions.json")
            return {Path(game).stem: await timed(game, url, episodes, latency, folder) for game in games}
    finally:
        await runner.cleanup()


def main(
    episodes: Annotated[int, typer.Option(min=1, help="All are played at once.")] = 500,
    latency: Annotated[float, typer.Option(min=0.001, help="Seconds for each reply.")] = 1.0,
) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 10_240), hard))  # The server's end of each connection.
    print(json.dumps({"episodes": episodes, "latency_s": latency, **asyncio.run(compare(episodes, latency))}))


if __name__ == "__main__":
    typer.run(main)
