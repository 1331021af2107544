"""Clef's head in the engine, against Cloudflare's code."""

import pytest
import torch

from paged_inference_engine import Engine, Request, RequestError, Sampling, SetupError
from paged_inference_engine.api import Question, Questions
from paged_inference_engine.ops.weight import Weight
from tests.clef import clef_oracle, cloudflare, tiny_clef
from tests.engine.driving import assert_failed, poisoned, prompt
from tests.quantizing import compress

NO_TOKENS = Sampling(max_tokens=0)


@pytest.fixture(scope="module")
def clef(tmp_path_factory):
    return tiny_clef(tmp_path_factory.mktemp("clef"))


def asking(name, state, seed):
    at = len(state)
    questions = [
        Question("score", (at + 2, at + 9), [(at + 10, at + 11), (at + 12, at + 30), (at + 30, at + 33)]),
        Question("noul", (at + 35, at + 36), [(at + 37, at + 41), (at + 42, at + 45)]),
        Question("choice", (at + 46, at + 50), [(at + 51, at + 55)]),
    ][seed % 3 :]
    return Request(name, state + prompt(60, seed), NO_TOKENS, pooling=Questions(questions, state_end=at))


def expected_logits(model, request):
    theirs = cloudflare()
    questions = [
        theirs.EncodedQuestion("", theirs.QUESTION_TYPES[each.kind], each.wording, tuple(each.options), ())
        for each in request.pooling.questions
    ]
    record = theirs.EncodedRecord(tuple(request.tokens), tuple(questions), "")
    return torch.cat(model(theirs.collate_records([record], 0, torch.device("cpu")))[0]).float()


def decide(engine, requests):
    """Each request's logits, and its cached tokens."""
    for request in requests:
        engine.add(request)
    updates = engine.run_until_done()
    return [torch.tensor(updates[each.id].pooled) for each in requests], [updates[each.id].cached for each in requests]


def test_an_overflow_is_an_error_and_not_an_even_chance(load, clef):
    engine = poisoned(load(clef), 2)
    engine.add(asking("spoilt", [5, 2, 6], 0))
    assert_failed(engine.run_until_done()["spoilt"], [])


def test_batched_chunked_and_cached_requests_match_cloudflare(load, clef):
    engine, model = load(clef, max_num_batched_tokens=100, warmup=True), clef_oracle(clef)
    states = [prompt(250, 9), prompt(250, 9), [], prompt(250, 9), prompt(17, 8)]
    requests = [asking(str(seed), state, seed) for seed, state in enumerate(states)]
    logits, cached = decide(engine, requests)
    assert cached == [0, 240, 0, 240, 0]
    for request, actual in zip(requests, logits, strict=True):
        torch.testing.assert_close(actual, expected_logits(model, request), atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["nvfp4", "fp8-channel"])
def test_of_a_quantised_head_only_the_options_rows_are_decoded(load, clef, tmp_path, monkeypatch, kind):
    packed, twin = compress(clef, tmp_path, {"lm_head": kind})
    decoded_rows, dequantize = [], Weight.dequantize

    def counting(weight):
        if weight.format != "float":
            decoded_rows.append(weight.outputs)
        return dequantize(weight)

    monkeypatch.setattr(Weight, "dequantize", counting)
    request = asking("only", prompt(20, 1), 0)
    (logits,), _ = decide(load(packed), [request])
    torch.testing.assert_close(logits, expected_logits(clef_oracle(twin), request), atol=2e-4, rtol=0)
    assert decoded_rows == [sum(end - start for each in request.pooling.questions for start, end in each.options)]


@pytest.mark.slow
def test_bfloat16_is_as_near_to_float32_as_cloudflares_own(load, clef):
    requests, model = [asking(str(seed), prompt(100, seed), 3 * seed) for seed in range(12)], clef_oracle(clef)
    ours = torch.cat(decide(load(clef, dtype="bfloat16"), requests)[0])
    exact = torch.cat([expected_logits(model, request) for request in requests])
    theirs = torch.cat([expected_logits(model.bfloat16(), request) for request in requests])
    assert (ours - exact).abs().mean() < 1.5 * (theirs - exact).abs().mean() < exact.std() / 5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pooling": None}, "decision model"),
        ({"sampling": Sampling(max_tokens=1)}, "decision model"),
        ({"score_from": 1}, "decision model"),
        ({"pooling": Questions([], 0)}, "there must be a question"),
        ({"pooling": Questions([Question("noul", (0, 1), [])], 0)}, "must have an option"),
        ({"pooling": Questions([Question("noul", (1, 1), [(1, 2)])], 0)}, "none be empty"),
        ({"pooling": Questions([Question("noul", (0, 1), [(1, 4)])], 0)}, "follow the state in order"),
        ({"pooling": Questions([Question("noul", (0, 1), [(1, 2)])], 9)}, "follow the state in order"),
    ],
)
def test_what_the_head_cannot_answer_is_refused(load, clef, fields, message):
    good = {"sampling": NO_TOKENS, "pooling": Questions([Question("noul", (0, 1), [(1, 2)])], 0)}
    with pytest.raises(RequestError, match=message):
        load(clef).add(Request("bad", [5, 6, 7], **good | fields))


def test_a_model_without_the_head_refuses_questions(load, tiny):
    with pytest.raises(RequestError, match="no head that decides"):
        load(tiny()).add(asking("bad", [], 0))


def test_a_head_for_another_backbone_is_refused_before_the_download(edited):
    folder = edited("qwen3_5")
    head = '{"hidden_size": 4096, "width": 8, "routing_layers": 1, "layers": 1, "heads": 2, "feedforward": 8}'
    (folder / "joint_head_config.json").write_text(head)
    with pytest.raises(SetupError, match="hidden_size 4096, but the model beside it has 96"):
        Engine.check(folder)
