"""These tests compare the attention kernels with the oracle."""

import dataclasses
import random
from importlib import import_module

import pytest
import torch

from paged_inference_engine.ops import reference
from paged_inference_engine.ops.records import LARGEST_KV, Shared
from paged_inference_engine.run.layout import Shape, lay_out
from paged_inference_engine.schedule.plan import Plan, Span
from tests.engine.kernel_cases import TOLERANCE, assert_near, attention_case, cudnn_case, drafts_case, moved

kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")


@pytest.mark.parametrize("int8", [False, True])
def test_only_values_in_range_are_stored(tuned, int8):
    ops, device = tuned
    qkv, attention, kv, batch = moved(attention_case(ops, torch.float32, 1, 1, 16, 16, [], [(0, 4)], int8=int8), device)
    qkv[0], qkv[1], qkv[2], qkv[3] = torch.nan, torch.inf, 1e7, -3e38
    ops.attend(qkv, attention, kv, batch)
    assert (kv.data * kv.scales[..., None].float() if int8 else kv.data).abs().max() <= LARGEST_KV


@pytest.mark.parametrize("chunks", [[], [(70, 4)]], ids=["decode-stores", "store-kernel"])
def test_a_row_whose_k_or_v_is_out_of_range_gets_nan(device, chunks):
    """The first decode's context is split, so its NaN has to pass through the merge."""
    qkv, attention, kv, batch = moved(attention_case(kernels, torch.float32, 2, 2, 16, 16, [70, 9, 3], chunks), device)
    assert batch.independent == (not chunks)
    last_key, last_value = 4 * 16 - 1, 6 * 16 - 1
    qkv[0, last_value] = 1e7
    qkv[2, last_key] = torch.inf
    bad_rows = [0, 2]
    if chunks:
        qkv[4, last_value] = torch.nan
        bad_rows.append(4)
    out = kernels.attend(qkv, attention, kv, batch)[:-1]  # The last row is padding.
    assert out.isnan().any(1).nonzero().flatten().tolist() == bad_rows
    assert kv.data.abs().max() <= LARGEST_KV
    if chunks:  # A model's last layer skips most rows, and finds their NaN here.
        assert qkv[bad_rows, : 2 * 16].isnan().any(1).all()


@pytest.mark.parametrize(
    "spans",
    [
        {"decodes": [200, 64, 0]},
        {"decodes": [70, 5], "chunks": [(0, 70), (150, 9), (31, 1)]},
    ],
    ids=["decodes", "mixed"],
)
@pytest.mark.parametrize(
    "model",
    [
        {"heads": 4, "kv_heads": 2, "dim": 128, "block": 64, "extras": "norm"},
        {"heads": 7, "kv_heads": 1, "dim": 64, "block": 16, "window": 40, "turned": 48, "extras": "scales"},
        {"heads": 3, "kv_heads": 3, "dim": 16, "block": 128, "turned": 0, "dtype": torch.float32},
        {"heads": 6, "kv_heads": 2, "dim": 64, "block": 64, "int8": True},
        {"heads": 2, "kv_heads": 2, "dim": 96, "block": 64, "extras": "norm"},
        {"heads": 3, "kv_heads": 1, "dim": 48, "block": 64, "extras": "norm"},
        {"heads": 2, "kv_heads": 1, "dim": 80, "block": 32, "turned": 20, "int8": True},
        {"heads": 4, "kv_heads": 1, "dim": 256, "block": 64, "turned": 64, "extras": "norm gates"},
        {"heads": 6, "kv_heads": 3, "dim": 64, "block": 32, "window": 50, "extras": "spread sinks"},
        {"heads": 8, "kv_heads": 1, "dim": 512, "block": 64, "extras": "norm values long-tiles"},
        {
            "heads": 2,
            "kv_heads": 2,
            "dim": 32,
            "block": 16,
            "window": 40,
            "int8": True,
            "extras": "norm borrows spread",
        },
    ],
    ids=[
        "qk-norm",
        "window-partial-rope",
        "no-rope",
        "int8",
        "head-of-96",
        "head-of-48",
        "head-of-80-int8",
        "gated-256",
        "spread-sinks",
        "head-of-512",
        "borrowed",
    ],
)
def test_attend(tuned, half, model, spans):
    ops, device = tuned
    check_attend(device, attention_case(ops, **{"dtype": getattr(torch, half)} | model | spans), ops)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        {"dim": 64, "decodes": [200, 64, 0], "extras": "norm shifts"},
        {"dim": 64, "decodes": [70, 5], "chunks": [(0, 40), (150, 9)], "turned": 32, "extras": "shifts"},
        {"dim": 32, "decodes": [70], "chunks": [(0, 150), (70, 20)], "extras": "ahead"},
        {"dim": 32, "decodes": [70], "chunks": [(0, 150), (70, 20)], "window": 40, "extras": "ahead spread long-tiles"},
    ],
    ids=["shifted-decodes", "shifted-chunks", "looks-ahead", "looks-ahead-of-a-window"],
)
def test_attend_to_images(tuned, half, case):
    ops, device = tuned
    check_attend(device, attention_case(ops, getattr(torch, half), heads=4, kv_heads=2, block=32, **case), ops)


