"""Replies as models really write them: a slip of syntax neither corrupts a call nor ends an agent's turn."""

import cProfile
import itertools
import pstats
import random
import re

import pytest

from paged_frontend.chat.formats import (
    DIALECTS,
    GEMMA,
    GEMMA_THINK,
    GLM,
    GRANITE_THINK,
    HARMONY,
    HERMES,
    LLAMA,
    MINIMAX,
    MISTRAL,
    MISTRAL_ARGS,
    MISTRAL_THINK,
    PAIR_DIALECTS,
    QWEN_XML,
    THINK,
)
from paged_frontend.generations.choice import Event
from paged_frontend.generations.reply import Reply
from tests.frontend.families import blocks_of
from tests.frontend.test_reply import parse, random_cuts, syntax_of

STRING = {"type": "string"}
TOOLS = {"ping": None, "write": {"properties": {"path": STRING, "text": STRING, "mode": {"type": "integer"}}}}
PING = ("ping", {})
WRITE = ("write", {"path": "a.py", "mode": 6})
JSON_DIALECTS = [dialect for dialect in DIALECTS if dialect not in (QWEN_XML, GEMMA, *PAIR_DIALECTS)]
MARKED_DIALECTS = [dialect for dialect in DIALECTS if not dialect.bare and dialect is not HARMONY]


def check(syntax, text, expected, truncated=False):
    for pieces in [text], [*text, ""], random_cuts(random.Random(text), text):
        assert parse(syntax, *pieces, truncated=truncated) == expected, text


def reads(dialect, text, expected, truncated=False, **options):
    check(syntax_of(dialect, tools=TOOLS, **options), text, expected, truncated)


def calls_in(dialect, text, **ending):
    reply = Reply(syntax_of(dialect, tools=TOOLS))
    reply.take(Event(0, text=text, **ending))
    return [block for block in blocks_of(reply) if block[0] not in ("text", "reasoning")], reply.finish


def opening_of_thought(dialect):
    return "<|channel|>analysis<|message|>" if dialect is HARMONY else THINK.begin


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_call_ends_a_thought_that_is_never_closed(dialect):
    text = f"{opening_of_thought(dialect)}\nI need [1] {{this}}.\n\n{dialect.write([WRITE, PING])}\n"
    thought = ("reasoning", "I need [1] {this}.")
    reads(dialect, text, [thought, WRITE, PING])
    reads(dialect, text, [thought, WRITE], parallel=False)
    assert calls_in(dialect, text, finish="stop") == ([WRITE, PING], "tool_calls")


@pytest.mark.parametrize("thinking", [THINK, GRANITE_THINK, MISTRAL_THINK, GEMMA_THINK])
def test_a_call_in_a_thought_is_meant_only_if_the_reply_ends_with_it(thinking):
    thought = f"Maybe\n{HERMES.write([PING])}"
    options = {"thinking": thinking, "place": "thought_start"}
    reads(HERMES, thought, [("reasoning", "Maybe"), PING], **options)
    reads(HERMES, f"{thought}\n{thinking.end}\n", [("reasoning", "Maybe"), PING], **options)
    reads(HERMES, thought, [("reasoning", thought)], truncated=True, **options)
    reads(HERMES, f"{thought} or not.", [("reasoning", f"{thought} or not.")], **options)
    reads(HERMES, f"{thought}{thinking.end}No.", [("reasoning", thought), ("text", "No.")], **options)
    reads(HERMES, thought + thinking.end + HERMES.write([WRITE]), [("reasoning", thought), WRITE], **options)
    reads(HERMES, f"{thought} No.\n{HERMES.write([WRITE])}", [("reasoning", f"{thought} No."), WRITE], **options)
    reads(HERMES, thought + thinking.end, [("reasoning", thought)], enforced=True, **options)


def test_a_thought_streams_on_after_a_draft_of_a_call():
    thought = f"Maybe {HERMES.write([PING])} but then again"
    (delta,) = Reply(syntax_of(HERMES)).feed(f"<think>{thought}")
    assert delta.text == thought


