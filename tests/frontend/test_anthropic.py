"""The Messages API through the `anthropic` package."""

from typing import Literal, get_args

import anthropic
import pydantic
import pytest

from paged_frontend.routes.anthropic.messages import CountTokensRequest
from tests.frontend.clients import CAPITAL, MOVE, PING, say

TOOLS = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in (PING, MOVE)]


class Answer(pydantic.BaseModel):
    city: Literal["Paris", "Lima"]


def both_ways(server, **request):
    request = {"model": "scripted", "max_tokens": 20} | request
    with server.anthropic.messages.stream(**request) as stream:
        return server.anthropic.messages.create(**request), stream.get_final_message()


def chat_of(*messages, **fields):
    return CountTokensRequest.model_validate({"messages": messages, **fields}).chat()


def texts(chat):
    return [(message["role"], message["content"]) for message in chat.messages]


def turn(role, *blocks):
    return {"role": role, "content": [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]}


def test_neighbours_of_one_role_are_joined_and_failures_are_marked():
    call = {"type": "tool_use", "id": "1", "name": "ping", "input": {}}
    failed = {"type": "tool_result", "tool_use_id": "1", "content": "No route.", "status": "failed"}
    turns = turn("user", "A"), turn("assistant", "B"), turn("assistant", "C", call), turn("user", "D")
    assert texts(chat_of(*turns, turn("user", failed))) == [
        ("user", "A"),
        ("assistant", "B\nC"),
        ("tool", "Error: No route."),
        ("user", "D"),
    ]


def test_what_differs_between_claude_code_s_conversations_comes_last_or_not_at_all():
    system = turn("system", "x-anthropic-billing-header: cc_version=1.a7f;", "Rules.")["content"]
    turns = turn("user", "Why?"), turn("system", "Linux."), turn("assistant", "So."), turn("system", "Later.")
    assert texts(chat_of(*turns, system=system)) == [
        ("system", "Rules.\nLinux."),
        ("user", "Why?"),
        ("assistant", "So."),
        ("system", "Later."),
    ]


def test_deferred_tools_are_shown_once_they_are_brought_in():
    def shown(*blocks, tools=(TOOLS[0], TOOLS[1] | {"defer_loading": True})):
        return [tool.name for tool in chat_of(turn("user", "Hi", *blocks), tools=tools).tools]

    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "move"}]}
    added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "move"}}
    new = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOLS[0] | {"name": "new"}}}
    assert shown() == shown(added, added | {"type": "tool_removal"}) == ["ping"]
    assert shown(found) == shown(added) == ["ping", "move"] and shown(new) == ["ping", "new"]
    hosted_search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert shown(tools=[hosted_search, TOOLS[0], TOOLS[1] | {"defer_loading": True}]) == ["ping", "move"]
    assert texts(chat_of(turn("user", found))) == [("tool", "You can now call: move")]


def test_unknown_blocks_reach_the_prompt_and_hosted_tools_do_not(scripted):
    hit = {"type": "web_search_tool_result", "content": [{"title": "Tides", "encrypted_content": "xyz"}]}
    messages = [*say("Hi"), turn("assistant", hit), *say("@fox")]
    assert chat_of(*messages).messages[1]["content"] == (
        '{"type": "web_search_tool_result", "content": [{"title": "Tides"}]}'
    )
    for message in both_ways(scripted, messages=messages, tools=[{"type": "web_search_20250305", "name": "search"}]):
        assert message.content[0].text == "a red fox"


def test_thinking_and_usage(scripted):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    request = {"model": "scripted", "system": system, "messages": say("@think")}
    count = scripted.anthropic.messages.count_tokens(**request).input_tokens
    for message in both_ways(scripted, **request):
        thought, text = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("One and one.", "Two!", "end_turn")
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
        assert message.usage.output_tokens == 5


def test_stop_reasons(scripted):
    for message in both_ways(scripted, messages=say("@fox"), stop_sequences=["d fo"]):
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
            "a re",
            "stop_sequence",
            "d fo",
        )
    for message in both_ways(scripted, messages=say("@loop")):
        assert (message.content[0].text, message.stop_reason) == ("la" * 20, "max_tokens")


