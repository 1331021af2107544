"""The grammars for tool calls, as the worker enforces them, for each family's special tokens."""

import itertools
import random
from dataclasses import replace

import jsonschema
import pytest

from paged_frontend.chat.form import Chat, OutputFormat, Tool
from paged_frontend.chat.formats import (
    GEMMA,
    HERMES,
    QWEN_XML,
    THINK,
)
from paged_inference_engine import RequestError
from tests.frontend.grammar_families import ANSWER, EOS, FREE, ORDER, POINT, REQUIRED, SHORT, TOOLS, allowed, requiring


def test_required_allows_only_valid_calls(family):
    write, most = family.dialect.write, family.dialect.most or 5
    assert family.allows(REQUIRED, write([("move", {"x": 3}), *[("ping", {})] * (most - 1)]))
    assert family.allows(REQUIRED, write([("ping", {})] * (most + 1))) == (family.dialect.most is None)
    assert not family.allows(replace(REQUIRED, parallel=False), write([("ping", {})] * 2))
    for wrong in "Hello.", "", write([("move", {})]), write([("ping", {"x": 3})]), write([("other", {})]):
        assert not family.allows(REQUIRED, wrong)


def test_strict_auto_allows_prose_or_valid_calls(family):
    write = family.dialect.write
    assert family.allows(FREE, family.header + 'Hello <b> [1] {"x": 1} functools\n')
    assert family.allows(FREE, write([("move", {"x": 3})]))
    assert not family.allows(FREE, write([("move", {"x": "three"})]))
    if not family.dialect.bare and not family.header:
        assert family.allows(FREE, "One moment.\n" + write([("ping", {})]))
        assert not family.allows(FREE, "One moment.\n" + write([("move", {})]))


def test_beside_a_strict_tool_an_unlisted_one_is_called_by_its_own_name(family):
    write = family.dialect.write
    loose = Tool.of("look", None, None, False)
    for chat in Chat([], [*TOOLS, loose]), Chat([], TOOLS, deferred_tools=[loose]):
        for call in ("mov", {}), ("move_on", {}), ("move", {"x": 3}):
            text = write([call])
            assert family.allows(chat, text) and family.read(chat, family.written(text)) == [call]
        assert not family.allows(chat, write([("move", {"x": 33})]))
    if family.dialect is not GEMMA:  # Without a schema, its grammar has the arguments written as JSON.
        text = write([("tide", {"port": "Oban"})])
        assert family.allows(chat, text) and family.read(chat, family.written(text)) == [("tide", {"port": "Oban"})]
    assert not family.allows(FREE, write([("mov", {})]))


def test_a_tool_that_the_client_has_ruled_out_cannot_be_written(family):
    tools = [Tool.of(name, None, None, False) for name in ("look", "delete")]
    chat = Chat([], tools, allowed_tools=["look"])
    assert chat.needs_grammar and not replace(chat, allowed_tools=["look", "delete"]).needs_grammar
    assert family.allows(chat, family.dialect.write([("look", {})]))
    assert not family.allows(chat, family.dialect.write([("delete", {})]))
    assert not replace(chat, allowed_tools=[]).shown_tools


def test_a_format_leaves_the_tools_usable(family):
    chat = replace(FREE, output=ANSWER)
    assert family.allows(chat, family.header + '{"x": 3}')
    assert family.allows(chat, family.dialect.write([("ping", {})]))
    assert not family.allows(chat, family.header + "Hello.")
    any_json = replace(FREE, output=OutputFormat("json", {}, "response_format"))
    assert all(family.allows(any_json, family.header + text) for text in ['{"name": "Bob"}', '[{"name": "pin"}]'])


def test_whatever_the_grammar_allows_is_read_as_calls_that_fit_their_schema(family):
    chat, rng = (
        Chat([], [Tool.of("order", None, ORDER, True)], tool_choice="required", parallel=False),
        random.Random(0),
    )
    grammar, seen = family.grammar(chat), set()
    end_of_thought = family.tokenizer.added_ids.get(family.thinking.end)
    for _ in range(25):
        constraint, tokens = family.grammars.compile(grammar).result(), []
        while EOS not in tokens:
            choices = allowed(constraint)
            tokens.append(end_of_thought if end_of_thought in choices else rng.choice(choices))
            constraint.advance(tokens[-1])
        ((name, arguments),) = (block for block in family.read(chat, tokens[:-1]) if block[0] != "reasoning")
        jsonschema.validate(arguments, ORDER)
        seen |= {name, *arguments}
    assert seen == {"order", *ORDER["properties"]}


