"""Reads the tables that tokens, positions and segments are looked up in."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..machine.group import Group
from ..ops.records import Packed
from ..ops.weight import Weight
from ..spec.model import ModelSpec
from ..weights.reader import Reader
from .vocab_split import VocabSplit

NORMED_ROWS = 8192


def vocab_split_of(spec: ModelSpec, group: Group) -> VocabSplit:
    """Only a model that generates is split. The heads of the others run on the leader alone."""
    return VocabSplit(group if spec.task == "generate" else Group(group.device), spec.vocab_size)


def read_embedding_and_head(spec: ModelSpec, reader: Reader[Packed], split: VocabSplit) -> tuple[Tensor, Weight | None]:
    """Reads both tables. A file may hold either or both of a tied pair, and where the two differ, both are used."""
    has = reader.matrices.has
    only_head = spec.tied_head and has(spec.head) and not has(spec.embedding)
    embedding = split.read_embedding(reader, spec.head if only_head else spec.embedding, spec.hidden)
    leader_needs_head = not spec.pooling or spec.pooling.answers
    if not (spec.task == "generate" or (reader.group.leads and leader_needs_head)):
        return embedding, None
    is_stored = has(spec.head) or not spec.tied_head
    head = split.read_head(reader, spec.head, spec.hidden) if is_stored else Weight(embedding)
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
