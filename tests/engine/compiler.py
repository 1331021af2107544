"""Makes every launch of a kernel compile it for a GPU that is not there, and print facts about it as a line of JSON.

A *variant* is a kernel with its constants, types and options. sm_89 and sm_90 compile all of theirs. Each other GPU has
one of those two as its *twin*, and leaves out a variant that its twin compiles too, unless that could fail here alone.
"""

import json
import re
import subprocess
import tempfile
from functools import cache
from types import SimpleNamespace

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.tools.tensor_descriptor import TensorDescriptor

KILOBYTES = {90: 227, 89: 99, 100: 227, 120: 99, 80: 163}  # of shared memory. No GPU has less than its twin.
TWINS = {80: 89, 100: 90, 120: 89}
OWN_PRODUCTS = {100}  # Its tensor cores are not its twin's, so a tl.dot takes other code and other shared memory.
LARGE = 2**20  # elements


def pretend(arch):
    target = GPUTarget("cuda", arch, 32)
    utils = SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": KILOBYTES[arch] * 1024})
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int, utils=utils)
    )


class WithoutValues(TorchFunctionMode):
    """No kernel runs, so values do not matter. This spares the CPU cuBLAS's products, and drawing large weights."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function in (torch.mm, torch.addmm) and "out" in options:
            return options["out"]
        if function is torch.Tensor.addmm_:
            return arguments[0]
        if function is torch.Tensor.matmul and arguments[1].dim() == 2 and arguments[1].numel() >= LARGE:
            return arguments[0].new_zeros(*arguments[0].shape[:-1], arguments[1].shape[1])
        if function is torch.randn and (blank := torch.empty(*arguments, **options)).numel() >= LARGE:
            return blank.fill_(1)
        return function(*arguments, **options)


def variant_of(kernel, arguments):
    """Names a variant by what Triton's own cache tells apart, but for whether its launch overlaps another."""
    *_, bind = kernel.device_caches[0]
    alone = {"OVERLAP": False, "launch_pdl": False} if "OVERLAP" in arguments else {}
    _, specialization, options = bind(**arguments | alone)
    return f"{kernel.__module__}.{kernel.__name__} {specialization} {options}"


def list_variants():
    """From here on, a launch compiles nothing, and only prints its variant."""
    triton.JITFunction.run = lambda kernel, *, grid, warmup, **arguments: print(variant_of(kernel, arguments))


class NothingNew(Exception):
    """Stops a compilation once Triton has read the kernel's source."""


def compile_variants(arch, of_twin):
    """From here on, a launch compiles its variant. `of_twin` is what `list_variants` printed for this GPU's twin."""
    run = triton.JITFunction.run
    make_ttgir = CUDABackend.make_ttgir
    compiled_features = set()

    def stop_if_nothing_new(module, *others):
        code = str(module)
        has_own_product = arch in OWN_PRODUCTS and "tt.dot" in code
        if features_of(code) in compiled_features and not has_own_product:
            raise NothingNew
        return make_ttgir(module, *others)

    def compile_only(kernel, *, grid, warmup, **arguments):
        inside_tuples = [each for value in arguments.values() if isinstance(value, tuple) for each in value]
        assert not any(isinstance(each, TensorDescriptor) for each in inside_tuples), "it would compile, but not launch"
        is_shared = variant_of(kernel, arguments) in of_twin
        CUDABackend.make_ttgir = staticmethod(stop_if_nothing_new if is_shared else make_ttgir)
        try:
            compiled = run(kernel, grid=grid, warmup=True, **arguments)
        except NothingNew:
            return
        compiled_features.add(features_of(compiled.asm["ttir"]))
        print(json.dumps(facts_of(compiled, arguments, arch)), flush=True)

    triton.JITFunction.run = compile_only


def features_of(ttir):
    """Returns a kernel's name with its operations, inline assembly and FP8 types, any of which a GPU may lack."""
    name = re.search(r"tt\.func public @(\w+)", ttir)[1]
    return name, frozenset(re.findall(r'tt\.elementwise_inline_asm "[^"]*"|\btt\.\w+|f8E\w+', ttir))


def facts_of(compiled, arguments, arch):
    ptx = compiled.asm["ptx"]
    facts = {
        "name": compiled.name,
        "shared": compiled.metadata.shared,
        "narrow_loads": len(re.findall(r"ld\.global\.b(?:8|16)\b", ptx)),
        "wants_prefetch": arguments.get("num_stages", 1) > 1,
        "prefetches": "cp.async" in ptx,
    }
    if arch == 90:  # The kernels were tuned there, and no other GPU has HGMMA.
        cubin = compiled.asm["cubin"]
        attends_far_back = compiled.name == "prefill" and not arguments["heads"].WINDOW.value
        facts["spilled"] = int(re.search(r"STACK:(\d+)", dump(cubin, "-res-usage"))[1])
        facts["stalls"] = attends_far_back and awaits_each_product(cubin)
    return facts


@cache
def dump(cubin, part):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, part, file.name], text=True)


def awaits_each_product(cubin):
    code = dump(cubin, "-sass")
    return 0 < code.count("HGMMA") <= code.count("WARPGROUP.DEPBAR")