def test_arguments_may_come_in_any_order_but_only_once(family):
    inner = {"type": "object", "properties": {"x": {"type": "integer"}, "xy": SHORT}}
    properties = {"a": SHORT, "ab": {"type": "integer"}, "c": {"type": "array", "items": {"anyOf": [inner, SHORT]}}}
    schema = {"properties": properties, "required": ["ab"]}
    values = {"a": "b", "ab": 12, "c": [{"xy": "z", "x": 1}]}
    beside_strict = Chat([], [Tool.of("f", None, schema, False), *TOOLS])
    for chat, names in zip(itertools.cycle([requiring(schema), beside_strict]), itertools.permutations(values)):
        call = ("f", {name: values[name] for name in names})
        text = family.dialect.write([call])
        assert family.allows(chat, text) and family.read(chat, family.written(text)) == [call]
    assert not family.allows(requiring(schema), family.dialect.write([("f", {"c": [], "a": "b"})]))
    assert not family.allows(requiring(schema), family.dialect.write([("f", {"ab": 1, "@": 2})]).replace("@", "ab"))


@pytest.mark.parametrize("name", ["qwen", "qwen_xml", "gemma"])
@pytest.mark.parametrize("strict", [True, False])
def test_a_tagged_union_and_a_wrapped_reference_take_their_members_in_any_order(families, name, strict):
    def shape(kind):
        return {"type": "object", "properties": {"size": SHORT, "kind": {"const": kind}}, "required": ["kind"]}

    family = families[name]
    properties = {"a": {"oneOf": [shape("dot"), shape("line")]}, "b": {"allOf": [{"$ref": "#/$defs/dot"}]}}
    chat = requiring({"properties": properties, "$defs": {"dot": shape("dot")}}, strict)
    call = ("f", {"a": {"kind": "line", "size": "big"}, "b": {"kind": "dot", "size": "wee"}})
    text = family.dialect.write([call])
    assert family.allows(chat, text) and family.read(chat, family.written(text)) == [call]
    assert not family.allows(chat, text.replace("line", "ring"))


def test_a_strict_union_whose_members_overlap_is_refused(families):
    with pytest.raises(RequestError, match="oneOf"):
        families["qwen"].grammar(requiring({"properties": {"a": {"oneOf": [POINT, {"type": "object"}]}}}))


@pytest.mark.parametrize("name", ["qwen", "qwen_xml", "gemma", "glm"])
@pytest.mark.parametrize("required", [2, 55])
def test_a_wide_object_takes_its_optional_arguments_in_any_order_and_needs_all_others(families, name, required):
    family = families[name]
    names = [f"p{index}" for index in range(70)]
    chat = requiring({"properties": {name: {"type": "integer"} for name in names}, "required": names[:required]})
    written = ["p69", "p60", *names[:required], "p58"]
    assert family.allows(chat, family.dialect.write([("f", dict.fromkeys(written, 1))]))
    written.remove(names[required - 1])
    assert not family.allows(chat, family.dialect.write([("f", dict.fromkeys(written, 1))]))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (POINT | {"additionalProperties": SHORT}, {"y": "a", "x": 1, "z": ""}, {"y": 1, "x": 1}),
        (POINT | {"additionalProperties": True}, {"y": [1], "x": 1}, {"x": "a"}),
        ({"properties": {"a": False}, "additionalProperties": True}, {"b": 1}, {"a": 1}),
        ({"properties": {"a": {"anyOf": [False, POINT]}}}, {"a": {"x": 1}}, {"a": 1}),
        ({"properties": {"a": {"type": "array", "minItems": 2, "maxItems": 1}, "b": POINT}}, {}, {"a": [1]}),
        ({"properties": {"a": {"allOf": [{"anyOf": [{"$ref": "#"}, SHORT]}]}}}, {"a": {"a": "b"}}, {"a": {"a": 1}}),
        ({"properties": {"title": SHORT | {"title": "T"}}, "required": ["title"]}, {"title": "a"}, {"title": 1}),
        ({"anyOf": [POINT]}, {"x": 1}, {}),
    ],
)
def test_json_arguments_fit_their_schema_exactly(families, schema, good, bad):
    family = families["qwen"]
    assert family.allows(requiring(schema), HERMES.write([("f", good)]))
    assert not family.allows(requiring(schema), HERMES.write([("f", bad)]))


