"""These are weights in each format, and the arguments of products and of adapters."""

import dataclasses

import torch

from paged_inference_engine.ops import reference
from paged_inference_engine.ops.records import Linear, LowRank
from paged_inference_engine.ops.weight import Weight
from tests.engine.kernel_cases.tensors import moved

QUANTIZED = "fp8", "fp8-bytes", "fp8-blocks", "int4", "int4-zeros", "nvfp4", "mxfp4"


def in_fp8(x, norm, device):
    """What a product of several rows with an fp8 weight takes in. It is the kernel's, as a tie may round either way."""
    from paged_inference_engine.ops.cuda.pointwise import normalize_to_fp8

    codes, scales = normalize_to_fp8(x.to(device), moved(norm, device))
    assert (codes.float().abs().amax(1) == 448).all()
    rounded = (codes.float() * scales).cpu()
    torch.testing.assert_close(rounded, reference.normalize(x, norm), rtol=2**-4, atol=1e-4)
    return rounded


def prepared(layer, ops, code="float"):
    """A `Linear` or `Experts` of plain tensors, as `ops` keeps it."""
    names = ["weight"] if isinstance(layer, Linear) else ["up", "down"]
    return dataclasses.replace(layer, **{name: ops.prepare(as_weight(getattr(layer, name)), code) for name in names})


def as_weight(value):
    return value if isinstance(value, Weight) else Weight(value)


def widened(weight):
    assert weight.codes.element_size() == 1
    return (weight.codes.float() * weight.row_scales[..., None]).cpu()


def quantized(kind, *shape):
    """Random codes and scales, of each kind that a checkpoint can give. The values are near those of a plain case."""
    (*rows, inputs), spread = shape, shape[-1] ** -0.5
    group = {"nvfp4": 16, "mxfp4": 32, "int4-zeros": 32}.get(kind, 128)
    sizes = torch.rand(*rows, -(-inputs // group)) + 0.5
    row_scales, pairs = (torch.rand(rows) + 0.5) * spread, torch.randint(256, [*rows, inputs // 2], dtype=torch.uint8)
    eight_bits = (torch.randn(shape) * 10 ** -torch.randint(3, shape).float() * 2).to(torch.float8_e4m3fn)
    return {
        "fp8": Weight(eight_bits, "fp8", row_scales=row_scales),
        "fp8-bytes": Weight(eight_bits.view(torch.uint8), "fp8", row_scales=row_scales),
        "fp8-blocks": Weight(eight_bits, "fp8", group, sizes * spread),
        "int4": Weight(pairs, "int4", group, (sizes * spread / 4).half()),
        "int4-zeros": Weight(pairs, "int4", group, (sizes * spread / 4).half(), (sizes * 11).to(torch.uint8)),
        "nvfp4": Weight(pairs, "nvfp4", group, (sizes / 3).to(torch.float8_e4m3fn).view(torch.uint8), None, row_scales),
        "mxfp4": Weight(pairs, "mxfp4", group, (sizes * 2 + 120).to(torch.uint8)),
    }[kind]


def in_whole_blocks(*shape):
    """FP8 as it is published, with a scale for each 128 rows by 128 inputs. The scales lie far apart."""
    weight = quantized("fp8-blocks", *shape)
    scales = weight.scales[..., ::128, :] * 2 ** (2 * torch.rand_like(weight.scales[..., ::128, :]) - 1)
    return Weight(weight.codes, "fp8", weight.group, scales.repeat_interleave(128, -2))


def adapt_case(dtype, rows, inputs, outputs, count=11, rank=16):
    """`outputs` are each fused matrix's. Rows take adapters in runs, and some take none."""
    low_rank = LowRank(
        down=(torch.randn(len(outputs), count, rank, inputs) / inputs**0.5).to(dtype),
        up=(torch.randn(sum(outputs), count, rank) / rank**0.5).to(dtype),
        matrices=torch.arange(len(outputs)).repeat_interleave(torch.tensor(outputs)).int(),
    )
    adapters = torch.randint(-1, count, [rows]).repeat_interleave(1 + rows // 20)[:rows].int()
    adapters[0] = count - 1
    weight = (torch.randn(sum(outputs), inputs) / inputs**0.5).to(dtype)
    return torch.randn(rows, inputs).to(dtype), Linear(weight, low_rank=low_rank), adapters
