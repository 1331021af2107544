"""These tests compare the tuned operations of a vision tower's attention with the oracle."""

import pytest
import torch

from paged_inference_engine.ops import reference
from tests.engine.kernel_cases import TOLERANCE, assert_near


@pytest.mark.parametrize(
    ("dim", "length", "patches"),
    [(72, 200, range(200)), (64, 128, range(128)), (80, 70, range(8, 21)), (8, 3, range(3)), (104, 65, range(65))],
)
def test_attend_to_patches(tuned, half, dim, length, patches):
    ops, device = tuned
    for dtype in torch.float32, getattr(torch, half):
        qkv = torch.randn(2, length, 3, 2, dim).to(dtype)
        expected = reference.attend_to_patches(qkv, patches, 0.3)
        assert_near(ops.attend_to_patches(qkv.to(device), patches, 0.3), expected, TOLERANCE[dtype])


@pytest.mark.parametrize(("sections", "pairs"), [(1, 36), (2, 18), (1, 4)])
def test_rotate_patches_turns_queries_and_keys_and_leaves_values(tuned, sections, pairs):
    ops, device = tuned
    qkv = torch.randn(2, 5, 3, 3, sections * 2 * pairs)
    angles = torch.randn(5, sections, pairs)
    as_complex = torch.complex(*qkv[:, :, :2].unflatten(4, (sections, 2, pairs)).unbind(5))
    turned = as_complex * torch.polar(torch.ones_like(angles), angles)[:, None, None]
    expected = torch.cat([torch.stack([turned.real, turned.imag], 5).flatten(4), qkv[:, :, 2:]], 2)
    actual = qkv.to(device)
    ops.rotate_patches(actual, angles.cos().to(device), angles.sin().to(device))
    assert_near(actual, expected, TOLERANCE[torch.float32])
