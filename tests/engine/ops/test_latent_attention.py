"""These tests compare both forms of latent attention with the oracle."""

import random
from dataclasses import replace

import pytest
import torch

from paged_inference_engine.ops import reference
from paged_inference_engine.ops.records import LARGEST_KV, DraftSpans
from tests.engine.kernel_cases import TOLERANCE, assert_near, expanding, ints, latent_case, moved

kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")
GLM = {"heads": 20, "latent": 512, "rope": 64, "plain": 192, "value": 256, "block": 64}
SMALL = {"heads": 3, "latent": 48, "rope": 16, "plain": 32, "value": 16, "block": 16}


@pytest.mark.parametrize(
    ("model", "decodes", "chunks"),
    [
        (GLM, [(100, 1), (0, 1)], [(62, 4)]),
        (SMALL | {"scales": True}, [(70, 3), (50, 3), (14, 4)], [(0, 30), (40, 9), (31, 1)]),
        (SMALL | {"heads": 40, "rope": 48, "block": 32, "dtype": torch.float32}, [(33, 1)], [(31, 2)]),
    ],
    ids=["published-widths", "drafts-and-scaled-queries", "more-heads-than-a-tile"],
)
def test_attend_to_latents(tuned, half, model, decodes, chunks):
    check(*tuned, latent_case(**{"dtype": getattr(torch, half)} | model, decodes=decodes, chunks=chunks))


def test_rope_may_be_shifted_and_the_first_position_unseen(tuned):
    queries, latents, attention, cache, batch = latent_case(
        torch.float32, **SMALL, decodes=[(5, 2), (1, 1)], scales=True
    )
    batch = replace(batch, rope_shifts=ints([-1, -1, 3, 0]))
    check(*tuned, (queries, latents, replace(attention, first_seen=1), cache, batch))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "chunks", "piece_length"),
    [
        (SMALL | {"plain": 48, "value": 48, "scales": True}, [(3, 150), (20, 5), (70, 17)], 96),
        (SMALL | {"dtype": torch.float32}, [(30, 20), (0, 1), (0, 17)], 32),
        (SMALL, [(0, 17), (50, 20), (3, 70), (200, 80), (0, 10)], 256),
    ],
    ids=["uneven-widths", "float32", "several-in-a-round"],
)
def test_long_chunks_are_expanded_beside_short_ones_and_decodes(device, half, model, chunks, piece_length):
    case = latent_case(**{"dtype": getattr(torch, half)} | model, decodes=[(9, 1)], chunks=chunks)
    check(kernels, device, expanding(case, least_rows=10, piece_length=piece_length))


@pytest.mark.slow
@pytest.mark.parametrize("heads", [3, 20])
def test_a_token_and_its_drafts_share_a_tile(device, half, heads):
    *case, batch = latent_case(getattr(torch, half), **SMALL | {"heads": heads}, decodes=[(45, 4), (30, 2), (7, 1)])
    spans = DraftSpans(ahead=ints([0, 1, 2, 3, 0, 1, 0, 0]), longest=4)
    check(kernels, device, (*case, replace(batch, draft_spans=spans)))


@pytest.mark.parametrize("model", [GLM, GLM | {"heads": 16, "plain": 128, "value": 128}], ids=["glm", "deepseek"])
def test_long_contexts_at_full_size(gpu_only, model):
    case = latent_case(torch.bfloat16, **model, decodes=[(9000, 1)], chunks=[(1500, 700), (5, 40), (0, 513), (9, 600)])
    check(kernels, "cuda", expanding(case, least_rows=512, piece_length=1024))


def test_attend_to_latents_at_full_size(gpu_only):
    decodes = [(position, 1) for position in sorted(random.Random(0).sample(range(500), 70), reverse=True)]
    check(kernels, "cuda", latent_case(torch.bfloat16, **GLM, decodes=decodes, chunks=[(0, 200), (333, 50)]))


def test_a_row_that_cannot_be_stored_gets_nan_and_spoils_no_other(tuned):
    """The first decode's context is split, so its NaN has to pass through the merge."""
    ops, device = tuned
    case = latent_case(torch.float32, **SMALL, decodes=[(40, 1), (3, 1)], chunks=[(5, 4)])
    queries, latents, _, cache, _ = case = moved(case, device)
    latents[0, -1] = 1e7  # This is in the shared key, which has no norm.
    latents[3, 0] = torch.inf
    results = ops.attend_to_latents(*case)[:-1]  # The last row is padding.
    assert results.isnan().any(1).nonzero().flatten().tolist() == [0, 3]
    assert queries[:, 0].isnan().nonzero().flatten().tolist() == [0, 3]
    assert cache.abs().max() <= LARGEST_KV


def check(ops, device, case):
    theirs = moved(case, device)
    cache = case[3]
    tolerance = TOLERANCE[cache.dtype]
    results = ops.attend_to_latents(*theirs)
    assert_near(results[:-1], reference.attend_to_latents(*case)[:-1], tolerance)  # The last row is padding.
    assert_near(theirs[3], cache, tolerance)
