"""Makes requests that reach every kernel and cuBLAS call that serving can need, beyond those in the graphs."""

from collections.abc import Iterator

import numpy as np

from ..api import MAX_TOP_LOGPROBS, Image, Info, Pixels, PoolingParams, Question, Questions, Request, Sampling
from ..schedule.checks import has_room_for_tile


class _FirstTokens:
    """This constraint allows the first eight tokens, so that the kernels for masks run."""

    def mask(self) -> bytes:
        return b"\xff"

    def advance(self, token: int) -> bool:
        return False


def rehearsals(info: Info) -> Iterator[list[Request]]:
    """Yields batches to run one after another. Steering changes the type of the logits, so it gets its own batch."""
    if info.task == "decision":
        if info.limits.context >= 3:
            asked = Questions([Question("noul", wording=(0, 1), options=[(1, 2), (2, 3)])], state_end=0)
            yield [Request("decide", [0] * 3, Sampling(max_tokens=0), pooling=asked)]
        return
    if info.task == "pooling":
        if info.needs_adapter and not info.adapters:  # Nothing can run until one is loaded.
            return
        adapter = info.adapters[0] if info.needs_adapter else None
        nothing = Sampling(max_tokens=0)
        yield [Request(f"pool {n}", [0, 0], nothing, pooling=PoolingParams(), adapter=adapter) for n in range(2)]
        return
    plain = Sampling(max_tokens=3, top_k=2, logprobs=MAX_TOP_LOGPROBS)
    steered = plain.model_copy(update={"repetition_penalty": 2.0, "logit_bias": {0: 1.0}})
    for length in (8, 32):  # A few rows and many are scored by different kernels.
        yield [Request("plain", [0] * min(length, info.limits.context - 1), plain, score_from=1)]
    yield [Request(f"steered {n}", [0], steered, constraint=_FirstTokens()) for n in range(2)]
    if info.images and info.device == "cuda":  # A CPU has nothing to set up, and a large tile takes it a minute.
        side = info.images.tile_side or 2 * info.images.token_side
        tokens = [info.images.token_id] * info.images.tokens_in(side, side)
        image = Image(Pixels(np.zeros((1, side, side, 3), np.uint8)), start=0, end=len(tokens))
        if info.limits.fits(len(tokens), plain) and has_room_for_tile(info, len(tokens), len(tokens)):
            yield [Request("image", tokens, plain, images=(image,))]
