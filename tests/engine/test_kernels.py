"""Each Triton kernel against its PyTorch twin: in Triton's interpreter, or on the GPU with --gpu."""

import inspect
import random
import sys

import pytest
import torch

from paged_inference_engine import EngineConfig
from paged_inference_engine.graphs import graph_shapes
from paged_inference_engine.ops import reference
from paged_inference_engine.ops.records import Linear, Norm
from paged_inference_engine.ops.reference.linear import normalize
from tests.engine.kernel_cases import attention_case, ints, moved, norm, pick_case, table_of

kernels = pytest.importorskip("paged_inference_engine.ops.kernels", reason="Triton exists for Linux only")
from paged_inference_engine.ops.kernels.launch import architecture  # noqa: E402
from paged_inference_engine.ops.kernels.linear import TILINGS, _filling, _fused  # noqa: E402

TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_near(actual, expected, tolerance):
    """Row by row, so that one wrong row cannot hide among many."""
    actual, expected = actual.cpu().float(), expected.float()
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


def test_twins_have_the_same_signatures():
    assert kernels.__all__ == reference.__all__
    for name in kernels.__all__:
        assert inspect.signature(getattr(kernels, name)) == inspect.signature(getattr(reference, name))


@pytest.mark.parametrize("rows", [1, 5, 19, 70])
@pytest.mark.parametrize(
    ("inputs", "norm_kind", "activation", "bias", "add"),
    [
        (576, "rms", None, True, False),
        (2560, "rms", "swiglu", False, False),
        (960, None, None, False, True),
        (96, "layer", "gelu", True, False),
        (96, None, None, True, True),
    ],
)
def test_linear(device, half, rows, inputs, norm_kind, activation, bias, add):
    dtype, outputs = getattr(torch, half), 38
    layer = Linear(
        (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs).to(dtype) if bias else None
    )
    before = norm(inputs, dtype, norm_kind == "layer") if norm_kind else None
    args = (
        torch.randn(rows, inputs).to(dtype) + 1,
        layer,
        before,
        activation,
        torch.randn(rows, outputs).to(dtype) if add else None,
    )
    assert_near(kernels.linear(*moved(args, device)), reference.linear(*args), TOLERANCE[dtype])


@pytest.mark.parametrize("tiling", TILINGS, ids=lambda tiling: f"{tiling.rows}x{tiling.outputs}")
@pytest.mark.parametrize("activation", ["swiglu", "gelu", None])
def test_each_tiling_of_many_rows(device, half, monkeypatch, tiling, activation):
    """No size is a multiple of its tile's. One case has a second group of bands, and more tiles than programs."""
    if device == "cuda" and architecture() != 90:
        pytest.skip("these tilings are for sm_90")
    monkeypatch.setattr(sys.modules[_fused.__module__], "multiprocessors", lambda: 5)
    dtype, rows = getattr(torch, half), tiling.rows * (17 if activation == "swiglu" else 1) + 3
    layer = Linear((torch.randn(280, 328) / 18).to(dtype), torch.randn(280).to(dtype) if activation else None)
    add_to = None if activation else torch.randn(rows, 280).to(dtype)
    args = torch.randn(rows, 328).to(dtype), layer, norm(328, dtype), activation, add_to
    assert_near(_fused(*moved(args, device), tiling), reference.linear(*args), TOLERANCE[dtype])


def test_the_graph_sizes_reach_every_tiling_that_a_step_can_need():
    """So that none is left to compile while serving."""
    warmed = {shape.rows for shape in graph_shapes(EngineConfig(max_num_seqs=256, max_num_batched_tokens=8192), 16)}
    for outputs in range(256, 60000, 704):
        chosen = {rows: _filling(rows, outputs) for rows in (*range(33, 8192, 31), *warmed) if rows > 32}
        assert set(chosen.values()) <= {chosen[rows] for rows in warmed if rows > 32}


@pytest.mark.parametrize("rows", [1, 2])
def test_an_outlier_does_not_overflow_float16(device, rows):
    x, weight = torch.full((rows, 64), 8000.0).half(), torch.randn(16, 64).half()
    args = x, Linear(weight, None), Norm(torch.full((64,), 10.0).half(), None, 1e-5)
    assert_near(kernels.linear(*moved(args, device)), reference.linear(*args), 3e-3)


def test_only_finite_values_are_stored(device, half):
    qkv, attention, kv, batch = moved(attention_case(kernels, getattr(torch, half), 1, 1, 16, 16, [], [(0, 3)]), device)
    qkv[0], qkv[1] = torch.nan, torch.inf
    kernels.attend(qkv, attention, kv, batch)
    assert kv.data.isfinite().all()


