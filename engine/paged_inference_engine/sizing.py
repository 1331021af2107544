"""Settles every setting that was left to the engine, from the model and the machine, and sizes the KV pool."""

import math

import numpy as np
import torch

from .api import EngineConfig, SetupError
from .host_memory import free_memory, total_memory
from .models.spec import Spec
from .ops.records import KV
from .ops.reference.packing import native_bfloat16
from .sampler import PENALIZED_TOKENS, SCORED_ROWS

GIB = 2**30
CUDA_OVERHEAD = 3 * GIB // 2  # the context, loaded kernels and graphs, which torch's allocator does not count
CPU_FREE_MOST = 32 * GIB  # of which the pool takes its share. Pages are only taken as blocks are first used
MOST_BLOCKS = 2**17  # only toy models get here
GPU_HEAD_DIMS = (16, 32, 64, 128, 256)


def settle(config: EngineConfig, spec: Spec) -> EngineConfig:
    """Replace each auto and None but `num_blocks`, or say why these settings cannot run."""
    gpu = config.device == "cuda" or (config.device == "auto" and torch.cuda.is_available())
    if gpu:
        _check_gpu(config, spec)
    else:
        _check_cpu(config, spec)
    if config.quantization not in (None, "fp8" if gpu else "int8"):
        raise SetupError(f"--quantization {config.quantization} cannot run here: a GPU takes fp8, a CPU takes int8")
    if (config.max_model_len or 0) > spec.max_positions:
        raise SetupError(f"--max-model-len {config.max_model_len} is above the model's limit of {spec.max_positions}")
    ranks = config.tensor_parallel_size
    for name, count in (("attention heads", spec.heads), ("KV heads", spec.kv_heads), ("MLP units", spec.intermediate)):
        if count % ranks:
            raise SetupError(f"--tp {ranks} does not divide the model's {count} {name}; choose a number that does")
    dtype: str = config.dtype
    if dtype == "auto" and gpu:
        dtype = "float16" if spec.dtype == "float16" else "bfloat16"
    elif dtype == "auto":
        dtype = "bfloat16" if native_bfloat16() and spec.dtype == "bfloat16" else "float32"
    return config.model_copy(
        update={
            "device": "cuda" if gpu else "cpu",
            "dtype": dtype,
            "max_model_len": config.max_model_len or spec.max_positions,
            "max_num_seqs": config.max_num_seqs or (256 if gpu else 64),
            "max_num_batched_tokens": config.max_num_batched_tokens or (8192 if gpu else 256),
            "block_size": config.block_size or (64 if gpu else 16),
        }
    )


def _check_cpu(config: EngineConfig, spec: Spec) -> None:
    """Linux would hand out the memory, and then kill the process with no word of why."""
    least = spec.layer_weights * (1 if config.quantization else 2) + 2 * spec.vocab_size * spec.hidden
    if least > total_memory():
        sizes = f"the weights need at least {least / GIB:.1f} GiB, and there is {total_memory() / GIB:.1f} GiB"
        raise SetupError(f"too little memory: {sizes}; use --quantization int8 or a smaller model")


def _check_gpu(config: EngineConfig, spec: Spec) -> None:
    if not torch.cuda.is_available():
        raise SetupError("--device cuda needs an NVIDIA GPU and a CUDA build of torch; try --device cpu")
    if torch.cuda.device_count() < config.tensor_parallel_size:
        raise SetupError(f"--tp {config.tensor_parallel_size} needs that many GPUs; found {torch.cuda.device_count()}")
    major, minor = torch.cuda.get_device_capability()
    if major < 8:
        raise SetupError(f"this GPU is sm_{major}{minor}, and the kernels need sm_80 or later; try --device cpu")
    if config.quantization == "fp8" and (major, minor) < (8, 9):
        raise SetupError(f"--quantization fp8 needs sm_89 or later, and this GPU is sm_{major}{minor}")
    if config.quantization == "fp8" and config.dtype == "float32":
        raise SetupError("--quantization fp8 needs --dtype bfloat16 or float16")
    if spec.head_dim not in GPU_HEAD_DIMS:
        raise SetupError(f"head size {spec.head_dim} is not supported on a GPU; supported: {GPU_HEAD_DIMS}")


def count_blocks(config: EngineConfig, spec: Spec, device: torch.device) -> int:
    """How many blocks fit, now that the weights are loaded."""
    assert config.block_size and config.max_num_seqs and config.max_model_len
    if config.num_blocks:
        return config.num_blocks
    head_bytes = spec.head_dim + 2 if config.kv_cache_dtype == "int8" else spec.head_dim * _itemsize(config)
    block_bytes = 2 * spec.layers * spec.kv_heads // config.tensor_parallel_size * config.block_size * head_bytes
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * config.gpu_memory_utilization - torch.cuda.memory_reserved(device)
        room = min(free, allowed) - CUDA_OVERHEAD - _working_bytes(config, spec)
    else:
        room = min(free_memory(), CPU_FREE_MOST) * config.cpu_kv_share / config.tensor_parallel_size
    if room < block_bytes:
        flags = (
            "--gpu-memory-utilization, lower --max-num-batched-tokens" if device.type == "cuda" else "--cpu-kv-share"
        )
        raise SetupError(
            f"too little memory: the KV cache is {(block_bytes - room) / GIB:.1f} GiB short of its first block; "
            f"raise {flags}, or use --quantization or a smaller model"
        )
    return min(int(room // block_bytes), MOST_BLOCKS)


def allocate_cache(config: EngineConfig, spec: Spec, blocks: int, device: torch.device) -> list[KV]:
    assert config.block_size
    shape = 2, blocks, spec.kv_heads // config.tensor_parallel_size, config.block_size

    def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if device.type == "cuda":
            return torch.zeros(shape, dtype=dtype, device=device)
        untouched = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)  # torch.zeros would write every page
        return torch.from_numpy(untouched).view(dtype).view(shape)

    int8 = config.kv_cache_dtype == "int8"
    dtype = torch.int8 if int8 else getattr(torch, config.dtype)
    return [
        KV(zeros((*shape, spec.head_dim), dtype), zeros(shape, torch.float16) if int8 else None) for _ in spec.windows
    ]


def _working_bytes(config: EngineConfig, spec: Spec) -> int:
    """A bound on all that steps allocate, which the GPU tests check at the largest batch."""
    assert config.max_num_batched_tokens and config.max_num_seqs and config.max_model_len
    row = 4 * spec.hidden + 2 * (spec.heads + spec.kv_heads) * spec.head_dim + 4 * spec.intermediate
    forward = 2 * config.max_num_batched_tokens * row * _itemsize(config)  # once for the graphs, once without
    sampler = 6 * max(config.max_num_seqs, SCORED_ROWS) * spec.vocab_size * 4 + 64 * PENALIZED_TOKENS
    return forward + sampler + 5 * config.max_num_seqs * config.max_model_len


def _itemsize(config: EngineConfig) -> int:
    return getattr(torch, config.dtype).itemsize
