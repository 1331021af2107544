"""Every kernel compiles for each GPU generation, within its shared memory and with wide loads. This needs no GPU."""

import ast
import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")
compiler = import_module("tests.engine.compiler")
# These are bytes. The delta net's solve and spans are faster for keeping to fewer registers. The others spill little or
# nothing inside their loops.
MAY_SPILL = {"decode": 72, "delta_solve": 64, "delta_spans": 168, "delta_scan": 96, "mamba_scan": 160}
MAY_SPILL |= {"latent_decode": 160, "latent_prefill": 192, "expanded_prefill": 64}


def launch_kernels(task, arch, of_twin=""):
    command = [sys.executable, "-m", "tests.engine.compile_kernels", task, str(arch)]
    return subprocess.check_output(command, input=of_twin, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)


@pytest.mark.parametrize("arch", compiler.KILOBYTES)
@pytest.mark.slow
@pytest.mark.timeout(3600)  # .ci/run gives it only the time that other tests leave.
def test_kernels_compile(arch):
    twin = compiler.TWINS.get(arch)
    output = launch_kernels("compile", arch, of_twin=launch_kernels("list", twin) if twin else "")
    compiled = [json.loads(line) for line in output.splitlines()]
    assert [kernel for kernel in compiled if kernel["shared"] > compiler.KILOBYTES[arch] * 1024] == []
    # A Triton that cannot prove a tile aligned gives the right results, slowly. Biases and scales may be narrow,
    # and the largest tile takes 40 loads for its biases.
    assert [kernel for kernel in compiled if kernel["narrow_loads"] > 40] == []
    assert [kernel for kernel in compiled if kernel["wants_prefetch"] and not kernel["prefetches"]] == []
    if arch == 90:  # where they were tuned. Some spill with heads of 512 bytes, or rank 512
        stalling = [kernel["name"] for kernel in compiled if kernel["stalls"]]
        assert stalling in ([], ["delta_spans"])  # Its variant with fewer registers waits for each product.
        spilling = {kernel["name"] for kernel in compiled if kernel["spilled"] > MAY_SPILL.get(kernel["name"], 0)}
        assert spilling <= {"prefill", "shared_prefix", "expand"}
    unused = set() if arch == 90 else {"gather", "join_results"}  # cuDNN attends only on an sm_90
    if arch < 90:
        unused |= {"tma_gemm", "prepare_queries"}
    if arch < 89:
        unused.add("_quantize_by_group")
    assert launched_kernels() - unused == {kernel["name"] for kernel in compiled}


def launched_kernels():
    """Returns the names of the jitted functions that some code outside a kernel refers to."""
    jitted, referred = set(), set()
    for path in Path(kernels.__file__).parent.rglob("*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            if isinstance(function, ast.FunctionDef):
                if any(ast.unparse(each).startswith("triton.jit") for each in function.decorator_list):
                    jitted.add(function.name)
                else:
                    referred |= first_arguments(function) - local_variables(function)
    return jitted & referred


def first_arguments(function):
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call) and node.args]
    return {call.args[0].id for call in calls if isinstance(call.args[0], ast.Name)}


def local_variables(function):
    nodes = list(ast.walk(function))
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return assigned | {node.arg for node in nodes if isinstance(node, ast.arg)}
