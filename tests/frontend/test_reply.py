"""Replies split into reasoning, text and calls, the same wherever the text is cut."""

import random
import sys
import tracemalloc

import pytest

from paged_frontend.chat.formats import (
    CHANNELS,
    DIALECTS,
    GEMMA,
    GEMMA_THINK,
    GRANITE,
    GRANITE_THINK,
    HARMONY,
    HERMES,
    LLAMA,
    MISTRAL,
    MISTRAL_ARGS,
    MISTRAL_THINK,
    PHI,
    PLAIN,
    QWEN_XML,
    THINK,
    THINKINGS,
)
from paged_frontend.chat.parsing.calls import Calling, CallReader
from paged_frontend.chat.parsing.thoughts import ThoughtSplitter
from paged_frontend.chat.schema import type_of
from paged_frontend.generations.choice import Event
from paged_frontend.generations.reply import Reply, Syntax
from tests.frontend.families import blocks_of

TOOLS = {"ping": None, "move": {"properties": {"to": {"type": "object"}, "note": {"type": "string"}}}}
CALLS = [("ping", {}), ("move", {"to": {"x": 3}, "note": 'a "}" </tool_call> é'})]
AWKWARD = [*'\n\n "\\{}[],:<é😀', "42", "null", "True", "</parameter>", "</tool_call>", "[TOOL_CALLS]", '<|"|>', "a"]


def syntax_of(dialect, thinking=THINK, place="start", tools=TOOLS, **calling):
    return Syntax(Calling(dialect, tools, **calling), CHANNELS if dialect is HARMONY else thinking, place)


def parse(syntax, *chunks, truncated=False):
    reply, sent = Reply(syntax), []
    for index, chunk in enumerate(chunks):
        for delta in reply.feed(chunk, last=index == len(chunks) - 1, truncated=truncated):
            sent += [""] * delta.opens
            sent[-1] += delta.text
    assert sent == [block.text for block in reply.blocks]  # as a client would rebuild them
    return blocks_of(reply)


def random_value(rng, depth=0):
    text = "".join(rng.choices(AWKWARD, k=rng.randint(0, 5)))
    if depth < 3 and rng.random() < 0.3:
        values = [random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
        return rng.choice([values, {f"{text}{index}": value for index, value in enumerate(values)}])
    return rng.choice([text, text, text, rng.randint(-99, 99), rng.random() * 1e-9, True, False, None])


def random_cuts(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([0, 3, len(text)])))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def check(syntax, text, expected):
    assert parse(syntax, *text, "") == expected
    for cut in range(len(text) + 1):
        assert parse(syntax, text[:cut], text[cut:]) == expected


