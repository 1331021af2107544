"""Evens out K's channels for the int8 cache, where one large channel would take a head's whole scale.

Qwen2 has such channels in its K bias, and Qwen3 in its K norm. Each is divided by a power of two and Q's is multiplied
by it, the same for both channels of a RoPE pair, so attention scores do not change by a bit.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..ops.records import Attention, Linear, Norm
from ..ops.weight import Weight
from ..weights.adapter_stacks import AdapterStacks
from .whole_qk_norm import WholeQkNorm


def balance(qkv: Linear[Weight], norm: Norm, attention: Attention) -> tuple[Linear[Weight], Attention]:
    """Returns the balanced layer. The input of `qkv` comes through `norm`. Its bias and adapters change in place."""
    rotary_dim = _rotary_dim(attention)
    if attention.q_norm and attention.k_norm:
        k_gain = attention.k_norm.gain
        excess = _excess(k_gain.float().abs(), rotary_dim).to(k_gain.dtype)
        q_norm = replace(attention.q_norm, gain=attention.q_norm.gain * excess)
        k_norm = replace(attention.k_norm, gain=k_gain / excess)
        return qkv, replace(attention, q_norm=q_norm, k_norm=k_norm)
    if qkv.bias is not None:
        heads = attention.heads
        kv_heads = attention.kv_heads
        dim = attention.dim
        keys = slice(heads * dim, (heads + kv_heads) * dim)
        key_weights = torch.cat([weight.dequantize().float() for weight in qkv.weights])[keys]
        deviation = (key_weights * norm.gain).norm(dim=1)
        excess = _excess((qkv.bias[keys].abs() + 3 * deviation).view(kv_heads, dim), rotary_dim)
        factors = torch.ones_like(qkv.bias, dtype=torch.float32)
        factors[: keys.stop] = torch.cat([excess.repeat_interleave(heads // kv_heads, 0), 1 / excess]).flatten()
        each = factors.split([weight.outputs for weight in qkv.weights])
        first, *more = map(Weight.times, qkv.weights, each)
        qkv.bias.mul_(factors)
        if isinstance(qkv.low_rank, AdapterStacks):
            qkv.low_rank.factors.mul_(factors)
        qkv = replace(qkv, weight=first, more=tuple(more))
    return qkv, attention


def balance_whole_norm(norm: WholeQkNorm, attention: Attention) -> WholeQkNorm:
    excess = _excess(norm.k_gain.abs().view(attention.kv_heads, attention.dim), _rotary_dim(attention))
    for_queries = excess.repeat_interleave(attention.heads // attention.kv_heads, 0)
    return replace(norm, q_gain=norm.q_gain * for_queries.flatten(), k_gain=norm.k_gain / excess.flatten())


def _rotary_dim(attention: Attention) -> int:
    return attention.rotation.table.shape[1] if attention.rotation else attention.dim


def _excess(sizes: Tensor, rotary_dim: int) -> Tensor:
    """Returns how many times each channel's RoPE pair exceeds its head's median, as a power of two from 1 to 64."""
    partners = torch.cat([sizes[..., :rotary_dim].roll(rotary_dim // 2, -1), sizes[..., rotary_dim:]], -1)
    sizes = torch.maximum(sizes, partners)
    return (sizes / sizes.median(-1, keepdim=True).values).nan_to_num(1).clamp(1, 64).log2().floor().exp2()
