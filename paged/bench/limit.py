"""The rate that the hardware allows a workload: decodes wait for memory, and prompts for arithmetic."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from paged_inference_engine import EngineConfig
from paged_inference_engine.models.spec import Spec
from paged_inference_engine.ops.reference.packing import native_bfloat16

from .workloads import Workload


@dataclass(frozen=True, slots=True)
class Hardware:
    name: str
    bytes_per_second: float
    flops: float


def measure(config: EngineConfig) -> Hardware:
    """The best of several large copies, and of several large matrix products."""
    gpu = config.device == "cuda"

    def seconds(work: Callable[[], torch.Tensor]) -> float:
        times = []
        for _ in range(5):
            start = time.perf_counter()
            for _ in range(8 if gpu else 1):
                result = work()
            result.view(-1)[0].item()
            times.append((time.perf_counter() - start) / (8 if gpu else 1))
        return min(times)

    side = 8192 if gpu else 1024
    source, target = torch.ones(2, 2**30 if gpu else 2**28, dtype=torch.uint8, device=config.device)
    dtype = getattr(torch, config.dtype) if gpu or native_bfloat16() else torch.float32  # as the engine multiplies
    matrix = torch.randn(side, side, dtype=dtype, device=config.device)
    return Hardware(
        torch.cuda.get_device_name() if gpu else f"CPU, {torch.get_num_threads()} threads",
        2 * source.nbytes / seconds(lambda: target.copy_(source)),
        2 * side**3 / seconds(lambda: matrix @ matrix.T),
    )


def limit(workload: Workload, spec: Spec, config: EngineConfig, hardware: Hardware) -> float:
    """Tokens per second, if each step read the weights and the KV once and all requests ran together."""
    itemsize = getattr(torch, config.dtype).itemsize
    weights = spec.layer_weights
    stored = 2 if config.device == "cpu" and spec.dtype in ("bfloat16", "float16") else itemsize
    step_bytes = weights * (1 if config.quantization else stored)
    step_bytes += spec.vocab_size * spec.hidden * (1 if config.quantization == "int8" else stored)
    token_bytes = 2 * spec.layers * spec.kv_heads * spec.head_dim * (1 if config.kv_cache_dtype == "int8" else itemsize)
    read: float = (max(output for _, output in workload.sizes) - 1) * step_bytes
    read += token_bytes * sum((output - 1) * (prompt + output / 2) for prompt, output in workload.sizes)
    product = weights if config.quantization == "fp8" else 2 * weights  # fp8 arithmetic is twice as fast
    flops = sum(n * (product + 2 * n * spec.layers * spec.heads * spec.head_dim) for n, _ in workload.sizes)
    seconds = read / hardware.bytes_per_second + flops / hardware.flops
    return workload.counted * config.tensor_parallel_size / seconds