def test_an_enforced_xml_value_ends_at_the_next_tag_even_without_its_own(families):
    family = families["qwen_xml"]
    chat = requiring({"properties": {"a": {"type": "string"}, "b": {"type": "integer"}, "c": {}}})
    calls = [("f", {"a": "1 < 2", "b": 3, "c": "x"}), ("f", {"c": "y", "a": "z"})]
    text = QWEN_XML.write(calls).replace("</parameter>\n", "")
    assert family.allows(chat, text) and family.read(chat, family.written(text)) == calls
    assert not family.allows(chat, QWEN_XML.write([("f", {"a": "x\n<parameter=other>\ny"})]))


def test_an_empty_xml_value_takes_in_no_tag(families):
    family = families["qwen_xml"]
    chat = requiring({"properties": {"a": {"type": "string"}, "b": {}}})
    calls = [("f", {"a": "", "b": "x"}), ("f", {"b": "", "a": ""})]
    text = QWEN_XML.write(calls).replace(">\n\n</parameter>", ">")
    assert family.allows(chat, text) and family.read(chat, family.written(text)) == calls


def test_an_xml_tag_at_the_wrong_time_is_put_right(families):
    family = families["qwen_xml"]
    chat = requiring({"properties": {"a": {"type": "string"}, "b": {"type": "string"}}, "required": ["b"]})
    too_early = "<tool_call>\n<function=f>\n<parameter=a>\nx\n</function>"
    text = too_early + "\n<parameter=b>\ny\n<parameter=</function>\n</tool_call>"
    assert not family.allows(chat, f"{too_early}\n</tool_call>")
    assert family.allows(chat, text) and family.read(chat, family.written(text)) == [("f", {"a": "x", "b": "y"})]


@pytest.mark.parametrize("bounds", [{"maxLength": 100}, {"minLength": 1}, {"minLength": 10, "maxLength": 65_536}])
@pytest.mark.parametrize("name", ["qwen_xml", "glm", "minimax"])
def test_an_xml_string_may_have_limits_on_its_length(families, name, bounds):
    family = families[name]
    chat = requiring({"properties": {"a": {"type": "string"} | bounds}})
    call = ("f", {"a": "<b>The sky is very blue\n<p>and so on</p>"})
    text = family.dialect.write([call])
    assert family.allows(chat, text) and family.read(chat, family.written(text)) == [call]
    assert family.allows(chat, family.dialect.write([("f", {"a": ""})])) == ("minLength" not in bounds)


@pytest.mark.parametrize(
    "name", ["qwen", "qwen_xml", "ministral", "gemma", "granite", "llama3", "glm", "hy3", "minimax"]
)
def test_a_call_in_a_thought_that_is_never_closed_is_enforced(families, name):
    family = families[name]
    marker = family.dialect.markers[0] if family.dialect.bare else ""
    text = f"{family.thinking.begin}Hm.\n{marker}{family.dialect.write([('move', {'x': 3})])}"
    assert family.allows(FREE, text) and not family.allows(FREE, text.replace("3", "33"))
    assert family.read(FREE, family.written(text)) == [("reasoning", "Hm."), ("move", {"x": 3})]


@pytest.mark.parametrize("name", ["qwen_xml", "gemma", "glm", "minimax"])
def test_unquoted_notations_are_enforced_in_the_model_s_own_spelling(families, name):
    family, properties = families[name], {k: v for k, v in sorted(ORDER["properties"].items()) if k != "code"}
    chat = Chat(
        [], [Tool.of("order", None, ORDER | {"properties": properties, "required": []}, True)], tool_choice="required"
    )
    arguments = {"name": 'a"\n', "note": None, "size": "1", "tags": ["x"], "to, or: from": {"next": {"x": 1}, "x": 2}}
    text = family.dialect.write([("order", arguments)])
    assert family.allows(chat, text) and family.read(chat, family.written(text)) == [("order", arguments)]
    assert not family.allows(chat, family.dialect.write([("order", {"name": "long"})]))
    anything = Chat([], [Tool.of("order", None, {"type": "object"}, False)], tool_choice="required")
    assert family.allows(anything, family.dialect.write([("order", {})]))


@pytest.mark.parametrize("name", ["qwen_xml", "gemma"])
def test_an_optional_value_that_nothing_fits_is_dealt_with_before_a_worker_sees_it(families, name):
    family, schema = families[name], {"properties": {"a": {"allOf": [{"type": "null"}, {"type": "array"}]}}}
    assert family.allows(
        Chat([], [Tool.of("f", None, schema, False)], tool_choice="required"), family.dialect.write([("f", {})])
    )
    with pytest.raises(RequestError, match="cannot be enforced for f"):
        family.grammar(Chat([], [Tool.of("f", None, schema, True)]))


