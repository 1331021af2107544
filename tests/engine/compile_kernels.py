"""Compiles the kernels for the given sm number, with no GPU, and prints a JSON line of facts about each."""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from paged_inference_engine.ops import kernels
from paged_inference_engine.ops.kernels.pointwise import normalize
from paged_inference_engine.ops.records import Linear
from tests.engine.kernel_cases import attention_case, ints, norm, pick_case


def compile_only(kernel, *args, run=triton.JITFunction.run, **options):
    compiled = run(kernel, *args, **options | {"warmup": True})
    ptx = compiled.asm["ptx"]
    facts = {
        "name": compiled.name,
        "shared": compiled.metadata.shared,
        "narrow_loads": len(re.findall(r"ld\.global\.b(?:8|16)\b", ptx)),
        "wants_prefetch": options.get("num_stages", 1) > 1,
        "prefetches": "cp.async" in ptx,
    }
    print(json.dumps(facts), flush=True)


def main(arch):
    target = GPUTarget("cuda", arch, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    triton.JITFunction.run = compile_only
    bf16 = torch.bfloat16

    # The widest tiles: heads of 128 and 256 in 16 bits, and of 128 in 32.
    kernels.attend(*attention_case(kernels, bf16, 16, 8, 128, 64, [9], extras="rope norm"))
    kernels.attend(*attention_case(kernels, bf16, 16, 8, 128, 64, [9] * 8, int8=True))
    kernels.attend(*attention_case(kernels, bf16, 32, 8, 128, 64, [9], [(0, 9)]))
    kernels.attend(*attention_case(kernels, bf16, 7, 1, 256, 64, [9], [(0, 9)], window=8, int8=True))
    kernels.attend(*attention_case(kernels, torch.float32, 2, 2, 128, 256, [9], [(0, 9)], extras=""))
    for dim in (64, 128):  # a batch of decodes alone, where serving spends most of its time
        kernels.attend(*attention_case(kernels, bf16, 32, 8, dim, 64, [9] * 8))

    weight, before = torch.zeros(64, 4096, dtype=bf16), norm(4096, bf16)
    wide = torch.zeros(8192, 4096, dtype=bf16)
    for rows in (1, 8, 32, 64, 128, 256, 512):  # on sm_90, each tiling
        kernels.linear(wide[:rows], Linear(wide, None), before, "swiglu")
    kernels.linear(wide[:8], Linear(wide, None), add_to=wide.view(-1, 8192)[:8])  # these two take the most memory
    kernels.linear(wide[:256], Linear(wide, wide.view(-1)[:8192]), before, "gelu")
    kernels.linear(wide[:640], Linear(wide, None), before, "swiglu")  # left to cuBLAS everywhere
    if arch >= 89:
        normalize(weight, before, fp8=True)
        kernels.linear(weight[:1], kernels.prepare(Linear(weight, None), "fp8"), before, "swiglu")

    logits, table, picks = pick_case(151936, [(1, 0, 1, 0)], bf16)
    kernels.append(table, picks, kernels.pick(logits, table, picks, True))
    kernels.propose(table, ints([0]), ints([-2]))
    kernels.locate(table, ints([0]), ints([-1]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
