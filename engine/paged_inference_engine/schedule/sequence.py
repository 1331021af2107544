"""The engine's state for one request. There is no phase: only tokens known against positions planned."""

import random

from ..api import Info, PoolingParams, Questions, Request
from ..spec.pooling import PoolingRule
from .pool import chain, root

REPLY_OPENING = 8  # tokens. A template ends a prompt with a few, such as <think>, that the next turn's history lacks


class Sequence:
    def __init__(self, request: Request, info: Info, rule: PoolingRule | None) -> None:
        sampling, context, eos_token_ids = request.sampling, info.limits.context, info.eos_token_ids
        self.request = request
        self.sampling = sampling
        self.logprobs = sampling.logprobs  # read every step, and a pydantic field is slow to read
        self.tokens = list(request.tokens)  # confirmed; the device may already be ahead
        self.prompt_len = request.prompt_len or len(self.tokens)
        # Leading tokens that a later prompt is likely to repeat.
        self.lasting = max(0, self.prompt_len - REPLY_OPENING)
        if isinstance(request.pooling, Questions):
            self.lasting = request.pooling.state_end
        self.pooled = range(0)  # positions whose hidden states are pooled
        if rule and isinstance(request.pooling, PoolingParams):
            self.pooled = rule.pooled(self.tokens, request.pooling.skipped)
        self.adapter = -1 if request.adapter is None else info.adapters.index(request.adapter)
        self.limit = context if sampling.max_tokens is None else min(context, self.prompt_len + sampling.max_tokens)
        self.stop_ids = frozenset(sampling.stop_token_ids + (() if sampling.ignore_eos else eos_token_ids))
        self.seed = random.getrandbits(64) if sampling.seed is None else sampling.seed % 2**64
        self.score_from = request.score_from or len(self.tokens)  # the next given token to report a logprob for
        self.penalized = bool(
            sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        )
        self.filtered = sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0
        self._always_steered = self.penalized or bool(sampling.logit_bias or request.constraint)
        self._earliest_stop = self.prompt_len + sampling.min_tokens
        self.announced = False  # the update that says it left the queue has been sent
        self._hashes: list[bytes] = []

        # While it runs:
        self.slot = -1
        self.epoch = 0  # rises at each release, which voids the spans still in flight
        self.blocks: list[int] = []
        self.window: list[int] = []  # the pages of its windowed layers' entries
        self.window_from = 0  # the block of the first
        self.state: list[int] = []  # the pages of its recurrent state, if the model has one
        self.cuts: list[int] = []  # positions ahead at which a chunk must end, for a snapshot of that state
        self.loaded = 0  # tokens that the host put in the slot; later ones are sampled there
        self.planned = 0  # positions with KV, counting the step in flight as if all its drafts were accepted
        self.published = 0  # leading blocks offered to the prefix cache
        self.draft_at = 0  # the length from which to try drafts again
        self.draft_pause = 0  # tokens between tries; grows while drafts miss

    @property
    def too_short(self) -> bool:
        """`min_tokens` forbids stopping at the next token."""
        return len(self.tokens) < self._earliest_stop

    @property
    def steered(self) -> bool:
        """Its logits are edited before sampling, one token at a time, so it gets no drafts."""
        return self._always_steered or len(self.tokens) < self._earliest_stop

    def hashes(self, count: int, block_size: int) -> list[bytes]:
        """The identities of the first `count` blocks."""
        for index in range(len(self._hashes), count):
            parent = self._hashes[-1] if index else root(self.sampling.cache_salt, self.request.adapter)
            self._hashes.append(chain(parent, self.tokens[index * block_size : (index + 1) * block_size]))
        return self._hashes[:count]
