"""Short ways to run an engine, and the same questions put to Transformers."""

import random

import torch
from transformers import AutoModelForCausalLM

from paged_inference_engine import Request, Sampling


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 300), k=length)


def run(engine, prompts, score_from=None, **sampling):
    """Greedy and past any end token, unless told otherwise. Checks that every block comes back."""
    sampling = Sampling(**{"temperature": 0, "max_tokens": 12, "ignore_eos": True} | sampling)
    for index, tokens in enumerate(prompts):
        engine.add(Request(str(index), tokens, sampling, score_from=score_from))
    done = engine.run_until_done()
    assert engine.stats().free_blocks == engine.stats().total_blocks
    return [done[str(index)] for index in range(len(prompts))]


def generate(engine, prompts, **sampling):
    return [update.tokens for update in run(engine, prompts, **sampling)]


def values(update):
    return torch.tensor([logprob.value for logprob in update.logprobs])


def oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def assert_logprobs_match(engine, model, tolerance=2e-4):
    """Scored prompts, then decodes, of three lengths in one batch: each token and the 20 likeliest in its place."""
    prompts = [prompt(length, length) for length in (1, 19, 83)]
    for tokens, update in zip(prompts, run(engine, prompts, score_from=1, logprobs=20), strict=True):
        whole = torch.tensor(tokens[:1] + update.tokens)
        assert whole[: len(tokens)].tolist() == tokens
        expected = model(whole[None]).logits[0, :-1].log_softmax(1)
        ids, top = torch.tensor([logprob.top for logprob in update.logprobs]).unbind(2)
        torch.testing.assert_close(values(update), expected.gather(1, whole[1:, None])[:, 0], atol=tolerance, rtol=0)
        torch.testing.assert_close(top, expected.gather(1, ids.long()), atol=tolerance, rtol=0)
        torch.testing.assert_close(top, expected.topk(20).values, atol=tolerance, rtol=0)
