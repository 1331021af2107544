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


def assert_greedy(folder, prompts, replies):
    """Each token must be the one that Transformers finds likeliest, which one pass over the whole text shows."""
    reference = oracle(folder)
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = reference(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        assert len(reply) == 16 and logits.argmax(1).tolist() == reply


@pytest.mark.parametrize("model", [SMOL, *(pytest.param(name, marks=pytest.mark.slow) for name in (GPT2, GRANITE_MOE))])
@pytest.mark.timeout(900)
def test_greedy_text_matches_transformers(load, device, model):
    if (model, device) == (GRANITE_MOE, "cpu"):
        pytest.skip("needs a GPU: the next test compares it on a CPU")
    folder, tokenizer = fetch(model)
    prompts = [tokenizer.encode(text).ids for text in PROMPTS]
    engine = load(folder)
    alone = [generate(engine, [ids], max_tokens=16)[0] for ids in prompts]
    assert generate(engine, prompts, max_tokens=16) == alone  # batched, and from the prefix cache
    assert engine.stats().prefix_hit_tokens == 16
    engine = load(folder, max_num_batched_tokens=7, num_blocks=4)
    assert generate(engine, prompts, max_tokens=16) == alone  # chunked and preempted
    assert engine.stats().preemptions
    del engine
    assert_greedy(folder, prompts, alone)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_real_mixture_of_experts_is_served_on_a_cpu_and_matches_transformers():
    folder, tokenizer = fetch(GRANITE_MOE)
    prompts = [tokenizer.encode(text).ids for text in PROMPTS]
    greedy = {"temperature": 0, "max_tokens": 16}
    question = {"role": "user", "content": "What is the capital of Japan? Answer in one word."}
    with serve(folder, "--device", "cpu", "--dtype", "float32", "--no-warmup") as server:
        batch = server.post("/v1/completions", prompt=prompts, ignore_eos=True, return_token_ids=True, **greedy).json()
        reply = server.post("/v1/chat/completions", messages=[question], **greedy).json()
    assert_greedy(folder, prompts, [choice["token_ids"] for choice in batch["choices"]])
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
