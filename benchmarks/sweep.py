"""Times decodes of many published shapes, each in 16 bits, FP8 and four bits, as shares of the memory's limit.

python benchmarks/sweep.py [--rows 1 16] [--formats bf16 fp8 int4] [SHAPE ...]

Each shape has random weights and is cut to a few layers. Its vocabulary is cut in the same proportion, so that the head
has the share of a step that it has in the whole model.
"""

import argparse
import gc
import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from paged.bench.limit import Hardware, decode_bytes, measure
from paged.bench.shapes import SHAPES
from paged.bench.workloads import Workload
from paged_inference_engine import Engine, EngineConfig, Request, Sampling, Update
from paged_inference_engine.families import read_spec
from paged_inference_engine.machine.settle import settle


class Shape(NamedTuple):
    family: str
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int


PUBLISHED = {
    "Llama-2-7B": Shape("llama", 4096, 11008, 32, 32, 32, 128, 32000),
    "Llama-2-13B": Shape("llama", 5120, 13824, 40, 40, 40, 128, 32000),
    "Llama-3.1-8B": Shape("llama", 4096, 14336, 32, 32, 8, 128, 128256),
    "Llama-3.1-70B": Shape("llama", 8192, 28672, 80, 64, 8, 128, 128256),
    "CodeLlama-34B": Shape("llama", 8192, 22016, 48, 64, 8, 128, 32000),
    "Yi-1.5-9B": Shape("llama", 4096, 11008, 48, 32, 4, 128, 64000),
    "Mistral-7B-v0.3": Shape("mistral", 4096, 14336, 32, 32, 8, 128, 32768),
    "Mistral-Nemo-12B": Shape("mistral", 5120, 14336, 40, 32, 8, 128, 131072),
    "Mistral-Small-24B": Shape("mistral", 5120, 32768, 40, 32, 8, 128, 131072),
    "Codestral-22B": Shape("mistral", 6144, 16384, 56, 48, 8, 128, 32768),
    "Qwen2.5-7B": Shape("qwen2", 3584, 18944, 28, 28, 4, 128, 152064),
    "Qwen2.5-14B": Shape("qwen2", 5120, 13824, 48, 40, 8, 128, 152064),
    "Qwen2.5-32B": Shape("qwen2", 5120, 27648, 64, 40, 8, 128, 152064),
    "Qwen2.5-72B": Shape("qwen2", 8192, 29568, 80, 64, 8, 128, 152064),
    "Qwen3-8B": Shape("qwen3", 4096, 12288, 36, 32, 8, 128, 151936),
    "Qwen3-14B": Shape("qwen3", 5120, 17408, 40, 40, 8, 128, 151936),
    "Qwen3-32B": Shape("qwen3", 5120, 25600, 64, 64, 8, 128, 151936),
}
# These were chosen only after the kernels' candidates were final, so nothing can have been fitted to them.
HELD_OUT = {
    "Yi-1.5-34B": Shape("llama", 7168, 20480, 60, 56, 8, 128, 64000),
    "Phi-4": Shape("phi3", 5120, 17920, 40, 40, 10, 128, 100352),
    "Gemma-3-12B": Shape("gemma3_text", 3840, 15360, 48, 16, 8, 256, 262208),
    "Gemma-3-27B": Shape("gemma3_text", 5376, 21504, 62, 32, 16, 128, 262208),
    "Granite-3.3-8B": Shape("granite", 4096, 12800, 40, 32, 8, 128, 49159),
}
ALL_SHAPES = PUBLISHED | HELD_OUT
FORMATS = {
    "bf16": (2, None),
    "fp8": (1, SHAPES["qwen3.5-27b-fp8"]["quantization_config"]),
    "int4": (0.5, SHAPES["qwen3-32b-int4"]["quantization_config"]),
}
LEAST_LAYERS = 4
LEAST_BYTES = 2.5e9  # in the layers, so that a step takes the GPU longer than it takes the host
PROMPT = 128
STEPS = 64  # that are timed, after the prompts and a few more


def cut_config(shape: Shape, format: str) -> dict[str, Any]:
    bytes_each, quantization = FORMATS[format]
    attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    layer_bytes = bytes_each * shape.hidden * (attention + 3 * shape.intermediate)
    layers = min(shape.layers, max(LEAST_LAYERS, math.ceil(LEAST_BYTES / layer_bytes)))
    config = {
        "model_type": shape.family,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": math.ceil(shape.vocabulary * layers / shape.layers / 128) * 128,
        "max_position_embeddings": 4096,
        "sliding_window": 1024 if shape.family == "gemma3_text" else None,
        "dtype": "bfloat16",
        "eos_token_id": 2,
    }
    return config | {"quantization_config": quantization} if quantization else config


def checked_step(engine: Engine) -> list[Update]:
    """A request that had ended would make the steps look fast."""
    updates = engine.step()
    if ended := [update for update in updates if update.finish]:
        raise RuntimeError(f"a request ended early: {ended[0].error}")
    return updates


def step_seconds(engine: Engine, rows: int) -> float:
    sampling = Sampling(temperature=0, ignore_eos=True, use_prefix_cache=False)
    for index in range(rows):
        engine.add(Request(str(index), [(7 * index + n) % 100 + 10 for n in range(PROMPT)], sampling))
    decoding: set[str] = set()
    while len(decoding) < rows:
        decoding |= {update.id for update in checked_step(engine) if update.tokens}
    for _ in range(4):
        checked_step(engine)
    start = time.perf_counter()
    for _ in range(STEPS):
        checked_step(engine)
    seconds = (time.perf_counter() - start) / STEPS
    for index in range(rows):
        engine.abort(str(index))
    engine.run_until_done()
    return seconds


def time_shape(shape: Shape, format: str, row_counts: list[int], hardware: Hardware | None) -> tuple[str, Hardware]:
    """Returns a cell of the table: for each number of rows, the step's share of the limit."""
    most_rows = max(row_counts)
    config = EngineConfig(
        device="cuda",
        load_format="dummy",
        max_num_seqs=most_rows,
        max_num_batched_tokens=most_rows,
        num_blocks=16 * most_rows,
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(cut_config(shape, format)))
        spec = read_spec(Path(folder))
        engine = Engine.load(folder, config)
    settled = settle(config, spec)
    hardware = hardware or measure(settled)
    shares = []
    for rows in row_counts:
        least_bytes = decode_bytes(Workload(0.0, [(PROMPT, 1 + STEPS)] * rows), spec, settled) / STEPS
        shares.append(least_bytes / hardware.bytes_per_second / step_seconds(engine, rows))
    engine.close()
    return " / ".join(f"{share:.0%}" for share in shares), hardware


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"Default: all of {', '.join(ALL_SHAPES)}")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(ALL_SHAPES):
        parser.error(f"there is no shape {min(unknown)}")
    print(f"| Shape | {' | '.join(options.formats)} |\n{'|---' * (1 + len(options.formats))}|")
    hardware = None
    for name in options.shapes or ALL_SHAPES:
        cells = []
        for format in options.formats:
            cell, hardware = time_shape(ALL_SHAPES[name], format, options.rows, hardware)
            cells.append(cell)
            gc.collect()
            torch.cuda.empty_cache()
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    assert hardware
    print(f"\nRows: {options.rows}. {hardware.name}, measured at {hardware.bytes_per_second / 1e12:.2f} TB/s.")


if __name__ == "__main__":
    main()
