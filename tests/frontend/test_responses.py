"""The Responses API through the `openai` package."""

import json
from typing import Literal

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.frontend.clients import CAPITAL, MOVE, PING, events

TOOLS = [{"type": "function", **function} for function in (PING, MOVE)]


class Answer(pydantic.BaseModel):
    city: Literal["Paris", "Lima"]


def both_ways(server, **request):
    with server.openai.responses.stream(model="scripted", **request) as stream:
        return server.openai.responses.create(model="scripted", **request), stream.get_final_response()


def test_text_and_reasoning(scripted):
    for response in both_ways(scripted, input="@think", instructions="Be brief.", reasoning={"effort": "low"}):
        assert [item.type for item in response.output] == ["reasoning", "message"]
        assert (response.output[0].content[0].text, response.output_text) == ("One and one.", "Two!")
        assert (response.status, response.instructions, response.usage.output_tokens) == ("completed", "Be brief.", 5)


def test_calls_and_their_outputs(scripted):
    for response in both_ways(scripted, input=[{"role": "user", "content": "@tools"}], tools=TOOLS):
        _, ping, move = response.output
        assert (response.output_text, ping.name, json.loads(move.arguments)) == ("On it.", "ping", {"to": {"x": 3}})
    history = [item.model_dump() for item in response.output]
    history.append({"type": "function_call_output", "call_id": move.call_id, "output": "@sky"})
    reply = scripted.openai.responses.create(model="scripted", input=history, tools=TOOLS)
    assert reply.output_text == " very blue"

    calls = [{"id": "1", "function": {"name": call.name, "arguments": call.arguments}} for call in (ping, move)]
    messages = [{"role": "assistant", "content": "On it.", "tool_calls": calls}, {"role": "tool", "content": "@sky"}]
    tools = [{"type": "function", "function": function} for function in (PING, MOVE)]
    assert reply.usage.input_tokens == scripted.post("/tokenize", messages=messages, tools=tools).json()["count"]


@pytest.mark.parametrize("script", ["@think", "@tools", "@loop"])
def test_every_event_fits_the_sdk_types(scripted, script):
    request = {"input": script, "tools": TOOLS, "max_output_tokens": 9, "top_logprobs": 1}
    raw = events(scripted.post("/v1/responses", **request, stream=True))
    parsed = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(raw)
    assert [event.sequence_number for event in parsed] == list(range(len(parsed)))
    final = Response.model_validate(raw[-1]["response"])
    assert [event.item for event in parsed if event.type == "response.output_item.done"] == final.output
    assert "".join(event.delta for event in parsed if event.type == "response.output_text.delta") == final.output_text
    if script == "@loop":
        assert (parsed[-1].type, final.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
        assert len(final.output[0].content[0].logprobs) == 9


def test_structured_output_and_a_forced_call(smol):
    request = {"model": "org/smol", "input": CAPITAL, "temperature": 0, "max_output_tokens": 40}
    assert isinstance(smol.openai.responses.parse(**request, text_format=Answer).output_parsed, Answer)
    (call,) = smol.openai.responses.create(
        **request, tools=TOOLS, tool_choice={"type": "function", "name": "ping"}
    ).output
    assert (call.name, call.arguments) == ("ping", "{}")
