"""Sampling through the whole engine, against Transformers' logits and its logits processors."""

import math
from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from paged_inference_engine import Request, RequestError, Sampling
from tests.engine.driving import generate, oracle, prompt, run, values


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
    for token, (value, top) in zip(filtered.tokens, filtered.logprobs, strict=True):
        assert top[0] == (token, value)
        assert [math.isfinite(other) for _, other in top] == [True] * 4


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
