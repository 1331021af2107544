"""Replies split into reasoning, text and calls, the same wherever the text is cut."""

import json
import random
from dataclasses import replace

import pytest

from paged_frontend.chat.dialects import HERMES, LLAMA, MISTRAL, MISTRAL_ARGS, PLAIN
from paged_frontend.chat.reply import Reply, Syntax
from paged_frontend.generation import Event

TOOLS = ("ping", "move")
CALLS = [("ping", {}), ("move", {"to": {"x": 3}, "note": 'a "}" </tool_call> é'})]
DIALECTS = [HERMES, LLAMA, MISTRAL, MISTRAL_ARGS, PLAIN]


def parse(syntax, *chunks):
    """Rebuilt from the deltas, as a client would."""
    reply, blocks = Reply(syntax), []
    for index, chunk in enumerate(chunks):
        for delta in reply.feed(chunk, last=index == len(chunks) - 1):
            if delta.opens:
                blocks.append([delta.block.name or delta.block.kind, ""])
            blocks[-1][1] += delta.text
    assert [text for _, text in blocks] == [block.text for block in reply.blocks]
    return [(name, json.loads(text) if name in TOOLS else text) for name, text in blocks]


def check(syntax, text, expected):
    assert parse(syntax, *text, "") == expected
    for cut in range(len(text) + 1):
        assert parse(syntax, text[:cut], text[cut:]) == expected


@pytest.mark.parametrize("enforced", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_parallel_calls(dialect, enforced):
    text = dialect.write([(name, json.dumps(arguments)) for name, arguments in CALLS])
    check(Syntax(dialect, TOOLS, enforced=enforced), text, CALLS)


@pytest.mark.parametrize(
    ("dialect", "text", "expected"),
    [
        (HERMES, 'One moment.\n<tool_call>\n{"name":"ping","arguments":{}}\n</tool_call>\nDone.', None),
        (HERMES, 'One moment. <tool_call>{"arguments": "{}", "name": "ping"}</tool_call>Done.', None),
        (MISTRAL, 'One moment.[TOOL_CALLS] [{"name": "ping", "arguments": {}, "id": "abcdefghi"}] Done.', None),
        (MISTRAL_ARGS, "One moment.[TOOL_CALLS]ping[CALL_ID]abcdefghi[ARGS] {}\nDone.", None),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "ping", "parameters": {}}', [("ping", {})]),
        (HERMES, '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "ping"}', [("reasoning", "Hm."), ("ping", {})]),
    ],
)
def test_calls_as_models_write_them(dialect, text, expected):
    check(Syntax(dialect, TOOLS), text, expected or [("text", "One moment."), ("ping", {}), ("text", "Done.")])


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "text",
    [
        " 1 < 2 and [3] <tool \n",
        '{"name": "Bob", "age": 3}',
        '{"name": "ping", "price": 3}',
        'See <tool_call>{"name": "ping", "arguments": {oops}}</tool_call>',
        '<tool_call>{"name": "ping", "arguments": {"x": NaN}}',
        '<tool_call>{"name": "ping", "arguments": {"x": "\\ud800"}}',
        '[TOOL_CALLS][{"name": "unknown", "arguments": {}}]',
        '{"name": "move", "parameters": {"to": ',
    ],
)
def test_what_is_not_a_call_stays_text(dialect, text):
    check(Syntax(dialect, TOOLS), text, [("text", text)])


@pytest.mark.parametrize("dialect", [HERMES, MISTRAL, MISTRAL_ARGS])
def test_text_between_calls_loses_neither(dialect):
    ping, prose = dialect.write([("ping", "{}")]), "[1] And again."
    check(Syntax(dialect, TOOLS), f"{ping}\n{prose}\n{ping}", [("ping", {}), ("text", prose), ("ping", {})])
    check(Syntax(dialect, TOOLS, parallel=False), f"{ping}\n{prose}\n{ping}", [("ping", {}), ("text", prose)])
    for wrong in dialect.write([("other", "{}")]), dialect.write([("ping", "{oops}")]):
        check(Syntax(dialect, TOOLS), f"{ping}\n{wrong}", [("ping", {}), ("text", wrong)])
        check(Syntax(dialect, TOOLS), f"{wrong}\n{ping}", [("text", wrong), ("ping", {})])


def test_prose_after_a_marker_or_a_call_is_not_held_back():
    for start in "Write <tool_call>", HERMES.write([("ping", "{}")]):
        assert Reply(Syntax(HERMES, TOOLS)).feed(f"{start} and so on")[-1].block.text.endswith("and so on")


def test_any_text_splits_the_same_wherever_it_is_cut():
    rng = random.Random(0)
    pieces = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "ping[ARGS]", "<think>", "</think>"]
    pieces += ['{"name": "ping", "arguments": {}}', "{}", "word", *" \n[]{},<"]
    for _ in range(3000):
        syntax, text = Syntax(rng.choice(DIALECTS), TOOLS), "".join(rng.choices(pieces, k=8))
        assert parse(syntax, *text, "") == parse(syntax, text), text


def test_calls_are_text_without_tools_and_single_without_parallel():
    text = HERMES.write([("ping", "{}"), ("move", "{}")])
    check(Syntax(HERMES), text, [("text", text)])
    check(Syntax(HERMES, TOOLS, parallel=False), text, [("ping", {})])


def test_enforced_arguments_go_out_before_they_are_complete():
    deltas = Reply(Syntax(PLAIN, TOOLS, enforced=True)).feed('[{"name": "move", "arguments": {"to": {"x": 3}')
    assert "".join(delta.text for delta in deltas) == '{"to": {"x": 3}'


def test_only_what_the_grammar_checked_is_an_enforced_call():
    text = '{"name": "ping", "arguments": {oops'
    check(Syntax(PLAIN, TOOLS, enforced=True), text, [("text", text)])
    answer = '{"name": "ping", "age": 3}'  # from an output format
    check(Syntax(LLAMA, TOOLS, enforced=True), answer, [("text", answer)])


@pytest.mark.parametrize(("arguments", "finish"), [('{"to": ', "length"), ("{}", "tool_calls")])
def test_a_call_that_a_stop_string_cuts_is_not_reported_as_whole(arguments, finish):
    reply = Reply(Syntax(HERMES, TOOLS, enforced=True))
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
        reply = Reply(Syntax(HERMES, end_of_thought=end and hash(end)))
        for chunk in chunks:
            reply.take(Event(0, text="".join(chunk), tokens=list(map(hash, chunk))))
        assert reply.reasoning_tokens == count


def test_thinking():
    syntax = Syntax(HERMES)
    check(syntax, "<think>\n1 < 2\n</think>\n\nYes.\n", [("reasoning", "1 < 2"), ("text", "Yes.\n")])
    check(syntax, "<think>\n\n</think>\n\nYes.", [("text", "Yes.")])
    check(syntax, "<think>Cut sho", [("reasoning", "Cut sho")])
    check(syntax, "Write <think> first.", [("text", "Write <think> first.")])
    check(replace(syntax, in_thought=True), "Hm.</think>Yes.", [("reasoning", "Hm."), ("text", "Yes.")])
