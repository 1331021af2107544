"""Chooses the long chunks that go to cuDNN's attention, which is faster than ours.

cuDNN takes 30 to 100 ms to plan for each new shape, and cannot be replayed with other lengths. So the shapes are few,
and such a step has no graph.
"""

import math

from ..machine.settled import Settled
from ..ops.records import RUN_ROWS, CudnnChunk
from ..schedule.plan import CHUNK_MULTIPLE, Span
from ..spec.model import AttentionSpec, ModelSpec

EARLIEST_END = 2**12  # A chunk that ends before this position has little to gain.
LATEST_END = 2**18  # This bounds the shapes, and the space for gathering KV.
REHEARSED = 2**14  # Shapes beyond this position are planned when a prompt first needs them, to keep the start short.
LEAST_ROWS = RUN_ROWS * 5 // 8  # A partial run costs as much as a full one, so our kernel is faster for fewer rows.
LEAST_FLOPS = 4e11  # With fewer in a layer, the GPU would finish it before the host had launched the next.


def cudnn_layer(spec: ModelSpec, config: Settled) -> AttentionSpec | None:
    """Returns a layer that cuDNN can serve on an sm_90, if any step can be long enough for that to pay."""
    if config.device != "cuda" or config.itemsize != 2 or config.kv_cache_dtype != "auto":
        return None
    if config.max_num_batched_tokens < RUN_ROWS or config.max_model_len < EARLIEST_END:
        return None
    rows = min(config.max_num_batched_tokens, config.max_model_len)
    most_pairs = causal_pairs(config.max_model_len - rows, rows)
    for attention in spec.attentions:
        if attention.causal and not attention.window and attention.dim in (64, 128, 256):
            return attention if most_pairs >= least_pairs(attention, config) else None
    return None


def least_pairs(attention: AttentionSpec | None, config: Settled) -> float:
    """Returns the fewest query-key pairs in a step for which cuDNN pays."""
    if attention is None:
        return math.inf
    return LEAST_FLOPS * config.tensor_parallel_size / (4 * attention.heads * attention.dim)


def space_shape(attention: AttentionSpec, config: Settled) -> tuple[int, ...]:
    """Returns the shape of `Cudnn.space`."""
    positions = _side_for(min(config.max_model_len, LATEST_END))
    return 2, positions, attention.kv_heads_per_rank(config.tensor_parallel_size), attention.dim


def cudnn_chunks(spans: list[Span], first_row: int, least: float) -> list[CudnnChunk]:
    """Returns the chunks for cuDNN, or none if together they have fewer than `least` query-key pairs."""
    chunks = []
    row = first_row
    place = 0
    for span in spans:
        if span.rows >= RUN_ROWS and EARLIEST_END <= span.start + span.rows <= LATEST_END:
            past = span.start // CHUNK_MULTIPLE * CHUNK_MULTIPLE
            last_run = span.rows % RUN_ROWS
            left_to_us = last_run if last_run < LEAST_ROWS else 0
            rows = range(row, row + span.rows - left_to_us)
            side = _side_for(span.start - past + len(rows))
            chunks.append(CudnnChunk(slot=span.slot, rows=rows, start=span.start, past=past, side=side, place=place))
            place += side
        row += span.rows
    return chunks if sum(causal_pairs(chunk.start, len(chunk.rows)) for chunk in chunks) >= least else []


def rehearsed_chunks(config: Settled) -> list[CudnnChunk]:
    """Returns a chunk with each square, and one with each past, that chats of common lengths need."""
    longest_side = _side_for(min(config.max_model_len, CHUNK_MULTIPLE - 1 + config.max_num_batched_tokens, REHEARSED))
    longest_past = min(config.max_model_len, REHEARSED) - RUN_ROWS
    sizes = [(0, side) for side in range(CHUNK_MULTIPLE, longest_side + 1, CHUNK_MULTIPLE)]
    sizes += [(past, RUN_ROWS) for past in range(CHUNK_MULTIPLE, longest_past + 1, CHUNK_MULTIPLE)]
    return [CudnnChunk(slot=0, rows=range(RUN_ROWS), start=past, past=past, side=side, place=0) for past, side in sizes]


def _side_for(positions: int) -> int:
    return -(-positions // CHUNK_MULTIPLE) * CHUNK_MULTIPLE


def causal_pairs(start: int, rows: int) -> float:
    """Counts the query-key pairs of a causal chunk."""
    return rows * (start + rows / 2)
