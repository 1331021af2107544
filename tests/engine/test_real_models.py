"""Real weights: the text that Transformers gives, and what the 8-bit modes cost in perplexity."""

from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from tests.checkpoints import GPT2, GRANITE_MOE, SMOL, download
from tests.engine.driving import generate, oracle, run, values
from tests.servers import serve

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Paging lets an operating system give each program its own view of memory. It divides memory into pages and",
]


def fetch(model):
    folder = download(model)
    return folder, Tokenizer.from_file(f"{folder}/tokenizer.json")


@pytest.mark.parametrize("model", [SMOL, *(pytest.param(name, marks=pytest.mark.slow) for name in (GPT2, GRANITE_MOE))])
@pytest.mark.timeout(900)
def test_greedy_text_matches_transformers(load, model):
    folder, tokenizer = fetch(model)
    prompts, reference, expected = [tokenizer.encode(text).ids for text in PROMPTS], oracle(folder), []
    for ids in prompts:
        whole = reference.generate(torch.tensor([ids]), max_new_tokens=16, do_sample=False, eos_token_id=None)
        expected.append(whole[0, len(ids) :].tolist())
    del reference

    engine = load(folder)
    assert [generate(engine, [ids], max_tokens=16)[0] for ids in prompts] == expected  # alone
    assert generate(engine, prompts, max_tokens=16) == expected  # batched, and from the prefix cache
    assert engine.stats().prefix_hit_tokens == 16
    engine = load(folder, max_num_batched_tokens=7, num_blocks=4)
    assert generate(engine, prompts, max_tokens=16) == expected  # chunked and preempted
    assert engine.stats().preemptions


@pytest.mark.slow
def test_a_real_mixture_of_experts_is_served_on_a_cpu():
    question = {"role": "user", "content": "What is the capital of Japan? Answer in one word."}
    with serve(download(GRANITE_MOE), "--device", "cpu") as server:
        reply = server.post("/v1/chat/completions", messages=[question], temperature=0, max_tokens=30).json()
    assert "Tokyo" in reply["choices"][0]["message"]["content"]
    assert reply["choices"][0]["finish_reason"] == "stop"


@pytest.mark.slow
def test_eight_bit_modes_keep_perplexity(load, device):
    """With fp8 simulated in Transformers it rises by 1.4% or 2.2% on this text, by the way that ties are rounded."""
    folder, tokenizer = fetch(SMOL)
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    tokens = tokenizer.encode(text).ids[: 2000 if device == "cuda" else 400]

    def perplexity(**settings):
        (update,) = run(load(folder, dtype="auto", **settings), [tokens], score_from=1, max_tokens=0)
        return (-values(update).mean()).exp().item()

    plain = perplexity()
    assert plain < 20
    assert perplexity() == plain  # so a result that differs shows that the setting took effect
    assert plain != perplexity(kv_cache_dtype="int8") < 1.01 * plain
    assert plain != perplexity(quantization="fp8" if device == "cuda" else "int8") < 1.03 * plain
