"""These make, move and compare the tensors of every kind of case."""

import dataclasses

import torch

from paged_inference_engine.ops.records import Norm

TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def assert_near(actual, expected, tolerance):
    """Row by row, so that one wrong row cannot hide among many."""
    actual, expected = actual.cpu().float(), expected.float()
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


def moved(value, device):
    """A deep copy on `device`. Views keep their strides, which the slot table depends on."""
    if isinstance(value, torch.Tensor):
        whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device, copy=True)
        return whole.as_strided(value.shape, value.stride(), value.storage_offset())
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value)(**moved(fields, device))
    if isinstance(value, dict):
        return {name: moved(item, device) for name, item in value.items()}
    return [moved(item, device) for item in value] if type(value) in (list, tuple) else value


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def norm(width, dtype, layer_norm=False):
    return Norm((1 + torch.randn(width) / 4).to(dtype), torch.randn(width).to(dtype) if layer_norm else None, 1e-5)
