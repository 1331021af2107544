"""These tests compare the gated delta net's kernels with the oracle."""

from importlib import import_module

import pytest
import torch

from paged_inference_engine.ops import reference
from tests.engine.kernel_cases import TOLERANCE, assert_near, delta_case, moved

kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")


def check_delta_rule(ops, device, args, *, together=2):
    """States are compared by slab, or by more dimensions `together`: a row of one can be all but zero."""
    projected, _, states, _ = args
    theirs = moved(args, device)
    tolerance = TOLERANCE[projected.dtype] * 2
    assert_near(ops.delta_rule(*theirs)[:-1], reference.delta_rule(*args)[:-1], tolerance)  # The last row is padding.
    assert_near(theirs[2].values.flatten(-together), states.values.flatten(-together), tolerance)


@pytest.mark.parametrize(
    "spans",
    [
        {"decodes": [(70, 70, 1), (1, 1, 1), (2, 2, 1), (8, 8, 1), (9, 9, 1)]},
        {"decodes": [(70, 72, 3), (1, 1, 4), (1, 4, 1), (9, 9, 1)], "drafts": 3},
        {"decodes": [(70, 70, 1), (1, 2, 3), (2, 4, 1), (8, 11, 3), (9, 14, 1)], "drafts": 2, "interval": 4},
        {"decodes": [(3, 19, 16), (9, 9, 2)], "drafts": 15, "interval": 2},
        {"decodes": [(70, 71, 1), (2, 2, 1)], "interval": 2},
        {"decodes": [(5, 5, 1)], "chunks": [(0, 70), (150, 2), (1, 1), (2, 9), (31, 50)]},
        {"chunks": [(9, 5), (0, 1)], "drafts": 2},
    ],
    ids=["decodes", "drafts", "drafts-behind", "most-drafts", "decodes-behind", "mixed", "chunks-beside-drafts"],
)
@pytest.mark.parametrize("exact", [False, True])
def test_delta_rule(tuned, half, spans, exact):
    dtype, sizes = (torch.float32, (2, 4, 16)) if exact else (getattr(torch, half), (1, 2, 128))
    check_delta_rule(*tuned, delta_case(dtype, *sizes, **spans, slab_rows=20 if exact else 256))


def test_delta_rule_with_more_chunks_than_programs(device, monkeypatch):
    monkeypatch.setattr(import_module(f"{kernels.__name__}.delta.dispatch"), "SCANS", 2)
    check_delta_rule(kernels, device, delta_case(torch.float32, 1, 1, 16, chunks=[(start, 7) for start in range(5)]))


def test_delta_rule_of_drafts_token_by_token(device):
    """Such heads are too wide for the kernel that takes a span at once."""
    spans = [(70, 70, 1), (1, 2, 3), (8, 11, 3)]
    check_delta_rule(kernels, device, delta_case(torch.float32, 1, 1, 128, spans, drafts=2, interval=2, slab_rows=256))


def test_a_draft_that_overflows_spoils_neither_the_state_nor_the_rows_before_it(device):
    projected, net, states, batch = delta_case(torch.float32, 1, 2, 16, [(5, 6, 3)], drafts=2)
    untouched = moved((projected, net, states, batch), device)
    projected[2] = torch.nan
    overflowing = moved((projected, net, states, batch), device)
    assert torch.equal(kernels.delta_rule(*overflowing)[:2], kernels.delta_rule(*untouched)[:2])
    assert overflowing[2].values.isnan().sum() == 2 * (3 * 16 + 2)  # These are the draft's own kept inputs.


def test_delta_rule_of_one_token_repeated(tuned, half):
    """Equal keys at full strength are the hardest triangular system. The state ends up in a few of its rows."""
    projected, net, states, batch = delta_case(getattr(torch, half), 1, 1, 32, chunks=[(0, 64)])
    projected[:64] = projected[0]
    projected[:64, 4 * 32] = 8
    check_delta_rule(*tuned, (projected, net, states, batch), together=4)


def test_delta_rule_of_a_short_chunk_between_many_decodes_and_padding(tuned, half):
    """Decodes and padding are in no chunk, so the decay between them must not overflow into the tile."""
    args = delta_case(getattr(torch, half), 1, 2, 16, [(9, 9, 1)] * 12, [(0, 3)])
    args[1].decay_biases[:] = 4
    check_delta_rule(*tuned, args)


def test_delta_rule_at_full_size(gpu_only):
    decodes = [(100 + 7 * row, 100 + 7 * row + row % 2, 1) for row in range(20)]
    check_delta_rule(
        kernels,
        "cuda",
        delta_case(torch.bfloat16, 16, 32, 128, decodes, [(0, 300), (777, 100)], interval=2, slab_rows=256),
    )


def test_delta_rule_of_spans_at_full_size(gpu_only):
    spans = [(100 + 7 * row, 100 + 7 * row + row % 5, 1 + row % 4) for row in range(10)]
    case = delta_case(torch.bfloat16, 16, 32, 128, spans, [(0, 30)], drafts=3, interval=2, slab_rows=256)
    check_delta_rule(kernels, "cuda", case)


def test_neither_a_neighbour_nor_an_earlier_owner_of_its_pages_reaches_a_chunk(tuned, half):
    ops, device = tuned
    projected, net, states, batch = delta_case(getattr(torch, half), 1, 2, 16, chunks=[(0, 5), (0, 6), (0, 4)])
    expected = reference.delta_rule(*moved((projected, net, states, batch), "cpu"))
    states.values[:] = projected[:5] = torch.nan
    projected[11:] = torch.inf
    assert_near(ops.delta_rule(*moved((projected, net, states, batch), device))[5:11], expected[5:11], 0.04)
