"""The rate that the hardware allows a workload: decodes wait for memory, and prompts for arithmetic."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from paged_inference_engine.machine.settled import Settled
from paged_inference_engine.ops.cpu.packing import native_bfloat16
from paged_inference_engine.spec.model import ExpertsSpec, MlpSpec, ModelSpec, PartSpec

from .workloads import Workload


@dataclass(frozen=True, slots=True)
class Hardware:
    name: str
    bytes_per_second: float
    flops: float
    fp8_flops: float | None = None  # where the card multiplies in FP8


def measure(config: Settled) -> Hardware:
    """Measures the best of several large copies, and of several large matrix products."""
    on_gpu = config.device == "cuda"
    source, target = torch.ones(2, 2**30 if on_gpu else 2**28, dtype=torch.uint8, device=config.device)
    side = 8192 if on_gpu else 1024
    dtype = getattr(torch, config.dtype) if on_gpu or native_bfloat16() else torch.float32  # as the engine multiplies
    matrix = torch.randn(side, side, dtype=dtype, device=config.device)
    fp8_flops = None
    bytes_per_second = 2 * source.nbytes / _best_seconds(lambda: target.copy_(source), on_gpu)
    flops = 2 * side**3 / _best_seconds(lambda: matrix @ matrix.T, on_gpu)
    if on_gpu and torch.cuda.get_device_capability() >= (8, 9):
        codes = matrix.to(torch.float8_e4m3fn)
        scale = torch.ones((), device=config.device)
        product = partial(torch._scaled_mm, codes, codes.T, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=True)
        fp8_flops = 2 * side**3 / _best_seconds(product, on_gpu)
    name = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    return Hardware(name=name, bytes_per_second=bytes_per_second, flops=flops, fp8_flops=fp8_flops)


def _best_seconds(work: Callable[[], torch.Tensor], on_gpu: bool) -> float:
    repeats = 8 if on_gpu else 1
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(repeats):
            result = work()
        result.view(-1)[0].item()
        times.append((time.perf_counter() - start) / repeats)
    return min(times)


def limit(workload: Workload, spec: ModelSpec, config: Settled, hardware: Hardware) -> float:
    """Returns the tokens per second if all requests ran together, and each step read what it needs exactly once."""
    decode_seconds = decode_bytes(workload, spec, config) / hardware.bytes_per_second
    seconds = decode_seconds + _prefill_seconds(workload, spec, config, hardware)
    return workload.counted * config.tensor_parallel_size / seconds


def decode_bytes(workload: Workload, spec: ModelSpec, config: Settled) -> float:
    """Counts the weights, the KV and the recurrent states that all the decodes read, and the states that they write."""
    head_bytes = spec.vocab_size * spec.hidden * _head_bytes_each(spec, config)
    outputs = [output for _, output in workload.sizes if output]
    rows_by_step = (sum(output > step for output in outputs) for step in range(1, max(outputs, default=0)))
    sized_parts = [(part, _bytes_each(part, spec, config)) for part in _parts(spec)]
    read = 0.0
    for rows, steps in Counter(rows_by_step).items():
        read += steps * (sum(part.weights_read(rows) * each for part, each in sized_parts) + head_bytes)
    for attention in spec.attentions:
        head_size = attention.dim + 2 if config.kv_cache_dtype == "int8" else attention.dim * config.itemsize
        read += 2 * attention.kv_heads * head_size * _positions_read(workload, attention.window)
    for latent in spec.latent_attentions:  # Every rank reads all of them.
        read += config.tensor_parallel_size * latent.kept_dim * config.itemsize * _positions_read(workload, 0)
    state_bytes = sum(4 * part.state_values for part in spec.recurrent_parts)
    decodes = sum(output - 1 for output in outputs)
    return read + (1 + 1 / config.state_interval) * state_bytes * decodes


def _prefill_seconds(workload: Workload, spec: ModelSpec, config: Settled, hardware: Hardware) -> float:
    tokens = sum(prompt for prompt, _ in workload.sizes)
    seconds = 0.0
    for part in _parts(spec):
        is_fp8 = _bytes_each(part, spec, config) == 1
        rate = hardware.fp8_flops if is_fp8 and hardware.fp8_flops else hardware.flops
        seconds += 2 * part.weights_read(1) * tokens / rate
    for attention in spec.attentions:
        pairs = sum(_seen(workload.prefix, prompt, attention.window) for prompt, _ in workload.sizes)
        seconds += 4 * attention.heads * attention.dim * pairs * (1 if attention.causal else 2) / hardware.flops
    for latent in spec.latent_attentions:  # This is with keys and values expanded, which takes the least arithmetic.
        pairs = sum(_seen(workload.prefix, prompt, 0) for prompt, _ in workload.sizes)
        seconds += 2 * latent.heads * (latent.plain_dim + latent.rope_dim + latent.value_dim) * pairs / hardware.flops
    return seconds


def _parts(spec: ModelSpec) -> list[PartSpec]:
    """Lists the experts beside an MLP as a part of their own, since they may have another format."""
    parts: list[PartSpec] = []
    for part in spec.parts:
        if isinstance(part, MlpSpec) and part.beside:
            parts += [replace(part, beside=None), part.beside.experts]
        else:
            parts.append(part)
    return parts


def _stored_bytes(spec: ModelSpec, config: Settled) -> int:
    """Returns the size of a plain weight. A CPU keeps 16-bit weights as they are, whatever it computes in."""
    return 2 if config.device == "cpu" and spec.dtype in ("bfloat16", "float16") else config.itemsize


def _bytes_each(part: PartSpec, spec: ModelSpec, config: Settled) -> float:
    """Returns the size of one of the part's weights, without its scale. Its last product stands for them all."""
    if config.quantization:
        return 1
    if isinstance(part, ExpertsSpec):
        scheme = spec.scheme_of(*part.names_of("down"))
    else:
        last_product = part.down if isinstance(part, MlpSpec) else part.out
        scheme = spec.scheme_of(last_product.pieces[0].name)
    return scheme.bytes_each if scheme else _stored_bytes(spec, config)


def _head_bytes_each(spec: ModelSpec, config: Settled) -> float:
    if scheme := spec.scheme_of(spec.head):
        return scheme.bytes_each
    return 1 if config.quantization == "int8" else _stored_bytes(spec, config)


def _positions_read(workload: Workload, window: int) -> float:
    """Counts the positions that all the decodes read in one layer. A prefix that they share counts once a step."""
    decodes = [(prompt, output - 1) for prompt, output in workload.sizes if output]
    if workload.shared and not window:
        return sum(_seen(*each, 0) for each in decodes) + workload.prefix * max(count for _, count in decodes)
    return sum(_seen(workload.prefix + prompt, count, window) for prompt, count in decodes)


def _seen(before: int, rows: int, window: int) -> float:
    """Counts the positions that so many consecutive rows attend to, in all."""
    growing = min(rows, max(0, window - before)) if window else rows
    return growing * (before + growing / 2) + (rows - growing) * window
