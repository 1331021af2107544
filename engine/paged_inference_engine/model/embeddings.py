"""Reads the tables that tokens, positions and segments are looked up in."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.records import Packed
from ..ops.weight import Weight
from ..spec.model import ModelSpec
from ..weights.reader import Reader

NORMED_ROWS = 8192


def read_embedding_and_head(spec: ModelSpec, reader: Reader[Packed]) -> tuple[Tensor, Weight | None]:
    """Reads both tables. A file may hold either or both of a tied pair, and where the two differ, both are used."""
    has = reader.matrices.has
    shape = spec.vocab_size, spec.hidden
    only_head = spec.tied_head and has(spec.head) and not has(spec.embedding)
    embedding = reader.tensor(spec.head if only_head else spec.embedding, shape)
    if not reader.group.leads or (spec.pooling and not spec.pooling.answers):
        return embedding, None
    head = reader.matrices.read(spec.head, shape) if has(spec.head) or not spec.tied_head else Weight(embedding)
    same = spec.tied_head and head.format == "float" and torch.equal(head.codes, embedding)
    return embedding, Weight(embedding) if same else head


def normed_embedding(embedding: Tensor, eps: float) -> Tensor:
    """Norms the table once, so that no step has to. Only a few rows at a time are held in float32."""
    normed = torch.empty_like(embedding)
    for source, target in zip(embedding.split(NORMED_ROWS), normed.split(NORMED_ROWS), strict=True):
        target.copy_(F.rms_norm(source.float(), source.shape[1:], eps=eps))
    return normed


def read_position_embedding(spec: ModelSpec, reader: Reader[Packed]) -> Tensor | None:
    if not spec.position_embedding:
        return None
    shape = spec.first_position + spec.max_positions, spec.hidden
    return reader.tensor(spec.position_embedding, shape)[spec.first_position :]


def read_segment_embedding(spec: ModelSpec, reader: Reader[Packed]) -> Tensor | None:
    """Returns a row for each text of a pair. A model that does not tell them apart has one row for both."""
    if not spec.segments:
        return None
    table = reader.tensor(spec.segments.name, (spec.segments.rows, spec.hidden))
    second_row = min(1, spec.segments.rows - 1)
    return table[[0, second_row]]
