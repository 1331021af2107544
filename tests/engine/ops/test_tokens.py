"""Sampling and the slot table, against the oracle."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from paged_inference_engine.model.drafts.vocabulary import Vocabulary, smaller_copy
from paged_inference_engine.ops import cpu, records, reference
from paged_inference_engine.ops.records import DecodeRows
from paged_inference_engine.ops.weight import Weight
from paged_inference_engine.spec.tokens import NONE_ALLOWED, NOT_FINITE
from tests.engine.kernel_cases import ints, moved, pick_case, prepared, table_of

kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")


@pytest.mark.parametrize(("vocab", "spread"), [(300, 3.0), (9001, 3.0), (9001, 0.3)])
def test_pick(tuned, vocab, spread):
    ops, device = tuned
    settings = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 5, 1, 0), (1, 0, 0.6, 0), (2, 0, 1, 0.3), (3, 40, 0.5, 0.01)]
    settings += [(1, vocab - 1, 0.999, 0), (1, 0, 1e-9, 0), (1, 0, 1, 1)]
    args = pick_case(vocab, settings * (1 if device == "cpu" else 40), spread=spread)
    args[0][2, 3:] = args[0][3, ::2] = -torch.inf
    assert ops.pick(*moved(args, device), filtered=True).tolist() == reference.pick(*args, filtered=True).tolist()


@pytest.mark.slow
def test_pick_finds_likely_tokens_that_share_a_lane_or_tie(device):
    logits, table, decode_rows = pick_case(13000, [(5, 4, 1, 0), (5, 3, 0.7, 0), (1, 0, 0.9, 0)] * 6)
    logits[:, 7::4096] = torch.tensor([40.0, 40.5, 41.0, 39.5])
    logits[9:, [8, 12999]] = 40.0
    picked = kernels.pick(*moved((logits, table, decode_rows), device), filtered=True).tolist()
    assert picked == reference.pick(logits, table, decode_rows, filtered=True).tolist()
    assert len(set(picked)) > 3


def test_pick_takes_the_first_of_equals(device, half):
    logits, table, decode_rows = pick_case(5000, [(0, 0, 1, 0)], getattr(torch, half))
    logits[0, [70, 71, 4000]] = 50
    for ops, where in ((kernels, device), (cpu, "cpu"), (reference, "cpu")):
        assert ops.pick(*moved((logits, table, decode_rows), where), filtered=True).tolist() == [70]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter computes with NumPy.
@pytest.mark.parametrize("setting", [(0, 0, 1, 0), (1, 0, 1, 0), (1, 5, 0.9, 0.1), (0.5, 0, 0.9, 0)])
def test_bad_logits_give_no_token_and_leave_a_valid_one_in_the_slot(device, half, setting):
    logits, table, decode_rows = pick_case(2500, [setting] * 6, getattr(torch, half))
    logits[0] = torch.nan
    logits[1, 2499] = torch.inf
    logits[2, 7] = torch.nan
    logits[3, 2100] = -logits[2, 7]  # NaN has a sign, which puts its bits at the other end of the order.
    logits[4:] = -torch.inf
    logits[5, 2400] = -60000
    expected = [NOT_FINITE] * 4 + [NONE_ALLOWED, 2400]
    for ops, where in ((kernels, device), (cpu, "cpu"), (reference, "cpu")):
        own_logits, own_table, own_rows = moved((logits, table, decode_rows), where)
        assert ops.pick(own_logits, own_table, own_rows, filtered=True).tolist() == expected
        slots = moved(table_of([[5]] * 6, 8), where)
        rows = moved(DecodeRows(ints(range(6)), ints([0] * 6)), where)
        assert ops.append(slots, rows, moved(ints(expected), where)).tolist() == expected
        assert slots.tokens[:, 1].tolist() == [0] * 5 + [2400]


def test_propose_locate_and_append(device):
    rng = random.Random(0)
    histories = [[7], [1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], [5, 6, 5, 6], rng.choices(range(3), k=1500)]
    slots = ints([slot for slot in range(4) for _ in range(4)] + [1, -1])  # decodes, a chunk of one row, and padding
    positions, ahead = ints([0] * 16 + [4, 0]), ints([0, 1, 2, 3] * 4 + [0])
    decodes, decode_rows = DecodeRows(ints([*slots[:16], -1]), ahead), DecodeRows(slots[:16], ahead[:16])
    sampled = ints([7, 7, 7, 1, 4, 8, 2, 2, 9, 6, 5, 6, *rng.choices(range(3), k=4)])
    results = []
    for ops, where in ((kernels, device), (reference, "cpu")):
        table = moved(table_of(histories, 1600, state_interval=4), where)
        ops.propose(table, moved(decodes, where))
        located = ops.locate(table, *moved((slots, positions, decodes), where))
        kept = ops.append(table, *moved((decode_rows, sampled), where))
        results.append([tensor.tolist() for tensor in (*located, kept, table.header, table.tokens)])
    assert results[0] == results[1]
    _, tokens, kept, headers, _ = results[0]
    assert [header[records.STATE_LENGTH] for header in headers] == [0, 11, 4, 1500]
    assert tokens[16:] == [9, 0]
    assert tokens[4:12] == [3, 4, 9, 2, 6, 5, 6, 5]
    assert kept[:12] == [7, 7, 7, 1, 4, 8, -1, -1, 9, -1, -1, -1]


@pytest.mark.parametrize("vocab", [17, 2500])
def test_rescore(tuned, vocab):
    """The smaller vocabulary leaves one lane with a single token, and most with none."""
    ops, device = tuned
    logits, x, matrix = torch.randn(2, vocab), torch.randn(2, 72), torch.randn(vocab, 72)
    actual = logits.to(device, copy=True)
    ops.rescore(actual, x.to(device), matrix.to(device))
    expected = logits.clone()
    reference.rescore(expected, x, matrix)
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=0)
    assert (expected != logits).sum(1).tolist() == [3 if vocab == 17 else 2 * records.RESCORED_LANES] * 2


@pytest.mark.parametrize("rows", [50, 70], ids=["rescored", "exact"])
def test_a_drafts_vocabulary_in_four_bits_keeps_the_largest_logits_exact(rows):
    """This is the second of two ranks, and the first one's logits are all zero."""
    matrix, normed = torch.randn(4000, 200), torch.randn(rows, 200)
    head, exact = smaller_copy(Weight(matrix), SimpleNamespace(pack=partial(prepared, ops=reference)), "int4")
    split = SimpleNamespace(join=lambda own: torch.cat([torch.zeros_like(own), own], 1))
    vocabulary = Vocabulary(split=split, head=head, exact=exact, token_ids=None, target_size=8000)
    wanted = split.join(normed @ matrix.T).topk(2)
    assert (4000 + reference.linear(normed, head).argmax(1) != wanted.indices[:, 0]).any()
    torch.testing.assert_close(vocabulary.logits(reference, normed).topk(2), wanted, atol=1e-3, rtol=0)
