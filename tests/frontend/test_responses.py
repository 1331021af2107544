"""The Responses API through the `openai` package."""

import json
import re
from typing import Literal

import pydantic
import pytest
from openai.types.responses import Response, ResponseOutputItem, ResponseStreamEvent

from paged_frontend.routes.openai import responses
from paged_frontend.routes.openai.responses import ResponsesRequest
from paged_inference_engine import RequestError
from tests.frontend.clients import CAPITAL, MOVE, PING, events, say

TOOLS = [{"type": "function", **function} for function in (PING, MOVE)]
TIDE = {"type": "function", "name": "tide", "parameters": {}, "defer_loading": True}
HARBOUR = {"type": "namespace", "name": "mcp__harbour", "description": "Ports.", "tools": [TIDE]}
FILES = {"type": "namespace", "name": "files", "description": "Files.", "tools": [{"type": "custom", "name": "patch"}]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {"type": "string"}}}}
AGENT_TOOLS = [*TOOLS, FILES, SEARCH, {"type": "web_search"}]
DEFINED = [{"type": "shell"}, {"type": "local_shell"}, {"type": "apply_patch"}]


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
    assert reply.output_text == "very blue"

    calls = [{"id": "1", "function": {"name": call.name, "arguments": call.arguments}} for call in (ping, move)]
    messages = [{"role": "assistant", "content": "On it.", "tool_calls": calls}, {"role": "tool", "content": "@sky"}]
    tools = [{"type": "function", "function": function} for function in (PING, MOVE)]
    assert reply.usage.input_tokens == scripted.post("/tokenize", messages=messages, tools=tools).json()["count"]


def chat_of(items, **fields):
    return ResponsesRequest.model_validate({"input": items, **fields}).chat()


def test_a_tool_that_a_search_found_is_called_in_its_namespace(scripted):
    tools = [*AGENT_TOOLS, HARBOUR]
    for response in both_ways(scripted, input="@search", tools=tools):
        (search,) = response.output
        assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "tide"})
    assert "mcp__harbour__tide" not in [tool.name for tool in chat_of("Hi", tools=tools).tools]  # not found yet
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [HARBOUR]}
    history = [*say("Hi"), search.model_dump(), found, *say("@tide")]
    for response in both_ways(scripted, input=history, tools=tools):
        (call,) = response.output
        assert (call.type, call.namespace, call.name) == ("function_call", "mcp__harbour", "tide")
    messages = chat_of([*history, call.model_dump()], tools=tools).messages
    called = [call["function"]["name"] for message in messages for call in message.get("tool_calls", [])]
    assert called == ["tool_search", "mcp__harbour__tide"] and "mcp__harbour__tide" in messages[2]["content"]


def test_a_call_to_a_deferred_or_unlisted_tool_is_an_item(scripted):
    for response in both_ways(scripted, input="@tide", tools=[SEARCH, HARBOUR]):
        (call,) = response.output
        assert (call.type, call.namespace, call.name) == ("function_call", "mcp__harbour", "tide")
    for response in both_ways(scripted, input="@tide", tools=TOOLS):
        (call,) = response.output
        assert (call.type, call.name, call.arguments) == ("function_call", "mcp__harbour__tide", "{}")


def test_a_custom_tool_takes_free_text(scripted):
    for response in both_ways(scripted, input="@patch", tools=AGENT_TOOLS):
        (call,) = response.output
        assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", "+ a\n")
    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    calling, result = chat_of([call.model_dump(), output]).messages
    assert calling["tool_calls"][0]["function"] == {"name": "files__patch", "arguments": {"input": "+ a\n"}}
    assert (result["role"], result["content"]) == ("tool", "Done.")


def test_a_custom_tool_s_regular_expression_is_enforced(scripted):
    grammar = {"type": "grammar", "syntax": "regex", "definition": r'^"\d{3}"$|^north$'}
    tool = {"type": "custom", "name": "steer", "format": grammar}
    for response in both_ways(scripted, input="Go", tools=[tool], tool_choice={"type": "custom", "name": "steer"}):
        assert re.fullmatch(grammar["definition"], response.output[-1].input)


@pytest.mark.slow
def test_a_custom_tool_s_lark_grammar_is_enforced(scripted):
    grammar = {"type": "grammar", "syntax": "lark", "definition": r'start: "\"" /[0-9]{3}/ "\n"'}
    tool = {"type": "custom", "name": "steer", "format": grammar}
    for response in both_ways(scripted, input="Go", tools=[tool], tool_choice={"type": "custom", "name": "steer"}):
        assert re.fullmatch('"[0-9]{3}\n', response.output[-1].input)
    refusal = scripted.post("/v1/responses", input="Go", tools=[tool | {"format": grammar | {"definition": "a: b"}}])
    assert refusal.status_code == 400 and "the grammar of the tool steer cannot be enforced" in refusal.text


