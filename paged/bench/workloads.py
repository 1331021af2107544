"""The workloads behind the published figures."""

import random
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Workload:
    """Describes requests that are all submitted at once, and that ignore end tokens."""

    temperature: float
    sizes: list[tuple[int, int]]  # (new prompt tokens, output tokens). With no output, a request is for an embedding
    prefix: int = 0  # tokens before each prompt, which are cached before the clock starts
    shared: bool = False  # all have the same prefix
    turns: int = 1  # over HTTP, so many requests in a row are one chat, and each repeats its history

    @property
    def context(self) -> int:
        return self.prefix + max(map(sum, self.sizes))

    @property
    def embeds(self) -> bool:
        return not any(output for _, output in self.sizes)

    @property
    def counted(self) -> int:
        """The rate counts output tokens, or prompt tokens where a request has at most one output token."""
        return sum(prompt if output <= 1 else output for prompt, output in self.sizes)

    def prompts(self, seed: object, vocab_size: int) -> list[list[int]]:
        """Use a new seed for each run, or the prefix cache answers it."""
        rng = random.Random(f"{seed} {self.sizes}")
        ids = range(10, min(30000, vocab_size))
        common = rng.choices(ids, k=self.prefix if self.shared else 0)
        return [common + rng.choices(ids, k=self.prefix - len(common) + length) for length, _ in self.sizes]

    def prefixes(self, prompts: list[list[int]]) -> list[list[int]]:
        """Returns what to run first. Each has a token more, since a prompt's last is never taken from the cache."""
        return [prompt[: self.prefix + 1] for prompt in prompts[: 1 if self.shared else None] if self.prefix]


CHAT_TURNS = 4


def _chat_sizes(chats: int) -> list[tuple[int, int]]:
    """A turn is long with a chance of one in ten, and no chat has two that are."""
    sizes = []
    for n in range(chats * CHAT_TURNS):
        chat, turn = divmod(n, CHAT_TURNS)
        is_long = random.Random(chat).randrange(10) == turn
        sizes.append((8000 if is_long else 50 + n * 397 % 451, 100 + n * 613 % 301))
    return sizes


WORKLOADS = {
    "single": Workload(0.0, [(128, 512)]),
    "batch16": Workload(0.6, [(512, 256)] * 16),
    "batch64": Workload(0.6, [(512, 256)] * 64),
    "mixed": Workload(0.6, [(100 + n * 397 % 925, 100 + n * 613 % 925) for n in range(256)]),
    "prefill": Workload(0.0, [(2048, 1)] * 64),
    "long": Workload(0.0, [(8000, 1)] * 8),
    "long32k": Workload(0.0, [(32000, 1)] * 2),
    "deep": Workload(0.6, [(64, 256)] * 4, prefix=30720),
    "agents": Workload(0.6, [(192, 256)] * 64, prefix=12288, shared=True),
    "chats": Workload(0.6, _chat_sizes(chats=100), turns=CHAT_TURNS),
    "embed": Workload(0.0, [(32 + n * 397 % 481, 0) for n in range(2048)]),
    "short": Workload(0.0, [(64, 64)]),
    "short16": Workload(0.0, [(64, 64)] * 16),
}
DEFAULTS = {"cuda": ["single", "batch16", "mixed", "prefill"], "cpu": ["short", "short16"]}
