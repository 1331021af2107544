"""Calls whose arguments are pairs between tags, as each family writes them, and Muse Glimmer's addressed messages."""

import random
from dataclasses import replace

import jsonschema
import pytest

from paged_frontend.chat.form import Chat, Tool
from paged_frontend.chat.formats import ADDRESSED, GLM, HY3, HY3_PREVIEW, HY3_THINK, MINIMAX, MUSE, PAIR_DIALECTS, THINK
from paged_frontend.generations.reply import Reply
from tests.frontend.grammar_families import ANSWER, EOS, FREE, ORDER, REQUIRED, TOOLS, Family, allowed, requiring
from tests.frontend.test_reply import parse, syntax_of
from tests.frontend.test_slips import PING, WRITE, reads

MOVE = ("move", {"x": 3})
HY3_CALLS = (
    "<tool_calls>\n<tool_call>move<tool_sep>\n<arg_key>x</arg_key>\n<arg_value>3</arg_value>\n</tool_call>\n"
    "<tool_call>ping<tool_sep>\n</tool_call>\n</tool_calls>"
)
NEXT = "<|eom|><|start|>assistant"
MUSE_THOUGHT = f" to=self<|message|>Hm.{NEXT}"
MUSE_MOVE = (
    ' to=move<|message|><atem:function_calls>\n<atem:invoke name="move">\n'
    '<atem:parameter name="x">3</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
)
MUSE_PING = (
    ' to=ping<|message|><atem:function_calls>\n<atem:invoke name="ping">\n</atem:invoke>\n</atem:function_calls>'
)
AS_WRITTEN = {
    "GLM-4.5": (
        "glm",
        "\n<think>Hm.</think>\nNow.\n<tool_call>move\n<arg_key>x</arg_key>\n<arg_value>3</arg_value>\n</tool_call>\n"
        "<tool_call>ping\n</tool_call>",
    ),
    "GLM-4.7": (
        "glm",
        "<think>Hm.</think>Now.<tool_call>move<arg_key>x</arg_key><arg_value>3</arg_value></tool_call>"
        "<tool_call>ping</tool_call>",
    ),
    "Laguna": (
        "glm",
        "<think>\nHm.\n</think>\nNow.\n<tool_call>move\n<arg_key>x</arg_key>\n<arg_value>3</arg_value>\n</tool_call>\n"
        "<tool_call>ping\n</tool_call>\n",
    ),
    "Hy3-preview": ("hy3_preview", f"<think>Hm.</think>Now.{HY3_CALLS}"),
    "Hy3": ("hy3", f"<think>Hm.</think>Now.{HY3_CALLS}".replace(">", ":opensource>")),
    "MiniMax M2": (
        "minimax",
        '<think>\nHm.\n</think>\n\nNow.\n<minimax:tool_call>\n<invoke name="move">\n<parameter name="x">3</parameter>\n'
        '</invoke>\n<invoke name="ping">\n</invoke>\n</minimax:tool_call>',
    ),
    "Muse Glimmer": ("muse", f"{MUSE_THOUGHT} to=user<|message|>Now.{NEXT}{MUSE_MOVE}{NEXT}{MUSE_PING}"),
}


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    formats = {
        "glm": ("glm", GLM, THINK),
        "hy3": ("hy3", HY3, HY3_THINK),
        "hy3_preview": ("glm", HY3_PREVIEW, THINK),
        "minimax": ("minimax", MINIMAX, THINK),
        "muse": ("muse", MUSE, ADDRESSED),
    }
    return {name: Family(tmp_path_factory.mktemp(name), *parts) for name, parts in formats.items()}


@pytest.mark.parametrize("model", AS_WRITTEN)
def test_a_reply_with_its_model_s_own_line_breaks_is_read_and_allowed(families, model):
    name, text = AS_WRITTEN[model]
    family = families[name]
    expected = [("reasoning", "Hm."), ("text", "Now."), MOVE, PING]
    tools = {tool.name: tool.parameters for tool in TOOLS}
    for enforced in False, True:
        assert family.read(FREE, family.written(text), enforced=enforced) == expected
        assert parse(syntax_of(family.dialect, family.thinking, tools=tools, enforced=enforced), *text, "") == expected
    assert family.allows(FREE, text)
    assert not family.allows(FREE, text.replace("3", "33"))


@pytest.mark.parametrize("dialect", PAIR_DIALECTS)
def test_a_call_that_lacks_closing_tags_is_mended(dialect):
    notation = dialect.notation
    text = dialect.write([WRITE, WRITE])
    reads(dialect, text.replace(notation.value_end, ""), [WRITE, WRITE])
    reads(dialect, text.replace(notation.end, ""), [WRITE, WRITE])


@pytest.mark.parametrize("dialect", PAIR_DIALECTS)
def test_a_value_may_mention_tags(dialect):
    notation = dialect.notation
    mentions = f" Close with {notation.value_end} or {notation.end}, and open with {notation.key_begin}.\n"
    call = ("write", {"text": mentions, "mode": 6})
    reads(dialect, dialect.write([call]), [call])


@pytest.mark.parametrize("dialect", PAIR_DIALECTS)
def test_a_truncated_enforced_value_takes_in_no_closing_tag(dialect):
    text = dialect.write([("move", {"note": "abc"})])
    closed = text.index(dialect.notation.value_end) + len(dialect.notation.value_end)
    for length in range(closed, closed + len(dialect.notation.end)):
        reply = Reply(syntax_of(dialect, enforced=True))
        reply.feed(text[:length], last=True, truncated=True)
        assert reply.blocks[-1].text == '{"note": "abc'


