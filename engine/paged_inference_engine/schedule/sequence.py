"""A sequence is the engine's state for one request. It has no phase, only tokens known against positions planned."""

import random
from bisect import bisect_left
from dataclasses import dataclass, field
from operator import attrgetter

from ..api import Adapter, Info, Lookahead, PoolingParams, Questions, Request
from ..spec.pooling import PoolingRule
from .drafting import DraftHistory
from .mrope import RopeShifts
from .pool import chain, root
from .tiles import Tiles

# A template ends a prompt with up to this many tokens, such as <think>, that the next turn's history lacks.
REPLY_OPENING = 8


@dataclass(slots=True)
class Held:
    """Lists the pages that a running sequence holds in one store."""

    pages: list[int] = field(default_factory=list)
    first_block: int = 0  # The store has let go of the blocks before this one.


class Sequence:
    def __init__(
        self, request: Request, info: Info, rule: PoolingRule | None, *, adapter: Adapter | None, arrival: int
    ) -> None:
        sampling = request.sampling
        self.request = request
        self.sampling = sampling
        self.logprobs = sampling.logprobs  # Every step reads this, and a pydantic field is slow to read.
        self.reports_logits = sampling.logprobs_mode in ("raw_logits", "processed_logits")
        self.reports_processed = sampling.logprobs_mode in ("processed_logprobs", "processed_logits")
        self.tokens = list(request.tokens)  # These are confirmed. The device may already be ahead.
        self.prompt_len = request.prompt_len or len(self.tokens)
        self.adapter = adapter
        self.arrival = arrival  # A later request has a higher number.
        self.seed = random.getrandbits(64) if sampling.seed is None else sampling.seed % 2**64
        self.score_from = request.score_from or len(self.tokens)  # This given token is the next to get a logprob.
        self.announced = False  # It turns true with the update that says that the request has left the queue.
        self.rope_shifts: RopeShifts | None = None  # Only a request with images has them, and only under M-RoPE.
        self._hashes: list[bytes] = []

        self.lasting = max(0, self.prompt_len - REPLY_OPENING)  # A later prompt is likely to repeat so many tokens.
        if isinstance(request.pooling, Questions):
            self.lasting = request.pooling.state_end
        self.pooled = range(0)  # The hidden states of these positions are pooled.
        if rule and isinstance(request.pooling, PoolingParams):
            self.pooled = rule.pooled(self.tokens, request.pooling.skipped)

        self.limit = info.limits.context  # The sequence ends at this length.
        if sampling.max_tokens is not None:
            self.limit = min(self.limit, self.prompt_len + sampling.max_tokens)
        end_tokens = () if sampling.ignore_eos else info.eos_token_ids
        self.stop_ids = frozenset(sampling.stop_token_ids + end_tokens)
        self._earliest_stop = self.prompt_len + sampling.min_tokens

        self.penalized = bool(
            sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        )
        self.filtered = sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0
        self._always_steered = self.penalized or bool(sampling.logit_bias or request.constraint)
        self.may_draft = request.constraint is None or isinstance(request.constraint, Lookahead)
        self.draft_history = DraftHistory()

        # The rest has a meaning only while the sequence runs.
        self.slot = -1
        self.adapter_place = -1
        self.epoch = 0  # It rises at each release, which voids the spans that are still in flight.
        self.loaded = 0  # The host put so many tokens in the slot. Later ones are sampled there.
        self.planned = 0  # So many positions are computed, if all the drafts in flight are accepted.
        self.image_tiles: Tiles | None = None  # This is true while the prompt has tiles that no chunk has read.
        # `Memory` writes these. The last two spare most decodes any call to a store.
        self.held: list[Held] = []  # There is one for each of `Geometry.stores`.
        self.published = 0  # So many leading blocks have been offered to the prefix cache.
        self.room = 0  # Every store lets it run up to this position.
        self.next_boundary = 0  # The first block that is not yet confirmed ends at this position.

    def is_too_short(self, ahead: int) -> bool:
        """Tells whether `min_tokens` forbids stopping at the token that follows so many drafts."""
        return len(self.tokens) + ahead < self._earliest_stop

    @property
    def next_reported(self) -> int:
        """Returns the position at which its next update starts."""
        is_scoring = self.score_from < len(self.request.tokens)
        return self.score_from if is_scoring else len(self.tokens)

    @property
    def biased(self) -> bool:
        """Tells whether some of its next logits are shifted, by `logit_bias` or for `min_tokens`."""
        return bool(self.sampling.logit_bias) or self.is_too_short(0)

    @property
    def steered(self) -> bool:
        """Tells whether its logits may be edited before sampling."""
        return self._always_steered or len(self.tokens) < self._earliest_stop

    def hashes(self, count: int, block_size: int) -> list[bytes]:
        """Returns the identities of the first `count` blocks."""
        for index in range(len(self._hashes), count):
            parent = self._hashes[-1] if index else self._root()
            start = index * block_size
            images = self.images_in(start, start + block_size) if self.request.images else b""
            self._hashes.append(chain(parent, self.tokens[start : start + block_size], images))
        return self._hashes[:count]

    def images_in(self, start: int, end: int) -> bytes:
        """Identifies the images that start at these positions, by their places and their contents."""
        images = self.request.images
        first = bisect_left(images, start, key=attrgetter("start"))
        stop = bisect_left(images, end, key=attrgetter("start"))
        return b"".join(int(image.start).to_bytes(4) + image.pixels.digest for image in images[first:stop])

    def _root(self) -> bytes:
        return root(self.sampling.cache_salt, self.adapter.identity if self.adapter else None)
