"""The request fields that vLLM adds to OpenAI's: each has its effect, or is refused by name."""

import json
import re

import pytest

from paged_frontend.chat.grammars.client import MAX_PARTS
from tests.frontend.clients import CAPITAL, POINT, events, say

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GREEDY = {"temperature": 0, "max_tokens": 8}
ROUTES = {
    "/generate": {"prompt": "@fox"},
    COMPLETIONS: {"prompt": "@fox"},
    CHAT: {"messages": say("@fox")},
    "/v1/responses": {"input": "@fox"},
    "/v1/messages": {"messages": say("@fox"), "max_tokens": 20},
}
SUMS_GBNF = 'root ::= term ("+" term){2}  # a } in a comment\nterm ::= [0-9] | "(" [x-z] ")"'
SUMS_LARK = 'start: term "+" term "+" term\nterm: /[0-9]/ | "(" /[x-z]/ ")"'
SUM = r"(\d|\([x-z]\))(\+(\d|\([x-z]\))){2}"


def answer(clients, path=COMPLETIONS, **fields):
    reply = clients.post(path, **ROUTES[path] | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def text(clients, path=COMPLETIONS, **fields):
    body = answer(clients, path, **fields)
    if path == "/v1/responses":
        return body["output"][0]["content"][0]["text"]
    if path == CHAT:
        return body["choices"][0]["message"]["content"]
    return body.get("choices", body.get("content", [body]))[0]["text"]


def refusal(clients, path=COMPLETIONS, **fields):
    reply = clients.post(path, **ROUTES[path] | fields)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]


def ids(clients, prompt):
    return clients.post("/tokenize", prompt=prompt, add_special_tokens=False).json()["tokens"]


def test_bad_words_are_never_finished(smol):
    def says(*words):
        return text(smol, CHAT, messages=say(CAPITAL), bad_words=words, **GREEDY)

    assert says() == says("is Rome") == "The capital of France is Paris."
    assert says("Paris").startswith("The capital of France is ") and " Paris" not in says("Paris")
    assert not says("The").startswith("The")  # with no space before it
    phrase = says("of France", "capital of Spain")
    assert phrase.startswith("The capital of ") and "of France" not in phrase


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_filters_tokens(scripted, path):
    assert text(scripted, path) == "a red fox"
    assert "fox" not in text(scripted, path, bad_words=["fox"], max_tokens=4)
    assert text(scripted, path, allowed_token_ids=ids(scripted, "@fox"), max_tokens=2) == "@fox@fox"


def test_allowed_tokens_hold_under_sampling_and_under_a_grammar(smol):
    allowed = [*ids(smol, "7"), *ids(smol, "3"), 2]
    sampled = answer(smol, prompt="Hi", allowed_token_ids=allowed[:2], n=4, temperature=5, return_token_ids=True)
    assert {token for choice in sampled["choices"] for token in choice["token_ids"]} == set(allowed[:2])
    both = text(smol, prompt="1, 2,", allowed_token_ids=allowed, bad_words=["33", "77"], guided_regex=r"\d{4}")
    assert both in ("3737", "7373")


def test_a_filter_that_leaves_no_token_says_so(scripted):
    error = refusal(scripted, allowed_token_ids=ids(scripted, "@fox"), bad_words=["@fox"])
    assert error["param"] == "bad_words" and "no token" in error["message"]


def test_prompt_logprobs_agree_with_echo_and_keep_their_own_count(smol):
    prompt, tokens = "The capital of France is Paris", ids(smol, "The capital of France is Paris")
    echoed = answer(smol, prompt=prompt, echo=True, logprobs=0, max_tokens=0)["choices"][0]["logprobs"]
    for choice in answer(smol, prompt=prompt, prompt_logprobs=3, logprobs=1, n=2, **GREEDY)["choices"]:
        first, *scores = choice["prompt_logprobs"]
        own = [entry[str(token)] for entry, token in zip(scores, tokens[1:], strict=True)]
        assert first is None and "".join(each["decoded_token"] for each in own) == prompt.removeprefix("The")
        assert [each["logprob"] for each in own] == pytest.approx(echoed["token_logprobs"][1:], abs=1e-3)
        assert own[0]["rank"] > 3 and own[-1]["rank"] == 1
        assert all(sorted(each["rank"] for each in entry.values())[:3] == [1, 2, 3] for entry in scores)
        assert [len(top) for top in choice["logprobs"]["top_logprobs"]] == [1] * 8
    (alone,) = answer(smol, prompt="The", prompt_logprobs=2, max_tokens=1)["choices"]
    assert alone["prompt_logprobs"] == [None] and alone["logprobs"] is None