def test_hosted_tools_and_other_items():
    hosted = [{"type": "tool_search"}, {"type": "web_search"}]
    searched = {"type": "web_search_call", "action": {"query": "tides"}}
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    chat = chat_of([searched, update, *say("Hi")], tools=[*hosted, HARBOUR], text={"verbosity": "low"})
    assert [tool.name for tool in chat.tools] == ["mcp__harbour__tide"]  # nobody would search for it
    assert json.loads(chat.messages[0]["content"]) == searched and chat.effort == "none"


def test_a_hosted_tool_among_the_allowed_ones_is_left_out(scripted):
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "web_search"}, TOOLS[0]]}
    response = scripted.openai.responses.create(input="@tools", tools=AGENT_TOOLS, tool_choice=allowed)
    assert [item.name for item in response.output if item.type == "function_call"] == ["ping"]


@pytest.mark.parametrize("script", ["@think", "@tools", "@loop", "@patch", "@search"])
def test_every_event_fits_the_sdk_types(scripted, script):
    request = {"input": script, "tools": AGENT_TOOLS, "max_output_tokens": 9, "top_logprobs": 1}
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


@pytest.mark.parametrize(("type", "closer"), [("shell", "]"), ("local_shell", "]"), ("apply_patch", '"')])
def test_a_tool_that_the_api_defines_is_called_with_an_item_of_its_own_type(scripted, type, closer):
    """The model prefers whatever closes a value, so the grammar leads it to the shortest call."""
    first, second = (scripted.post("/tokenize", prompt=f"a{sign}").json()["tokens"][-1] for sign in (closer, "}"))
    request = {"input": "Hi", "tools": DEFINED, "tool_choice": {"type": type}, "logit_bias": {first: 100, second: 90}}

    def call(most):
        raw = events(scripted.post("/v1/responses", **request, max_output_tokens=most, stream=True))
        items = [event["item"] for event in raw if "item" in event]
        added, done = pydantic.TypeAdapter(list[ResponseOutputItem]).validate_python(items)
        assert added.type == done.type == f"{type}_call"
        return done.status, raw[-1]["response"]["usage"]["output_tokens"]

    status, length = call(200)
    assert status == "completed"
    assert call(length - 17)[0] in ("incomplete", "in_progress")


def test_the_history_of_tools_that_the_api_defines_is_calls_and_results():
    patch = {"type": "create_file", "path": "a.txt", "diff": "+hello"}
    printed = {"stdout": "a.txt", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
    history = [
        {"type": "apply_patch_call", "call_id": "1", "status": "completed", "operation": patch},
        {"type": "apply_patch_call_output", "call_id": "1", "status": "failed", "output": "It exists."},
        {"type": "shell_call", "call_id": "2", "action": {"commands": ["ls"], "timeout_ms": None}},
        {"type": "shell_call_output", "call_id": "2", "output": [printed]},
        {"type": "local_shell_call", "call_id": "3", "action": {"type": "exec", "command": ["pwd"], "env": {}}},
        {"type": "local_shell_call_output", "id": "3", "output": "/work"},
    ]
    messages = chat_of(history, tools=DEFINED).messages
    assert [message["tool_calls"][0]["function"] for message in messages[::2]] == [
        {"name": "apply_patch", "arguments": patch},
        {"name": "shell", "arguments": {"commands": ["ls"]}},
        {"name": "local_shell", "arguments": {"command": ["pwd"]}},
    ]
    results = [(message["tool_call_id"], message["content"]) for message in messages[1::2]]
    assert results == [("1", "Error: It exists."), ("2", json.dumps([printed])), ("3", "/work")]


def test_a_shell_in_a_container_is_hosted_and_so_is_left_out():
    tools = [{"type": "shell", "environment": {"type": "container_auto"}}, {"type": "apply_patch"}, SEARCH]
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": tool["type"]} for tool in tools]}
    callable_tools = chat_of("Hi", tools=tools, tool_choice=allowed).callable_tools()
    assert [tool.name for tool in callable_tools] == ["apply_patch", "tool_search"]


def test_the_work_on_allowed_tools_grows_in_step_with_their_number(monkeypatch):
    named = []
    flat_name = responses.flat_name
    monkeypatch.setattr(responses, "flat_name", lambda *parts: named.append(parts) or flat_name(*parts))
    tools = [TIDE | {"name": f"tide{number}"} for number in range(600)]
    with pytest.raises(RequestError, match="more than 512"):
        chat_of("Hi", tools=[SEARCH, *tools], tool_choice={"type": "allowed_tools", "mode": "auto", "tools": tools})
    assert 600 <= len(named) <= 3 * 600
