"""The Messages API through the `anthropic` package."""

from typing import Literal

import anthropic
import pydantic
import pytest

from tests.frontend.clients import CAPITAL, MOVE, PING, say

TOOLS = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in (PING, MOVE)]


class Answer(pydantic.BaseModel):
    city: Literal["Paris", "Lima"]


def both_ways(server, **request):
    request = {"model": "scripted", "max_tokens": 20} | request
    with server.anthropic.messages.stream(**request) as stream:
        return server.anthropic.messages.create(**request), stream.get_final_message()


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
        assert message.content[0].text == " very blue"


def test_a_last_assistant_message_is_continued(scripted):
    for message in both_ways(scripted, messages=[*say("@fox"), {"role": "assistant", "content": "@sky"}]):
        assert message.content[0].text == " very blue"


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
    assert [model.display_name for model in scripted.anthropic.models.list()] == ["scripted"]
