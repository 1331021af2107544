"""These tests compare Mamba-2's tuned operations with the oracle, which is a plain recurrence."""

from importlib import import_module

import pytest
import torch

from paged_inference_engine.ops import reference
from tests.engine.kernel_cases import TOLERANCE, assert_near, mamba_case, moved

kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")


def check_scan(ops, device, args):
    """States are compared by slab, since a row of one can be all but zero. The batch's last row is padding."""
    projected, _, states, _ = args
    theirs = moved(args, device)
    tolerance = TOLERANCE[projected.dtype] * 2
    assert_near(ops.selective_scan(*theirs)[:-1], reference.selective_scan(*args)[:-1], tolerance)
    assert_near(theirs[2].values.flatten(2), states.values.flatten(2), tolerance)


@pytest.mark.parametrize(
    "spans",
    [
        {"decodes": [(70, 70, 1), (1, 1, 1), (2, 2, 1)]},
        {"decodes": [(70, 72, 3), (1, 1, 4), (1, 4, 1)], "drafts": 3},
        {"decodes": [(70, 70, 1), (1, 2, 3), (8, 11, 3), (9, 14, 1)], "drafts": 2, "interval": 4},
        {"decodes": [(5, 5, 1)], "chunks": [(0, 70), (150, 2), (1, 1), (2, 9)]},
        {"chunks": [(9, 5), (0, 1)], "drafts": 2},
    ],
    ids=["decodes", "drafts", "states-behind", "mixed", "chunks-beside-drafts"],
)
def test_selective_scan(tuned, spans):
    check_scan(*tuned, mamba_case(torch.float32, groups=2, heads=4, head_dim=16, state_size=32, **spans))


@pytest.mark.parametrize(("head_dim", "state_size"), [(64, 128), (48, 16)], ids=["whole-heads", "heads-in-pieces"])
def test_selective_scan_in_16_bits(tuned, half, head_dim, state_size):
    spans = {"decodes": [(5, 6, 2)], "chunks": [(31, 70)], "drafts": 1, "interval": 2}
    check_scan(*tuned, mamba_case(getattr(torch, half), 1, 2, head_dim, state_size, **spans))


@pytest.mark.parametrize(("head_dim", "state_size"), [(64, 128), (16, 16)], ids=["whole-heads", "small-heads"])
def test_a_float16_model_may_have_states_too_large_for_float16(tuned, head_dim, state_size):
    """The inputs are so large that the scores, and what each token adds to the state, are too large as well."""
    projected, net, states, batch = mamba_case(torch.float16, 1, 1, head_dim, state_size, chunks=[(9, 40)])
    projected *= 200
    states.values[:] *= 100
    check_scan(*tuned, (projected, net, states, batch))
    assert states.values.abs().max() > torch.finfo(torch.float16).max


@pytest.mark.slow
def test_selective_scan_with_more_chunks_than_programs(device, monkeypatch):
    monkeypatch.setattr(import_module(f"{kernels.__name__}.mamba.dispatch"), "SCANS", 2)
    check_scan(kernels, device, mamba_case(torch.float32, 1, 1, 16, 16, chunks=[(start, 4) for start in range(5)]))


def test_the_smallest_steps_still_reach_the_state(tuned):
    """With no past and no skip gain, the output is only what such steps wrote, and the norm scales it up."""
    projected, net, states, batch = mamba_case(torch.float32, 1, 1, 16, 16, chunks=[(0, 6)])
    net.step_biases[:] = -16
    net.skip_gains[:] = 0
    check_scan(*tuned, (projected, net, states, batch))


@pytest.mark.parametrize("sizes", [(8, 64, 64, 128), (8, 96, 80, 128), (1, 128, 64, 128), (8, 16, 64, 256)])
def test_selective_scan_at_full_size(gpu_only, sizes):
    decodes = [(100 + 7 * row, 100 + 7 * row + row % 2, 1) for row in range(20)]
    chunks = [(0, 300), (777, 100)]
    check_scan(kernels, "cuda", mamba_case(torch.bfloat16, *sizes, decodes, chunks, interval=2, slab_rows=64))


def test_neither_a_neighbour_nor_an_earlier_owner_of_its_pages_reaches_a_chunk(tuned, half):
    ops, device = tuned
    projected, net, states, batch = mamba_case(getattr(torch, half), 1, 2, 16, 16, chunks=[(0, 5), (0, 6), (0, 4)])
    expected = reference.selective_scan(*moved((projected, net, states, batch), "cpu"))
    states.values[:] = torch.nan
    projected[:5] = torch.nan
    projected[11:] = torch.inf
    actual = ops.selective_scan(*moved((projected, net, states, batch), device))
    assert_near(actual[5:11], expected[5:11], TOLERANCE[projected.dtype] * 2)
