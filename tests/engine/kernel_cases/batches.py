"""This lays out the batch that attention and the recurrent layers take."""

import torch

from paged_inference_engine.ops.records import Batch, Shared
from tests.engine.kernel_cases.tensors import ints


def batch_of(decodes, chunks, pages_each, tile_rows, state_lengths=()):
    """Spans are (start, rows), and have shuffled pages. One row of padding follows them."""
    spans = [*decodes, *chunks]
    slots = [slot for slot, (_, rows) in enumerate(spans) for _ in range(rows)]
    positions = [start + row for start, rows in spans for row in range(rows)]
    decoding = row = sum(rows for _, rows in decodes)
    tiles, whole = [], []
    for _, rows in chunks:
        tiles += [(row + first, min(tile_rows, rows - first)) for first in range(0, rows, tile_rows)]
        whole.append((row, rows))
        row += rows
    pages = torch.randperm(len(spans) * pages_each).int().view(len(spans), pages_each)
    lengths = torch.zeros_like(pages)[:, 0]  # strided as the pages are
    lengths[: len(state_lengths)] = ints(state_lengths)
    ends = torch.zeros_like(pages)[:, 0].copy_(ints([start + rows for start, rows in spans]))
    padded_tiles = ints([*tiles, (0, 0)] if tiles else []).view(-1, 2)
    return Batch(
        page_tables={"all": pages, "window": pages, "state": pages},
        state_lengths=lengths,
        lengths=ends,
        second_texts=ends,
        slots=ints([*slots, -1]),
        positions=ints([*positions, 0]),
        tokens=ints([0] * (row + 1)),
        decodes=ints([*slots[:decoding], -1]),
        tiles=padded_tiles,
        tile_rows=tile_rows,
        chunks=ints([*whole, (0, 0)] if whole else []).view(-1, 2),
        outputs=None,
        output_tiles=padded_tiles,
        independent=not chunks,
        shared=Shared(tiles=ints([[0] * 4]), rows=ints([[0] * 3] * (row + 1))) if chunks else None,
    )
