"""Compares what a head from `train_head` gains in a step through `paged serve` with what its oracle gains.

python -m benchmarks.head_acceptance MODEL FOLDER [flags of paged serve]

The oracle is the head's own training pass in the speculators library, over the replies that the server gave.
"""

import statistics
import sys
import time

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.train_head import DRAFTS, REPLY_TOKENS, as_prompt, draft_logits, import_speculators, questions, read
from tests.servers import Server

PROMPTS = 12
PASSES = 3  # A pass takes about a second on a GPU, so the rate is the median of several.


def ask(server: Server, prompts: list[list[int]], passes: int = PASSES) -> tuple[list[list[int]], float, float]:
    """Sends the prompts one after another. Returns the replies, the tokens that a step gained, and the rate."""

    def counts() -> list[float]:
        return [sum(server.series(f"paged_{name}_total")) for name in ("drafted_spans", "accepted_tokens")]

    def reply_to(prompt: list[int]) -> list[int]:
        body = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "temperature": 0, "return_token_ids": True}
        return server.post("/v1/completions", **body).json()["choices"][0]["token_ids"]

    before = counts()
    rates = []
    for _ in range(passes):
        started = time.perf_counter()
        replies = [reply_to(prompt) for prompt in prompts]
        rates.append(sum(map(len, replies)) / (time.perf_counter() - started))
    spans, accepted = (now - earlier for now, earlier in zip(counts(), before, strict=True))
    return replies, 1 + accepted / max(spans, 1), statistics.median(rates)


@torch.no_grad()
def oracle_length(target, head, prompts: list[list[int]], replies: list[list[int]]) -> float:
    """Walks along each reply as the engine does, and returns the mean number of tokens that a step gains."""
    steps = 0
    gained = 0
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = prompt + reply
        joined_taps, _ = read(target, head.target_layer_ids, tokens)
        chosen = [logits.argmax(1) for logits in draft_logits(head, joined_taps, tokens)]
        drafts = torch.stack([each + head.d2t[each] for each in chosen], 1).tolist()
        length = len(prompt) + 1
        while length + 1 < len(tokens):
            accepted = 0
            for draft, token in zip(drafts[length - 2], tokens[length:-1], strict=False):
                if draft != token:
                    break
                accepted += 1
            length += 1 + accepted
            gained += 1 + accepted
            steps += 1
    return gained / steps


def main(model: str, folder: str, *flags: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    target = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    config = import_speculators().Eagle3SpeculatorConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    head = import_speculators().Eagle3DraftModel(config)  # Its `from_pretrained` would fetch the target again.
    unread = head.load_state_dict(load_file(f"{folder}/model.safetensors"), strict=False)
    assert all(name.startswith("verifier_") for name in unread.missing_keys) and not unread.unexpected_keys
    prompts = [as_prompt(tokenizer, question) for question in questions(held_out=True)[:PROMPTS]]

    def serve(*own_flags: object) -> Server:
        return Server("serve", model, "--draft", folder, *own_flags, *flags).wait_ready()

    with serve("--speculative-tokens", DRAFTS, "--no-enable-prefix-caching") as server:
        replies, length, rate = ask(server, prompts)
    print(f"oracle: {oracle_length(target, head, prompts, replies):.3f} tokens a step")
    print(f"{DRAFTS} drafts: {length:.3f} tokens a step, {rate:.1f} tokens/s")
    with serve("--speculative-tokens", DRAFTS) as server:
        ask(server, prompts, passes=1)
        print(f"from the prefix cache: {ask(server, prompts, passes=1)[1]:.3f} tokens a step")
    for name, own_flags in ("no drafts", ["--speculative-tokens", 0]), ("the engine's choice", []):
        with serve(*own_flags, "--no-enable-prefix-caching") as server:
            own_replies, _, rate = ask(server, prompts)
        equal = sum(own == reply for own, reply in zip(own_replies, replies, strict=True))
        print(f"{name}: {rate:.1f} tokens/s, and {equal} of {PROMPTS} replies are the same")


if __name__ == "__main__":
    main(*sys.argv[1:])
