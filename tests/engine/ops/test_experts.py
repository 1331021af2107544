"""Mixtures of experts, against the oracle."""

import dataclasses
from functools import partial
from importlib import import_module

import pytest
import torch

from paged_inference_engine.ops import cpu, reference
from paged_inference_engine.ops.records import Norm
from paged_inference_engine.ops.reference.products import normalize
from tests.engine.kernel_cases import (
    TOLERANCE,
    assert_near,
    experts_case,
    held_by_a_rank,
    ints,
    moved,
    norm,
    prepared,
    sigmoid_case,
    ungated,
    widened,
)

kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")
tilings = import_module(f"{kernels.__name__}.experts.tilings")


def check_moe(ops, device, x, experts, *, code="float", padding=0, add=True):
    """Padding rows hold NaN, and so does every expert that no real row chooses."""
    rows, before = len(x) - padding, Norm((1 + torch.randn(x.shape[1]) / 20).to(x.dtype), None, 1e-5)
    unchosen = torch.ones(len(experts.router), dtype=torch.bool)
    rivals = len(experts.router) - experts.shared
    unchosen[(normalize(x[:rows], before) @ experts.router[:rivals].float().T).topk(experts.chosen).indices] = False
    unchosen[rivals:] = False
    x[rows:] = experts.up[unchosen] = experts.down[unchosen] = torch.nan
    options = {"norm": before, "slots": ints([0] * rows + [-1] * padding), "add_to": x / 8 if add else None}
    ours = moved(experts, device)
    ours = prepared(dataclasses.replace(ours, router=ours.router.float()) if ops is cpu else ours, ops, code)
    if code == "fp8":
        experts = dataclasses.replace(experts, up=widened(ours.up), down=widened(ours.down))
    actual = ops.moe(x.to(device), ours, **moved(options, device))
    assert_near(actual[:rows], reference.moe(x, experts, **options)[:rows], TOLERANCE[x.dtype] * 2)


@pytest.mark.parametrize("rows", [1, 2, 37])
@pytest.mark.parametrize(
    "model",
    [
        {"count": 10, "chosen": 3, "hidden": 80, "width": 48, "renormalize": False},
        {"count": 32, "chosen": 2, "hidden": 272, "width": 16, "scale": 0.22},
        {"count": 17, "chosen": 4, "hidden": 48, "width": 32, "shared": 1},
    ],
    ids=["odd-sizes", "scaled", "shared"],
)
def test_moe(tuned, half, rows, model):
    check_moe(*tuned, *experts_case(getattr(torch, half), rows, **model), add=rows != 2)


@pytest.mark.parametrize(("rows", "candidate"), [(1, 0), (1, -1), (9, 0)])
def test_the_results_of_ranks_with_whole_experts_add_up(tuned, half, monkeypatch, rows, candidate):
    """One row's three choices leave one of the four ranks with none. What no kernel writes holds NaN here."""
    ops, device = tuned
    dtype = getattr(torch, half)
    small = torch.float32 if ops is cpu else dtype
    x, experts = experts_case(dtype, rows, count=8, chosen=3, hidden=48, width=16)
    biases = {"up_bias": torch.randn(8, 32).to(small), "down_bias": torch.randn(8, 48).to(small)}
    experts = dataclasses.replace(experts, router=experts.router.to(small), share_scales=torch.rand(8) + 0.5, **biases)
    options = {"norm": Norm(torch.ones(48, dtype=dtype), None, 1e-5), "slots": None, "add_to": None}
    ranks = [held_by_a_rank(experts, range(first, first + 2)) for first in range(0, 8, 2)]
    whole = reference.moe(x, experts, **options)
    assert_near(sum(reference.moe(x, rank, **options) for rank in ranks), whole, 1e-5)

    new_empty = torch.Tensor.new_empty

    def spoilt(*sizes, **kind):
        tensor = new_empty(*sizes, **kind)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", spoilt)
    monkeypatch.setattr(f"{kernels.__name__}.experts.tilings.fastest", lambda _, candidates: candidates()[candidate])
    results = [ops.moe(x.to(device), prepared(moved(rank, device), ops), **moved(options, device)) for rank in ranks]
    assert_near(sum(result.float() for result in results), whole, TOLERANCE[dtype] * 2)


@pytest.mark.parametrize("rows", [1, 21])
def test_moe_with_biases_and_a_router_of_its_own(tuned, half, rows):
    (ops, device), dtype = tuned, getattr(torch, half)
    x, experts = experts_case(dtype, rows, count=6, chosen=3, hidden=48, width=32)
    small = torch.float32 if ops is cpu else dtype
    experts = dataclasses.replace(
        experts,
        router=experts.router.to(small),
        activation="clamped_swiglu",
        router_norm=Norm(torch.full([48], 1.5), None, 1e-5),
        router_bias=(torch.rand(6) / 10).to(small),
        up_bias=(torch.randn(6, 64) * 4).to(small),
        down_bias=torch.randn(6, 48).to(small),
        share_scales=torch.rand(6) + 0.5,
    )
    options = {"norm": norm(48, dtype), "slots": None, "add_to": None}
    actual = ops.moe(x.to(device), prepared(moved(experts, device), ops), **moved(options, device))
    assert_near(actual, reference.moe(x, experts, **options), TOLERANCE[dtype] * 2)