@pytest.mark.parametrize("layout", ["\n", ""], ids=["on lines", "inline"])
def test_xml_is_read_as_meant_whichever_closing_tags_are_left_out(layout):
    calls = [("write", {"path": "a.py", "text": "1 < 2"}), PING, ("write", {"mode": 6})]
    parts = re.split("(</[a-z_]+>\n?)", QWEN_XML.write(calls))
    syntax = syntax_of(QWEN_XML, tools=TOOLS)
    rng = random.Random(0)
    for kept in itertools.product([True, False], repeat=len(parts) // 2):
        if not any(kept[-3:]):  # Nothing then shows that the last value is whole.
            continue
        text = "".join(part for index, part in enumerate(parts) if index % 2 == 0 or kept[index // 2])
        text = text.replace("\n", layout)
        assert parse(syntax, text) == calls, text
        assert parse(syntax, *random_cuts(rng, text)) == calls, text


@pytest.mark.parametrize("tag", ["</parameter>", "</function>", "</tool_call>"])
def test_prose_after_xml_that_lacks_a_tag_stays_prose(tag):
    text = QWEN_XML.write([WRITE]).replace(f"\n{tag}", "")
    reads(QWEN_XML, f"{text}\nAnd now\n{text}\nDone.", [WRITE, ("text", "And now"), WRITE, ("text", "Done.")])


def test_a_parameter_that_the_tool_lacks_does_not_end_up_in_a_value():
    calls = [("write", {"path": "a.py", "colour": "red", "size": "big"})]
    reads(QWEN_XML, QWEN_XML.write(calls).replace("</parameter>\n", "", 2), calls)


@pytest.mark.parametrize(
    "value",
    [
        "Close it with </function> and </tool_call>, after <parameter=path> or <function=ping>.",
        "<function>\n<name>f</name>\n</function>\n<other/>",
        "An argument:\n<parameter=city>\nParis\n</parameter>",
        HERMES.write([PING]) + "\nThat was a call.",
        f"For example:\n{QWEN_XML.write([WRITE, PING])}\nThat is all.",
    ],
)
def test_an_xml_value_may_be_about_markup(value):
    call = ("write", {"text": value, "mode": 6})
    reads(QWEN_XML, QWEN_XML.write([call, PING]), [call, PING])


@pytest.mark.parametrize("dialect", JSON_DIALECTS)
@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('"a\n\tb\r\n"}', "a\n\tb\r\n"),
        ('"\n<tool_call>\n[TOOL_CALLS]"}', "\n<tool_call>\n[TOOL_CALLS]"),
        (r'"\d+ \'\u00e9\\ \users"}', "\\d+ 'é\\ \\users"),
        (r'"C:\new\dir\temp"}', r"C:\new\dir\temp"),
        (r'"import re\nre.match(\"\b\d+\", \"\frac\")"}', 'import re\nre.match("\\b\\d+", "\\frac")'),
        (r'"C:\new\b"}', "C:\new\b"),  # This is sound JSON, so nothing is mended.
        ("[True, None, ], }", [True, None]),
        ('"a"', "a"),
        ("[{}, 1]", [{}, 1]),
        ("12", 12),
    ],
)
def test_slips_in_json_are_mended(dialect, written, value):
    call = ("write", {"text": value})
    slipped = ("write", {"text": 0})
    reads(dialect, dialect.write([slipped]).replace("0}", written), [call])
    reads(dialect, dialect.write([slipped, PING]).replace("0}", written), [call, PING])


def test_slips_are_mended_in_gemma_s_notation_and_in_arguments_that_are_a_string():
    for ending in "6", "6,}":
        reads(GEMMA, GEMMA.write([WRITE, PING]).replace("6}", ending), [WRITE, PING])
    text = r'<tool_call>{"name": "write", "arguments": "{\"text\": \"a\nb\""}</tool_call>'
    reads(HERMES, text, [("write", {"text": "a\nb"})])


@pytest.mark.parametrize(
    "arguments", ['{"mode": [1, 2', '{"mode": 1], "path": "a"}', '{"mode": 1 "path": "a"}', '{"a":']
)
@pytest.mark.parametrize("dialect", [HERMES, MISTRAL, MISTRAL_ARGS, LLAMA])
def test_json_whose_meaning_is_in_doubt_is_no_call(dialect, arguments):
    text = dialect.write([("write", {})]).replace("{}", arguments)
    reads(dialect, text, [("text", text)])


def test_a_string_that_lacks_its_quote_does_not_take_the_next_call_with_it():
    broken = HERMES.write([("write", {"path": "a.py"})]).replace('py"', "py")
    reads(HERMES, f"{broken}\n{HERMES.write([PING])}", [("text", broken), PING])


@pytest.mark.parametrize(
    "ending", [{"finish": "length"}, {"finish": "stop", "stop": "x"}], ids=["limit", "stop string"]
)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_truncated_call_is_never_passed_off_as_whole(dialect, ending):
    call = ("write", {"text": "a\n</function>\nb", "path": "a.py", "mode": 644})
    for opening in "", opening_of_thought(dialect):
        text = opening + dialect.write([call])
        for length in range(len(text)):
            calls, finish = calls_in(dialect, text[:length], **ending)
            assert calls in ([], [call]), text[:length]
            assert calls or finish == ending["finish"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_sound_call_to_a_tool_that_is_not_on_offer_is_a_call(dialect):
    calls = [("mcp__search", {"query": "7"}), ("invented", {"count": 7}), PING]
    reads(dialect, dialect.write(calls), calls, known={"mcp__search": {"properties": {"query": STRING}}})


def test_a_tool_that_the_client_has_ruled_out_is_never_called():
    text = HERMES.write([("delete", {})])
    reads(HERMES, text, [("text", text)], known={"delete": None}, restricted=True)


@pytest.mark.parametrize("dialect", MARKED_DIALECTS)
def test_prose_that_mentions_a_call_stays_prose(dialect):
    example = dialect.write([("function_name", {"x": 1})])
    head = dialect.write([PING]).partition("{}")[0].partition("\n</")[0]
    for text in (
        f"Write {example} to call one.",
        f"Like this:\n```\n{example}\n```",
        f"It would be `{dialect.write([PING])}`.",
        f"A call opens with {head}",
        f"{dialect.markers[0]} is followed by [ARGS]{{}}.",
    ):
        reads(dialect, text, [("text", text)])
    reads(dialect, f"I will run `ping`{dialect.write([PING])}", [("text", "I will run `ping`"), PING])


def test_data_with_a_name_is_no_call_to_an_unknown_tool():
    for text in '{"name": "Bob"}', '{"name": "f", "description": "Adds.", "parameters": {}}':
        reads(LLAMA, text, [("text", text)])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>final ",
        "<|channel|>final",
        "<|channel|> final\n",
        "<|channel|>",
        "<|message|>",
        "final<|message|>",
        "assistant<|channel|>final<|message|>",
        "<|start|>assistant ",
        "<|start|>assistant<|message|>",
        "<|channel|>final<|message|><|message|>",
        "<|channel|>final answer<|message|>",
        "<|channel|>final to=user<|message|>",
        "<|channel|>commentary to=assistant<|channel|>final<|message|>",
        "<|channel|>analysis<|channel|>final<|message|>",
        "<|channel|>??<|message|>",
        "<|channel|>final <|constrain|>json ",
    ],
)
@pytest.mark.parametrize("tools", [TOOLS, {}], ids=["tools", "no tools"])
def test_the_answer_comes_without_tags_whatever_its_header(header, tools):
    syntax = syntax_of(HARMONY, tools=tools)
    check(syntax, f"{header}Seven.", [("text", "Seven.")])
    for thought in "<|channel|>analysis<|message|>Add them.<|end|>", "<|channel|>analysis Add them.<|end|>":
        check(syntax, f"{thought}{header}Seven.<|return|>", [("reasoning", "Add them."), ("text", "Seven.")])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.write ",
        "<|channel|>commentary to=functions.write json",
        "<|channel|>commentary to=functions.write <|constrain|>json",
        "<|channel|>commentary to=write<|message|>",
        "<|channel|>commentary <|constrain|>functions.write<|message|>",
        "<|channel|>commentary to=functions.write<|channel|>commentary<|message|>",
        " to=functions.write<|channel|>commentary json<|message|>",
    ],
)
def test_a_call_comes_whatever_its_header(header):
    call = header + '{"path": "a.py", "mode": 6}'
    reads(HARMONY, call, [WRITE])
    reads(HARMONY, f"<|channel|>analysis<|message|>Hm.{call}", [("reasoning", "Hm."), WRITE])