def test_a_rank_is_the_same_outside_the_alternatives_as_among_them(smol):
    def ranks(alternatives):
        (choice,) = answer(smol, prompt=tokens, prompt_logprobs=alternatives, max_tokens=0)["choices"]
        scores = zip(choice["prompt_logprobs"][1:], tokens[1:], strict=True)
        return [entry[str(token)]["rank"] for entry, token in scores]

    tokens = ids(smol, "The capital of Spain is a city")
    assert ranks(0) == ranks(20) and any(1 < rank <= 20 for rank in ranks(0))


def test_a_request_may_choose_its_logprobs_mode(smol):
    def logprob(**fields):
        (choice,) = answer(smol, prompt="The", logprobs=0, top_k=1, temperature=1, max_tokens=1, **fields)["choices"]
        return choice["logprobs"]["token_logprobs"][0]

    assert logprob() < logprob(logprobs_mode="processed_logprobs") == 0
    assert refusal(smol, logprobs_mode="cooked")["param"] == "logprobs_mode"


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_prompt_logprobs_of_a_chat(scripted, max_tokens):
    fields = {"prompt_logprobs": 0, "logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    body = answer(scripted, CHAT, n=2, max_tokens=max_tokens, **fields)
    assert [list(entry) for entry in body["prompt_logprobs"][1:]] == [[str(t)] for t in body["prompt_token_ids"][1:]]
    assert [choice["message"]["content"] for choice in body["choices"]] == ["a red fox" if max_tokens else ""] * 2
    assert [len(each["top_logprobs"]) for each in body["choices"][1]["logprobs"]["content"]] == [2] * min(max_tokens, 4)


def test_a_prompt_is_truncated_and_keeps_its_first_token(scripted):
    def kept(prompt, **fields):
        return answer(scripted, prompt=prompt, return_token_ids=True, **fields)["choices"][0]["prompt_token_ids"]

    bos, sky, euro, fox = kept("@sky@euro@fox")
    assert kept("@sky@euro@fox", truncate_prompt_tokens=2) == [bos, fox]
    assert kept("@sky@euro@fox", truncate_prompt_tokens=2, truncation_side="right") == [bos, sky]
    assert kept("@sky@euro@fox", truncate_prompt_tokens=1) == [bos]
    assert kept("@sky@euro@fox", add_special_tokens=False, truncate_prompt_tokens=9) == [sky, euro, fox]
    assert kept([bos, sky, euro, fox], truncate_prompt_tokens=2) == [euro, fox]
    assert text(scripted, prompt="@sky@fox", truncate_prompt_tokens=2, echo=True) == "@foxa red fox"


def test_an_overlong_chat_is_cut_to_leave_room_for_its_reply(scripted):
    long = say("@sky " * 30_000 + "@fox")
    assert "too long" in refusal(scripted, CHAT, messages=long)["message"]
    body = answer(scripted, CHAT, messages=long, truncate_prompt_tokens=-1, max_tokens=16_300)
    assert (body["usage"]["prompt_tokens"], body["choices"][0]["message"]["content"]) == (84, "a red fox")


@pytest.mark.parametrize("path", ROUTES)
def test_the_stop_string_can_be_kept(scripted, path):
    assert text(scripted, path, stop="ed f") == "a r"
    assert text(scripted, path, stop="ed f", include_stop_str_in_output=True) == "a red f"


def test_a_stop_token_can_be_kept_too_and_in_a_stream(scripted):
    red = answer(scripted, return_token_ids=True)["choices"][0]["token_ids"][1]
    assert text(scripted, stop_token_ids=[red]) == "a"
    assert text(scripted, stop_token_ids=[red], include_stop_str_in_output=True) == "a red"
    assert text(scripted, include_stop_str_in_output=True) == "a red fox"  # the end token is special, so it is skipped
    chunks = events(scripted.post(COMPLETIONS, prompt="@fox", stop="d f", include_stop_str_in_output=True, stream=True))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks[:-1]) == "a red f"


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_json": POINT}, r'\{"x": \d\}'),
        ({"guided_json": json.dumps(POINT), "guided_decoding_backend": "xgrammar"}, r'\{"x": \d\}'),
        ({"guided_regex": "[0-9]{4}"}, r"\d{4}"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": SUMS_GBNF}, SUM),
        ({"structured_outputs": {"grammar": SUMS_GBNF, "disable_any_whitespace": True}}, SUM),
        ({"structured_outputs": {"grammar": SUMS_LARK}}, SUM),
        ({"guided_grammar": 'root ::= "[" root "]" | "a red fox"'}, r"\[*a red fox\]*"),
    ],
)
def test_guided_fields_and_grammars_shape_the_reply(scripted, path, fields, pattern):
    assert re.fullmatch(pattern, text(scripted, path, max_tokens=40, **fields))


