"""Chooses the long chunks for which latent attention makes keys and values, since that takes less arithmetic.

The sizes of its kernels depend on the contexts, so a step with such a chunk has no graph.
"""

import math

import numpy as np
import torch

from ..machine.settled import Settled
from ..ops.records import PIECE_ALIGNMENT, PIECE_CELLS, ExpandedChunk, Piece, Pieces
from ..schedule.plan import Span
from ..spec.model import ModelSpec
from .cudnn_chunks import causal_pairs
from .step_copies import upload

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
    """Returns how many positions are expanded at a time. They take about the memory of a step's absorbed queries."""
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


def in_rounds(chunks: list[ExpandedChunk], most_positions: int, device: torch.device) -> list[Pieces]:
    """Cuts the chunks' contexts into pieces, and puts short ones together, since the host is slow to launch a round.

    Every piece but a chunk's last fills a round by itself. `most_positions` must be whole blocks.
    """
    rounds: list[list[Piece]] = []
    offset = most_positions
    for chunk in chunks:
        end = chunk.start + len(chunk.rows)
        for start in range(0, end, most_positions):
            length = min(most_positions, end - start)
            if offset + length > most_positions:
                rounds.append([])
                offset = 0
            piece = Piece(
                slot=chunk.slot,
                first_row=chunk.rows.start,
                rows=len(chunk.rows),
                chunk_start=chunk.start,
                start=start,
                length=length,
                offset=offset,
            )
            rounds[-1].append(piece)
            offset += math.ceil(length / PIECE_ALIGNMENT) * PIECE_ALIGNMENT

    pieces = [piece for each in rounds for piece in each]
    cells = np.zeros((len(pieces), PIECE_CELLS), np.int32)
    cells[:, : len(Piece._fields)] = pieces
    tables = upload(cells, device).split([len(each) for each in rounds])
    return [Pieces(each=each, table=table) for each, table in zip(rounds, tables, strict=True)]
