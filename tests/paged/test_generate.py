"""`LLM.generate`, on a model that says what the test needs it to."""

import json
import math
import weakref
from dataclasses import asdict

import pytest

from paged import LLM
from paged_inference_engine import RequestError
from tests.frontend.clients import MOVE, PING, POINT, say
from tests.frontend.scripted import EOS, scripted_checkpoint

TOOLS = [{"type": "function", "function": function} for function in (PING, MOVE)]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = scripted_checkpoint(tmp_path_factory.mktemp("scripted"))
    with LLM(folder, device="cpu", num_blocks=256, warmup=False) as llm:
        yield llm
        assert not llm.engine.busy


def test_a_record_has_the_text_its_tokens_and_their_logprobs(llm):
    (result,) = llm.generate("@fox", logprobs=2, prompt_logprobs=1)
    (choice,) = result.choices
    assert (result.text, choice.finish_reason, choice.tokens[3:], choice.error) == ("a red fox", "stop", [EOS], None)
    assert [(len(each.top), each.top[0][0]) for each in choice.logprobs] == [(2, token) for token in choice.tokens]
    assert all(math.exp(each.value) > 0.99 for each in choice.logprobs)
    first, *scores = result.prompt_logprobs
    assert first is None and [len(each.top) for each in scores] == [1] * (len(result.prompt_tokens) - 1)
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (len(result.prompt_tokens), 4)
    (again,) = llm.generate(result.prompt_tokens)
    assert again.text == "a red fox" and again.usage.cached_tokens > 0
    assert again.prompt_logprobs is None and again.choices[0].logprobs is None
    assert json.loads(json.dumps(asdict(result)))["choices"][0]["text"] == "a red fox"


def test_each_prompt_has_its_own_sampling_over_the_shared(llm):
    prompts = ["@loop", say("@loop"), "@fox", "@fox", "@fox"]
    own = [{}, {"max_tokens": 1}, {"stop": "ed"}, {"bad_words": ["fox"]}, {"max_tokens": 0, "prompt_logprobs": 0}]
    results = llm.generate(iter(prompts), iter(own), max_tokens=3)
    assert [result.text for result in results[:3]] == ["lalala", "la", "a r"]
    assert [result.choices[0].finish_reason for result in results[:3]] == ["length", "length", "stop"]
    assert results[3].text.startswith("a red") and "fox" not in results[3].text
    assert results[4].choices[0].tokens == [] and len(results[4].prompt_logprobs) == len(results[4].prompt_tokens)
    assert llm.generate([]) == []


def test_choices_are_seeded_as_the_server_s_are(llm):
    noisy = {"temperature": 100, "max_tokens": 6, "ignore_eos": True}
    (result,) = llm.generate("@fox", n=3, seed=5, **noisy)
    singles = llm.generate(["@fox"] * 3, [{"seed": seed} for seed in (5, 6, 7)], **noisy)
    assert [choice.tokens for choice in result.choices] == [single.choices[0].tokens for single in singles]
    assert len({tuple(choice.tokens) for choice in result.choices}) == 3 and result.usage.completion_tokens == 18


def test_schemas_thoughts_and_calls(llm):
    point = {"type": "json_schema", "json_schema": {"schema": POINT}}
    forced = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "ping"}}}
    own = [{"response_format": point}, {}, {"tools": TOOLS}, forced]
    shaped, thought, called, made = (r.choices[0] for r in llm.generate(["@fox", "@think", "@tools", "@tools"], own))
    assert json.loads(shaped.text)["x"] in range(10)
    assert (thought.reasoning.strip(), thought.text) == ("One and one.", "Two!")
    assert (called.text.strip(), called.finish_reason) == ("On it.", "tool_calls")
    assert [(c.name, json.loads(c.arguments)) for c in called.tool_calls] == [("ping", {}), ("move", {"to": {"x": 3}})]
    assert (made.text, [call.name for call in made.tool_calls]) == ("", ["ping"])
    assert "<think>" in llm.generate_text("@think")
    assert llm.generate_text("@fox", raw=True, structured_outputs={"choice": ["no"]}) == "no"


def test_a_reply_that_fails_midway_fails_alone(llm):
    cornered = {"guided_regex": "a red fox", "bad_words": ["fox", "f", "fo", " red", "r"]}
    failed, whole = llm.generate(["@fox", "@fox"], [cornered, {}])
    assert failed.choices[0].finish_reason == "error" and "no token" in failed.choices[0].error
    assert whole.text == "a red fox"
    with pytest.raises(RuntimeError, match="no token"):
        llm.generate_text("@fox", **cornered)


@pytest.mark.parametrize(
    ("prompt", "own", "message"),
    [
        ("@sky" * 5000, {}, "prompt is too long"),
        (None, {}, "not NoneType"),
        ([9999], {}, "token id"),
        ([{"content": "Hi"}], {}, "list of dicts"),
        (say("\ud800"), {}, "surrogates"),
        ("Hi", {"temprature": 0}, "temprature"),
        ("Hi", {"guided_regex": "(a"}, "guided_regex"),
        ([5], {"tools": TOOLS}, "chat template"),
    ],
    ids=range(8),
)
def test_a_bad_row_is_named_before_any_runs(llm, prompt, own, message):
    with pytest.raises(RequestError, match=rf"(?s)^prompts\[2\]: .*{message}"):
        llm.generate(["@fox", "@fox", prompt], [{}, {}, own])


def test_sampling_must_match_the_prompts(llm):
    for sampling in [{}], object():
        with pytest.raises(RequestError, match="each of the 2 prompts"):
            llm.generate(["a", "b"], sampling)


def test_dropping_an_llm_lets_go_of_its_engine_at_once(tmp_path):
    llm = LLM(scripted_checkpoint(tmp_path), device="cpu", num_blocks=16, warmup=False)
    llm.generate("@fox", guided_choice=["a"])
    engine = weakref.ref(llm.engine)
    del llm
    assert engine() is None