def test_a_gbnf_rule_gives_way_to_what_follows_it(scripted):
    (choice,) = answer(scripted, guided_grammar='root ::= words "fox"\nwords ::= [a-z ]+')["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("a red fox", "stop")


def chain(rules, link='"a" r%d'):
    return "start: r0\n" + "".join(f"r{i}: {link.replace('%d', str(i + 1))}\n" for i in range(rules)) + f'r{rules}: "a"'


@pytest.mark.parametrize(
    "grammar",
    [chain(MAX_PARTS - 2), chain(MAX_PARTS // 10 - 1, '((((((((("a" r%d)))))))))'), chain(60, "r%d r%d")],
    ids=["long", "deep", "doubling"],
)
def test_grammars_at_the_limits_run(scripted, grammar):
    assert text(scripted, guided_grammar=grammar, max_tokens=4).startswith("aaa")


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ("root ::= missing", "Rule 'missing' not found"),
        ('first: "a"', "start"),
        ('start: "a"\n} | "b" | %lark {\nstart: "c"', "%lark"),
        ('start: "a"\n}', "2(1)"),
        ('start: %json {"type": "object"}', "%json"),
        ("start: start", "no output can match"),
        (chain(3000), "rules and groups"),
        ('start: x{2000000000}\nx: "a"', "repeat counts"),
        (f"start: /{'a?' * 6000}/", "regular expressions"),
        ("a" * 70_000, "longer than"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_refused_with_its_reason(scripted, grammar, reason):
    error = refusal(scripted, guided_grammar=grammar, stream=True)
    assert error["param"] == "guided_grammar" and reason in error["message"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"use_beam_search": True}),
        (COMPLETIONS, {"prompt_embeds": "AAAA"}),
        (COMPLETIONS, {"logprob_token_ids": [5]}),
        ("/generate", {"return_tokens_as_token_ids": True}),
        (COMPLETIONS, {"logprobs": 21}),
        (COMPLETIONS, {"prompt_logprobs": 21}),
        (CHAT, {"top_logprobs": 21, "logprobs": True}),
        (COMPLETIONS, {"repetition_detection": {"max_pattern_size": 3}}),
        (COMPLETIONS, {"logits_processors": ["my.Processor"]}),
        (COMPLETIONS, {"guided_whitespace_pattern": " *"}),
        (COMPLETIONS, {"guided_regex": "a", "response_format": {"type": "json_object"}}),
        (COMPLETIONS, {"prompt_logprobs": 1, "stream": True}),
        (COMPLETIONS, {"prompt_logprobs": -1}),
        (COMPLETIONS, {"allowed_token_ids": []}),
        (COMPLETIONS, {"allowed_token_ids": [512]}),
        (COMPLETIONS, {"bad_words": [""]}),
        (COMPLETIONS, {"bad_words": ["é" * 1000] * 20}),
        (COMPLETIONS, {"truncate_prompt_tokens": 0}),
        (COMPLETIONS, {"max_tokens": 20_000, "truncate_prompt_tokens": -1}),
        (COMPLETIONS, {"thinking_token_budget": 0}),
        (COMPLETIONS, {"images": ["AAAA"]}),
        (CHAT, {"include_reasoning": False}),
        (CHAT, {"echo": True}),
        (CHAT, {"best_of": 2}),
        (CHAT, {"documents": [{"title": "a", "text": "b"}]}),
        (CHAT, {"return_prompt_text": True}),
        (CHAT, {"return_weight_versions": True}),
        (CHAT, {"structured_outputs": {"json": POINT, "disable_additional_properties": True}}),
        (CHAT, {"structured_outputs": {"json": POINT, "whitespace_pattern": " "}}),
        ("/v1/responses", {"previous_input_messages": [{}]}),
        ("/v1/responses", {"prompt_logprobs": 0}),
        ("/v1/responses", {"kv_transfer_params": {"do_remote_decode": True}}),
        ("/v1/messages", {"watermarking": True}),
        ("/v1/messages", {"vllm_xargs": {"steer": 1}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_what_cannot_be_honoured_is_refused_by_name(scripted, path, fields):
    error, name = refusal(scripted, path, **fields), next(iter(fields))
    assert error["param"] == name and (name in error["message"] or list(fields[name])[-1] in error["message"])


@pytest.mark.parametrize("path", ROUTES)
def test_vllm_s_defaults_may_be_spelt_out(scripted, path):
    defaults = {
        "use_beam_search": False,
        "length_penalty": 1.0,
        "best_of": 1,
        "echo": False,
        "bad_words": [],
        "allowed_token_ids": None,
        "thinking_token_budget": -1,
        "include_reasoning": True,
        "spaces_between_special_tokens": True,
        "watermarking": False,
        "vllm_xargs": {},
        "session_id": "one",
        "stream_interval": 4,
    }
    assert text(scripted, path, **defaults) == "a red fox"