def test_a_message_that_is_no_call_shows_only_its_body():
    reads(HARMONY, "<|channel|>analysis to=python code<|message|>print(7)", [("text", "print(7)")])
    check(syntax_of(HARMONY, tools={}), HARMONY.write([PING]), [("text", "{}")])
    reads(HARMONY, "<|channel|>final to=7, or to=functions.ping {}", [("text", "to=7, or to=functions.ping {}")])


def test_a_call_ends_with_its_message():
    call = '<|channel|>commentary to=functions.write<|message|>{"path": "a'
    answer = '<|end|><|start|>assistant<|channel|>final<|message|>Done"}'
    reads(HARMONY, f'{call}"{answer}', [("write", {"path": "a"}), ("text", 'Done"}')])
    reads(HARMONY, call + answer, [("text", '{"path": "aDone"}')])


def test_a_header_that_is_truncated_shows_nothing():
    header = "<|start|>assistant<|channel|>commentary to=functions.ping <|constrain|>json"
    for length in range(len(header)):
        if header.count("<", 0, length) == header.count(">", 0, length):  # A tag is one token.
            assert parse(syntax_of(HARMONY), header[:length], truncated=True) == [], header[:length]


@pytest.mark.parametrize(
    ("dialect", "opening", "repeated"),
    [
        (QWEN_XML, "", "<tool_call>\n<function=write>\n<parameter=text>\na\n"),
        (QWEN_XML, "", "<function=write>\n<parameter=text>\na\n</function>\n"),
        (QWEN_XML, "<function=write>\n", "<parameter=other>\na\n"),
        (GLM, "", "<tool_call>write<arg_key>other</arg_key><arg_value>a</tool_call> "),
        (GLM, "", "<tool_call>write<arg_key>"),
        (MINIMAX, "", '<invoke name="write"><parameter name="text">a</parameter> b'),
        (HERMES, "", '\n<tool_call>\n{"name": "a'),
        (HERMES, '<tool_call>{"name": "', "\n<tool_call>"),
        (HERMES, "<think>", HERMES.write([PING]) + " or "),
        (LLAMA, "<think>", '{"name": ['),
        (HARMONY, "", "<|channel|>to=functions.a b "),
    ],
)
def test_the_work_of_mending_grows_in_step_with_the_text(dialect, opening, repeated):
    def work(count):
        with cProfile.Profile() as profile:
            parse(syntax_of(dialect, tools=TOOLS), opening + repeated * count + "</parameter>\n</function>")
        return pstats.Stats(profile).total_calls

    assert work(200) < 5 * work(50)
