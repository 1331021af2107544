"""The KV cache on the device: the one place that knows its layout, and so its size."""

import math

import numpy as np
import torch
from torch import Tensor

from ..model.spec import ModelSpec
from ..ops.records import KV
from ..settled import Settled


def allocate_cache(spec: ModelSpec, config: Settled, blocks: int, device: torch.device) -> list[KV]:
    """This rank's, with an entry for each part that attends."""
    int8, cache = config.kv_cache_dtype == "int8", []
    for attention in spec.attentions:
        heads = 2, blocks, attention.kv_heads // config.tensor_parallel_size, config.block_size
        data = _zeros((*heads, attention.dim), torch.int8 if int8 else getattr(torch, config.dtype), device)
        cache.append(KV(data, scales=_zeros(heads, torch.float16, device) if int8 else None))
    return cache


def block_bytes(spec: ModelSpec, config: Settled) -> int:
    """On one rank."""
    cache = allocate_cache(spec, config, 1, torch.device("meta"))
    return sum(tensor.nbytes for kv in cache for tensor in (kv.data, kv.scales) if tensor is not None)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    untouched = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)  # torch.zeros would write every page
    return torch.from_numpy(untouched).view(dtype).view(shape)