def test_tools_and_their_results(scripted):
    for message in both_ways(scripted, messages=say("@tools"), tools=TOOLS):
        text, ping, move = message.content
        assert (text.text, ping.input, move.input, message.stop_reason) == ("On it.", {}, {"to": {"x": 3}}, "tool_use")
    result = {"type": "tool_result", "tool_use_id": move.id, "content": [{"type": "text", "text": "@sky"}]}
    history = [*say("@tools"), {"role": "assistant", "content": message.content}, *say([result])]
    for message in both_ways(scripted, messages=history, tools=TOOLS):
        assert message.content[0].text == "very blue"


def test_a_call_to_an_unlisted_tool_is_a_call(scripted):
    for message in both_ways(scripted, messages=say("@tide"), tools=TOOLS):
        assert (message.content[0].name, message.stop_reason) == ("mcp__harbour__tide", "tool_use")


def test_a_last_assistant_message_is_continued(scripted):
    for message in both_ways(scripted, messages=[*say("@fox"), {"role": "assistant", "content": "@sky"}]):
        assert message.content[0].text == " very blue"


@pytest.mark.slow
def test_structured_output_and_a_forced_call(smol):
    request = {"model": "org/smol", "messages": say(CAPITAL), "max_tokens": 40, "extra_body": {"temperature": 0}}
    assert isinstance(smol.anthropic.messages.parse(**request, output_format=Answer).parsed_output, Answer)
    forced = request | {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "move"}}
    whole, streamed = both_ways(smol, **forced)
    assert whole.content[0].input == streamed.content[0].input and whole.content[0].input["to"]["x"] in range(10)
    cut, streamed = both_ways(smol, **forced | {"max_tokens": whole.usage.output_tokens - 4})
    assert cut.stop_reason == "max_tokens" and cut.content[0].input == streamed.content[0].input == {"to": {}}


def test_arguments_that_nest_without_end_are_no_fault_of_the_server(scripted):
    tool = {"name": "f", "input_schema": {"properties": {"a": {"type": "array"}}, "required": ["a"]}}
    bias = {scripted.post("/tokenize", prompt="[[", add_special_tokens=False).json()["tokens"][-1]: 100}
    forced = {"tools": [tool], "tool_choice": {"type": "any"}, "extra_body": {"logit_bias": bias}}
    message = scripted.anthropic.messages.create(model="scripted", messages=say("Hi"), max_tokens=350, **forced)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


def test_errors_have_anthropic_s_shape(scripted):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\.0\.content\.0") as caught:
        scripted.anthropic.messages.create(model="scripted", max_tokens=1, messages=say([image]))
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert caught.value.request_id


def test_the_model_fits_the_sdk_type(scripted):
    (model,) = map(anthropic.types.ModelInfo.model_validate, scripted.http.get("/v1/models").json()["data"])
    assert (model.lifecycle, model.max_input_tokens) == ("active", 16384)
    assert [model.display_name for model in scripted.anthropic.models.list()] == ["scripted"]


def test_a_reply_that_reaches_the_context_says_so(scripted):
    messages = say("\n" * 8150 + "@loop")  # the template writes it twice
    room = 16_384 - scripted.anthropic.messages.count_tokens(model="scripted", messages=messages).input_tokens
    for message in both_ways(scripted, messages=messages, max_tokens=1000):
        assert (message.stop_reason, message.usage.output_tokens) == ("model_context_window_exceeded", room)


def test_tools_that_the_api_defines_reach_the_prompt_with_a_schema(scripted):
    tools = [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250124", "name": "str_replace_editor"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"type": "memory_20250818", "name": "memory"},
        {"type": "wait_20261101", "name": "wait"},
    ]
    bash, old_editor, editor, memory, wait = (
        tool.parameters["properties"] for tool in chat_of(*say("Hi"), tools=tools).tools
    )
    assert "command" in bash and "timeout_seconds" in wait
    assert "undo_edit" in old_editor["command"]["enum"] and "undo_edit" not in editor["command"]["enum"]
    assert "insert_text" in editor and "insert_text" not in old_editor
    sdk_commands = get_args(get_args(anthropic.types.beta.BetaMemoryTool20250818Command)[0])
    assert set(memory) == {field for command in sdk_commands for field in command.model_fields}
    counted = scripted.anthropic.messages.count_tokens(model="scripted", messages=say("Hi"), tools=tools)
    assert counted.input_tokens > 1000


def test_a_format_may_be_given_as_output_format():
    format = {"type": "json_schema", "schema": {"type": "integer"}}
    output = chat_of(*say("Hi"), output_format=format).output
    assert (output.value, output.param) == ({"type": "integer"}, "output_format")
