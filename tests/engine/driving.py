"""Short ways to run an engine, and the same questions put to Transformers."""

import random

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from paged_inference_engine import Request, Sampling
from paged_inference_engine.api import PoolingParams
from tests.checkpoints import model_class


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 300), k=length)


def run(engine, prompts, score_from=None, may_fail=False, **sampling):
    """Greedy and past any end token, unless told otherwise. Checks that every block comes back."""
    sampling = Sampling(**{"temperature": 0, "max_tokens": 12, "ignore_eos": True} | sampling)
    for index, tokens in enumerate(prompts):
        engine.add(Request(str(index), tokens, sampling, score_from=score_from))
    done = engine.run_until_done()
    assert may_fail or not any(update.error for update in done.values())
    assert engine.stats().free_blocks == engine.stats().total_blocks
    return [done[str(index)] for index in range(len(prompts))]


def generate(engine, prompts, **sampling):
    return [update.tokens for update in run(engine, prompts, **sampling)]


def pooled_values(engine, prompts, adapter=None, **params):
    for index, tokens in enumerate(prompts):
        engine.add(
            Request(str(index), tokens, Sampling(max_tokens=0), pooling=PoolingParams(**params), adapter=adapter)
        )
    updates = engine.run_until_done()
    return torch.tensor([updates[str(index)].pooled for index in range(len(prompts))])


def poisoned(engine, token):
    """Makes the model overflow on one token. Weights that are not finite would be refused as they are read."""
    with torch.inference_mode():
        engine._runner._rank.model.embedding[token] = torch.inf
    return engine


def overflowing(folder, *, token, layer, matrix):
    """Edits a Llama so that one token has a finite hidden state, but a last K or V head that is out of range.

    Only that token has channel 0, and nothing else writes to it.
    """
    path = folder / "model.safetensors"
    weights = load_file(path)
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[0] = 0
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.embed_tokens.weight"][token, 0] = 100
    weights[f"model.layers.{layer}.self_attn.{matrix}_proj.weight"][-1, 0] = 60_000
    save_file(weights, path)
    return folder


def assert_failed(update, tokens):
    """The model was at fault, after these tokens."""
    assert (update.tokens, update.finish, update.fault, update.pooled) == (tokens, "error", "model", None)
    assert "NaN" in update.error


def values(update):
    return torch.tensor([logprob.value for logprob in update.logprobs])


def oracle(folder):
    family = AutoConfig.from_pretrained(folder).model_type
    return model_class(family).from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def assert_logprobs_match(engine, model, tolerance=2e-4, lengths=(1, 19, 83)):
    """Scored prompts, then decodes, of several lengths in one batch."""
    prompts = [prompt(length, length) for length in lengths]
    for tokens, update in zip(prompts, run(engine, prompts, score_from=1, logprobs=20), strict=True):
        assert update.tokens[: len(tokens) - 1] == tokens[1:]
        assert_update_matches(tokens[:1], update, model, tolerance)


def assert_update_matches(before, update, model, tolerance=2e-4):
    """Each token that follows `before`, and the 20 likeliest in its place."""
    expected = expected_logprobs(before, update, model)
    ids, top = torch.tensor([logprob.top for logprob in update.logprobs]).unbind(2)
    own = expected.gather(1, torch.tensor(update.tokens)[:, None])[:, 0]
    torch.testing.assert_close(values(update), own, atol=tolerance, rtol=0)
    torch.testing.assert_close(top, expected.gather(1, ids.long()), atol=tolerance, rtol=0)
    torch.testing.assert_close(top, expected.topk(20).values, atol=tolerance, rtol=0)


def expected_logprobs(before, update, model):
    whole = torch.tensor([before + update.tokens], device=model.device)
    return model(whole).logits[0, len(before) - 1 : -1].float().log_softmax(1).cpu()


def typical_error(engine, model, streams=3):
    """The median error of a logprob. Where rounding makes a row choose another expert, its own error is large."""
    prompts, errors = [prompt(20 + 30 * seed % 100, seed) for seed in range(streams)], []
    for tokens, update in zip(prompts, run(engine, prompts, score_from=1, logprobs=0, max_tokens=40), strict=True):
        expected = expected_logprobs(tokens[:1], update, model).gather(1, torch.tensor(update.tokens)[:, None])[:, 0]
        errors.append((values(update) - expected).abs().tensor_split([len(tokens)]))
    return max(torch.cat(scored_or_decoded).median().item() for scored_or_decoded in zip(*errors, strict=True))
