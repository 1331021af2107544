"""Timing may choose any candidate, so each must give the oracle's result."""

import dataclasses
from importlib import import_module

import pytest
import torch

from paged_inference_engine.ops import reference
from paged_inference_engine.ops.records import Linear
from paged_inference_engine.ops.weight import Weight
from tests.engine.kernel_cases import (
    assert_near,
    experts_case,
    in_fp8,
    in_whole_blocks,
    moved,
    norm,
    prepared,
    quantized,
)

kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")
launching = import_module(f"{kernels.__name__}.launch")
dispatch = import_module(f"{kernels.__name__}.matmul.dispatch")
running = import_module(f"{kernels.__name__}.matmul.kernels")
tilings = import_module(f"{kernels.__name__}.matmul.tilings")
expert_tilings = import_module(f"{kernels.__name__}.experts.tilings")

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def as_on_an_sm_90(device, monkeypatch):
    """The interpreter runs TMA too."""
    if device == "cpu":
        monkeypatch.setattr(tilings, "is_sm90_or_later", lambda: True)


def drawn(kind, dtype, *shape):
    if kind == "float":
        return Weight((torch.randn(shape) / shape[-1] ** 0.5).to(dtype))
    return in_whole_blocks(*shape) if kind == "fp8-whole-blocks" else quantized(kind, *shape)


def check_tilings(device, monkeypatch, x, weight, ways, activation):
    bias = torch.randn(weight.outputs).to(x.dtype)
    before = norm(x.shape[1], x.dtype)
    layer = prepared(moved(Linear(weight, bias), device), kernels)
    for way in ways:
        monkeypatch.setattr(dispatch, "_tiling_for", lambda *_, way=way, **__: way)
        actual = kernels.linear(x.to(device), layer, norm=moved(before, device), activation=activation)
        is_rounded = way.kernel != "gemv" and layer.weight.multiplies_in_fp8(x.dtype)
        seen = in_fp8(x, before, device) if is_rounded else reference.normalize(x, before)
        expected = reference.linear(seen, prepared(Linear(weight, bias), reference), activation=activation)
        rounds_by_group = way == tilings.CUBLAS and layer.weight.is_fp8_in_blocks
        assert_near(actual, expected, 0.1 if rounds_by_group else 0.02)


@pytest.mark.parametrize("rows", [1, 13, 30, 50, 100])
@pytest.mark.parametrize("kind", ["float", "fp8", "fp8-whole-blocks", "int4", "nvfp4"])
def test_each_candidate_for_a_product(device, half, monkeypatch, kind, rows):
    """Where the format allows it, no size is a multiple of a tile's. The interpreter takes one split of each tile."""
    if device == "cpu" and rows > 13 and kind not in ("float", "int4"):
        pytest.skip("needs a GPU: make test-gpu")
    dtype = getattr(torch, half)
    inputs = 4608 if device == "cuda" or rows == 1 else 1024
    shape = (128, inputs) if kind == "fp8-whole-blocks" else (76, inputs - 32)
    weight = drawn(kind, dtype, *shape)
    matrix = kernels.prepare(moved(weight, device), "float")
    product = tilings.Product(matrix, tilings.row_class(rows), shape[1], dtype, has_activation=True)
    ways = [way for way in tilings.candidates(product) if device == "cuda" or way.splits in (1, 3)]
    assert len(ways) > 1
    check_tilings(device, monkeypatch, torch.randn(rows, shape[1]).to(dtype), weight, ways, "swiglu")


@pytest.mark.parametrize("tiling", tilings.LARGE_TMA_TILINGS, ids=lambda tiling: f"{tiling.rows}x{tiling.outputs}")
@pytest.mark.parametrize("activation", ["swiglu", "gelu", None])
def test_each_large_tiling(device, half, monkeypatch, tiling, activation):
    """No size is a multiple of its tile's. One case has a second group of bands, and more tiles than programs."""
    if device == "cuda" and launching.architecture() != 90:
        pytest.skip("these tilings are for sm_90")
    monkeypatch.setattr(running, "multiprocessors", lambda: 5)
    dtype = getattr(torch, half)
    x = torch.randn(tiling.rows * (17 if activation == "swiglu" else 1) + 3, 328).to(dtype)
    check_tilings(device, monkeypatch, x, drawn("float", dtype, 280, 328), [tiling], activation)


@pytest.mark.parametrize("kind", ["float", "fp8-whole-blocks", "mxfp4"])
def test_each_candidate_for_one_row_of_experts(device, half, monkeypatch, kind):
    dtype = getattr(torch, half)
    hidden, width = (2176, 1152) if device == "cuda" else (128, 128)
    x, experts = experts_case(dtype, 1, count=4, chosen=3, hidden=hidden, width=width)
    stacks = {"up": drawn(kind, dtype, 4, 2 * width, hidden), "down": drawn(kind, dtype, 4, hidden, width)}
    experts = dataclasses.replace(experts, **stacks)
    options = {"norm": norm(hidden, dtype), "slots": None, "add_to": None}
    expected = reference.moe(x, prepared(experts, reference), **options)
    ours = prepared(moved(experts, device), kernels)
    ups = expert_tilings.one_row_up_candidates(ours.up)
    downs = expert_tilings.one_row_down_candidates(ours.down, 3)
    for index in range(max(len(ups), len(downs))) if device == "cuda" else (0, -1):
        up, down = ups[index % len(ups)], downs[index % len(downs)]
        monkeypatch.setattr(expert_tilings, "for_one_row_up", lambda *_, way=up: way)
        monkeypatch.setattr(expert_tilings, "for_one_row_down", lambda *_, way=down: way)
        fetched = ("nothing", "own rows", "both products")[index % 3]
        monkeypatch.setattr(expert_tilings, "fetches_ahead", lambda *_, way=fetched: way)
        assert_near(kernels.moe(x.to(device), ours, **moved(options, device)), expected, 0.04)
