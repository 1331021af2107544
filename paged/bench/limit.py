"""The rate that the hardware allows a workload: decodes wait for memory, and prompts for arithmetic."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from paged_inference_engine.machine.settled import Settled
from paged_inference_engine.ops.cpu.packing import native_bfloat16
from paged_inference_engine.spec.model import AttentionSpec, ModelSpec, PartSpec

from .workloads import Workload


@dataclass(frozen=True, slots=True)
class Hardware:
    name: str
    bytes_per_second: float
    flops: float


def measure(config: Settled) -> Hardware:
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


def limit(workload: Workload, spec: ModelSpec, config: Settled, hardware: Hardware) -> float:
    """Tokens per second, if all requests ran together and each step read the memory and weights that it needs once."""
    stored = 2 if config.device == "cpu" and spec.dtype in ("bfloat16", "float16") else config.itemsize
    head_bytes = spec.vocab_size * spec.hidden * (1 if config.quantization == "int8" else stored)
    outputs = [output for _, output in workload.sizes if output]
    steps = Counter(
        sum(output > step for output in outputs) for step in range(1, max(outputs, default=0))
    )  # by their rows
    sized = [(part, _bytes_each(part, spec, config, stored)) for part in spec.parts]
    read = sum(
        count * (sum(part.weights_read(rows) * each for part, each in sized) + head_bytes)
        for rows, count in steps.items()
    )
    for attention in spec.attentions:
        head_size = attention.dim + 2 if config.kv_cache_dtype == "int8" else attention.dim * config.itemsize
        read += 2 * attention.kv_heads * head_size * _positions_read(workload, attention.window)
    state_bytes = sum(4 * delta.heads * delta.dim**2 for delta in spec.deltas)
    read += (1 + 1 / config.state_interval) * state_bytes * sum(output - 1 for output in outputs)  # and written back

    product = spec.weights_read(1) * (1 if config.quantization == "fp8" else 2)  # fp8 arithmetic is twice as fast
    flops = product * sum(prompt for prompt, _ in workload.sizes)
    for attention in spec.attentions:
        pairs = sum(_seen(workload.prefix, prompt, attention.window) for prompt, _ in workload.sizes)
        flops += 4 * attention.heads * attention.dim * pairs * (1 if attention.causal else 2)
    seconds = read / hardware.bytes_per_second + flops / hardware.flops
    return workload.counted * config.tensor_parallel_size / seconds


def _bytes_each(part: PartSpec, spec: ModelSpec, config: Settled, stored: int) -> float:
    """Without their scales."""
    if config.quantization or not spec.quantization:
        return 1 if config.quantization else stored
    name = part.out.pieces[0].name if isinstance(part, AttentionSpec) else ""  # which some checkpoints leave plain
    scheme = spec.quantization.scheme_of([prefix + name for prefix in spec.prefixes])
    return scheme.bytes_each if scheme else stored


def _positions_read(workload: Workload, window: int) -> float:
    """By all the decodes, in one layer. A prefix that they share counts once a step."""
    decodes = [(prompt, output - 1) for prompt, output in workload.sizes if output]
    if workload.shared and not window:
        return sum(_seen(*each, 0) for each in decodes) + workload.prefix * max(count for _, count in decodes)
    return sum(_seen(workload.prefix + prompt, count, window) for prompt, count in decodes)


def _seen(before: int, rows: int, window: int) -> float:
    """The positions that consecutive rows attend to, in all."""
    growing = min(rows, max(0, window - before)) if window else rows
    return growing * (before + growing / 2) + (rows - growing) * window
