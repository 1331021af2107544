"""Sampling through the whole engine, against Transformers' logits and its logits processors."""

import math
from collections import Counter
from itertools import product

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from paged_inference_engine import Request, RequestError, Sampling
from tests.engine.driving import assert_failed, generate, oracle, prompt, run, values


@pytest.fixture(scope="module")
def engine(load, tiny):
    return load(tiny(), num_blocks=512, max_num_seqs=256)


@pytest.fixture(scope="module")
def logits_after(tiny):
    model = oracle(tiny())
    return lambda tokens: model(torch.tensor([tokens])).logits[:, -1]


@pytest.mark.parametrize(
    ("sampling", "warpers"),
    [
        ({}, []),
        ({"top_k": 6}, [TopKLogitsWarper(6)]),
        ({"top_p": 0.5}, [TopPLogitsWarper(0.5)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"top_k": 12, "top_p": 0.7}, [TopKLogitsWarper(12), TopPLogitsWarper(0.7)]),
    ],
)
def test_draws_follow_the_distribution(engine, logits_after, sampling, warpers):
    draws, scores = 1500, logits_after([5]) / 0.7
    for warper in warpers:
        scores = warper(None, scores)
    for seed in range(draws):
        engine.add(Request(str(seed), [5], Sampling(max_tokens=1, temperature=0.7, seed=seed, **sampling)))
    counts = Counter(update.tokens[0] for update in engine.run_until_done().values())
    for token, chance in enumerate(scores.softmax(1)[0].tolist()):
        assert abs(counts[token] - draws * chance) <= 4 * math.sqrt(draws * chance) + 3 * (chance > 0)


@pytest.mark.parametrize("seed", [0, -1, 2**63 - 1, -(2**63)])
def test_a_seed_repeats_in_any_batch_and_after_a_resume(engine, seed):
    sampling = {"temperature": 1.5, "top_p": 0.95, "frequency_penalty": 1.0, "seed": seed, "max_tokens": 20}
    (alone,) = generate(engine, [prompt(9)], **sampling)
    assert generate(engine, [prompt(40, 1), prompt(9)], **sampling)[1] == alone
    assert generate(engine, [prompt(9)], **sampling | {"seed": seed ^ 2**40}) != [alone]
    engine.add(Request("resumed", prompt(9) + alone[:8], Sampling(ignore_eos=True, **sampling), prompt_len=9))
    assert engine.run_until_done()["resumed"].tokens == alone[8:]


def test_without_a_seed_requests_differ(engine):
    first, second = generate(engine, [[5], [5]], temperature=2.0)
    assert first != second


@pytest.mark.parametrize("sampling", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-40}])
def test_the_ends_of_each_range_are_greedy(engine, sampling):
    assert generate(engine, [prompt(9)], **{"temperature": 1.0} | sampling) == generate(engine, [prompt(9)])


def test_a_huge_top_k_is_no_limit(engine):
    seeded = {"temperature": 1.0, "seed": 1}
    assert generate(engine, [[5]], top_k=5_000_000_000, **seeded) == generate(engine, [[5]], **seeded)


@pytest.mark.parametrize(
    ("repetition", "presence", "frequency"), [(1.8, 0, 0), (1, -2, 0), (1, 0, -0.6), (0.7, 1, 0.4)]
)
def test_penalties_and_bias(engine, logits_after, repetition, presence, frequency):
    prompts, bias = [prompt(70), prompt(6, 1)], {17: 3.0, 18: -100.0}
    penalties = {"repetition_penalty": repetition, "presence_penalty": presence, "frequency_penalty": frequency}
    replies = generate(engine, prompts, logit_bias=bias, max_tokens=20, **penalties)
    assert replies != generate(engine, prompts, logit_bias=bias, max_tokens=20)
    for given, reply in zip(prompts, replies, strict=True):
        for count, token in enumerate(reply):
            scores = logits_after(given + reply[:count])[0]
            for seen in set(given + reply[:count]):
                scores[seen] *= 1 / repetition if scores[seen] > 0 else repetition
                scores[seen] -= presence * (seen in reply[:count]) + frequency * reply[:count].count(seen)
            scores[list(bias)] += torch.tensor(list(bias.values()))
            assert scores.argmax() == token


