"""The calls of DeepSeek and Kimi, which lie in one section and each have tags of their own."""

import re
import shutil

import pytest

from paged_frontend.chat.form import Chat, Tool
from paged_frontend.chat.formats import DEEPSEEK, DEEPSEEK_FENCED, KIMI, PLAIN, THINK
from tests.frontend.families import Model
from tests.frontend.folders import TEMPLATES, tokenizer_folder
from tests.frontend.grammar_families import FREE, TOOLS, Family
from tests.frontend.test_reply import parse, syntax_of
from tests.frontend.test_templates import TIDE, calls, result, user

pytestmark = pytest.mark.slow

AS_WRITTEN = {
    "deepseek": (
        '<think>Hm.</think>Now.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>move<｜tool▁sep｜>{"x": 3}<｜tool▁call▁end｜>'
        "<｜tool▁call▁begin｜>ping<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "deepseek_fenced": (
        "<think>\nHm.\n</think>\nNow.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>move\n"
        '```json\n{"x": 3}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>ping\n'
        "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "kimi": (
        "<think>Hm.</think>Now.<|tool_calls_section_begin|><|tool_call_begin|>functions.move:9"
        '<|tool_call_argument_begin|>{"x": 3}<|tool_call_end|><|tool_call_begin|>functions.ping:10'
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>"
    ),
}


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    dialects = {"deepseek": DEEPSEEK, "deepseek_fenced": DEEPSEEK_FENCED, "kimi": KIMI}
    return {name: Family(tmp_path_factory.mktemp(name), name, dialect, THINK) for name, dialect in dialects.items()}


@pytest.mark.parametrize("style", AS_WRITTEN)
def test_a_reply_as_its_model_writes_it_is_read_and_allowed(families, style):
    family = families[style]
    text = AS_WRITTEN[style]
    expected = [("reasoning", "Hm."), ("text", "Now."), ("move", {"x": 3}), ("ping", {})]
    tools = {tool.name: tool.parameters for tool in TOOLS}
    for enforced in False, True:
        assert family.read(FREE, family.written(text), enforced=enforced) == expected
        assert parse(syntax_of(family.dialect, THINK, tools=tools, enforced=enforced), *text, "") == expected
    assert family.allows(FREE, text)
    assert not family.allows(FREE, text.replace("3", "33"))


def test_a_number_does_not_make_a_strict_tool_an_unlisted_one(families):
    chat = Chat([], [*TOOLS, Tool.of("look", None, None, False)])
    allows = families["kimi"].allows
    assert allows(chat, KIMI.write([("other", {"x": 33})]))
    assert not allows(chat, KIMI.write([("move", {"x": 33})]))


def test_kimi_sees_the_ids_that_it_would_have_written_whatever_the_client_sends(families):
    """The second turn uses an id again, and the first has its results in another order."""
    messages = [user("Hi"), calls("Oban", "Mull"), result("Six", 1), result("Noon"), calls("Skye"), result("Ten")]
    text = families["kimi"].text(*messages, tools=[TIDE])
    called = re.findall(r'functions\.tide:(\d)<\|tool_call_argument_begin\|>\{"port": "(\w+)', text)
    assert called == [("0", "Oban"), ("1", "Mull"), ("2", "Skye")]
    assert re.findall(r"Return of functions\.tide:(\d)\n(\w+)", text) == [("1", "Six"), ("0", "Noon"), ("2", "Ten")]


def test_kimi_is_known_by_its_tokens_where_its_template_writes_no_calls(tmp_path):
    path = tokenizer_folder(tmp_path, "kimi") / "chat_template.jinja"
    path.write_text(path.read_text().replace("message.tool_calls or []", "[]"))
    prompt = Model("kimi", tmp_path).prompt(user("Hi"), calls("Oban"), result("Noon"), tools=[TIDE])
    assert prompt.dialect is KIMI
    assert KIMI.write([("tide", {"port": "Oban"})]) in prompt.text


@pytest.mark.parametrize("style", ["deepseek", "deepseek_fenced"])
def test_deepseek_is_told_of_tools_in_words_and_keeps_its_own_turns_for_results(families, style):
    family = families[style]
    text = family.text(user("Hi"), calls("Oban"), result("Noon"), tools=[TIDE])
    system, conversation = text.split("<｜User｜>")
    assert '"name": "tide"' in system and family.dialect.begin in system
    assert family.dialect.write([("tide", {"port": "Oban"})]) in conversation
    assert conversation.endswith("<｜tool▁output▁begin｜>Noon<｜tool▁output▁end｜>")


def test_a_distilled_model_with_r1s_template_is_not_asked_for_r1s_calls(tmp_path):
    folder = tokenizer_folder(tmp_path, "distill")
    shutil.copy(TEMPLATES / "deepseek_fenced.jinja", folder / "chat_template.jinja")
    assert Model("distill", folder).prompt(user("Hi"), tools=[TIDE]).dialect is PLAIN
