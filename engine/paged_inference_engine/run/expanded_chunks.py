"""Chooses the long chunks for which latent attention makes keys and values, since that takes less arithmetic.

Each such chunk launches kernels of its own, so its step has no graph.
"""

import math

from ..machine.settled import Settled
from ..ops.records import ExpandedChunk
from ..schedule.plan import Span
from ..spec.model import ModelSpec
from .cudnn_chunks import causal_pairs

LEAST_ROWS = 512  # Fewer would not repay the expansion of their past, nor give the GPU enough programs.
LEAST_PIECE = 2048  # With shorter pieces, the host would take longer to launch one than the GPU to finish it.
LEAST_FLOPS = 1e11  # A step gives up its graph if that spares each layer so many in the absorbed form.


def least_expanded_pairs(spec: ModelSpec, config: Settled) -> float:
    """Returns the fewest query-key pairs in a step for which the expanded form pays."""
    if config.device != "cuda" or not spec.latent_attentions or piece_length(config) < LEAST_PIECE:
        return math.inf
    layer = spec.latent_attentions[0]
    flops_for_each = 2 * layer.heads * (layer.kept_dim + layer.latent_dim) / config.tensor_parallel_size
    return LEAST_FLOPS / flops_for_each


def piece_length(config: Settled) -> int:
    """Returns `Expanded.piece_length`. A piece then takes about the memory of a full step's absorbed queries."""
    return config.max_num_batched_tokens // config.block_size * config.block_size


def expanded_chunks(spans: list[Span], first_row: int, least: float) -> list[ExpandedChunk]:
    """Returns the chunks to expand, or none if together they have fewer than `least` query-key pairs."""
    chunks = []
    row = first_row
    for span in spans:
        if span.rows >= LEAST_ROWS:
            chunks.append(ExpandedChunk(slot=span.slot, rows=range(row, row + span.rows), start=span.start))
        row += span.rows
    return chunks if sum(causal_pairs(chunk.start, len(chunk.rows)) for chunk in chunks) >= least else []