def test_stopping(engine):
    (plain,) = generate(engine, [prompt(9)])
    (stopped,) = run(engine, [prompt(9)], stop_token_ids=[plain[4]])
    assert (stopped.tokens, stopped.finish) == (plain[: plain.index(plain[4]) + 1], "stop")
    eager = {"logit_bias": {2: 100}, "ignore_eos": False}
    assert generate(engine, [prompt(9)], **eager) == [[2]]
    (held,) = generate(engine, [prompt(9)], min_tokens=5, **eager)
    assert held.index(2) == 5 == len(held) - 1


def test_logprobs_are_finite_and_ignore_the_filters(engine):
    (plain,), (filtered,) = (run(engine, [[5]], logprobs=4, **more) for more in ({}, {"top_k": 1, "temperature": 0.5}))
    assert filtered.logprobs == plain.logprobs
    for token, (value, top, _) in zip(filtered.tokens, filtered.logprobs, strict=True):
        assert top[0] == (token, value)
        assert [math.isfinite(other) for _, other in top] == [True] * 4


MODES = ("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits")
FILTERS = [
    ({}, []),
    ({"top_k": 6}, [TopKLogitsWarper(6)]),
    ({"top_k": 1}, [TopKLogitsWarper(1)]),
    ({"top_k": 2**40}, []),
    ({"top_p": 0.5}, [TopPLogitsWarper(0.5)]),
    ({"top_p": 0}, [TopKLogitsWarper(1)]),
    ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
    ({"top_k": 12, "top_p": 0.7, "min_p": 0.3}, [TopKLogitsWarper(12), TopPLogitsWarper(0.7), MinPLogitsWarper(0.3)]),
]


def assert_reports(logprob, token, scores):
    """Compares a token's value and rank, and all of its alternatives, with the expected scores of its position."""
    assert logprob.rank == (scores >= scores[token]).sum()
    scores = scores.clamp(min=-9999).tolist()
    assert logprob.value == pytest.approx(scores[token], abs=1e-3)
    assert dict(logprob.top) == pytest.approx(dict(enumerate(scores)), abs=1e-3)


def test_each_mode_reports_its_own_values_in_one_batch(engine, logits_after):
    """More rows are filtered than are sorted at a time. The prompt's values are raw in every mode."""
    given = prompt(3)
    cases = list(product(FILTERS, (0, 0.6, 1, 1.7), MODES))
    for seed, ((filters, _), temperature, mode) in enumerate(cases):
        fields = {"temperature": temperature, "logit_bias": {17: 3.0}, "seed": seed, **filters}
        sampling = Sampling(max_tokens=1, logprobs=1024, logprobs_mode=mode, **fields)
        engine.add(Request(str(seed), given, sampling, score_from=2))
        engine.add(Request(f"silent {seed}", given, Sampling(max_tokens=1, **fields)))
    done = engine.run_until_done()

    of_prompt, of_reply = logits_after(given[:2]), logits_after(given)
    for seed, ((_, warpers), temperature, mode) in enumerate(cases):
        scores = of_reply.clone()
        if mode.startswith("processed"):
            scores[0, 17] += 3
            scores /= temperature or 1
            for warper in warpers if temperature else ():
                scores = warper(None, scores)
        expected = torch.cat([of_prompt, scores])
        if mode.endswith("logprobs"):
            expected = expected.log_softmax(1)
        update = done[str(seed)]
        assert update.tokens[1:] == done[f"silent {seed}"].tokens
        for logprob, token, row in zip(update.logprobs, update.tokens, expected, strict=True):
            assert_reports(logprob, token, row)


