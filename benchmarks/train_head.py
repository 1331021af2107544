"""Trains an EAGLE-3 head on a chat model's own replies, and saves it as the speculators library does.

python -m benchmarks.train_head MODEL FOLDER [--replies 3000] [--epochs 10] [--together 8]

The questions come from a few templates, so the head suits only such questions. It is for checking the engine against a
head that has really learned something, and not for serving.
"""

import argparse
import random
import sys
from collections import Counter
from itertools import product
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from paged import LLM

REPLY_TOKENS = 96
DRAFTS = 3
HEAD_VOCABULARY = 4096  # The head knows only so many of the commonest tokens.
TEMPLATES = [
    *("Explain {} to a beginner.", "Why does {} matter?", "Write a short story about {}.", "Describe {}."),
    *("List five facts about {}.", "What is the history of {}?", "Give me advice about {}.", "Write a poem on {}."),
    *("What are common mistakes with {}?", "How would you teach {}?", "Write an email about {}.", "Define {}."),
]
SUBJECTS = """gravity cooking gardening chess music painting sleep exercise money travel programming databases
    photography history democracy volcanoes oceans forests electricity medicine friendship writing reading farming
    bridges trains weather astronomy languages football swimming baking recycling mathematics libraries cities deserts
    honesty teamwork cameras robots coffee bicycles rivers theatre insects vaccines batteries""".split()  # noqa: SIM905
MANNERS = ["", " Be brief.", " Use simple words.", " Go step by step.", " Give an example.", " Be formal."]
HELD_OUT = 4  # The first few subjects are left for measuring.


def questions(*, held_out: bool) -> list[str]:
    subjects = SUBJECTS[:HELD_OUT] if held_out else SUBJECTS[HELD_OUT:]
    every = [template.format(subject) + manner for template, subject, manner in product(TEMPLATES, subjects, MANNERS)]
    random.Random(0).shuffle(every)
    return every


def as_prompt(tokenizer, question: str) -> list[int]:
    chat = [{"role": "system", "content": "You are helpful."}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def import_speculators():
    torch.compiler.set_stance("force_eager")  # Where there is a GPU, speculators would compile its head.
    sys.modules.setdefault("speculators.train.data", SimpleNamespace(BatchType=dict))  # It would import `datasets`.
    import speculators

    return speculators


class Texts(NamedTuple):
    """Holds several texts end to end, with a row for each token but a text's last. Each field starts with [1, row]."""

    joined_taps: torch.Tensor
    normed: torch.Tensor  # These are the target's results after its final norm.
    next_tokens: torch.Tensor
    owners: torch.Tensor  # Each row belongs to the text with this number.
    positions: torch.Tensor


@torch.no_grad()
def read(target, taps: list[int], texts: list[list[int]]) -> Texts:
    """The texts are padded at their ends, which no earlier token can see."""
    padded = pad_sequence([torch.tensor(text) for text in texts], batch_first=True).to(target.device)
    lengths = torch.tensor([len(text) - 1 for text in texts], device=target.device)
    owners, positions = (torch.arange(padded.shape[1], device=target.device) < lengths[:, None]).nonzero().T
    states = target.model(padded, output_hidden_states=True)
    return Texts(
        joined_taps=torch.cat([states.hidden_states[tap] for tap in taps], 2)[owners, positions][None],
        normed=states.last_hidden_state[owners, positions][None],
        next_tokens=padded[owners, positions + 1][None],
        owners=owners[None],
        positions=positions[None],
    )


def draft_logits(head, texts: Texts) -> list[torch.Tensor]:
    """Returns the logits of each draft at every position. Row i of draft d is for the token at i + d + 2."""
    logits = []
    with head.lm_head.register_forward_hook(lambda *call: logits.append(call[2][0])):
        head(texts.joined_taps, texts.next_tokens, texts.owners, position_ids=texts.positions + 1, ttt_steps=DRAFTS)
    return logits


def new_head(target, taps: list[int], known_tokens: torch.Tensor):
    speculators = import_speculators()
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    layer = type(target.config)(**target.config.to_dict() | {"num_hidden_layers": 1})
    layer._attn_implementation = "eager"
    config = speculators.Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=len(known_tokens),
        eagle_aux_hidden_state_layer_ids=taps,
        fc_norm=True,  # A few of SmolLM2's channels are thousands of times the others.
        norm_output=True,
        speculators_config=speculators.SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DRAFTS)],
            default_proposal_method="greedy",
            verifier=speculators.VerifierConfig(name_or_path=None, architectures=[]),
        ),
    )
    head = speculators.Eagle3DraftModel(config).to(target.device)
    with torch.no_grad():
        head.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
        head.lm_head.weight.copy_(target.lm_head.weight[known_tokens])
        head.norm.weight.copy_(target.model.norm.weight)
        head.d2t.copy_(known_tokens - torch.arange(len(known_tokens)))
    return head


def loss_on(head, texts: Texts) -> torch.Tensor:
    """Compares each draft with the target's own distribution, over the tokens that the head knows."""
    wanted = F.linear(texts.normed[0], head.lm_head.weight).softmax(1)
    owners = texts.owners[0]
    total = 0
    for ahead, logits in enumerate(draft_logits(head, texts), start=1):
        in_same_text = owners[:-ahead] == owners[ahead:]
        losses = F.cross_entropy(logits[:-ahead], wanted[ahead:], reduction="none")
        total += (losses * in_same_text).sum() / in_same_text.sum()
    return total / DRAFTS


def train(head, examples: list[Texts], epochs: int) -> None:
    optimizer = torch.optim.AdamW([each for each in head.parameters() if each.requires_grad], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=epochs * len(examples), pct_start=0.1)
    for epoch in range(epochs):
        losses = []
        for texts in random.Random(epoch).sample(examples, len(examples)):
            loss = loss_on(head, texts)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            losses.append(loss.detach())
        print(f"epoch {epoch + 1}: loss {sum(losses) / len(losses):.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--replies", type=int, default=3000)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--together", type=int, default=8, help="how many replies a step of training takes")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prompts = [as_prompt(tokenizer, question) for question in questions(held_out=False)[: arguments.replies]]
    llm = LLM(arguments.model, max_model_len=256, num_blocks=1024)
    replies = llm.generate(prompts, max_tokens=REPLY_TOKENS, temperature=0)
    texts = [prompt + reply.choices[0].tokens for prompt, reply in zip(prompts, replies, strict=True)]

    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    target = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    depth = target.config.num_hidden_layers
    taps = [2, depth // 2, depth - 3]
    counts = Counter(token for text in texts for token in text)
    known_tokens = torch.tensor(sorted(token for token, _ in counts.most_common(HEAD_VOCABULARY)))
    head = new_head(target, taps, known_tokens)
    firsts = range(0, len(texts), arguments.together)
    examples = [read(target, taps, texts[first : first + arguments.together]) for first in firsts]
    train(head, examples, arguments.epochs)
    head.save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
