"""Products with quantised weights, against the oracle on their widened values."""

import dataclasses
from importlib import import_module

import pytest
import torch

from paged_inference_engine.ops import cpu, reference
from paged_inference_engine.ops.records import Linear
from paged_inference_engine.ops.weight import Weight
from tests.engine.kernel_cases import (
    QUANTIZED,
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


products = import_module(f"{kernels.__name__}.matmul.dispatch")


@pytest.mark.parametrize("kind", QUANTIZED)
def test_linear_by_each_kernel(tuned, half, monkeypatch, kind):
    """No size is a multiple of its tile's, and the last group is short."""
    (ops, device), dtype = tuned, getattr(torch, half)
    monkeypatch.setattr(products, "MOST_DECODING_ROWS", 80)
    for rows, inputs, activation in (
        (1, 2208, "swiglu"),
        (3, 160, None),
        (40, 160, "swiglu"),
        (70, 96, None),
        (90, 544, None),
    ):
        layer = Linear(quantized(kind, 76, inputs), torch.randn(76).to(dtype), 0.5)
        x, options = torch.randn(rows, inputs).to(dtype), {"norm": norm(inputs, dtype), "activation": activation}
        ours = prepared(moved(layer, device), ops)
        actual, seen = ops.linear(x.to(device), ours, **moved(options, device)), reference.normalize(x, options["norm"])
        if ops is kernels and rows > 1 and products.multiplies_in_fp8(x, ours.weight):
            seen = in_fp8(x, options["norm"], device)
        assert_near(actual, reference.linear(seen, prepared(layer, reference), activation=activation), 0.02)


@pytest.mark.parametrize("rows", [40, 256, 301])
@pytest.mark.parametrize(("activation", "matrices"), [(None, 1), ("swiglu", 1), (None, 2)])
def test_fp8_in_whole_blocks(gpu_only, rows, activation, matrices):
    layer = Linear(in_whole_blocks(512, 1024))
    x = (torch.randn(rows, 1024) * (torch.rand(rows, 1) + 0.2)).bfloat16()
    ours = kernels.prepare(moved(layer.weight, "cuda"), "float")
    actual = kernels.linear(x.cuda(), Linear(ours, more=(ours,) * (matrices - 1)), activation=activation)
    expected = reference.linear(in_fp8(x, None, "cuda"), prepared(layer, reference), activation=activation)
    assert_near(actual, expected.repeat(1, matrices), 0.02)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_product_that_fuses_matrices_of_different_formats(tuned, half, rows):
    (ops, device), dtype = tuned, getattr(torch, half)
    weights = quantized("nvfp4", 40, 64), Weight((torch.randn(24, 64) / 8).to(dtype)), quantized("int4", 16, 64)
    x, bias = torch.randn(rows, 64).to(dtype), torch.randn(80).to(dtype)
    first, *more = (ops.prepare(moved(weight, device), "float") for weight in weights)
    actual = ops.linear(x.to(device), Linear(first, bias.to(device), more=tuple(more)), activation="swiglu")
    whole = torch.cat([weight.widen().float() for weight in weights])
    assert_near(actual, reference.linear(x, Linear(whole, bias), activation="swiglu"), 0.02)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_moe(tuned, half, kind):
    (ops, device), dtype = tuned, getattr(torch, half)
    for rows in (1, 9, 200) if device == "cuda" or kind == "mxfp4" else (1, 9):
        x, experts = experts_case(dtype, rows, count=4, chosen=3, hidden=160, width=32)
        experts = dataclasses.replace(experts, up=quantized(kind, 4, 64, 160), down=quantized(kind, 4, 160, 32))
        options, ours = {"norm": norm(160, dtype), "slots": None, "add_to": None}, moved(experts, device)
        ours = prepared(dataclasses.replace(ours, router=ours.router.float()) if ops is cpu else ours, ops)
        actual = ops.moe(x.to(device), ours, **moved(options, device))
        rounds_to_fp8 = device == "cuda" and kind == "fp8-blocks" and rows > 1
        assert_near(actual, reference.moe(x, prepared(experts, reference), **options), 0.1 if rounds_to_fp8 else 0.04)


@pytest.mark.parametrize("rows", [5, pytest.param(80, marks=pytest.mark.slow)])
def test_moe_reads_one_scale_for_a_whole_block(device, half, monkeypatch, rows):
    """It gives what the same scales give when each row has its own."""
    if device == "cpu":  # as on an sm_90 in bfloat16
        monkeypatch.setattr(import_module(f"{kernels.__name__}.matmul.weight"), "architecture", lambda: 90)
        monkeypatch.setattr(import_module(f"{kernels.__name__}.experts.dispatch"), "multiplies_in_fp8", lambda *_: True)
    x, experts = experts_case(getattr(torch, half), rows, count=3, chosen=2, hidden=512, width=512)
    experts = dataclasses.replace(experts, up=in_whole_blocks(3, 1024, 512), down=in_whole_blocks(3, 512, 512))
    options = {"norm": norm(512, x.dtype), "slots": None, "add_to": None}
    expected = reference.moe(x, prepared(experts, reference), **options)
    x, options, by_block = x.to(device), moved(options, device), prepared(moved(experts, device), kernels)
    assert device != "cpu" or (by_block.up.block_scales is not None and by_block.down.block_scales is not None)
    by_row = dataclasses.replace(
        by_block, up=by_block.up._replace(block_scales=None), down=by_block.down._replace(block_scales=None)
    )
    actual = kernels.moe(x, by_block, **options)
    assert_near(actual, kernels.moe(x, by_row, **options).cpu(), 0.01)
    assert (actual.cpu() - expected).norm() < 0.15 * expected.norm()  # the activations were rounded to fp8 twice


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_share_of_the_inputs_may_start_inside_a_group(kind):
    weight = quantized(kind, 5, 288)
    for inputs in slice(144, 288), slice(0, 144), slice(24, 48):
        assert torch.equal(weight.columns(inputs).widen(), weight.widen()[:, inputs])


def test_every_finite_fp8_code_widens_as_torch_casts_it():
    codes = torch.tensor([[*range(127), *range(128, 255)]], dtype=torch.uint8).view(torch.float8_e4m3fn)
    assert torch.equal(Weight(codes, "fp8").widen(), codes.float())