@pytest.mark.parametrize(
    "model",
    [
        {"heads": 4, "kv_heads": 2, "first_seen": 1, "extras": "norm gates sinks"},
        {"heads": 12, "kv_heads": 1, "window": 20, "int8": True},  # A tile holds five rows of a span.
        {"heads": 3, "kv_heads": 1, "looks_ahead": True},
        {"heads": 12, "kv_heads": 1, "looks_ahead": True, "window": 20},
    ],
    ids=["first-hidden", "several-tiles", "looks-ahead", "looks-ahead-in-a-window"],
)
def test_attend_to_spans_of_drafts(tuned, half, model):
    ops, device = tuned
    spans = [(61, 7), (44, 7), (30, 1), (1, 3)]
    check_attend(device, drafts_case(ops, getattr(torch, half), dim=16, spans=spans, block=16, **model), ops)


@pytest.mark.slow
def test_a_span_that_is_split_may_end_past_the_rows_that_can_be(device, half):
    spans = [*[(2, 7)] * 9, (150, 7), (3, 2)]
    check_attend(device, drafts_case(kernels, getattr(torch, half), 2, 1, 16, spans, block=16))


def test_kv_can_be_stored_without_attending(tuned, half):
    ops, device = tuned
    args = attention_case(ops, getattr(torch, half), 4, 2, 16, 16, [40], [(14, 5)], extras="norm gates")
    qkv, attention, kv, batch = moved(args, device)
    ops.store_kv(qkv[:, 4 * 16 : 8 * 16].contiguous(), attention, kv, batch)
    reference.attend(*args)
    assert_near(kv.data, args[2].data, TOLERANCE[qkv.dtype])


def test_attend_as_an_encoder(tuned, half):
    ops, device = tuned
    chunks = [(0, 70), (0, 1), (0, 64), (0, 9)]
    args = attention_case(ops, getattr(torch, half), 3, 3, 32, 16, [], chunks, turned=0, extras="encoder")
    assert_near(ops.attend(*moved(args, device))[:-1], reference.attend(*args)[:-1], TOLERANCE[args[0].dtype])


@pytest.mark.slow
def test_attend_splits_only_the_long_context_of_a_large_batch(device, half):
    check_attend(device, attention_case(kernels, getattr(torch, half), 2, 1, 16, 64, [200] + [3] * 64))


@pytest.mark.parametrize("int8", [False, True])
def test_attend_at_full_size(gpu_only, int8):
    decodes = sorted(random.Random(0).sample(range(1500), 70), reverse=True)
    for chunks in ([], [(0, 1100), (777, 500)]):
        check_attend("cuda", attention_case(kernels, torch.bfloat16, 32, 8, 128, 64, decodes, chunks, int8=int8))