def check_sigmoid_moe(ops, device, x, experts, latent=None):
    options = {"norm": Norm(torch.ones(x.shape[1], dtype=x.dtype), None, 1e-5), "slots": None, "add_to": None}
    options["latent"] = latent
    ours = dataclasses.replace(experts, router=experts.router.float()) if ops is cpu else experts
    actual = ops.moe(x.to(device), prepared(moved(ours, device), ops), **moved(options, device))
    assert_near(actual, reference.moe(x, experts, **options), TOLERANCE[x.dtype] * 2)


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize(
    "model",
    [
        {"count": 6, "chosen": 3, "renormalize": False, "scale": 0.5},
        {"count": 14, "chosen": 3, "shared": 2, "groups": 4, "chosen_groups": 2},
    ],
    ids=["plain", "groups-and-shared"],
)
def test_moe_with_sigmoid_routing(tuned, half, rows, model):
    check_sigmoid_moe(*tuned, *sigmoid_case(getattr(torch, half), rows, hidden=32, width=16, **model))


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize("latent", [None, 16])
def test_moe_without_gates(tuned, half, rows, latent):
    x, experts = sigmoid_case(getattr(torch, half), rows, count=6, chosen=3, hidden=32, width=48)
    narrow = torch.randn(rows, latent).to(x.dtype) if latent else None
    check_sigmoid_moe(*tuned, x, ungated(experts, latent), narrow)


@pytest.mark.parametrize("rows", [1, 19])
def test_a_float32_router_tells_apart_experts_that_16_bits_cannot(tuned, half, rows):
    """Both rows of the router round to the same values, and the first expert would win that tie."""
    dtype = getattr(torch, half)
    _, experts = sigmoid_case(dtype, 1, count=2, chosen=1, hidden=32, width=16)
    router = torch.tensor([[1], [1 + 2**-12]]).repeat(1, 32) / 32
    assert torch.equal(*router.to(dtype))
    experts.sigmoid.bias[:] = 0
    x = (torch.rand(rows, 32) + 0.5).to(dtype)
    check_sigmoid_moe(*tuned, x, dataclasses.replace(experts, router=router))


@pytest.mark.parametrize("rows", [1, 16, 300])
@pytest.mark.parametrize(
    "model",
    [
        {"count": 161, "shared": 1},
        {"count": 256},
        {"count": 257, "shared": 1, "groups": 8, "chosen_groups": 4},
    ],
    ids=["glm-4.7", "minimax-m2", "groups"],
)
def test_sigmoid_routing_among_many_experts(gpu_only, rows, model):
    check_sigmoid_moe(kernels, "cuda", *sigmoid_case(torch.bfloat16, rows, chosen=8, hidden=512, width=96, **model))


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("code", ["float", "fp8"])
@pytest.mark.slow
def test_moe_with_several_tiles_of_inputs_in_float32_and_fp8(device, half, monkeypatch, rows, code):
    for name in "for_one_row_up", "for_one_row_down":
        monkeypatch.setattr(tilings, name, lambda *_: tilings.Tiling("gemv", rows=1, outputs=4, depth=32, warps=1))
    dtype = torch.float32 if code == "float" else getattr(torch, half)
    sizes = {"hidden": 80, "width": 48} if rows == 1 else {"hidden": 48, "width": 272}
    check_moe(kernels, device, *experts_case(dtype, rows, count=4, chosen=2, **sizes), code=code)


@pytest.mark.parametrize("rows_each", [3, 15, 40, 150])
@pytest.mark.slow
def test_each_tiling_of_experts_with_padding(device, half, rows_each):
    case = experts_case(getattr(torch, half), 2 * rows_each + 5, count=4, chosen=2, hidden=272, width=144)
    check_moe(kernels, device, *case, padding=5)


@pytest.mark.parametrize("rows", [1, 16, 300, 2100])
@pytest.mark.parametrize("code", ["float", "fp8"])
def test_moe_with_many_experts(gpu_only, rows, code):
    case = experts_case(torch.bfloat16, rows, count=128, chosen=8, hidden=256, width=96)
    check_moe(kernels, "cuda", *case, code=code, padding=rows // 9)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("case", [experts_case, partial(sigmoid_case, groups=3)], ids=["softmax", "sigmoid"])
def test_a_row_of_nan_still_chooses_real_experts_and_harms_no_other_row(device, half, rows, case):
    x, experts = case(getattr(torch, half), rows, count=6, chosen=2, hidden=32, width=16)
    x[0], options = -torch.nan, {"norm": norm(32, x.dtype), "slots": None, "add_to": None}
    actual = kernels.moe(x.to(device), prepared(moved(experts, device), kernels), **moved(options, device))
    assert actual[0].isnan().all()
    assert_near(actual[1:], reference.moe(x[1:], experts, **options), TOLERANCE[x.dtype] * 2)
