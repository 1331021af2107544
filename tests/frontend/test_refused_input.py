"""What the chat routes cannot take is refused by name, in words from which clients recover."""

import base64

import pytest

from tests.frontend.clients import say

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
DATA = base64.b64encode(bytes(range(256))).decode()
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}


def send(scripted, path, messages, **fields):
    return scripted.post(path, **{"input" if path == RESPONSES else "messages": messages}, max_tokens=1, **fields)


def refusal(reply):
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


@pytest.mark.parametrize("block", [IMAGE, {"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}])
def test_an_image_is_refused_in_the_words_that_make_claude_code_drop_it(scripted, block):
    assert "Could not process image" in refusal(send(scripted, MESSAGES, say([block])))


def test_a_pdf_is_refused_in_the_words_that_make_claude_code_drop_it(scripted):
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": DATA}}
    for block in pdf, {"type": "tool_result", "tool_use_id": "1", "content": [pdf]}:
        assert "Could not process PDF" in refusal(send(scripted, MESSAGES, say([block])))


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("words", [17_000, 200_000])
def test_a_long_prompt_is_refused_in_the_words_that_clients_look_for(scripted, path, words):
    message = refusal(send(scripted, path, say("very " * words)))
    assert "prompt is too long" in message and "maximum context length" in message


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_parts_that_hold_data_are_refused_by_their_type(scripted, path):
    for part in (
        {"type": "image_embeds", "image_embeds": "AAAA"},
        {"type": "prompt_embeds", "data": "AAAA"},
        {"type": "scan", "pages": [{"data": DATA}]},
        {"type": "scan", "url": "data:application/pdf;base64,AAAA"},
        {"type": "resource", "resource": {"blob": "AAAA"}},
    ):
        message = refusal(send(scripted, path, say([part])))
        assert part["type"] in message and DATA[:20] not in message
    assert "images is not supported" in refusal(send(scripted, path, [say("Hi")[0] | {"images": [DATA]}]))


def test_ollama_s_images_are_refused_in_a_body_too(scripted):
    for path, body in (CHAT, {"messages": say("Hi")}), ("/v1/completions", {"prompt": "Hi"}):
        assert "images is not supported" in refusal(scripted.post(path, **body, images=[DATA]))


def test_parts_that_only_look_like_data_are_served(scripted):
    for part in (
        {"type": "gene", "sequence": "ACGT" * 100, "checksum": "0f" * 200, "bytes": 400},
        {"type": "run_result", "stdout": DATA, "encrypted_stdout": DATA},
        {"type": "server_tool_use", "input": {"blob": DATA}},
        {"type": "mcp_list_tools", "tools": [{"input_schema": {"properties": {"bytes": {"type": "integer"}}}}]},
    ):
        assert send(scripted, MESSAGES, say([part])).status_code == 200
    assert send(scripted, CHAT, [say(DATA)[0] | {"images": []}]).status_code == 200


@pytest.mark.parametrize(
    ("path", "tool"),
    [
        *((path, {"type": "telescope_20270101"}) for path in (CHAT, RESPONSES, MESSAGES)),
        (CHAT, {"type": "shell"}),
        (CHAT, {"type": "apply_patch"}),
        (CHAT, {"type": "bash_20250124", "name": "bash"}),
        (RESPONSES, {"type": "computer_use_preview"}),
        (RESPONSES, {"type": "video_read", "execution": "client"}),
        (MESSAGES, {"type": "computer_20250124", "name": "computer"}),
        (MESSAGES, {"type": "browser_toolset_20260801"}),
        (MESSAGES, {"type": "function", "function": {"name": "ping"}}),
    ],
)
def test_a_tool_that_the_client_would_run_is_never_dropped_in_silence(scripted, path, tool):
    assert f"the type {tool['type']} are not supported" in refusal(send(scripted, path, say("Hi"), tools=[tool]))
