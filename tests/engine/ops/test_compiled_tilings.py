"""Start-up compiles every tiling of a product that a step can choose."""

from importlib import import_module

import pytest
import torch

from paged_inference_engine.run.graphs import compiled_shapes
from tests.engine.kernel_cases import experts_case, prepared, quantized
from tests.engine.test_layout import SHAPES


def test_the_compiled_shapes_reach_every_tiling_that_a_step_can_need():
    """So that none is left to compile while serving."""
    kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")
    tilings = import_module(f"{kernels.__name__}.matmul.tilings")
    compiled = {shape.outputs for shape in compiled_shapes(SHAPES)}
    experts = prepared(experts_case(torch.float16, 1, count=2, chosen=1, hidden=16, width=16)[1], kernels)
    for share in 8 / 256, 8 / 128, 8 / 32, 2 / 8:  # of the experts, for each row
        chosen = {rows: tilings.for_groups(rows * share, experts, 2) for rows in range(2, 8193)}
        assert set(chosen.values()) <= {chosen[rows] for rows in compiled if rows > 1}
    for outputs in 512, 4096, 6144, 28672:
        weight = kernels.prepare(quantized("int4", outputs, 32), "float")
        chosen = {rows: tilings.for_decoding(rows, weight, 2) for rows in range(2, 8193)}
        assert set(chosen.values()) <= {chosen[rows] for rows in compiled if rows > 1}