def test_a_strict_schema_that_xml_cannot_follow_is_refused(families):
    tool = Tool.of("move", None, POINT | {"minProperties": 1}, True)
    with pytest.raises(RequestError, match="plain object"):
        families["qwen_xml"].grammar(Chat([], [tool]))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3", '<|python_tag|>{ "type": "function", "name": "move", "parameters": {"x": 3}}'),
        ("llama3", '{ "type": "function", "name": "move", "parameters": {"x": 3}}'),
        ("llama2", '<tool_call>\n[{"name": "move", "arguments": {"x": 3}}]'),
        ("granite", '<tool_call>[{"name": "move", "arguments": {"x": 3}}]'),
        ("granite", '[\n  {"name": "move", "arguments": {"x": 3}}]'),
        ("phi", '<|tool_call|>[{"name": "move", "arguments": {"x": 3}}]'),
        ("mistral", '[TOOL_CALLS] [{"name": "move", "arguments": {"x": 3}}]'),
        ("mistral", ' [{"name": "move", "arguments": {"x": 3}}]'),
        ("qwen_xml", "<function=move>\n<parameter=x>\n3\n</parameter>\n</function>\n</tool_call>"),
    ],
)
def test_a_model_s_other_ways_to_open_a_call_are_enforced_too(families, name, text):
    family = families[name]
    assert family.allows(FREE, text) and family.read(FREE, family.written(text)) == [("move", {"x": 3})]
    assert not family.allows(FREE, text.replace("3", "33"))


def test_no_marker_can_leave_as_prose_under_a_grammar(family):
    for marker in family.dialect.markers:
        assert not family.allows(FREE, f"{marker} and so on")


def test_a_grammar_and_the_parser_agree_on_what_is_a_call(family):
    """The parser trusts the grammar. So it must find no call that went unchecked, and miss none for that trust."""
    rng, dialect, thinking, passed = random.Random(0), family.dialect, family.thinking, 0
    calls = [dialect.write([("move", {"x": x})]) for x in (3, 33)]
    calls += [call.removeprefix(dialect.markers[0].removesuffix("[")) for call in calls]
    thought = thinking.begin + "Hm." + thinking.end + thinking.gap
    openings = ["", "", " ", "So. ", thought, thought + thinking.answer_begin, family.header]
    for _ in range(60):
        text = rng.choice(openings) + rng.choice(["", "", *dialect.markers]) + rng.choice(calls)
        if family.allows(FREE, text):
            passed += 1
            blocks = family.read(FREE, family.written(text))
            assert ("move", {"x": 33}) not in blocks, text
            if ("move", {"x": 3}) in family.read(FREE, family.written(text), enforced=False):
                assert ("move", {"x": 3}) in blocks, text
    assert passed


def test_a_format_s_own_list_is_not_taken_for_calls(families):
    chat, text = replace(FREE, output=OutputFormat("json", {}, "p")), '[{"name": "ping", "arguments": {}}]'
    assert families["granite"].read(chat, families["granite"].written(text)) == [("text", text)]


@pytest.mark.parametrize(
    "broken", [{"type": "string", "pattern": r"(a)\1"}, {"$ref": "#/no"}, {"type": "colour"}, {"enum": [2**53 + 1]}]
)
def test_what_cannot_be_compiled_is_skipped_unless_the_tool_is_strict(family, broken):
    schema = POINT | {"properties": {"a": broken} | POINT["properties"]}
    chat = Chat([], [Tool.of("move", None, schema, False)], tool_choice="required")
    assert family.allows(chat, family.dialect.write([("move", {"a": "b", "x": 3})]))
    assert not family.allows(chat, family.dialect.write([("move", {"a": "b", "x": 33})]))
    with pytest.raises(RequestError, match="tools"):
        family.grammar(Chat([], [Tool.of("move", None, schema, True)]))


@pytest.mark.parametrize("name", ["llama3", "hermes"])
def test_a_strict_call_is_still_checked_after_a_thought_that_is_spelt_out(families, name):
    family = families[name]
    for x, fits in (3, True), (33, False):
        assert family.allows(FREE, THINK.write("Use <tool_call>.", family.dialect.write([("move", {"x": x})]))) == fits
