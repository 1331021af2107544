"""Bad input, the API key, hang-ups and the OpenAPI spec, over plain HTTP."""

import gzip
import json
import socket

import httpx
import jsonschema
import pytest
import zstandard

from tests.frontend.clients import KEY, PING, say

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
VALID = {
    "/generate": {"prompt": "@sky", "logprobs": 1},
    COMPLETIONS: {"prompt": "@sky", "logprobs": 1, "echo": True},
    CHAT: {"messages": say("@tools"), "tools": [{"function": PING}], "logprobs": True},
    RESPONSES: {"input": "@think"},
    MESSAGES: {"messages": say("@think"), "max_tokens": 9},
    "/v1/messages/count_tokens": {"messages": say("@sky")},
    "/v1/systemone": {"model": "scripted", "state": "sky", "questions": {"q": {"type": "score", "criteria": ["a"]}}},
    "/tokenize": {"prompt": "sky"},
    "/detokenize": {"tokens": [5]},
}
CALLING = {"role": "assistant", "tool_calls": [{"function": {"name": "ping"}}]}
MIB = 2**20


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


def refusal(reply):
    assert reply.headers["x-request-id"] and len(reply.content) < 2000
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return reply.status_code, error["param"]


@pytest.mark.parametrize("path", ["/generate", COMPLETIONS, CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"seed": 10**20}, "seed"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": float("nan")}, "top_p"),
        ({"unknown": [float("inf")]}, "unknown.0"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"min_tokens": 10, "max_tokens": 9}, "min_tokens"),
        ({"logit_bias": {"-3": 1}}, "logit_bias.-3"),
        ({"logit_bias": {"abc": 1}}, "logit_bias.abc"),
        ({"logit_bias": {"512": 1}}, "logit_bias"),
        ({"stop_token_ids": [512]}, "stop_token_ids"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"unknown": json.loads("[" * 64 + "]" * 64)}, "unknown"),
        (schema({"type": "colour"}), "response_format"),
        (schema({"$ref": "#"}), "response_format"),
        (schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "response_format"),
        (schema({"enum": [{"id": 2**53 + 1}]}), "response_format"),
        (schema({"required": list(map(str, range(1001)))}), "response_format"),
        (schema({"enum": [[n] for n in range(8001)]}), "response_format"),
        (schema({}) | {"min_tokens": 1}, "min_tokens"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a?" * 20_000}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
    ],
)
def test_bad_values_on_every_api(scripted, path, fields, param):
    reply = scripted.http.post(path, content=json.dumps(VALID[path] | fields | {"stream": True}))
    assert refusal(reply) == (400, param) and param in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [5, -2]}, "prompt.1"),
        (COMPLETIONS, {"prompt": [[5], [512]]}, "prompt"),
        (COMPLETIONS, {"prompt": {"a": "x" * MIB}}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "n"),
        (COMPLETIONS, {"prompt": [5] * 9000, "n": 128}, "logprobs"),
        (COMPLETIONS, {"prompt": [[5] * 9000] * 4, "n": 128}, "n"),
        (COMPLETIONS, {"prompt": ["a"] * 1025}, "prompt"),
        (COMPLETIONS, {"stop_token_ids": ["x"] * 1025}, "stop_token_ids"),
        (COMPLETIONS, {"n": 129}, "n"),
        (COMPLETIONS, {"min_tokens": 17}, "min_tokens"),
        (COMPLETIONS, {"suffix": "."}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (CHAT, {"structured_outputs": {"regex": ""}}, "structured_outputs.regex"),
        ("/generate", {"prompt": [512]}, "prompt"),
        ("/detokenize", {"tokens": [512]}, "tokens"),
        ("/tokenize", {"prompt": None}, "prompt"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": "Hi"}]}, "messages.0.role"),
        (CHAT, {"messages": say(None)}, "messages.0"),
        (CHAT, {"messages": say([{"type": "image_url"}])}, "messages.0.content.0.type"),
        (CHAT, {"messages": say([{"type": "text", "content": "Hi"}])}, "messages.0.content.0"),
        (MESSAGES, {"messages": [{"role": "assistant", "content": "{"}]} | schema({}), "response_format"),
        (CHAT, {"tools": [], "tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        (CHAT, {"tools": [{"function": PING | {"parameters": {"$ref": "#/no"}, "strict": True}}]}, "tools"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "patch"}}]}, "tools.0.type"),
        (CHAT, {"messages": [CALLING], "continue_final_message": True}, "messages"),
        (CHAT, {"logprobs": False, "top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"functions": [PING]}, "functions"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"modalities": ["audio"]}, "modalities.0"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input.0"),
        (RESPONSES, {"input": [{"type": "configuration_update", "tools": {"add": []}}]}, "input.0"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
    ],
)
def test_bad_values_on_one_api(scripted, path, fields, param):
    assert refusal(scripted.post(path, **VALID[path] | fields)) == (400, param)


@pytest.mark.parametrize(
    ("path", "part", "message"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "data:,"}}, "Images are not supported"),
        (CHAT, {"type": "input_audio"}, "Audio is not supported"),
        (RESPONSES, {"type": "input_image"}, "Images are not supported"),
        (RESPONSES, {"type": "input_file"}, "Files are not supported"),
        (MESSAGES, {"type": "image"}, "Images are not supported"),
        (MESSAGES, {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image"}]}, "Images are not"),
        (MESSAGES, {"type": "new_kind", "content": [{"type": "image"}]}, "Images are not supported"),
        (MESSAGES, {"type": "document", "source": {"type": "url", "url": "a.pdf"}}, "Files are not supported"),
    ],
)
def test_media_is_refused_in_plain_words(scripted, path, part, message):
    reply = scripted.post(path, **VALID[path] | {"input" if path == RESPONSES else "messages": say([part])})
    assert reply.status_code == 400 and message in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [{"seed": -(2**63)}, {"seed": 0}, {"top_k": 5_000_000_000}, {"top_p": 0}, {"max_tokens": 2**31 - 1}, {"n": 128}],
)
def test_extreme_values_that_are_legal(scripted, fields):
    reply = scripted.post(COMPLETIONS, prompt="@sky", temperature=0.5, **fields)
    assert {choice["text"] for choice in reply.json()["choices"]} == {" very blue"}


@pytest.mark.parametrize("words", [17_000, 40_000, 6_000_000])  # beyond the KV pool, the context, and all reason
def test_a_prompt_that_is_too_long(scripted, words):
    for path, fields in (COMPLETIONS, {"prompt": "very " * words}), (CHAT, {"messages": say("very " * words)}):
        reply = scripted.post(path, **fields)
        assert refusal(reply) == (400, *fields) and "prompt is too long" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("make", "encoding", "status"),
    [
        (lambda: b"", "", 400),
        (lambda: b"[]", "", 400),
        (lambda: b'{"prompt": "\xff"}', "", 400),
        (lambda: b'{"prompt": "a", "\\ud800": 1}', "", 400),
        (lambda: b'{"prompt": "a", "x": 1e999}', "", 400),
        (lambda: b'{"prompt": "a", "x": ' + b"9" * 5000 + b"}", "", 400),
        (lambda: b"[" * 100_000, "", 400),
        (lambda: b"[" * 200_000, "", 400),
        (lambda: b'{"prompt": "\\ud800", "x": [' + b"[]," * 100_000 + b"0]}", "", 400),
        (lambda: b'{"prompt": "a", "x": [' + b"[]," * 100_000 + b"1e999]}", "", 400),
        (lambda: b'{"x": [' + b"[]," * 500_000 + b"0]}", "", 413),
        (lambda: b'{"x": [' + b"0," * 2 * MIB + b"0]}", "", 413),
        (lambda: b'{"x": [' + b"{}," * 100_000 + b"0]}", "", 413),
        (lambda: b'{"x": [' + b'"",' * 500_000 + b"0]}", "", 413),
        (lambda: b" " * (32 * MIB + 1), "", 413),
        (lambda: iter([b" " * MIB] * 33), "", 413),
        (lambda: gzip.compress(b" " * MIB) * 2000, "gzip", 413),
        (lambda: zstandard.compress(b" " * MIB) * 2000, "zstd", 413),
        (lambda: gzip.compress(b'{"prompt": "a"}')[:-5], "gzip", 400),
        (lambda: b"nonsense", "zstd", 400),
        (lambda: b"{}", "br", 415),
    ],
)
def test_bad_bodies(scripted, make, encoding, status):
    assert refusal(scripted.http.post(COMPLETIONS, content=make(), headers={"content-encoding": encoding}))[0] == status


@pytest.mark.parametrize("body", [b'{"prompt": "\\ud800"}', '{"prompt": "a"}'.encode("utf-16")])
def test_a_body_that_is_not_text_is_refused_in_plain_words(scripted, body):
    reply = scripted.http.post(COMPLETIONS, content=body)
    assert reply.status_code == 400 and "UTF-8, with no lone surrogate" in reply.text


def test_bodies_as_people_send_them(scripted):
    body = json.dumps({"prompt": "@sky", "deep": json.loads("[" * 63 + "]" * 63)}).encode()
    form = {"content-type": "application/x-www-form-urlencoded"}  # plain `curl -d`
    for content, headers in [
        (body, form),
        (b"\xef\xbb\xbf" + body, {}),
        (gzip.compress(body), {"content-encoding": "gzip"}),
        (zstandard.compress(body), {"content-encoding": "zstd"}),
    ]:
        assert scripted.http.post("/generate", content=content, headers=headers).json()["text"] == " very blue"
    from_a_page = scripted.http.post("/generate", content=body, headers=form | {"origin": "http://localhost"})
    assert from_a_page.status_code == 415 and "application/json" in from_a_page.text


def test_values_as_clients_spell_them(scripted):
    assert scripted.post(COMPLETIONS, prompt="@sky", logprobs=False).json()["choices"][0]["logprobs"] is None
    reply = scripted.post(CHAT, messages=say("Hi"), structured_outputs={"json": '{"const": 7}'}).json()
    assert reply["choices"][0]["message"]["content"] == "7"
    reply = scripted.post(CHAT, messages=say("Hi"), structured_outputs={"choice": ["<think>x"]}).json()
    assert reply["choices"][0]["message"]["content"] == "<think>x"


def test_an_offer_of_http2_is_declined_and_the_request_served(scripted):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    body = b'{"prompt": "@sky"}'
    for content in body, iter([body[:5], body[5:]]), body + b" " * MIB:
        assert scripted.http.post("/generate", content=content, headers=offer).json()["text"] == " very blue"
    with socket.create_connection(("127.0.0.1", scripted.server.port), timeout=20) as client:
        head = f"POST /generate HTTP/1.1\r\nX-Api-Key: {KEY}\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"
        request = f"{head}Content-Length: {len(body)}\r\n".encode()
        client.sendall(request + b"\r\n" + body + request + b"Connection: close\r\n\r\n" + body)  # two in one packet
        assert client.makefile("rb").read().count(b" very blue") == 2
    assert scripted.http.request("CONNECT", "/").status_code == 400


def test_the_key_is_needed_everywhere_but_the_open_paths(scripted):
    with httpx.Client(base_url=scripted.server.url) as stranger:
        for path in "/", "/static/index.html", "/health", "/live", "/metrics":
            assert stranger.get(path).status_code == 200
        for path in "/v1/models", "/tokenizer_info", "/openapi.json", "/docs", "/unknown", "/health/", "/staticx":
            assert refusal(stranger.get(path))[0] == 401
        assert stranger.get("/static/%2e%2e/app.py").status_code == 404
        for path, body in VALID.items():
            assert stranger.post(path, json=body, headers={"authorization": b"Bearer \xff"}).status_code == 401
        for headers in {"authorization": f"bearer {KEY}"}, {"x-api-key": KEY}:
            assert stranger.get("/v1/models", headers=headers).status_code == 200
    assert refusal(scripted.http.get("/unknown"))[0] == 404 and refusal(scripted.http.get(CHAT))[0] == 405


def test_a_wrong_key_is_logged_and_counted_but_not_quoted(scripted):
    server = scripted.server
    [before] = server.series("paged_refusals_total", reason="wrong_key")
    reply = scripted.http.post(CHAT, json=VALID[CHAT], headers={"x-api-key": "nearly-right"})
    assert f"request_id={reply.headers['x-request-id']} status=401 reason=wrong_key" in server.log
    assert server.series("paged_refusals_total", reason="wrong_key") == [before + 1]
    assert "nearly-right" not in server.log


def test_the_length_that_is_advertised_can_be_used_when_the_pool_is_smaller_than_the_context(scripted):
    [model] = scripted.http.get("/v1/models").json()["data"]
    longest = model["max_model_len"]
    assert longest == model["max_input_tokens"] == scripted.post("/tokenize", prompt="a").json()["max_model_len"]
    assert longest == 1024 * 16
    assert f"holds {longest} " in scripted.post(COMPLETIONS, prompt=[5] * longest).json()["error"]["message"]


@pytest.mark.slow
def test_pages_of_the_allowed_origins_may_call_and_read_errors(scripted, smol):
    def may_call(clients, origin):
        asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        reply = httpx.options(clients.server.url + CHAT, headers=asks | {"origin": origin})
        return reply.is_success and reply.headers["access-control-allow-origin"] == origin

    ours = "http://localhost:3000"
    assert may_call(scripted, ours) and not may_call(scripted, "http://localhost:3001") and not may_call(smol, ours)
    for key, status in (KEY, 200), ("wrong", 401):
        body, headers = {"prompt": "@sky", "stream": True}, {"origin": ours, "x-api-key": key}
        reply = scripted.http.post("/generate", json=body, headers=headers)
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, ours)
        assert "x-request-id" in reply.headers["access-control-expose-headers"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("words", "n"),
    [(1, 1), (1, 100), pytest.param(1500, 1, marks=pytest.mark.slow)],
    ids=["decoding", "queued", "in prefill"],
)
def test_a_client_that_hangs_up_frees_its_blocks(smol, stream, words, n):
    server = smol.server
    server.wait_idle()
    served = server.metrics()["requests_served"]
    body = json.dumps({"prompt": " go" * words, "n": n, "max_tokens": 500, "ignore_eos": True, "stream": stream})
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nX-Api-Key: {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        server.wait_for(lambda: server.metrics()["running" if n == 1 else "waiting"])
    server.wait_idle()
    assert server.metrics()["requests_served"] == served


def test_replies_fit_the_openapi_spec(scripted):
    spec = scripted.http.get("/openapi.json").json()

    def check(value, content):
        jsonschema.validate(
            value, content["content"]["application/json"]["schema"] | {"components": spec["components"]}
        )

    for_admins = {"/pause", "/resume", "/reset_prefix_cache", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"}
    for_admins |= {"/sleep", "/wake_up", "/update_weights_from_disk"}
    assert {path for path, methods in spec["paths"].items() if "post" in methods} == VALID.keys() | for_admins
    for path, body in VALID.items():
        operation = spec["paths"][path]["post"]
        check(body, operation["requestBody"])
        check(scripted.post(path, **body).json(), operation["responses"]["200"])
        check(scripted.post(path).json(), operation["responses"]["4XX"])
    check(scripted.http.get("/v1/models").json(), spec["paths"]["/v1/models"]["get"]["responses"]["200"])
