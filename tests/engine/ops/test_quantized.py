"""Products with quantised weights, against the oracle on their dequantized values."""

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


tilings = import_module(f"{kernels.__name__}.matmul.tilings")
quantize = import_module(f"{kernels.__name__}.matmul.quantize")


@pytest.mark.parametrize("kind", QUANTIZED)
def test_linear_by_each_kernel(tuned, half, monkeypatch, kind):
    """No size is a multiple of its tile's, and the last group is short."""
    (ops, device), dtype = tuned, getattr(torch, half)
    monkeypatch.setattr(tilings, "MOST_SPLIT_K_ROWS", 128)
    for rows, inputs, activation in (
        (1, 2208, "swiglu"),
        (3, 160, None),
        (40, 160, "swiglu"),
        (70, 96, None),
        (130, 544, None),
    ):
        layer = Linear(quantized(kind, 76, inputs), torch.randn(76).to(dtype), 0.5)
        x, options = torch.randn(rows, inputs).to(dtype), {"norm": norm(inputs, dtype), "activation": activation}
        ours = prepared(moved(layer, device), ops)
        actual, seen = ops.linear(x.to(device), ours, **moved(options, device)), reference.normalize(x, options["norm"])
        if ops is kernels and rows > 1 and ours.weight.multiplies_in_fp8(dtype):
            seen = in_fp8(x, options["norm"], device)
        assert_near(actual, reference.linear(seen, prepared(layer, reference), activation=activation), 0.02)


@pytest.mark.parametrize("rows", [40, 256, 301])
@pytest.mark.parametrize(("activation", "matrices"), [(None, 1), ("swiglu", 1), (None, 2)])
def test_fp8_in_whole_blocks(gpu_only, rows, activation, matrices):
    layer = Linear(in_whole_blocks(512, 1024))
    x = (torch.randn(rows, 1024) * (torch.rand(rows, 1) + 0.2)).bfloat16()
    ours = kernels.prepare(moved(layer.weight, "cuda"), "float")
    actual = kernels.linear(x.cuda(), Linear(ours, more=(ours,) * (matrices - 1)), activation=activation)
    way = import_module(f"{kernels.__name__}.matmul.dispatch")._tiling_for(
        x, ours, is_normed=False, activation=activation
    )
    seen = by_group(x.cuda()) if way == tilings.CUBLAS else in_fp8(x, None, "cuda")
    expected = reference.linear(seen, prepared(layer, reference), activation=activation)
    assert_near(actual, expected.repeat(1, matrices), 0.02)


def by_group(x, **options):
    """Returns the values that `quantize_by_group` makes of x."""
    codes, scales = quantize.quantize_by_group(x, **options)
    assert len(codes) % 4 == 0 and not codes[len(x) :].float().any()
    return (codes.float() * scales.repeat_interleave(128, 1))[: len(x)].cpu()


@pytest.mark.parametrize("before", [None, "norm", "swiglu"])
def test_each_group_of_inputs_is_quantized_under_its_own_scale(device, half, before):
    """The groups' sizes lie so far apart that one scale for a row would round the small ones to zero."""
    sizes = (10.0 ** -(torch.arange(34) % 17 % 3)).repeat_interleave(128)
    x = (torch.randn(5, 34 * 128) * sizes).to(getattr(torch, half))
    options = {"norm": {"norm": norm(x.shape[1], x.dtype)}, "swiglu": {"gate": "swiglu"}}.get(before, {})
    expected = reference.normalize(x, options["norm"]).float() if before == "norm" else x.float()
    if before == "swiglu":
        gate, up = expected.chunk(2, 1)
        expected = torch.nn.functional.silu(gate) * up
    error = (by_group(x.to(device), **moved(options, device)) - expected).view(5, -1, 128).norm(dim=2)
    rounding = 0.04 if device == "cuda" else 0.3  # Triton's interpreter rounds to FP8 badly
    assert (error < rounding * expected.view(5, -1, 128).norm(dim=2)).all()


@pytest.mark.parametrize("rows", [40, 301])
def test_an_mlp_in_fp8_blocks(gpu_only, rows):
    up, down = Linear(in_whole_blocks(1024, 512)), Linear(in_whole_blocks(512, 512), torch.randn(512).bfloat16(), 0.5)
    x, before = torch.randn(rows, 512).bfloat16(), norm(512, torch.bfloat16)
    activated = reference.linear(x, prepared(up, reference), norm=before, activation="swiglu")
    expected = reference.linear(activated, prepared(down, reference)).float()
    layers = [prepared(moved(layer, "cuda"), kernels) for layer in (up, down)]
    added = kernels.mlp(x.cuda(), *layers, norm=moved(before, "cuda"), activation="swiglu", add_to=x.cuda())
    assert (added.cpu().float() - x - expected).norm() < 0.06 * expected.norm()  # the inputs were rounded to FP8 twice


@pytest.mark.parametrize("kind", ["int4", "int4-zeros", "nvfp4", "mxfp4"])
def test_one_row_of_four_bits_keeps_small_inputs_beside_an_outlier_and_passes_a_nan_on(device, half, kind):
    """The GEMV rounds each 32 inputs to integers under one scale."""
    weight = quantized(kind, 8, 1024)
    layer = prepared(moved(Linear(weight), device), kernels)
    x = (torch.randn(1, 1024) / 100).to(getattr(torch, half))
    x[0, 5] = 30
    assert_near(kernels.linear(x.to(device), layer), x.float() @ weight.dequantize().T, 0.005)
    x[0, 700] = torch.nan
    assert kernels.linear(x.to(device), layer).isnan().all()


@pytest.mark.parametrize("rows", [1, 5])
def test_a_product_that_fuses_matrices_of_different_formats(tuned, half, rows):
    (ops, device), dtype = tuned, getattr(torch, half)
    weights = quantized("nvfp4", 40, 64), Weight((torch.randn(24, 64) / 8).to(dtype)), quantized("int4", 16, 64)
    x, bias = torch.randn(rows, 64).to(dtype), torch.randn(80).to(dtype)
    first, *more = (ops.prepare(moved(weight, device), "float") for weight in weights)
    actual = ops.linear(x.to(device), Linear(first, bias.to(device), more=tuple(more)), activation="swiglu")
    whole = torch.cat([weight.dequantize().float() for weight in weights])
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
    if device == "cpu":  # as in bfloat16
        monkeypatch.setattr(tilings.Matrix, "multiplies_in_fp8", lambda *_: True)
    x, experts = experts_case(getattr(torch, half), rows, count=3, chosen=2, hidden=512, width=512)
    experts = dataclasses.replace(experts, up=in_whole_blocks(3, 1024, 512), down=in_whole_blocks(3, 512, 512))
    options = {"norm": norm(512, x.dtype), "slots": None, "add_to": None}
    expected = reference.moe(x, prepared(experts, reference), **options)
    x, options, by_block = x.to(device), moved(options, device), prepared(moved(experts, device), kernels)
    assert by_block.up.block_scales is not None and by_block.down.block_scales is not None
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
        assert torch.equal(weight.columns(inputs).dequantize(), weight.dequantize()[:, inputs])


def test_every_finite_fp8_code_dequantizes_as_torch_casts_it():
    codes = torch.tensor([[*range(127), *range(128, 255)]], dtype=torch.uint8).view(torch.float8_e4m3fn)
    assert torch.equal(Weight(codes, "fp8").dequantize(), codes.float())