@pytest.mark.parametrize("rows", [1, 5, 40, 300])
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_fp8_linear(device, half, rows, activation):
    if device == "cpu" and rows > 1:
        pytest.skip("needs a GPU: make test-gpu")
    dtype = getattr(torch, half)
    weight = (torch.randn(96, 576) * torch.rand(96, 1) / 10).to(dtype)
    layer = kernels.prepare(Linear(weight.to(device), None), "fp8")
    assert layer.weight.element_size() == 1
    rounded = (layer.weight.float() * layer.scale[:, None]).cpu()
    assert_near(rounded, weight, 0.04)
    x, rest = torch.randn(rows, 576).to(dtype), (None, None, torch.randn(rows, 96).to(dtype))
    rest = (norm(576, dtype), activation, None) if activation else rest
    actual = kernels.linear(x.to(device), layer, *moved(rest, device))
    before, *rest = rest
    x = normalize(x.float(), Norm(before.gain.float(), None, before.eps)) if before else x.float()
    if rows > 1:  # cuBLAS needs the activations in fp8 too
        scales = x.abs().amax(1, keepdim=True) / 448
        x = (x / scales).to(torch.float8_e4m3fn).float() * scales
    assert_near(actual, reference.linear(x, Linear(rounded, None), None, *rest), 0.03)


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
        {"heads": 4, "kv_heads": 2, "dim": 128, "page": 64, "extras": "rope norm"},
        {"heads": 7, "kv_heads": 1, "dim": 64, "page": 16, "window": 40},
        {"heads": 3, "kv_heads": 3, "dim": 16, "page": 128, "extras": "", "dtype": torch.float32},
        {"heads": 6, "kv_heads": 2, "dim": 64, "page": 64, "int8": True},
    ],
    ids=["qk-norm", "window", "no-rope", "int8"],
)
def test_attend(device, half, model, spans):
    check_attend(device, attention_case(kernels, **{"dtype": getattr(torch, half)} | model | spans))


def test_attend_splits_only_the_long_context_of_a_large_batch(device, half):
    check_attend(device, attention_case(kernels, getattr(torch, half), 2, 1, 16, 64, [200] + [3] * 64))


@pytest.mark.parametrize("int8", [False, True])
def test_attend_at_full_size(gpu_only, int8):
    decodes = sorted(random.Random(0).sample(range(1500), 70), reverse=True)
    for chunks in ([], [(0, 1100), (777, 500)]):
        check_attend("cuda", attention_case(kernels, torch.bfloat16, 32, 8, 128, 64, decodes, chunks, int8=int8))


def check_attend(device, args):
    qkv, _, kv, _ = args
    theirs = moved(args, device)
    tolerance = max(TOLERANCE[qkv.dtype], 0 if kv.scales is None else 0.02)
    assert_near(kernels.attend(*theirs)[:-1], reference.attend(*args)[:-1], tolerance)  # the last row is padding
    assert_near(theirs[2].data, kv.data, tolerance)
    if kv.scales is not None:
        assert_near(theirs[2].scales, kv.scales, tolerance)


@pytest.mark.parametrize(("vocab", "spread"), [(300, 3.0), (9001, 3.0), (9001, 0.3)])
def test_pick(device, vocab, spread):
    settings = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 5, 1, 0), (1, 0, 0.6, 0), (2, 0, 1, 0.3), (3, 40, 0.5, 0.01)]
    settings += [(1, vocab - 1, 0.999, 0), (1, 0, 1e-9, 0), (1, 0, 1, 1)]
    args = pick_case(vocab, settings * (1 if device == "cpu" else 40), spread=spread)
    args[0][2, 3:] = args[0][3, ::2] = -torch.inf
    assert kernels.pick(*moved(args, device), True).tolist() == reference.pick(*args, True).tolist()


def test_pick_finds_likely_tokens_that_share_a_lane_or_tie(device):
    logits, table, picks = pick_case(13000, [(5, 4, 1, 0), (5, 3, 0.7, 0), (1, 0, 0.9, 0)] * 6)
    logits[:, 7::4096] = torch.tensor([40.0, 40.5, 41.0, 39.5])
    logits[9:, [8, 12999]] = 40.0
    picked = kernels.pick(*moved((logits, table, picks), device), True).tolist()
    assert picked == reference.pick(logits, table, picks, True).tolist()
    assert len(set(picked)) > 3


def test_pick_takes_the_first_of_equals_and_survives_nan(device, half):
    logits, table, picks = pick_case(5000, [(0, 0, 1, 0), (0, 0, 1, 0), (1, 5, 0.9, 0.1)], getattr(torch, half))
    logits[0, [70, 71, 4000]] = 50
    logits[1:] = torch.nan
    for ops, where in ((kernels, device), (reference, "cpu")):
        first, *others = ops.pick(*moved((logits, table, picks), where), True).tolist()
        assert first == 70
        assert all(0 <= token < 5000 for token in others)


def test_propose_locate_and_append(device):
    rng = random.Random(0)
    histories = [[7], [1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], [5, 6, 5, 6], rng.choices(range(3), k=1500)]
    slots, offsets = ints([slot for slot in range(4) for _ in range(4)] + [1, -1]), ints([-1, -2, -3, -4] * 4 + [4, 0])
    picks = torch.stack([slots, -1 - offsets], 1)[:16]
    sampled = ints([7, 7, 7, 1, 4, 8, 2, 2, 9, 6, 5, 6, *rng.choices(range(3), k=4)])
    results = []
    for ops, where in ((kernels, device), (reference, "cpu")):
        table = moved(table_of(histories, 1600), where)
        ops.propose(table, *moved((slots, offsets), where))
        located = ops.locate(table, *moved((slots, offsets), where))
        kept = ops.append(table, *moved((picks, sampled), where))
        results.append([tensor.tolist() for tensor in (*located, kept, table.header, table.tokens)])
    assert results[0] == results[1]
    _, tokens, kept, *_ = results[0]
    assert tokens[4:12] == [3, 4, 9, 2, 6, 5, 6, 5]
    assert kept[:12] == [7, 7, 7, 1, 4, 8, -1, -1, 9, -1, -1, -1]
