"""Compares what a head from `train_head` gains in a step through `paged serve` with what its oracle gains.

python -m benchmarks.head_acceptance MODEL FOLDER [flags of paged serve]

The oracle is the head's own training pass in the speculators library, over the replies that the server gave.
"""

import statistics
import sys
import time
from contextlib import ExitStack
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.train_head import DRAFTS, REPLY_TOKENS, as_prompt, draft_logits, import_speculators, questions, read
from tests.servers import Server

PROMPTS = 12
PASSES = 5  # A pass takes about a second on a GPU, and the host's speed drifts. So the servers take turns.


class Answers(NamedTuple):
    replies: list[list[int]]
    length: float  # A step with drafts gained so many tokens.
    rate: float


def ask(server: Server, prompts: list[list[int]]) -> Answers:
    """Sends the prompts one after another."""

    def counts() -> list[float]:
        return [sum(server.series(f"paged_{name}_total")) for name in ("drafted_spans", "accepted_tokens")]

    def reply_to(prompt: list[int]) -> list[int]:
        body = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "temperature": 0, "return_token_ids": True}
        return server.post("/v1/completions", **body).json()["choices"][0]["token_ids"]

    before = counts()
    started = time.perf_counter()
    replies = [reply_to(prompt) for prompt in prompts]
    rate = sum(map(len, replies)) / (time.perf_counter() - started)
    spans, accepted = (now - earlier for now, earlier in zip(counts(), before, strict=True))
    return Answers(replies, 1 + accepted / max(spans, 1), rate)


def ask_in_turns(servers: dict[str, Server], prompts: list[list[int]]) -> dict[str, list[Answers]]:
    passes = {name: [] for name in servers}
    for _ in range(PASSES):
        for name, server in servers.items():
            passes[name].append(ask(server, prompts))
    return passes


@torch.no_grad()
def oracle_length(target, head, prompts: list[list[int]], replies: list[list[int]]) -> float:
    """Walks along each reply as the engine does, and returns the mean number of tokens that a step gains."""
    steps = 0
    gained = 0
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = prompt + reply
        chosen = [logits.argmax(1) for logits in draft_logits(head, read(target, head.target_layer_ids, [tokens]))]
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

    fixed = f"{DRAFTS} drafts"
    own_flags = {
        "the engine's choice": ["--no-enable-prefix-caching"],
        fixed: ["--speculative-tokens", DRAFTS, "--no-enable-prefix-caching"],
        "no drafts": ["--speculative-tokens", 0, "--no-enable-prefix-caching"],
        "cached": ["--speculative-tokens", DRAFTS],
    }
    with ExitStack() as stack:
        servers = {}
        for name, own in own_flags.items():
            servers[name] = stack.enter_context(Server("serve", model, "--draft", folder, *own, *flags))
            if len(servers) == 1:  # It times its steps as it starts, so the others must not disturb it.
                servers[name].wait_ready()
        for server in servers.values():
            server.wait_ready()
        cached = servers.pop("cached")
        ask(cached, prompts)
        print(f"from the prefix cache: {ask(cached, prompts).length:.3f} tokens a step")
        passes = ask_in_turns(servers, prompts)

    replies = passes[fixed][0].replies
    print(f"oracle: {oracle_length(target, head, prompts, replies):.3f} tokens a step")
    for name, answers in passes.items():
        rates = sorted(round(each.rate) for each in answers)
        equal = sum(own == reply for own, reply in zip(answers[0].replies, replies, strict=True))
        print(f"{name}: {answers[0].length:.3f} tokens a step, {statistics.median(rates)} tokens/s of {rates}")
        print(f"  {equal} of {PROMPTS} replies are those of {fixed}")


if __name__ == "__main__":
    main(*sys.argv[1:])
