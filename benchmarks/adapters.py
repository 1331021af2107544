"""What LoRA adapters cost: `batch16` on the 8B shape, with eight of rank 16 on every matrix.

python benchmarks/adapters.py
"""

import gc
import statistics
import tempfile
import time
from itertools import cycle
from pathlib import Path

import torch
from safetensors.torch import save_file

from paged.bench.shapes import write_shape
from paged.bench.workloads import WORKLOADS
from paged_inference_engine import Engine, EngineConfig, Request, Sampling
from paged_inference_engine.families import read_spec
from paged_inference_engine.spec.model import ModelSpec

ADAPTERS, RANK, RUNS = 8, 16, 3
CONFIG = EngineConfig(load_format="dummy", max_model_len=4096, num_blocks=1000)


def write_adapter(folder: Path, spec: ModelSpec) -> Path:
    tensors = {}
    for attention, mlp in spec.layers:
        for linear in attention.qkv, attention.out, mlp.up, mlp.down:
            for piece in linear.pieces:
                name = f"base_model.model.model.{piece.name}"
                tensors[f"{name}.lora_A.weight"] = (torch.randn(RANK, linear.inputs) / linear.inputs**0.5).bfloat16()
                tensors[f"{name}.lora_B.weight"] = (torch.randn(piece.stored, RANK) / RANK).bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    return folder


def rate(engine: Engine, adapters: list[str | None]) -> float:
    workload, rates = WORKLOADS["batch16"], []
    for _ in range(RUNS):
        prompts, start = workload.prompts(time.time_ns(), 30000), time.perf_counter()
        for index, (prompt, (_, length), adapter) in enumerate(zip(prompts, workload.sizes, cycle(adapters))):
            sampling = Sampling(max_tokens=length, temperature=workload.temperature, ignore_eos=True)
            engine.add(Request(str(index), prompt, sampling, adapter=adapter))
        engine.run_until_done()
        rates.append(workload.counted / (time.perf_counter() - start))
    return statistics.median(rates)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        model = write_shape("llama-3.1-8b", Path(name))
        plain = rate(Engine.load(model, CONFIG), [None])
        print(f"no adapters loaded: {plain:,.0f} tokens/s", flush=True)
        gc.collect()
        adapters = {str(n): write_adapter(model / str(n), read_spec(model)) for n in range(ADAPTERS)}
        engine = Engine.load(model, CONFIG, adapters)
    for label, names in ("none", [None]), ("one", ["0"]), ("all eight", list(adapters)):
        each = rate(engine, names)
        print(f"requests use {label}: {each:,.0f} tokens/s, {each / plain:.1%}", flush=True)


if __name__ == "__main__":
    main()