@pytest.mark.parametrize("enforced", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_parallel_calls(dialect, enforced):
    check(syntax_of(dialect, enforced=enforced), dialect.write(CALLS), CALLS)


@pytest.mark.parametrize("enforced", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_what_a_format_writes_parses_back_however_it_is_cut(dialect, enforced):
    rng = random.Random(0)
    for _ in range(150):
        calls = [(f"tool.{n}", {f"p {i}": random_value(rng) for i in range(rng.randint(0, 4))}) for n in range(3)]
        calls = calls[: rng.randint(1, 3)]
        tools = {name: {"properties": {k: {"type": type_of(v)} for k, v in values.items()}} for name, values in calls}
        thinking = CHANNELS if dialect is HARMONY else rng.choice([THINK, GRANITE_THINK, MISTRAL_THINK, GEMMA_THINK])
        text, expected = dialect.write(calls), calls
        if not dialect.bare and dialect is not HARMONY and rng.random() < 0.5:
            text, expected = f"So [1] <b>.\n{text}", [("text", "So [1] <b>."), *expected]
        if rng.random() < 0.5:
            thought = f"{thinking.begin}\n1 < 2\n{thinking.end}{thinking.gap}"
            text, expected = thought + text, [("reasoning", "1 < 2"), *expected]
        syntax = syntax_of(dialect, thinking, tools=tools, enforced=enforced)
        assert parse(syntax, *random_cuts(rng, text)) == expected, text


@pytest.mark.parametrize("thinking", THINKINGS)
def test_a_thought_parses_back_wherever_the_prompt_left_off(thinking):
    text, answer = thinking.write("So <b>\n\n[1]", "Yes < no."), ("text", "Yes < no.")
    check(syntax_of(HERMES, thinking), text, [("reasoning", "So <b>\n\n[1]"), answer])
    opened = text.removeprefix(thinking.begin)
    check(syntax_of(HERMES, thinking, "thought_start"), f"\n{opened}", [("reasoning", "So <b>\n\n[1]"), answer])
    check(syntax_of(HERMES, thinking, "thought"), opened.removeprefix("So"), [("reasoning", " <b>\n\n[1]"), answer])
    check(syntax_of(HERMES, thinking, "answer"), " no.", [("text", " no.")])


@pytest.mark.parametrize(
    ("dialect", "text", "expected"),
    [
        (HERMES, 'One moment.\n<tool_call>\n{"name":"ping","arguments":{}}\n</tool_call>\nDone.', None),
        (HERMES, 'One moment. <tool_call>{"arguments": "{}", "name": "ping"}</tool_call>Done.', None),
        (MISTRAL, 'One moment.[TOOL_CALLS] [{"name": "ping", "arguments": {}, "id": "abcdefghi"}] Done.', None),
        (MISTRAL_ARGS, "One moment.[TOOL_CALLS]ping[CALL_ID]abcdefghi[ARGS] {}\nDone.", None),
        (GRANITE, 'One moment.<|tool_call|>[\n  {"arguments": {}, "name": "ping"}\n]Done.', None),
        (GRANITE, '[{"name": "ping", "arguments": {}}]', [("ping", {})]),
        (GRANITE, '[{"arguments": {}, "name": "ping"}]', [("ping", {})]),
        (QWEN_XML, "One moment.\n\n<function=ping>\n</function>\n</tool_call>\nDone.", None),
        (PHI, 'One moment.<|tool_call|>[{"name": "ping", "arguments": {}}]<|/tool_call|>Done.', None),
        (QWEN_XML, "One moment.\n\n<tool_call><function=ping></function></tool_call>\nDone.", None),
        (GEMMA, '<|tool_call>call:move{ to: {"x": 3} }<tool_call|>', [("move", {"to": {"x": 3}})]),
        (HARMONY, " to=functions.ping<|channel|>commentary json<|message|>{}", [("ping", {})]),
        (HARMONY, "<|channel|>analysis to=functions.ping code<|message|>{}", [("ping", {})]),
        (HARMONY, "<|channel|>final <|constrain|>json<|message|>{}<|return|>", [("text", "{}")]),
        (
            HARMONY,
            "<|channel|>commentary<|message|>So.<|end|><|start|>assistant to=functions.ping<|message|>{}<|call|>",
            [("text", "So."), ("ping", {})],
        ),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "ping", "parameters": {}}', [("ping", {})]),
        (HERMES, '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "ping"}', [("reasoning", "Hm."), ("ping", {})]),
    ],
)
def test_calls_as_models_write_them(dialect, text, expected):
    check(syntax_of(dialect), text, expected or [("text", "One moment."), ("ping", {}), ("text", "Done.")])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "42", "42"),
        ({"type": "string"}, '"hi"\n', '"hi"\n'),
        ({"type": "integer"}, "42", 42),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "[1]", "[1]"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "007", "007"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({}, '{"b": 1}', {"b": 1}),
        ({"type": "number"}, "NaN", "NaN"),
    ],
)
def test_xml_values_are_typed_by_the_schema(schema, written, value):
    tools = {"f": {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}}
    check(syntax_of(QWEN_XML, tools=tools), QWEN_XML.write([("f", {"a": written})]), [("f", {"a": value})])