@pytest.mark.slow
def test_attend_joins_what_was_attended_to_apart(device, half, monkeypatch):
    """The batch has cuDNN's chunks, whose runs tiles of 21 rows do not divide, and a few rows with deep pasts."""

    def plain(queries, keys, values, scale, *, causal):
        scores = torch.einsum("rhd,pd->hrp", queries.float(), keys[:, 0].float()) * scale
        if causal:
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        results = (scores.softmax(2) @ values[:, 0].float()).transpose(0, 1).contiguous()
        return cudnn.Attended(results, scores.logsumexp(2).contiguous())

    cudnn = import_module(f"{kernels.__name__}.attention.cudnn")
    for name in "run.cudnn_chunks", "ops.cuda.attention.cudnn":
        monkeypatch.setattr(f"paged_inference_engine.{name}.RUN_ROWS", 32)
    for name, small in {"CHUNK_MULTIPLE": 64, "LEAST_ROWS": 20, "EARLIEST_END": 0}.items():
        monkeypatch.setattr(f"paged_inference_engine.run.cudnn_chunks.{name}", small)
    monkeypatch.setattr("paged_inference_engine.run.shared_tiles.DEEP", 256)
    if device == "cpu":  # The CPU has no cuDNN.
        monkeypatch.setattr(cudnn, "cudnn_attention", plain)
    chunks = [(70, 84), (530, 25), (256, 35), (9, 33)]
    args = cudnn_case(kernels, getattr(torch, half), 3, 1, 64, chunks, extras="norm gates sinks shifts")
    assert [(chunk.slot, len(chunk.rows), chunk.past, chunk.side) for chunk in args[3].cudnn.chunks] == [
        (1, 84, 64, 128),
        (3, 32, 256, 64),
        (4, 32, 0, 64),
    ]
    pieces = [[21, 0, 256], [21, 256, 512], [4, 0, 256], [4, 256, 512], [3, 0, 256], [0] * 3]
    assert args[3].shared.tiles[:6, 1:].tolist() == pieces
    outputs = args[3].outputs
    last_layer = kernels.attend(*moved(args, device), only_outputs=True)
    check_attend(device, args)
    assert_near(last_layer[outputs], reference.attend(*args)[outputs], TOLERANCE[last_layer.dtype])


def test_decodes_beside_a_deep_chunk_in_a_graph_with_room_for_more_decodes(device, monkeypatch):
    """The chunk's rows lie where more decodes could. Their shared prefix must not count in how decodes are split."""
    monkeypatch.setattr("paged_inference_engine.run.shared_tiles.DEEP", 256)
    tiling = kernels.attention.tilings.Tiling(keys=64, warps=4, stages=2, programs=1)
    monkeypatch.setattr(kernels.attention.dispatch, "for_decodes", lambda *_, **__: tiling)
    decodes, chunk = [700, 700, 3], (768, 3)
    qkv, attention, kv, batch = attention_case(kernels, torch.float32, 1, 1, 16, 64, decodes, [chunk], extras="shifts")
    spans = [
        Span(seq=None, epoch=0, slot=slot, start=start, rows=rows, samples=1)
        for slot, (start, rows) in enumerate([*((position, 1) for position in decodes), chunk])
    ]
    graph = Shape(rows=len(qkv), decodes=len(qkv), tiles=1, outputs=len(qkv), drafts=0)
    layout = lay_out(Plan(decodes=spans[:-1], chunks=spans[-1:]), batch.tile_rows, [graph])
    fields = graph.fields(torch.from_numpy(layout.data))
    assert fields.shared_rows[len(decodes), 0] == 768
    shared = Shared(tiles=fields.shared_tiles, rows=fields.shared_rows)
    check_attend(device, (qkv, attention, kv, dataclasses.replace(batch, decodes=fields.decode_slots, shared=shared)))


@pytest.mark.parametrize("sizes", [(14, 2, 64), (4, 1, 128), (4, 2, 256)])
def test_attend_by_cudnn_at_full_size(gpu_only, monkeypatch, sizes):
    """The squares' padding is NaN here. For comparison our kernel reads it all: the oracle would take minutes."""
    chunks = [(3500, 1700), (4000, 40), (7, 4200)]
    args = cudnn_case(kernels, torch.bfloat16, *sizes, chunks, turned=32, extras="norm gates scales sinks")
    assert [(chunk.past, chunk.side) for chunk in args[3].cudnn.chunks] == [(3072, 3072), (0, 5120)]
    ours = kernels.attend(*moved((*args[:3], dataclasses.replace(args[3], cudnn=None, shared=None)), "cuda"))
    args = moved(args, "cuda")
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *sizes, **kind: new_empty(*sizes, **kind).fill_(torch.nan))
    assert_near(kernels.attend(*args)[:-1], ours[:-1].cpu(), 0.01)


def check_attend(device, args, ops=kernels):
    qkv, _, kv, _ = args
    theirs = moved(args, device)
    tolerance = max(TOLERANCE[qkv.dtype], 0 if kv.scales is None else 0.02)
    assert_near(ops.attend(*theirs)[:-1], reference.attend(*args)[:-1], tolerance)  # The last row is padding.
    assert_near(theirs[2].data, kv.data, tolerance)
    if kv.scales is not None:
        assert_near(theirs[2].scales, kv.scales, tolerance)
