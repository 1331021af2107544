"""Start-up compiles every tiling of a product that a step can choose."""

from importlib import import_module

import pytest
import torch

from paged_inference_engine.ops.weight import Weight
from paged_inference_engine.run.graphs import compiled_shapes
from tests.engine.kernel_cases import experts_case, prepared, quantized
from tests.engine.test_layout import SHAPES


def test_the_compiled_shapes_reach_every_tiling_that_a_step_can_need(monkeypatch):
    """So that none is left to compile while serving."""
    kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")
    tilings = import_module(f"{kernels.__name__}.matmul.tilings")
    expert_tilings = import_module(f"{kernels.__name__}.experts.tilings")
    compiled = {shape.outputs for shape in compiled_shapes(SHAPES)}
    experts = prepared(experts_case(torch.float16, 1, count=2, chosen=1, hidden=16, width=16)[1], kernels)
    for share in 8 / 256, 8 / 128, 8 / 32, 2 / 8:  # of the experts, for each row
        chosen = {rows: expert_tilings.for_groups(rows * share, experts, 2) for rows in range(2, 8193)}
        assert set(chosen.values()) <= {chosen[rows] for rows in compiled if rows > 1}
    monkeypatch.setattr(tilings, "architecture", lambda: 90)
    monkeypatch.setattr(tilings, "is_sm90_or_later", lambda: True)
    assert {tilings.row_class(rows) for rows in range(1, 129)} == {tilings.row_class(r) for r in compiled if r <= 128}
    untimed = [*range(tilings.MOST_TIMED_ROWS + 1, 8192, 31), *(rows for rows in compiled if rows > 128)]
    for outputs in range(256, 60000, 704):
        for weight in Weight(torch.zeros(outputs, 32, dtype=torch.float16)), quantized("int4", outputs, 32):
            product = tilings.Product(kernels.prepare(weight, "float"), 0, 32, torch.float16, has_activation=True)
            chosen = {rows: tilings.by_rule(product._replace(rows=rows)) for rows in untimed}
            assert set(chosen.values()) <= {chosen[rows] for rows in compiled if rows > 128}
