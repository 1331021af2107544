"""Servers with another tokenizer or chat template, or with no template."""

import pytest
from tokenizers import Tokenizer, models

from tests.frontend.clients import PING, say
from tests.frontend.folders import TEMPLATES, tokenizer_folder
from tests.frontend.scripted import EOS, REPEAT_LAST, add_reciting_weights, scripted_checkpoint
from tests.servers import byte_model, serve

NOUL = {"type": "noul", "instructions": "Is it?"}


@pytest.mark.slow
def test_the_template_flag_picks_the_way_of_calling_tools_and_chat_runs_to_the_context(tmp_path):
    """Mistral's marker is a special token, which replies otherwise leave out."""
    template = tmp_path / "saved on Windows.jinja"
    template.write_text((TEMPLATES / "mistral.jinja").read_text() + REPEAT_LAST, "utf-8-sig", newline="\r\n")
    with serve(scripted_checkpoint(tmp_path / "model"), "--chat-template", template, "--max-model-len", 600) as server:
        reply = server.post("/v1/chat/completions", messages=say("@mistral"), tools=[{"function": PING}])
        endless = server.post("/v1/chat/completions", messages=say("@loop")).json()
    assert (endless["usage"]["total_tokens"], endless["choices"][0]["finish_reason"]) == (600, "length")
    (call,) = reply.json()["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "ping", "arguments": "{}"}


@pytest.mark.slow
def test_a_harmony_model_s_headers_are_read_and_it_stops_after_a_call(tmp_path):
    """Its markers are all special tokens, and its files need not name the one that ends a call."""
    header = ["<|channel|>", "commentary to=functions.ping ", "<|constrain|>", "json", "<|message|>"]
    add_reciting_weights(tokenizer_folder(tmp_path, "harmony"), {"@ping": [*header, "{}", "<|call|>", "!", "!"]}, EOS)
    (tmp_path / "chat_template.jinja").write_text((TEMPLATES / "harmony.jinja").read_text() + "@ping")
    with serve(tmp_path, "--max-model-len", 300) as server:
        for mode in "auto", "required":
            reply = server.post(
                "/v1/chat/completions", messages=say("Hi"), tools=[{"function": PING}], tool_choice=mode
            )
            (choice,) = reply.json()["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls")
            assert [call["function"] for call in choice["message"]["tool_calls"]] == [
                {"name": "ping", "arguments": "{}"}
            ]


def test_a_grammar_that_only_the_worker_refuses_is_blamed_on_the_field_that_it_came_from(tmp_path):
    words = Tokenizer(models.WordLevel({"?": 0}, "?"))  # it has no decoder, so llguidance cannot tell a token's bytes
    words.save(str(byte_model(tmp_path) / "tokenizer.json"))
    with serve(tmp_path, fake=True) as server:
        for param, fields in {
            "response_format": {"response_format": {"type": "json_object"}},
            "structured_outputs": {"structured_outputs": {"regex": "a"}},
            "tools": {"tools": [{"function": PING}], "tool_choice": "required"},
        }.items():
            reply = server.post("/v1/chat/completions", messages=say("Hi"), stream=True, **fields)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
            assert reply.json()["error"]["message"].startswith(f"{param}: this tokenizer rules out")


def test_a_model_with_no_template_does_all_but_chat(tmp_path):
    (byte_model(tmp_path) / "chat_template.jinja").unlink()
    with serve(tmp_path, fake=True) as server:
        refused = server.post("/v1/chat/completions", messages=say("Hi"))
        assert refused.status_code == 400 and "--chat-template" in refused.text
        [model] = server.get("/v1/models").json()["data"]
        assert model["routes"] == ["/generate", "/v1/completions", "/v1/systemone"]
        assert server.get("/tokenizer_info").json()["chat_template"] is None
        answers = server.post("/v1/systemone", model="jev-latest", state="Hi", questions={"q": NOUL}).json()["answers"]
        assert 0 <= answers["q"]["noul"] <= 1