def test_an_enforced_json_value_may_hold_the_tags_that_end_a_call(families):
    family = families["minimax"]
    chat = requiring({"properties": {"a": {"type": "array", "items": {"type": "string"}}}})
    call = ("f", {"a": ['"</parameter></invoke>\\', "b"]})
    text = MINIMAX.write([call])
    assert family.allows(chat, text) and family.read(chat, family.written(text)) == [call]


def test_an_enforced_value_cannot_spell_out_a_closing_tag_that_is_a_token(families):
    family = families["glm"]
    constraint = family.grammars.compile(family.grammar(requiring({"properties": {"a": {"type": "string"}}}))).result()
    for token in family.written("<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value"):
        assert token in allowed(constraint)
        constraint.advance(token)
    assert family.written(">")[0] not in allowed(constraint)


def test_addressed_calls_follow_the_request(families):
    allows = families["muse"].allows
    both = MUSE_MOVE + NEXT + MUSE_PING
    assert allows(REQUIRED, both) and allows(REQUIRED, MUSE_THOUGHT + MUSE_MOVE)
    assert not allows(replace(REQUIRED, parallel=False), both)
    assert not allows(REQUIRED, " to=user<|message|>Hello.")
    assert not allows(REQUIRED, MUSE_MOVE.replace("to=move", "to=ping"))
    assert allows(FREE, " to=user<|message|>Hello.")
    assert allows(FREE, f"lo.{NEXT}{MUSE_MOVE}", "answer") and allows(REQUIRED, NEXT + MUSE_MOVE, "answer")
    assert not allows(FREE, MUSE_MOVE.replace("to=move", "to=user").replace("3", "33"))

    unlisted = MUSE_PING.replace("ping", "other")
    assert allows(Chat([], [*TOOLS, Tool.of("look", None, None, False)]), unlisted)
    assert not allows(FREE, unlisted)

    formatted = replace(FREE, output=ANSWER)
    assert allows(formatted, MUSE_THOUGHT + ' to=user<|message|>{"x": 3}') and allows(formatted, MUSE_MOVE)
    assert not allows(formatted, " to=user<|message|>Hello.")


def test_a_name_that_muse_glimmer_doubles_is_its_tool_s_and_is_held_to_that_schema(families):
    family = families["muse"]
    doubled = MUSE_MOVE.replace("move", "move.move")
    for enforced in False, True:
        assert family.read(FREE, family.written(doubled), enforced=enforced) == [MOVE]
    with_unlisted = Chat([], [*TOOLS, Tool.of("look", None, None, False)])
    for chat in REQUIRED, with_unlisted:
        assert family.allows(chat, doubled)
        assert not family.allows(chat, doubled.replace("3", "33"))

    both_are_tools = {"move": None, "move.move": None}
    assert parse(syntax_of(MUSE, ADDRESSED, tools=both_are_tools), doubled) == [("move.move", {"x": 3})]


def test_whatever_the_grammar_allows_in_addressed_messages_fits_its_schema(families):
    family = families["muse"]
    rng = random.Random(0)
    chat = Chat([], [Tool.of("order", None, ORDER, True)], tool_choice="required", parallel=False)
    grammar = family.grammar(chat)
    end_of_thought = family.tokenizer.added_ids[ADDRESSED.end]
    for _ in range(15):
        constraint = family.grammars.compile(grammar).result()
        tokens = []
        while EOS not in tokens:
            choices = allowed(constraint)
            tokens.append(end_of_thought if end_of_thought in choices else rng.choice(choices))
            constraint.advance(tokens[-1])
        ((name, arguments),) = (block for block in family.read(chat, tokens[:-1]) if block[0] != "reasoning")
        assert name == "order"
        jsonschema.validate(arguments, ORDER)


def test_an_addressed_header_shows_nothing_even_if_it_is_truncated_or_lacks_a_recipient():
    syntax = syntax_of(MUSE, ADDRESSED)
    header = f"{NEXT} to=user"
    for length in range(len(header) + 1):
        if header.count("<", 0, length) == header.count(">", 0, length):  # A tag is one token.
            assert parse(syntax, f" to=self<|message|>Hm.{header[:length]}", truncated=True) == [("reasoning", "Hm.")]
    assert parse(syntax, f"{MUSE_THOUGHT}<|message|>Yes.<|eot|>") == [("reasoning", "Hm."), ("text", "Yes.")]


@pytest.mark.parametrize(("effort", "place"), [("none", "no_thought"), ("medium", "thought_start")])
def test_hy3_thinks_unless_the_effort_is_none(families, effort, place):
    assert families["hy3"].prompt({"role": "user", "content": "Hi"}, reasoning_effort=effort).place == place


@pytest.mark.parametrize("opening", ["<|assistant|>\n<think></think>", "<assistant></think>"])
def test_the_line_break_after_a_thought_that_the_prompt_closed_is_no_part_of_the_answer(opening):
    syntax = syntax_of(GLM, THINK, place=THINK.place_after(opening, ""))
    assert parse(syntax, "\n", "Yes.") == [("text", "Yes.")]
    assert parse(syntax, "<think>Hm.</think>Yes.") == [("reasoning", "Hm."), ("text", "Yes.")]


def test_an_output_format_keeps_its_first_blank_where_thinking_is_off(families):
    prompt = families["hy3"].prompt({"role": "user", "content": "Hi"}, structured_outputs={"choice": [" a"]})
    assert parse(syntax_of(HY3, HY3_THINK, place=prompt.place), " a") == [("text", " a")]
