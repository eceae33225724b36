"""A hosted provider on loopback, with every fault that the real ones document, and small games for it to play."""

import asyncio
import json
import random
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate

from aiohttp import web

from abbel_cli.tasks.games.data import GAMES

SECRETS = {
    "wordle": ["toast", "crane", "lemon", "apple", "tiger"],
    "mastermind": ["5959", "0012", "7777", "4821", "3090"],
}
TOPICS = ["Apple", "Violin", "Lisbon", "Otter", "Kettle"]
COST = 0.001


def completion(text, finish="stop", **usage):
    usage = {"prompt_tokens": 50, "completion_tokens": 10, "cost": COST, **usage}
    return {"choices": [{"message": {"content": text}, "finish_reason": finish}], "usage": usage}


def error(status, message="no", code=None, **headers):
    body = {"error": {"code": code or status, "message": message}}
    return web.json_response(body, status=status, headers={k.replace("_", "-"): v for k, v in headers.items()})


HANG_UP, STALL = object(), object()
PASSING_FAULTS = {
    "408": lambda: error(408),
    "429": lambda: error(429),
    "429, seconds": lambda: error(429, Retry_After="0"),
    "429, milliseconds": lambda: error(429, retry_after_ms="5"),
    "429, date": lambda: error(429, Retry_After=formatdate(time.time(), usegmt=True)),
    "402 with a wait": lambda: error(402, Retry_After="0"),
    "500": lambda: error(500),
    "502 page": lambda: web.Response(status=502, text="<html>Bad gateway</html>"),
    "503": lambda: error(503),
    "error in 200": lambda: error(200, code=502),
    "no choices": lambda: {"id": "x"},
    "empty choices": lambda: {"choices": []},
    "choice's error": lambda: {"choices": [{"message": {"content": "<answer>half"}, "error": {"code": 500}}]},
    "error finish": lambda: completion("<answer>wrong</answer>", "error"),
    "no output": lambda: completion("", None, completion_tokens=0),
    "half a body": lambda: web.Response(text='{"choices": [{"mess'),
    "hang-up": lambda: HANG_UP,
}


def game_file(game, **changes):
    secrets = SECRETS.get(game, TOPICS)
    return {
        "agent": f"Play {game} about {{agent}}.",
        "env": "SIMULATE {env}",
        "env_optional_message": "(It is {env}.)",
        "agent_optional_message": "NEVER SHOWN",
        "environment_default_response": "Ask again.",
        "judge_prompt_agent": "JUDGE {env}",
        "judge_prompt_suffix": " Verdict?",
        "max_turns": 3,
        "train": [{"env": secret, "agent": "things"} for secret in secrets[4:]],
        "eval": [{"env": secret, "agent": "things"} for secret in secrets[:4]],
        **changes,
    }


def write_games(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for game in GAMES:
        (folder / f"{game}.json").write_text(json.dumps(game_file(game)))
    return folder


def play_along(body):
    """Agent, simulator and judge. Each reply depends on the whole request, and on nothing else."""
    system, last = body["messages"][0]["content"], body["messages"][-1]["content"]
    role, _, secret = system.partition(" ")
    rng = random.Random(json.dumps(body))
    if role == "SIMULATE":
        return "Goal reached" if last.startswith(secret.lower()) else rng.choice(["Yes", "no."])
    if role == "JUDGE":
        return "<VALID>" if last.startswith(secret.lower()) else "<NOTVALID>"
    if "<belief></belief>" in last:
        return f"<BELIEF>note {rng.random()}</BELIEF>"
    moves = next((secrets for game, secrets in SECRETS.items() if game in system.lower()), TOPICS)
    return f"<think>musing</think><Answer>{rng.choice(moves)}</Answer>"


class Provider:
    """`answer` takes a request's body. It returns text, a JSON body, a response, HANG_UP or STALL, and may be async."""

    def __init__(self, answer):
        self.answer, self.requests, self.keys = answer, [], set()
        self.busy = self.peak = 0

    async def handle(self, request):
        self.requests.append(body := await request.json())
        self.keys.add(request.headers.get("Authorization"))
        self.busy += 1
        self.peak = max(self.peak, self.busy)
        try:
            if asyncio.iscoroutine(said := self.answer(body)):
                said = await said
            if said is STALL:
                await asyncio.Event().wait()
        finally:
            self.busy -= 1
        if said is HANG_UP:
            request.transport.abort()
            return web.Response()
        if isinstance(said, web.Response):
            return said
        return web.json_response(completion(said) if isinstance(said, str) else said)


@contextmanager
def serving(answer=play_along, port=0):
    """Serves from a thread, since the command under test runs its own event loop."""
    provider, loop, app = Provider(answer), asyncio.new_event_loop(), web.Application()
    app.router.add_post("/v1/chat/completions", provider.handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start())
    provider.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield provider
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
