"""Evaluations of the real QA, ColBench and tool environments, played through the command by a fallible script."""

import json
import random
import re

from tests.support.colbench import REAL_TASKS
from tests.support.provider import completion, serving
from tests.support.qa import SAMPLES

TOOLS = '''
from abbel_cli import ToolEnvironment


def logs(service: str) -> str:
    """Returns a service's log."""
    if service == "billing":
        raise TimeoutError("the log server is busy")
    lines = [f"12:00:{n:02} {service} GET /v1/{'x9' * 60}/{n} 200" for n in range(60)]
    return "\\n".join([*lines, "status: degraded"])


class Logs(ToolEnvironment):
    tools = [logs]

    def rows(self, split):
        teams = {"search": "web", "billing": "money", "login": "web", "payroll": "money"}
        rows = [{"question": f"How is {name}?", "answer": "degraded", "team": team} for name, team in teams.items()]
        return rows if split == "test" else []
'''


def policy(use_tool, answer):
    """Uses a tool until its prompt holds a belief or a result, then answers. Some replies slip or are cut off."""
    luck = random.Random(0)

    def reply(body):
        prompt, last = "\n".join(m["content"] or "" for m in body["messages"]), body["messages"][-1]["content"]
        if body["model"] == "user":
            return "Round every price to two decimals, and return 0 for an empty order. " * 12
        if (roll := luck.random()) < 0.1:
            return "I am not sure what to do."
        if roll < 0.2:
            return completion("<think>Let me think about this for a long, long", "length")
        if "updated belief" in last or "belief again" in last:
            gist = " ".join(re.sub("<[^>]*>", " ", prompt).split()[-110:-70])
            return f"<think>Keep the gist.</think><belief>Noted: {gist}</belief>"
        informed = "Noted: " in prompt or len(body["messages"]) > 3
        return f"<think>I know enough.</think>{answer(prompt)}" if informed else use_tool(prompt)

    return reply


def _evaluate(abbel, out, target, agent, *flags):
    with serving(agent) as provider:
        flags = [provider.url if flag == "URL" else flag for flag in flags]
        for mode in ("abbel", "full"):
            played = ["--model", "agent", "--base-url", provider.url, "--mode", mode, "--concurrency", 1]
            result = abbel("eval", target, *played, "--episodes", 8, "--out", out / mode, *flags)
            assert result.code == 0, result.err
    return [out / "abbel", out / "full"]


def qa(abbel, out):
    rows = json.loads((SAMPLES / "hotpot_dev_distractor_500.json").read_text())[:100]
    (data := out / "hotpot.json").write_text(json.dumps(rows))

    def asked(prompt):
        return sorted(
            (r for r in rows if r["question"].strip("? ") in prompt), key=lambda r: prompt.find(r["question"])
        )

    agent = policy(
        lambda prompt: f"<search>{asked(prompt)[0]['question']}</search>",
        lambda prompt: f"<answer>{'; '.join(row['answer'] for row in asked(prompt))}</answer>",
    )
    return _evaluate(abbel, out, "qa", agent, "--data", data, "--objectives", "1,2")


def colbench(abbel, out):
    (data := out / "tasks.jsonl").write_text("\n".join(REAL_TASKS.read_text().splitlines()[:40]))
    agent = policy(lambda _: "<ask>How are prices rounded?</ask>", lambda _: "<code>def f():\n    return 0</code>")
    return _evaluate(
        abbel, out, "colbench", agent, "--data", data, "--simulator-model", "user", "--simulator-url", "URL"
    )


def tools(abbel, out):
    (out / "logs.py").write_text(TOOLS)

    def native_call(prompt):
        arguments = json.dumps({"service": re.search(r"How is (.*?)[?]", prompt)[1]})
        reply = completion(None, "tool_calls")
        call = {"id": "c1", "type": "function", "function": {"name": "logs", "arguments": arguments}}
        reply["choices"][0]["message"]["tool_calls"] = [call]
        return reply

    agent = policy(
        native_call, lambda prompt: f"<answer>{'fine' if 'How is billing' in prompt else 'degraded'}</answer>"
    )
    return _evaluate(abbel, out, f"{out / 'logs.py'}:Logs", agent)
