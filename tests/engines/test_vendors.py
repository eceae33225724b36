"""What hosted servers do to a request, and what it costs."""

import json
from pathlib import Path

import pytest

import abbel_cli
from tests.support.provider import COST, completion, error, serving

WIN = "<action>012</action>"


@pytest.fixture
def evaluate(abbel):
    def run(answer, *flags):
        with serving(answer) as provider:
            lock = ("combolock", "--vocab", "012", "--max-attempts", 1, "--mode", "full", "--episodes", 4)
            server = ("--model", "m", "--base-url", provider.url, "--concurrency", 1, "--out", "out", "--json")
            return abbel("eval", *lock, *server, *flags), provider.requests

    return run


@pytest.mark.parametrize(
    ("name", "complaint", "instead"),
    [
        ("temperature", "Unsupported value: 'temperature' does not support 0.7 with this model.", None),
        ("seed", 'Unknown name "seed": Cannot find field.', None),
        ("top_k", "Extra inputs are not permitted: top_k", None),
        ("max_tokens", "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.", 512),
    ],
)
def test_a_rejected_parameter_is_dropped_or_renamed_said_once_and_recorded(evaluate, name, complaint, instead):
    result, requests = evaluate(lambda body: error(400, complaint) if name in body else WIN)
    [row] = result.json
    assert row["errors"] == 0 and name in row["dropped_parameters"] and result.err.count(f"rejects {name}") == 1
    assert len(requests) == 5 and requests[-1].get("max_completion_tokens") == instead


def test_a_self_hosted_server_is_sent_neutral_sampling(evaluate):
    sent = evaluate(lambda body: WIN)[1][0]
    assert (sent["top_p"], sent["top_k"], sent["min_p"], sent["repetition_penalty"]) == (1, -1, 0, 1)


def test_once_a_model_has_answered_a_refused_prompt_costs_one_episode(evaluate):
    answers = iter([WIN, error(400, "Invalid prompt"), WIN, WIN])
    assert evaluate(lambda body: next(answers))[0].json[0]["errors"] == 1


def test_a_reply_that_the_server_gave_up_on_is_asked_for_again_and_its_bill_counts(evaluate):
    answers = iter([completion("<action>210</action>", "insufficient_system_resource"), *[WIN] * 4])
    result, _ = evaluate(lambda body: next(answers), "--max-cost", 3 * COST)
    episodes = [json.loads(line) for line in Path("out/episodes.jsonl").read_text().splitlines()]
    assert result.code == 1 and [episode["turns"][0]["action"] for episode in episodes] == ["012"] * 2


def test_the_providers_own_bill_counts_beside_a_routers_fee(evaluate):
    billed = completion(WIN, is_byok=True, cost_details={"upstream_inference_cost": 0.02})
    assert evaluate(lambda body: billed)[0].json[0]["api_cost"] == pytest.approx(0.02 + COST)


def test_a_prompt_that_the_server_cut_is_an_overflow(evaluate):
    Path("long.yaml").write_text(json.dumps({"env": "combolock", "prompts": {"system": "many words " * 4000}}))
    with serving(lambda body: completion(WIN, prompt_tokens=4096)) as provider:
        [row] = abbel_cli.evaluate("long.yaml", model="m", base_url=provider.url, episodes=2)
    assert row["end_overflow"] == 1
