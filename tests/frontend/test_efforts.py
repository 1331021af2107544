"""Each effort becomes the nearest one that the template knows, and a thought ends at its budget."""

import pytest

from paged_common.text.tokenizer import Tokenizer
from paged_frontend.chat.form import EFFORTS, Chat
from paged_frontend.chat.prompting.prompt import Prompter
from paged_frontend.chat.template import ChatTemplate
from paged_frontend.routes.anthropic.messages import CountTokensRequest
from paged_frontend.routes.openai.chat import ChatRequest
from paged_frontend.routes.openai.responses import ResponsesRequest
from paged_frontend.routes.tokens import TokenizeRequest
from tests.frontend.clients import say
from tests.frontend.folders import tokenizer_folder

REFUSES_OTHERS = """{% if enable_thinking is false %}off{% else %}{% set level = reasoning_effort | default('xhigh') %}
{%- if level not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('Unknown') }}{% endif %}{{ level }}{% endif %}"""
PRINTS_ANY = "{{ reasoning_effort | default('medium') }}"
ON_OR_OFF = """{% set level = reasoning_effort | default('none') %}
{%- if level not in ['none', 'high'] %}{{ raise_exception('No such effort') }}{% endif %}{{ level }}"""
NAMES_ITS_DEFAULT = "{{ 'high' if reasoning_effort == 'high' else 'max' }}"
ONE_SPECIAL_LEVEL = "{{ 'utmost' if reasoning_effort == 'max' else 'usual' }}"


@pytest.fixture(scope="module")
def effort_in(tmp_path_factory):
    tokenizer = Tokenizer(tokenizer_folder(tmp_path_factory.mktemp("tokenizer"), "qwen"))

    def effort_in(source, *chats):
        prompter = Prompter(ChatTemplate(source + "|{{ messages[0].content }}", {}), tokenizer)
        return " ".join(prompter.prompt(chat).text.partition("|")[0] for chat in chats)

    return effort_in


@pytest.mark.parametrize(
    ("source", "expected"),  # for none, minimal, low, medium, high, xhigh and max
    [
        (REFUSES_OTHERS, "off low low medium xhigh xhigh xhigh"),
        (PRINTS_ANY, "low low low medium high high high"),
        (ON_OR_OFF, "none high high high high high high"),
        (NAMES_ITS_DEFAULT, "high high high high high max max"),
        (ONE_SPECIAL_LEVEL, "usual usual usual usual usual utmost utmost"),
    ],
)
def test_each_effort_becomes_the_nearest_known_one(effort_in, source, expected):
    assert effort_in(source, *(Chat(say("Hi"), effort=effort) for effort in EFFORTS)) == expected


def test_every_api_s_effort_is_mapped(effort_in):
    requests = [
        ChatRequest(messages=say("Hi"), reasoning_effort="high"),
        TokenizeRequest(messages=say("Hi"), reasoning_effort="high"),
        ResponsesRequest(input="Hi", reasoning={"effort": "high"}),
        CountTokensRequest(messages=say("Hi"), output_config={"effort": "high"}, thinking={"type": "adaptive"}),
    ]
    assert effort_in(REFUSES_OTHERS, *(request.chat() for request in requests)) == "xhigh xhigh xhigh xhigh"


def test_thinking_that_is_switched_off_is_the_least_effort(effort_in):
    assert effort_in(PRINTS_ANY, CountTokensRequest(messages=say("Hi"), thinking={"type": "disabled"}).chat()) == "low"


def test_a_variable_for_the_template_is_passed_as_it_is(effort_in):
    assert effort_in(PRINTS_ANY, Chat(say("Hi"), effort="low", variables={"reasoning_effort": "max"})) == "max"


ENDLESS_THOUGHT = [*say("Hi"), {"role": "assistant", "content": "<think>@loop"}]  # the model goes on with "la" for ever


def test_a_thought_is_closed_at_anthropic_s_budget(scripted):
    request = {"model": "scripted", "messages": ENDLESS_THOUGHT, "max_tokens": 40}
    unlimited = scripted.anthropic.messages.create(**request)
    assert (unlimited.content[0].thinking, unlimited.stop_reason) == ("la" * 40, "max_tokens")
    limited = scripted.anthropic.messages.create(**request, thinking={"type": "enabled", "budget_tokens": 5})
    assert (limited.content[0].thinking, limited.stop_reason) == ("la" * 5, "end_turn")


def test_a_thought_is_closed_at_vllm_s_budget(scripted):
    request = {"messages": ENDLESS_THOUGHT, "continue_final_message": True, "max_tokens": 40}
    (choice,) = scripted.post("/v1/chat/completions", **request, thinking_token_budget=3).json()["choices"]
    assert (choice["message"]["reasoning"], choice["finish_reason"]) == ("la" * 3, "stop")
