"""The rate that the hardware allows a workload: decodes wait for memory, and prompts for arithmetic."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from paged_inference_engine.machine import least_bytes
from paged_inference_engine.model.spec import ModelSpec
from paged_inference_engine.ops.cpu.packing import native_bfloat16
from paged_inference_engine.run.arena import one_page
from paged_inference_engine.settled import Settled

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
    decoded = [(prompt, output) for prompt, output in workload.sizes if output]
    outputs = [output for _, output in decoded]
    steps = Counter(
        sum(output > step for output in outputs) for step in range(1, max(outputs, default=0))
    )  # by their rows
    weight_bytes = least_bytes(config, spec) if config.quantization or spec.quantization else stored
    read = sum(count * (spec.weights_read(rows) * weight_bytes + head_bytes) for rows, count in steps.items())
    token_bytes = one_page(spec, config).page_bytes * config.tensor_parallel_size / config.block_size
    read += token_bytes * sum((output - 1) * (prompt + output / 2) for prompt, output in decoded)
    read += token_bytes * workload.prefix * (steps.total() if workload.shared else sum(steps.elements()))
    state_bytes = sum(4 * delta.heads * delta.dim**2 for delta in spec.deltas)
    read += 2 * state_bytes * sum(output - 1 for output in outputs)  # each is read, and written back

    product = spec.weights_read(1) * (1 if config.quantization == "fp8" else 2)  # fp8 arithmetic is twice as fast
    channels = sum(attention.heads * attention.dim for attention in spec.attentions)
    flops = sum(prompt * (product + (2 * prompt + 4 * workload.prefix) * channels) for prompt, _ in workload.sizes)
    seconds = read / hardware.bytes_per_second + flops / hardware.flops
    return workload.counted * config.tensor_parallel_size / seconds