@pytest.mark.parametrize("dialect", [dialect for dialect in DIALECTS if dialect is not HARMONY])
@pytest.mark.parametrize(
    "text",
    [
        " 1 < 2 and [3] <tool \n",
        '{"name": "Bob", "age": 3}',
        '{"name": "ping", "price": 3}',
        'See <tool_call>{"name": "ping", "arguments": {oops}}</tool_call>',
        '<tool_call>{"name": "ping", "arguments": {"x": NaN}}',
        '<tool_call>{"name": "ping", "arguments": {"x": "\\ud800"}}',
        '[TOOL_CALLS][{"name": "no such name", "arguments": {}}]',
        '{"name": "move", "parameters": {"to": ',
        "<tool_call>\n<function=move>\n<parameter=note>\ncut sho",
        "<|tool_call>call:move{to:nowhere}<tool_call|>",
        "import functools; functools[0]",
    ],
)
def test_what_is_not_a_call_stays_text(dialect, text):
    check(syntax_of(dialect), text, [("text", text)])


@pytest.mark.parametrize("dialect", [HERMES, QWEN_XML, MISTRAL, MISTRAL_ARGS, GRANITE, PHI, GEMMA])
def test_text_between_calls_loses_neither(dialect):
    ping, prose = dialect.write([("ping", {})]), "[1] And again."
    check(syntax_of(dialect), f"{ping}\n{prose}\n{ping}", [("ping", {}), ("text", prose), ("ping", {})])
    check(syntax_of(dialect, parallel=False), f"{ping}\n{prose}\n{ping}", [("ping", {}), ("text", prose)])
    for wrong in dialect.write([("no such name", {})]), ping.replace("{}", "{oops}").replace("</function>", "oops"):
        check(syntax_of(dialect), f"{ping}\n{wrong}", [("ping", {}), ("text", wrong)])
        check(syntax_of(dialect), f"{wrong}\n{ping}", [("text", wrong), ("ping", {})])


def test_prose_after_a_marker_or_a_call_is_not_held_back():
    for start in "Write <tool_call>", HERMES.write([("ping", {})]):
        assert Reply(syntax_of(HERMES)).feed(f"{start} and so on")[-1].block.text.endswith("and so on")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_any_text_splits_the_same_wherever_it_is_cut(dialect):
    rng = random.Random(0)
    for _ in range(300):
        syntax = syntax_of(dialect, rng.choice(THINKINGS))
        whole = dialect.write(CALLS)
        gap = rng.randrange(len(whole))
        slipped = whole[:gap] + whole[gap + rng.choice([1, 12, 13, 37]) :]
        pieces = [whole, whole[:gap], slipped, syntax.thinking.begin, "{}", "ping", *" \n[]{},<"]
        text = "".join(rng.choices([*pieces, *dialect.tags, *syntax.thinking.tags], k=8))
        assert parse(syntax, *text, "") == parse(syntax, text), text
        found = CallReader(syntax.calling, in_thought=rng.random() < 0.5).feed(text, last=True)
        assert "".join(each.text for each in found if each.kind in ("text", "markup")) == text
        splitter = ThoughtSplitter(syntax.thinking, "start")
        assert "".join(piece.text for piece in splitter.feed(text) + splitter.feed("", last=True)) == text


