import asyncio

import pytest

from abbel_cli import Call
from abbel_cli.agent.memory import user
from abbel_cli.core.engine import Sampling
from abbel_cli.engines.chat import ChatFormat
from abbel_cli.engines.local import LocalEngine
from abbel_cli.engines.sampler import SampledTokens
from abbel_cli.util.errors import PromptTooLong
from tests.support.models import CHAT_TEMPLATE, END, tokenizer

MESSAGES = [{"role": "system", "content": "Rules"}, user("Go")]


class FakeSampler:
    """Hands out the given replies, cut to each request's limit."""

    context = 100

    def __init__(self, *replies):
        self.backend, self.replies, self.requests = self, iter(replies), []

    async def complete(self, request):
        self.requests.append(request)
        ids = next(self.replies)[: request.max_tokens]
        return SampledTokens(ids, [-1.0] * len(ids))


@pytest.fixture
def chat(tiny):
    return ChatFormat(tiny().folder, "tiny")


def generate(chat, sampler, **sampling):
    return asyncio.run(LocalEngine(sampler, chat).generate(MESSAGES, Sampling(0, **{"max_tokens": 30, **sampling})))


def test_the_sampled_ids_are_kept_even_when_the_text_encodes_otherwise(chat):
    sampled = [*chat.encode("a"), *chat.encode("b"), END]
    sampler = FakeSampler(sampled)
    reply = generate(chat, sampler)
    assert reply.reply == "ab" and len(chat.encode("ab")) == 1
    assert (reply.tokens.prompt, reply.tokens.reply, reply.cut_off) == (sampler.requests[0].prompt, sampled, False)


def test_an_id_beyond_the_tokenizer_has_no_text_and_is_still_trained(chat):
    sampled = [*chat.encode("x"), 319, *chat.encode("y")]
    reply = generate(chat, FakeSampler(sampled), max_tokens=3)
    assert (reply.reply, reply.tokens.reply, reply.cut_off) == ("xy", sampled, True)


@pytest.mark.parametrize("limits", [{"max_prompt_tokens": 10}, {"max_tokens": 90}])
def test_a_prompt_is_checked_with_its_reply_budget_before_the_call(chat, limits):
    with pytest.raises(PromptTooLong):
        generate(chat, FakeSampler(), **limits)


def test_a_reasoning_budget_closes_the_thought_with_tokens_that_are_marked(chat):
    sampler = FakeSampler(chat.encode("<think>on and on"), [*chat.encode("ok"), END])
    reply = generate(chat, sampler, reasoning_budget=9)
    assert reply.reply == "<think>on\n</think>\n\nok"
    assert chat.decode([reply.tokens.reply[n] for n in reply.tokens.inserted]) == "\n</think>\n\n"
    assert sampler.requests[1].prompt == reply.tokens.prompt + reply.tokens.reply[:-3]


def test_a_reasoning_budget_leaves_a_reply_without_an_open_thought_alone(chat):
    reply = generate(chat, FakeSampler(chat.encode("no thought"), [*chat.encode("t"), END]), reasoning_budget=9)
    assert (reply.reply, len(reply.tokens.inserted)) == ("no thought", 0)


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + CHAT_TEMPLATE,
        CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
    ],
)
def test_a_template_without_a_system_role_still_gets_the_instructions(tmp_path, template):
    tokenizer(template).save_pretrained(tmp_path)
    assert ChatFormat(tmp_path, "x").render(MESSAGES) == "<|start|>user\nRules\n\nGo<|end|>\n<|start|>assistant\n"


def test_a_turn_may_end_with_another_token_than_the_tokenizers_own(tmp_path):
    tokenizer(CHAT_TEMPLATE.replace("<|end|>", "<|start|>")).save_pretrained(tmp_path)
    chat = ChatFormat(tmp_path, "x")
    call = Call(reply="a", messages=MESSAGES, kind="action", turn=0, prompt_tokens=0, reply_tokens=0)
    assert chat.stop_ids == {END - 1, END} and chat.demonstration(call).reply[-1] == END - 1


def test_a_control_token_in_a_message_stays_text(chat):
    assert chat.encode(chat.render([user("a <|end|> b")])).count(END) == 1
