"""Chat and completions through the `openai` package, and /generate."""

import json
import math
import re
from typing import Literal

import openai
import pydantic
import pytest

from tests.frontend.clients import CAPITAL, MOVE, PING, events, say

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word for /v1/completions

TOOLS = [{"type": "function", "function": function} for function in (PING, MOVE)]


class City(pydantic.BaseModel):
    """A place."""

    name: str = pydantic.Field(max_length=12, description="Its name.")
    country: Literal["France", "Peru"] | None


def test_chat_streamed_or_not(smol):
    request = {"model": "org/smol", "messages": say(CAPITAL), "temperature": 0, "max_completion_tokens": 20}
    whole = smol.openai.chat.completions.create(**request)
    assert "Paris" in whole.choices[0].message.content and whole.choices[0].finish_reason == "stop"
    assert whole.id.endswith(whole._request_id)

    chunks = list(smol.openai.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    *body, last = chunks
    assert "".join(chunk.choices[0].delta.content or "" for chunk in body) == whole.choices[0].message.content
    assert [chunk.choices[0].delta.role for chunk in body].count("assistant") == 1
    assert [chunk.choices[0].finish_reason for chunk in body].count("stop") == 1
    assert not any(chunk.usage for chunk in body) and last.choices == []
    assert last.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens
    assert last.usage.prompt_tokens_details.cached_tokens >= 16


def test_seeded_choices_differ_from_each_other_and_repeat(smol):
    request = {"model": "org/smol", "messages": say("A word?"), "n": 3, "seed": 2**63 - 1, "max_tokens": 4}
    whole = smol.openai.chat.completions.create(**request, temperature=2)
    with smol.openai.chat.completions.stream(**request, temperature=2) as stream:
        streamed = stream.until_done().current_completion_snapshot
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3 and [choice.message.content for choice in streamed.choices] == texts
    assert whole.usage.completion_tokens == 12


def test_logprobs_are_finite_under_a_mask(smol):
    request = {"model": "org/smol", "max_tokens": 3, "extra_body": {"top_k": 1}}
    (choice,) = smol.openai.chat.completions.create(
        **request, messages=say(CAPITAL), logprobs=True, top_logprobs=4
    ).choices
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    for entry in choice.logprobs.content:
        assert len(entry.top_logprobs) == 4 and entry.top_logprobs[0].logprob == entry.logprob > -50
    for stream in False, True:
        reply = smol.post("/v1/completions", prompt="One two", logprobs=4, top_k=1, max_tokens=3, stream=stream)
        chunks = events(reply)[:-1] if stream else [reply.json()]
        tops = [top for chunk in chunks for top in chunk["choices"][0]["logprobs"]["top_logprobs"]]
        assert [sum(map(math.isfinite, top.values())) for top in tops] == [4, 4, 4]


def test_echo_scores_every_token_even_from_the_cache(smol):
    """As lm-evaluation-harness asks."""
    tokens = smol.post("/tokenize", prompt="Paging splits memory into blocks. " * 12).json()["tokens"][:70]
    request = {"model": "org/smol", "echo": True, "logprobs": 1, "temperature": 0}
    first = smol.openai.completions.create(**request, prompt=[tokens], max_tokens=1).choices[0]
    again = smol.openai.completions.create(**request, prompt=tokens, max_tokens=0).choices[0]
    (streamed,) = smol.openai.completions.create(**request, prompt=tokens, max_tokens=1, stream=True)
    scores = first.logprobs.token_logprobs
    assert len(scores) == 71 and scores[0] is None and first.logprobs.top_logprobs[0] is None
    assert again.logprobs.token_logprobs[1:] == pytest.approx(scores[1:70], abs=1e-3)
    assert streamed.choices[0].logprobs.token_logprobs[1:] == pytest.approx(scores[1:], abs=1e-3)
    assert scores[-1] == max(first.logprobs.top_logprobs[-1].values())
    for token, offset in zip(first.logprobs.tokens, first.logprobs.text_offset, strict=True):
        assert first.text[offset:].startswith(token)
    alone = smol.openai.completions.create(**request, prompt=tokens[:1], max_tokens=0).choices[0]
    assert (alone.logprobs.token_logprobs, alone.finish_reason) == ([None], "length")


def test_structured_output(smol):
    request = {"model": "org/smol", "messages": say(CAPITAL), "temperature": 0, "max_tokens": 40}
    assert isinstance(
        smol.openai.chat.completions.parse(**request, response_format=City).choices[0].message.parsed, City
    )

    def ask(**fields):
        return smol.openai.chat.completions.create(**request, extra_body=fields).choices[0]

    assert ask(structured_outputs={"choice": ['Pa"ris', 'Pa"ris/é']}).message.content in ('Pa"ris', 'Pa"ris/é')
    assert re.fullmatch(r"[a-c]{2}/[0-9]", ask(structured_outputs={"regex": r"[a-c]{2}/[0-9]"}).message.content)
    assert ask(response_format={"type": "json_object"}, max_tokens=2).message.content.startswith("{")
    assert ask(structured_outputs={"choice": ["a"]}, ignore_eos=True).finish_reason == "stop"
    cut = ask(structured_outputs={"json": {"const": {"a": 1}}}, stop=":")
    assert (cut.message.content, cut.finish_reason) == ('{"a"', "length")


def test_a_forced_call_with_a_template_that_knows_no_tools(smol):
    request = {
        "model": "org/smol",
        "messages": say("Move to x = 3."),
        "tools": TOOLS,
        "temperature": 0,
        "max_tokens": 80,
    }
    (choice,) = smol.openai.chat.completions.create(**request, tool_choice="required").choices
    assert choice.finish_reason == "tool_calls" and choice.message.content is None
    assert {call.function.name for call in choice.message.tool_calls} <= {"ping", "move"}

    named = {"type": "function", "function": {"name": "move"}}
    chunks = list(smol.openai.chat.completions.create(**request, tool_choice=named, stream=True))
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [delta.function.name for delta in deltas if delta.id] == ["move"] and len(deltas) > 3
    assert json.loads("".join(delta.function.arguments for delta in deltas))["to"]["x"] in range(10)


def test_models(smol):
    assert [model.id for model in smol.openai.models.list()] == ["org/smol"]
    assert smol.openai.models.retrieve("org/smol").max_model_len == 2048
    with pytest.raises(openai.NotFoundError, match="org/smol"):
        smol.openai.completions.create(model="other", prompt="Hi")


def test_parallel_calls_streamed_or_not(scripted):
    request = {"model": "scripted", "messages": say("@tools"), "tools": TOOLS}
    with scripted.openai.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in scripted.openai.chat.completions.create(**request).choices, streamed.choices:
        calls = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason) == ("On it.", "tool_calls")
        assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == [
            ("ping", {}),
            ("move", {"to": {"x": 3}}),
        ]
        assert calls[0].id != calls[1].id
    history = [*say("@tools"), choice.message, {"role": "tool", "tool_call_id": calls[0].id, "content": "@sky"}]
    reply = scripted.openai.chat.completions.create(**request | {"messages": history})
    assert reply.choices[0].message.content == "very blue"  # without the space that SentencePiece starts a text with


