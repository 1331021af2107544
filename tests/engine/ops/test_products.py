"""Products and norms, against the oracle."""

import pytest
import torch

from paged_inference_engine.ops import cpu, reference
from paged_inference_engine.ops.records import Branch, Linear, Norm
from paged_inference_engine.ops.reference.products import normalize
from tests.engine.kernel_cases import TOLERANCE, adapt_case, assert_near, in_fp8, moved, norm, prepared, widened

kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")


def check_linear(ops, device, x, layer, tolerance, **options):
    ours = moved({"x": x, "layer": layer} | options, device)
    actual = ops.linear(**ours | {"layer": prepared(ours["layer"], ops)})
    assert_near(actual, reference.linear(x, layer, **options), tolerance)


@pytest.mark.parametrize("rows", [1, 5, 19, 70])
@pytest.mark.parametrize(
    ("inputs", "norm_kind", "activation", "bias", "add", "scale"),
    [
        (576, "rms", None, True, False, 0.3),
        (2560, "rms", "swiglu", False, False, 1.0),
        (960, None, None, False, True, 0.22),
        (96, "layer", "gelu", True, False, 1.0),
        (96, None, None, True, True, 1.0),
        (96, None, "exact_gelu", True, False, 1.0),
        (96, "rms", "relu2", False, False, 1.0),
        (96, "rms", "geglu", False, False, 1.0),
        (96, None, "clamped_swiglu", True, False, 6.0),
    ],
)
def test_linear(tuned, half, rows, inputs, norm_kind, activation, bias, add, scale):
    dtype, outputs = getattr(torch, half), 38
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    layer = Linear(weight, torch.randn(outputs).to(dtype) if bias else None, scale)
    options = {
        "norm": norm(inputs, dtype, norm_kind == "layer") if norm_kind else None,
        "activation": activation,
        "add_to": torch.randn(rows, outputs).to(dtype) if add else None,
    }
    check_linear(*tuned, torch.randn(rows, inputs).to(dtype) + 1, layer, TOLERANCE[dtype], **options)


@pytest.mark.parametrize("rows", [1, 2])
def test_an_outlier_does_not_overflow_float16(device, rows):
    x, layer = torch.full((rows, 64), 8000.0).half(), Linear(torch.randn(16, 64).half())
    check_linear(kernels, device, x, layer, 3e-3, norm=Norm(torch.full((64,), 10.0).half(), None, 1e-5))


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "rank", "activation"),
    [
        (1, 96, [40, 24, 24], 16, None),
        (19, 4200, [40, 40], 16, "swiglu"),
        (16, 4200, [80], 16, None),
        (5, 200, [70], 256, "exact_gelu"),
        (270, 300, [72, 72], 32, "swiglu"),
    ],
)
def test_adapt(tuned, half, rows, inputs, outputs, rank, activation):
    (ops, device), dtype = tuned, getattr(torch, half)
    x, layer, adapters = adapt_case(
        torch.float32 if ops is cpu else dtype, rows, inputs, outputs, 11 if rows < 20 else 3, rank
    )
    options = {"activation": activation, "add_to": None if activation else torch.randn(rows, sum(outputs)).to(x.dtype)}
    actual = ops.adapted(
        x.to(device), prepared(moved(layer, device), ops), adapters.to(device), **moved(options, device)
    )
    assert_near(actual, reference.adapted(x, layer, adapters, **options), TOLERANCE[dtype])


@pytest.mark.parametrize("rows", [1, 5, 40, 300])
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_fp8_linear(device, half, rows, activation):
    if device == "cpu" and rows > 1:
        pytest.skip("needs a GPU: make test-gpu")
    dtype = getattr(torch, half)
    weight = (torch.randn(96, 576) * torch.rand(96, 1) / 10).to(dtype)
    layer = prepared(Linear(weight.to(device)), kernels, "fp8")
    assert_near(widened(layer.weight), weight, 0.04)
    x, before = torch.randn(rows, 576).to(dtype), norm(576, dtype) if activation else None
    after = {"activation": activation} if activation else {"add_to": torch.randn(rows, 96).to(dtype)}
    actual = kernels.linear(x.to(device), layer, norm=moved(before, device), **moved(after, device))
    expected_input = in_fp8(x, before, device) if rows > 1 else normalize(x, before)
    assert_near(actual, reference.linear(expected_input, Linear(widened(layer.weight)), **after), 0.02)


def test_add_normed(tuned, half):
    (ops, device), dtype = tuned, getattr(torch, half)
    args = *torch.randn(2, 5, 72).to(dtype), norm(72, dtype), 0.3
    assert_near(ops.add_normed(*moved(args, device)), reference.add_normed(*args), TOLERANCE[dtype])


def test_add_branches(tuned, half):
    (ops, device), dtype = tuned, getattr(torch, half)
    first, second = (Branch((torch.randn(5, 72) * size).to(dtype), norm(72, dtype)) for size in (0.01, 30))
    args = torch.randn(5, 72).to(dtype), first, second, norm(72, dtype), 0.3
    assert_near(ops.add_branches(*moved(args, device)), reference.add_branches(*args), TOLERANCE[dtype])
