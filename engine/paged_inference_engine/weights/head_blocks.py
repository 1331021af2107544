"""Reads K and V whose FP8 blocks start anew at each head, and run on from that head's key into its value.

MiMo's layers without a window were quantised so. A key of 192 rows then has two blocks' scales, and the second also
serves the first 64 rows of the value. It shows in the shape of K's scales, which plain blocks would not explain.
"""

import math
from dataclasses import replace

import torch

from ..ops.weight import Weight
from ..spec.model import AttentionSpec
from .checkpoint import Safetensors
from .matrices import Matrices

BLOCK = 128


def with_head_blocks(matrices: Matrices, spec: AttentionSpec) -> Matrices:
    """Returns matrices that know this layer's K and V, if they are stored in that way."""
    checkpoint = matrices.checkpoint
    if not isinstance(checkpoint, Safetensors) or not spec.value_dim:
        return matrices
    _, key, value = (f"{piece.name}.weight" for piece in spec.qkv.pieces)
    heads = spec.kv_heads
    inputs = spec.qkv.inputs
    key_blocks = math.ceil(spec.dim / BLOCK)
    if heads * key_blocks == math.ceil(heads * spec.dim / BLOCK) or not checkpoint.has(f"{key}_scale_inv"):
        return matrices
    if checkpoint.shape(f"{key}_scale_inv")[:1] != (heads * key_blocks,) or checkpoint.dtype(key) != "F8_E4M3":
        return matrices

    def scales_by_head(name: str, dim: int) -> torch.Tensor:
        shape = heads * math.ceil(dim / BLOCK), math.ceil(inputs / BLOCK)
        return checkpoint.read(f"{name}_scale_inv", shape, ()).float().unflatten(0, (heads, -1))

    def weight(name: str, scales: torch.Tensor) -> Weight:
        by_row = scales.flatten(0, 1)
        return Weight(checkpoint.read(name, (len(by_row), inputs), ()), "fp8", BLOCK, scales=by_row)

    by_block = torch.cat([scales_by_head(key, spec.dim), scales_by_head(value, spec.value_dim)], 1)
    by_row = by_block.repeat_interleave(BLOCK, 1)[:, : spec.dim + spec.value_dim]
    key_scales, value_scales = by_row.split([spec.dim, spec.value_dim], 1)
    return replace(matrices, already_read={key: weight(key, key_scales), value: weight(value, value_scales)})