@pytest.mark.parametrize("enforced", [False, True])
@pytest.mark.parametrize("dialect", [HERMES, QWEN_XML, GEMMA, HARMONY])
def test_no_text_is_kept_to_be_read_again(dialect, enforced):
    """A piece is copied together with whatever is kept, so the memory that it takes shows how much that is."""
    reply = Reply(syntax_of(dialect, enforced=enforced))
    text = dialect.write([("move", {"note": ("if (a) { b }" * 40 + "\n</parameter> ") * 200})])
    *body, ending = (text[start : start + 200] for start in range(0, len(text), 200))
    reply.feed(body[0])
    tracemalloc.start()
    try:
        for piece in body[1:-1]:
            tracemalloc.reset_peak()
            reply.feed(piece)
            kept, peak = tracemalloc.get_traced_memory()
            assert peak - kept < len(text) // 5
    finally:
        tracemalloc.stop()
    reply.feed(body[-1] + ending, last=True)
    assert reply.calls == 1


def test_values_nested_without_end_are_not_a_call():
    text = "<|tool_call>call:move{to:" + "[" * sys.getrecursionlimit() + "]" * sys.getrecursionlimit() + "}"
    assert parse(syntax_of(GEMMA), text) == [("text", text)]


def test_calls_are_text_without_tools_and_single_without_parallel():
    text = HERMES.write([("ping", {}), ("move", {})])
    check(syntax_of(HERMES, tools={}), text, [("text", text)])
    check(syntax_of(HERMES, parallel=False), text, [("ping", {})])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_enforced_arguments_go_out_before_they_are_complete(dialect):
    start = dialect.write([("move", {"note": 'Say "hi" and stop'})]).partition(" and stop")[0]
    deltas = Reply(syntax_of(dialect, enforced=True)).feed(start)
    assert "".join(delta.text for delta in deltas) == '{"note": "Say \\"hi\\"'


def test_only_what_the_grammar_checked_is_an_enforced_call():
    text = '{"name": "ping", "arguments": {oops'
    check(syntax_of(PLAIN, enforced=True), text, [("text", text)])
    for dialect, answer in (LLAMA, '{"name": "ping", "age": 3}'), (QWEN_XML, '"<tool_call><function=ping></function>"'):
        check(syntax_of(dialect, enforced=True, formatted=True), answer, [("text", answer)])


@pytest.mark.parametrize(("arguments", "finish"), [('{"to": ', "length"), ("{}", "tool_calls")])
def test_a_call_that_a_stop_string_cuts_is_not_reported_as_whole(arguments, finish):
    reply = Reply(syntax_of(HERMES, enforced=True))
    reply.take(Event(0, text=f'<tool_call>\n{{"name": "move", "arguments": {arguments}', finish="stop", stop="x"))
    assert reply.finish == finish


@pytest.mark.parametrize(
    ("pieces", "end", "count"),
    [
        (["\n", "<think>", "Hm", "</think>", "Yes", "</think>"], "</think>", 4),
        (["<think>", "Cut", " short"], "</think>", 3),
        (["No", "</think>", "thought"], "</think>", 0),
        (["<think>", "Hm", "</", "think>", "Yes"], None, 0),
    ],
)
def test_reasoning_tokens_are_the_same_streamed_or_not(pieces, end, count):
    for chunks in [pieces], [[piece] for piece in pieces]:
        reply = Reply(Syntax(Calling(HERMES), end_of_thought=end and hash(end)))
        for chunk in chunks:
            reply.take(Event(0, text="".join(chunk), tokens=list(map(hash, chunk))))
        assert reply.reasoning_tokens == count


def test_thinking():
    syntax = syntax_of(HERMES)
    check(syntax, "<think>\n1 < 2\n</think>\n\nYes.\n", [("reasoning", "1 < 2"), ("text", "Yes.\n")])
    check(syntax, "<think>\n\n</think>\n\nYes.", [("text", "Yes.")])
    check(syntax, "<think>Cut sho", [("reasoning", "Cut sho")])
    check(syntax, "Write <think> first.", [("text", "Write <think> first.")])
    check(syntax_of(HERMES, place="thought_start"), "<think>Hm.</think>Yes.", [("reasoning", "Hm."), ("text", "Yes.")])
    check(syntax_of(HERMES, GRANITE_THINK), "<response>Yes.", [("text", "<response>Yes.")])
