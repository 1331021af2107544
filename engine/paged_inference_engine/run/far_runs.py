"""Chooses the rows of long chunks that leave their far past to the library's attention, which is faster than ours.

The library takes 30 ms to plan for each new shape and cannot be replayed with other lengths, so the shapes are few,
and such a step has no graph.
"""

import math

from ..model.spec import AttentionSpec, ModelSpec
from ..ops.records import FAR_ROWS, FarRun
from ..schedule.plan import CHUNK_MULTIPLE, Span
from ..settled import Settled

FARTHEST = 2**17  # bounds the shapes, and the space for gathering KV. Our kernel reads what lies beyond
REHEARSED = 2**14  # positions. Further shapes are planned when a prompt first needs them, to keep the start short
LEAST_ROWS = FAR_ROWS * 5 // 8  # a run costs as much as a full one, so our kernel is faster for fewer
LEAST_FLOPS = 4e11  # in a layer. With fewer, the GPU would finish it before the host had launched the next


def far_attention(spec: ModelSpec, config: Settled) -> AttentionSpec | None:
    """A layer that the library can serve on an sm_90, if any step can be long enough."""
    if config.device != "cuda" or config.itemsize != 2 or config.kv_cache_dtype != "auto":
        return None
    if config.max_num_batched_tokens < FAR_ROWS:
        return None
    for attention in spec.attentions:
        if attention.causal and not attention.window and attention.dim in (64, 128, 256):
            most_pairs = min(config.max_num_batched_tokens, config.max_model_len) * config.max_model_len
            return attention if most_pairs >= least_pairs(attention, config) else None
    return None


def least_pairs(attention: AttentionSpec | None, config: Settled) -> float:
    """Of a row and a far position, in a step."""
    return LEAST_FLOPS * config.tensor_parallel_size / (4 * attention.heads * attention.dim) if attention else math.inf


def space_shape(attention: AttentionSpec, config: Settled) -> tuple[int, ...]:
    return 2, min(config.max_model_len, FARTHEST), attention.kv_heads // config.tensor_parallel_size, attention.dim


def rehearsed_runs(context: int) -> list[FarRun]:
    """One of each shape that chats of common lengths need."""
    depths = range(CHUNK_MULTIPLE, min(context, REHEARSED) + 1, CHUNK_MULTIPLE)
    return [FarRun(slot=0, rows=range(FAR_ROWS), positions=positions) for positions in depths]


def far_runs(chunks: list[Span], first_row: int, least: float) -> list[FarRun]:
    """None, unless they come to `least` pairs."""
    runs, row = [], first_row
    for span in chunks:
        for done in range(0, span.rows if span.rows >= FAR_ROWS else 0, FAR_ROWS):
            rows = range(row + done, row + min(done + FAR_ROWS, span.rows))
            positions = min((span.start + done) // CHUNK_MULTIPLE * CHUNK_MULTIPLE, FARTHEST)
            if positions and len(rows) >= LEAST_ROWS:
                runs.append(FarRun(slot=span.slot, rows=rows, positions=positions))
        row += span.rows
    return runs if sum(len(run.rows) * run.positions for run in runs) >= least else []
