"""The arguments of the operations."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

Activation = Literal["swiglu", "gelu"]  # swiglu reads a gate from the first half of its input

# The leading int32 columns of a slot's row. The last three hold float32 bits.
LENGTH, SEED_LOW, SEED_HIGH, TOP_K, TEMPERATURE, TOP_P, MIN_P = range(7)
HEADER = 8
LONGEST_NGRAM = 8


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Any  # a tensor [outputs, inputs], or on a CPU a function that multiplies by its packed form
    bias: Tensor | None
    scale: Tensor | None = None  # [outputs], for fp8 weights


@dataclass(frozen=True, slots=True)
class Norm:
    gain: Tensor
    bias: Tensor | None  # with one it is LayerNorm, without it RMSNorm
    eps: float


@dataclass(frozen=True, slots=True)
class Attention:
    heads: int
    kv_heads: int
    dim: int
    rope: Tensor | None  # float32 [position, dim]: the cosines, then the sines
    window: int = 0  # positions seen, its own included; 0 is all
    q_norm: Norm | None = None
    k_norm: Norm | None = None


@dataclass(frozen=True, slots=True)
class KV:
    """One layer's cache. Always finite: attention weighs what a block's last owner left by 0, and 0 * NaN is NaN."""

    data: Tensor  # [K or V, block, kv head, token, dim]
    scales: Tensor | None  # float16 [K or V, block, kv head, token], when `data` is int8


@dataclass(frozen=True, slots=True)
class Table:
    """Views of one int32 matrix with a row for each slot, so that all three have the same row stride."""

    header: Tensor
    blocks: Tensor
    tokens: Tensor


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """One step's rows: the decodes, then the chunks, then padding. All tensors are int32."""

    blocks: Tensor  # Table.blocks
    slots: Tensor  # [rows], -1 for padding
    positions: Tensor  # [rows]
    tokens: Tensor  # [rows]
    decodes: Tensor  # the leading `slots`, with -1 where the row is no decode
    tiles: Tensor  # [tiles, 2]: first row and row count of each piece of a chunk; padding has no rows
    outputs: Tensor | None  # the rows that need logits; None is all
    independent: bool  # no row reads K or V that another row stores in this step