def test_tool_choice_limits_the_calls(scripted):
    def names(**fields):
        reply = scripted.openai.chat.completions.create(model="scripted", messages=say("@tools"), tools=TOOLS, **fields)
        return [call.function.name for call in reply.choices[0].message.tool_calls or ()]

    assert names(tool_choice="none") == []
    assert names(parallel_tool_calls=False) == ["ping"]
    assert names(tool_choice={"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}}) == [
        "ping"
    ]


def test_thinking_is_split_off(scripted):
    request = {"model": "scripted", "messages": say("@think")}
    message = scripted.openai.chat.completions.create(**request).choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("One and one.", "One and one.", "Two!")
    deltas = [chunk.choices[0].delta for chunk in scripted.openai.chat.completions.create(**request, stream=True)]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == "One and one."


@pytest.mark.parametrize(("stop", "answer"), [("\n\n", "Two!"), ("one", "Two!"), ("o", "Tw")])
def test_stop_strings_apply_only_to_the_answer(scripted, stop, answer):
    reply = scripted.openai.chat.completions.create(model="scripted", messages=say("@think"), stop=stop)
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == ("One and one.", answer)


def test_a_prefill_may_leave_the_thought_open(scripted):
    messages = [*say("Hi"), {"role": "assistant", "content": "<think>\nI think@late"}]
    (choice,) = scripted.post("/v1/chat/completions", messages=messages, continue_final_message=True).json()["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("so.", "Three!")


def test_a_format_allows_the_first_token_of_a_sentencepiece_model(scripted):
    choices = {"structured_outputs": {"choice": ["a", "very blue"]}, "return_token_ids": True}
    (chat,) = scripted.post("/v1/chat/completions", messages=say("@sky"), **choices).json()["choices"]
    (completion,) = scripted.post("/v1/completions", prompt="@sky", **choices).json()["choices"]
    assert chat["message"]["content"] == completion["text"] == "very blue" and len(chat["token_ids"]) == 3


def test_a_hosted_tool_is_left_out(scripted):
    counts = [
        scripted.post("/v1/chat/completions", messages=say("@sky"), tools=tools).json()["usage"]["prompt_tokens"]
        for tools in (TOOLS, [{"type": "web_search"}, *TOOLS])
    ]
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("fields", "text", "tokens", "finish"),
    [
        ({"prompt": "The sky is@sky"}, " very blue", 3, "stop"),  # it ends on the second EOS
        ({"prompt": "@fox", "stop": ["d fo"]}, "a re", 3, "stop"),
        ({"prompt": "@fox", "stop": "fox!"}, "a red fox", 4, "stop"),
        ({"prompt": "@fox", "max_tokens": 2}, "a red", 2, "length"),
        ({"prompt": "@euro", "seed": None, "logprobs": None, "unknown": 1}, "€", 4, "stop"),
        ({"prompt": "@euro", "ignore_eos": True, "max_tokens": 6}, "€", 6, "length"),
        ({"prompt": "@euro", "logit_bias": {"1": 100}}, "", 1, "stop"),
    ],
)
def test_text_and_stopping_streamed_or_not(scripted, fields, text, tokens, finish):
    whole = scripted.post("/v1/completions", **fields).json()
    assert (whole["choices"][0]["text"], whole["choices"][0]["finish_reason"]) == (text, finish)
    assert whole["usage"]["completion_tokens"] == tokens
    *chunks, done = events(scripted.post("/v1/completions", **fields, stream=True))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text and done == "[DONE]"

    whole = scripted.post("/generate", **fields).json()
    assert (whole["text"], whole["finish_reason"], whole["usage"]["completion_tokens"]) == (text, finish, tokens)
    *pieces, ending, done = events(scripted.post("/generate", **fields, stream=True))
    assert "".join(piece["text"] for piece in pieces) == text and done == "[DONE]"
    assert ending.keys() == {"finish_reason", "usage", "timings", "request_id", "system_fingerprint"}


def test_default_lengths(scripted):
    assert scripted.post("/v1/completions", prompt="@loop").json()["usage"]["completion_tokens"] == 16
    assert scripted.post("/generate", prompt="@loop").json()["usage"]["completion_tokens"] == 256


@pytest.mark.parametrize(("skip", "text"), [(True, "@mistral "), (False, "@mistral[TOOL_CALLS] ")])
def test_text_offsets_follow_skipped_special_tokens(scripted, skip, text):
    reply = scripted.post("/v1/completions", prompt="@mistral", echo=True, logprobs=0, skip_special_tokens=skip)
    (choice,) = reply.json()["choices"]
    assert choice["text"].startswith(text)
    assert choice["logprobs"]["text_offset"][-2:] == [len(text) - 1, len(choice["text"])]


def test_prompt_lists_with_n_and_token_ids(scripted):
    fox = scripted.post("/tokenize", prompt="@fox").json()["tokens"]
    reply = scripted.post("/v1/completions", prompt=["@sky", "@fox"], n=2, echo=True, return_token_ids=True).json()
    texts = [(choice["index"], choice["text"]) for choice in reply["choices"]]
    assert texts == list(enumerate(["@sky very blue"] * 2 + ["@foxa red fox"] * 2))
    assert reply["choices"][2]["prompt_token_ids"] == fox and reply["usage"]["prompt_tokens"] == 2 * len(fox)
    assert scripted.post("/detokenize", tokens=reply["choices"][2]["token_ids"]).json() == {"prompt": "a red fox</s>"}
    stopped = scripted.post("/v1/completions", prompt=fox, stop_token_ids=reply["choices"][2]["token_ids"][2:3]).json()
    assert stopped["choices"][0]["text"] == "a red"


def test_logprobs_of_partial_characters_carry_their_bytes(scripted):
    chunks = scripted.openai.chat.completions.create(
        model="scripted", messages=say("@euro"), logprobs=True, stream=True
    )
    entries = [entry for chunk in chunks if chunk.choices[0].logprobs for entry in chunk.choices[0].logprobs.content]
    assert bytes(byte for entry in entries[:3] for byte in entry.bytes).decode() == "€"


def test_running_usage_on_request(scripted):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = events(
        scripted.post("/v1/chat/completions", messages=say("@fox"), stream=True, stream_options=options)
    )
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == 4


def test_cache_salt_and_use_prefix_cache(scripted):
    def cached(**fields):
        reply = scripted.post("/v1/completions", prompt=[7] * 40, **fields)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="mine"), cached(use_prefix_cache=False)] == [0, 32, 0, 0]


def test_the_tokenizer_routes(scripted):
    info = scripted.http.get("/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"], info["pad_token"]) == ("<s>", "</s>", None)
    assert "<tool_call>" in info["chat_template"]
    plain = scripted.post("/tokenize", prompt="very blue", add_special_tokens=False, return_token_strs=True).json()
    assert (plain["token_strs"], plain["count"]) == (["▁very", "▁blue"], 2)
    request = {"messages": say("@sky"), "tools": TOOLS}
    chat = scripted.post("/v1/chat/completions", **request, return_token_ids=True).json()
    assert scripted.post("/tokenize", **request).json()["tokens"] == chat["prompt_token_ids"]