def test_processed_logprobs_are_those_of_the_tokens_that_a_constraint_allows(engine):
    sampling = Sampling(top_p=0.5, min_tokens=9, logprobs=2, logprobs_mode="processed_logprobs")
    engine.add(Request("spelt", [5], sampling, constraint=Spelling([299, 8, 2])))
    logprobs = engine.run_until_done()["spelt"].logprobs
    assert [(each.value, each.rank, each.top[1][1]) for each in logprobs] == [(0, 1, -9999)] * 3


def test_drafts_leave_processed_logprobs_as_they_are(engine, load, tiny):
    drafting = load(tiny(), speculative_tokens=3)
    sampling = {"temperature": 0.05, "top_k": 3, "seed": 0, "max_tokens": 40}
    (plain,), (drafted,) = (
        run(each, [[5, 6] * 8], logprobs=0, logprobs_mode="processed_logprobs", **sampling)
        for each in (engine, drafting)
    )
    assert drafted.tokens == plain.tokens and drafting.stats().accepted_tokens > 0
    torch.testing.assert_close(values(drafted), values(plain), atol=1e-2, rtol=0)


def with_logits(monkeypatch, engine, edit):
    decoder = type(engine._runner._rank.model)
    logits = decoder.logits
    monkeypatch.setattr(decoder, "logits", lambda *arguments: edit(logits(*arguments)))


@pytest.mark.parametrize(("top_k", "survivors"), [(2, 300), (1, 1)])
def test_ties_share_the_last_of_their_ranks_and_survive_unless_the_draw_is_greedy(
    engine, monkeypatch, top_k, survivors
):
    with_logits(monkeypatch, engine, torch.zeros_like)
    (update,) = run(engine, [[5]], temperature=1, top_k=top_k, logprobs=0, logprobs_mode="processed_logprobs")
    assert {each.rank for each in update.logprobs} == {survivors}
    assert values(update).tolist() == pytest.approx([-math.log(survivors)] * 12)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("mode", MODES)
def test_a_bad_logit_of_another_token_fails_a_request_in_every_mode(engine, monkeypatch, device, mode, bad):
    column = torch.tensor([200], device=device)
    with_logits(monkeypatch, engine, lambda logits: logits.index_fill_(1, column, bad))
    asked = {"logprobs": 0, "logprobs_mode": mode, "may_fail": True}
    assert_failed(*run(engine, [[5, 6]], score_from=1, max_tokens=0, **asked), [])
    assert_failed(*run(engine, [[5, 6]], temperature=1, top_p=0.9, **asked), [])


def test_a_prompt_is_scored_in_full_even_when_it_is_cached(engine):
    first, second = (run(engine, [prompt(370, 3)], score_from=1, max_tokens=0, logprobs=1)[0] for _ in range(2))
    assert (first.tokens, first.finish) == (prompt(370, 3)[1:], "length")
    torch.testing.assert_close(values(second), values(first))
    (tail,) = run(engine, [prompt(370, 3)], score_from=48, max_tokens=0)
    assert tail.cached == 32
    torch.testing.assert_close(values(tail), values(first)[47:], atol=1e-4, rtol=0)


class Spelling:
    """Allows only the next of `tokens`, and gives up where that is None."""

    def __init__(self, tokens):
        self.left = list(tokens)

    def mask(self):
        if self.left[0] is None:
            raise RequestError("too hard", "schema")
        return (1 << self.left[0]).to_bytes(self.left[0] // 8 + 1, "little")

    def advance(self, token):
        self.left.remove(token)
        return not self.left


def test_a_constraint_decides_and_fails_alone(engine):
    (plain,) = generate(engine, [[5]])
    engine.add(Request("spelt", [5], Sampling(top_p=0.5, min_tokens=9), constraint=Spelling([299, 0, 8, 2])))
    engine.add(Request("broken", [5], constraint=Spelling([7, None])))
    engine.add(Request("free", [5], Sampling(temperature=0, max_tokens=12, ignore_eos=True)))
    done = engine.run_until_done()
    assert (done["spelt"].tokens, done["spelt"].finish) == ([299, 0, 8, 2], "stop")
    assert (done["broken"].tokens, done["broken"].finish, done["broken"].error) == ([7], "error", "too hard")
    assert done["free"].tokens == plain
