"""Finds the sequences that an overflow in a prefill has spoiled.

A row whose hidden state is not finite stores zeros as its KV. The logits of later rows are then finite, and wrong.
"""

from bisect import bisect_left
from collections.abc import Iterator

from .plan import Plan, Span
from .sequence import Sequence


def overflowed_chunks(plan: Plan, rows: list[int]) -> Iterator[tuple[Span, int]]:
    """Yields each chunk that holds one of these sorted rows of the batch, with the position of the first."""
    first_row = sum(span.rows for span in plan.decodes)
    for span in plan.chunks:
        index = bisect_left(rows, first_row)
        if index < len(rows) and rows[index] < first_row + span.rows:
            yield span, span.start + rows[index] - first_row
        first_row += span.rows


def depends_on(seq: Sequence, span: Span, position: int, block_size: int) -> bool:
    """Tells whether a running sequence computed that position of the span, or may have found it in the cache."""
    if seq is span.seq:
        return True
    may_share = position < seq.published * block_size and _adapter_of(seq) == _adapter_of(span.seq)
    has_same_images = seq.images_in(0, position + 1) == span.seq.images_in(0, position + 1)
    return may_share and has_same_images and seq.tokens[: position + 1] == span.seq.tokens[: position + 1]


def _adapter_of(seq: Sequence) -> str | None:
    return seq.adapter.identity if seq.adapter else None
