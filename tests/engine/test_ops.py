"""Each tuned operation against the oracle. The kernels run in Triton's interpreter, or on the GPU with --gpu."""

import dataclasses
import random
from importlib import import_module

import pytest
import torch

from paged_inference_engine.ops import cpu, reference
from paged_inference_engine.ops.records import LARGEST_KV, Linear, Norm, Tips
from paged_inference_engine.ops.reference.products import normalize
from tests.engine.kernel_cases import (
    adapt_case,
    attention_case,
    delta_case,
    experts_case,
    far_case,
    ints,
    moved,
    norm,
    pick_case,
    prepared,
    table_of,
)

kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")
launching, products, tilings = (import_module(f"{kernels.__name__}.{name}") for name in ("launch", "linear", "tilings"))

TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_near(actual, expected, tolerance):
    """Row by row, so that one wrong row cannot hide among many."""
    actual, expected = actual.cpu().float(), expected.float()
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


@pytest.fixture(params=[pytest.param("kernels", marks=pytest.mark.slow), "cpu"])
def tuned(request, device):
    """A set of operations, and the device that it runs on."""
    return (kernels, device) if request.param == "kernels" else (cpu, "cpu")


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


@pytest.mark.parametrize(
    "tiling",
    [tilings.UP_TO_16_ROWS, tilings.UP_TO_32_ROWS, *tilings.LARGEST_FIRST],
    ids=lambda tiling: f"{tiling.rows}x{tiling.outputs}",
)
@pytest.mark.parametrize("activation", ["swiglu", "gelu", None])
@pytest.mark.slow
def test_each_tiling_of_many_rows(device, half, monkeypatch, tiling, activation):
    """No size is a multiple of its tile's. One case has a second group of bands, and more tiles than programs."""
    if device == "cuda" and launching.architecture() != 90:
        pytest.skip("these tilings are for sm_90")
    monkeypatch.setattr(products, "multiprocessors", lambda: 5)
    monkeypatch.setattr(tilings, "for_many_rows", lambda *_: tiling)
    dtype, rows = getattr(torch, half), tiling.rows * (17 if activation == "swiglu" else 1) + 3
    layer = Linear((torch.randn(280, 328) / 18).to(dtype), torch.randn(280).to(dtype) if activation else None)
    options = {"activation": activation} if activation else {"add_to": torch.randn(rows, 280).to(dtype)}
    x = torch.randn(rows, 328).to(dtype)
    check_linear(kernels, device, x, layer, TOLERANCE[dtype], norm=norm(328, dtype), **options)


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


def widened(weight):
    assert weight.codes.element_size() == 1
    return (weight.codes.float() * weight.row_scales[..., None]).cpu()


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
    expected_input = normalize(x, before)
    if rows > 1:  # cuBLAS needs inputs in fp8 too. The oracle takes the kernel's, as a tie may round either way
        codes, scales = products.normalize_to_fp8(x.to(device), moved(before, device))
        assert (codes.float().abs().amax(1) == 448).all()
        rounded = (codes.float() * scales).cpu()
        torch.testing.assert_close(rounded, expected_input, rtol=2**-4, atol=1e-4)
        expected_input = rounded
    assert_near(actual, reference.linear(expected_input, Linear(widened(layer.weight)), **after), 0.02)


def check_mix(ops, device, x, experts, *, code="float", padding=0, add=True):
    """Padding rows hold NaN, and so does every expert that no real row chooses."""
    rows, before = len(x) - padding, Norm((1 + torch.randn(x.shape[1]) / 20).to(x.dtype), None, 1e-5)
    unchosen = torch.ones(len(experts.router), dtype=torch.bool)
    rivals = len(experts.router) - experts.shared
    unchosen[(normalize(x[:rows], before) @ experts.router[:rivals].float().T).topk(experts.chosen).indices] = False
    unchosen[rivals:] = False
    x[rows:] = experts.up[unchosen] = experts.down[unchosen] = torch.nan
    options = {"norm": before, "slots": ints([0] * rows + [-1] * padding), "add_to": x / 8 if add else None}
    ours = moved(experts, device)
    ours = prepared(dataclasses.replace(ours, router=ours.router.float()) if ops is cpu else ours, ops, code)
    if code == "fp8":
        experts = dataclasses.replace(experts, up=widened(ours.up), down=widened(ours.down))
    actual = ops.mix(x.to(device), ours, **moved(options, device))
    assert_near(actual[:rows], reference.mix(x, experts, **options)[:rows], TOLERANCE[x.dtype] * 2)


@pytest.mark.parametrize("rows", [1, 2, 37])
@pytest.mark.parametrize(
    "model",
    [
        {"count": 10, "chosen": 3, "hidden": 80, "width": 48, "renormalize": False},
        {"count": 32, "chosen": 2, "hidden": 272, "width": 16, "scale": 0.22},
        {"count": 17, "chosen": 4, "hidden": 48, "width": 32, "shared": True},
    ],
    ids=["odd-sizes", "scaled", "shared"],
)
def test_mix(tuned, half, rows, model):
    check_mix(*tuned, *experts_case(getattr(torch, half), rows, **model), add=rows != 2)


@pytest.mark.parametrize("rows", [1, 21])
def test_mix_with_biases_and_a_router_of_its_own(tuned, half, rows):
    (ops, device), dtype = tuned, getattr(torch, half)
    x, experts = experts_case(dtype, rows, count=6, chosen=3, hidden=48, width=32)
    small = torch.float32 if ops is cpu else dtype
    experts = dataclasses.replace(
        experts,
        router=experts.router.to(small),
        activation="clamped_swiglu",
        router_norm=Norm(torch.full([48], 1.5), None, 1e-5),
        router_bias=(torch.rand(6) / 10).to(small),
        up_bias=(torch.randn(6, 64) * 4).to(small),
        down_bias=torch.randn(6, 48).to(small),
        share_scales=torch.rand(6) + 0.5,
    )
    options = {"norm": norm(48, dtype), "slots": None, "add_to": None}
    actual = ops.mix(x.to(device), prepared(moved(experts, device), ops), **moved(options, device))
    assert_near(actual, reference.mix(x, experts, **options), TOLERANCE[dtype] * 2)


def test_add_normed(tuned, half):
    (ops, device), dtype = tuned, getattr(torch, half)
    args = *torch.randn(2, 5, 72).to(dtype), norm(72, dtype), 0.3
    assert_near(ops.add_normed(*moved(args, device)), reference.add_normed(*args), TOLERANCE[dtype])


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("code", ["float", "fp8"])
@pytest.mark.slow
def test_mix_with_several_tiles_of_inputs_in_float32_and_fp8(device, half, monkeypatch, rows, code):
    for name in "for_one_row_up", "for_one_row_down":
        monkeypatch.setattr(tilings, name, lambda *_: tilings.Tiling(rows=1, outputs=4, depth=32, warps=1))
    dtype = torch.float32 if code == "float" else getattr(torch, half)
    sizes = {"hidden": 80, "width": 48} if rows == 1 else {"hidden": 48, "width": 272}
    check_mix(kernels, device, *experts_case(dtype, rows, count=4, chosen=2, **sizes), code=code)


@pytest.mark.parametrize("rows_each", [3, 15, 40, 150])
@pytest.mark.slow
def test_each_tiling_of_experts_with_padding(device, half, rows_each):
    case = experts_case(getattr(torch, half), 2 * rows_each + 5, count=4, chosen=2, hidden=272, width=144)
    check_mix(kernels, device, *case, padding=5)


@pytest.mark.parametrize("rows", [1, 16, 300, 2100])
@pytest.mark.parametrize("code", ["float", "fp8"])
def test_mix_with_many_experts(gpu_only, rows, code):
    case = experts_case(torch.bfloat16, rows, count=128, chosen=8, hidden=256, width=96)
    check_mix(kernels, "cuda", *case, code=code, padding=rows // 9)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_row_of_nan_still_chooses_real_experts_and_harms_no_other_row(device, half, rows):
    x, experts = experts_case(getattr(torch, half), rows, count=5, chosen=2, hidden=32, width=16)
    x[0], options = -torch.nan, {"norm": norm(32, x.dtype), "slots": None, "add_to": None}
    actual = kernels.mix(x.to(device), prepared(moved(experts, device), kernels), **moved(options, device))
    assert actual[0].isnan().all()
    assert_near(actual[1:], reference.mix(x[1:], experts, **options), TOLERANCE[x.dtype] * 2)


@pytest.mark.parametrize("int8", [False, True])
def test_only_values_in_range_are_stored(tuned, int8):
    ops, device = tuned
    qkv, attention, kv, batch = moved(attention_case(ops, torch.float32, 1, 1, 16, 16, [], [(0, 4)], int8=int8), device)
    qkv[0], qkv[1], qkv[2], qkv[3] = torch.nan, torch.inf, 1e7, -3e38
    ops.attend(qkv, attention, kv, batch)
    assert (kv.data * kv.scales[..., None].float() if int8 else kv.data).abs().max() <= LARGEST_KV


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


def test_attend_as_an_encoder(tuned, half):
    (ops, device), chunks = tuned, [(0, 70), (0, 1), (0, 64), (0, 9)]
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
    """Far runs, which tiles of 21 rows do not divide, and a short chunk's past. A CPU needs a plain softmax."""

    def plain(queries, keys, values, scale):
        scores = torch.einsum("rhd,pd->rhp", queries.float(), keys[:, 0].float()) * scale
        return scores.softmax(2) @ values[:, 0].float(), scores.logsumexp(2)

    for name in "run.far_runs", "run.layout", "run.shared_tiles", "ops.cuda.far":
        monkeypatch.setattr(f"paged_inference_engine.{name}.FAR_ROWS", 32)
    monkeypatch.setattr("paged_inference_engine.run.far_runs.FAR_MULTIPLE", 64)
    monkeypatch.setattr("paged_inference_engine.run.shared_tiles.DEEP", 256)
    if device == "cpu":
        monkeypatch.setattr(f"{kernels.__name__}.far.library_attention", plain)
    args = far_case(kernels, getattr(torch, half), 3, 1, 64, [(40, 84), (530, 25), (130, 35)], extras="norm gates")
    assert [(run.slot, len(run.rows), run.positions) for run in args[3].far.runs] == [
        (1, 32, 64),
        (1, 20, 64),
        (3, 32, 128),
    ]
    assert args[3].shared.tiles[:5, 1:].tolist() == [[21, 0, 256], [21, 256, 512], [4, 0, 256], [4, 256, 512], [0] * 3]
    check_attend(device, args)


@pytest.mark.parametrize("sizes", [(14, 2, 64), (4, 1, 128), (4, 2, 256)])
def test_attend_to_a_far_past_at_full_size(gpu_only, sizes):
    args = far_case(kernels, torch.bfloat16, *sizes, [(3500, 1600), (4000, 40)], turned=32, extras="norm gates scales")
    assert [run.positions for run in args[3].far.runs] == [2048, 4096]
    near = (*args[:3], dataclasses.replace(args[3], far=None, shared=None))  # the oracle would take minutes
    assert_near(kernels.attend(*moved(args, "cuda"))[:-1], kernels.attend(*moved(near, "cuda"))[:-1].cpu(), 0.01)


def check_attend(device, args, ops=kernels):
    qkv, _, kv, _ = args
    theirs = moved(args, device)
    tolerance = max(TOLERANCE[qkv.dtype], 0 if kv.scales is None else 0.02)
    assert_near(ops.attend(*theirs)[:-1], reference.attend(*args)[:-1], tolerance)  # the last row is padding
    assert_near(theirs[2].data, kv.data, tolerance)
    if kv.scales is not None:
        assert_near(theirs[2].scales, kv.scales, tolerance)


def check_recall(ops, device, args, *, together=2):
    """States are compared by slab, or by more dimensions `together`: a row of one can be all but zero."""
    projected, _, states, _ = args
    theirs, tolerance = moved(args, device), TOLERANCE[projected.dtype] * 2
    assert_near(ops.recall(*theirs)[:-1], reference.recall(*args)[:-1], tolerance)  # the last row is padding
    assert_near(theirs[2].values.flatten(-together), states.values.flatten(-together), tolerance)


@pytest.mark.parametrize(
    "spans",
    [
        {"decodes": [(70, 70, 1), (1, 1, 1), (2, 2, 1), (8, 8, 1), (9, 9, 1)]},
        {"decodes": [(70, 72, 3), (1, 1, 4), (1, 4, 1), (9, 9, 1)], "drafts": 3},
        {"decodes": [(5, 5, 1)], "chunks": [(0, 70), (150, 2), (1, 1), (2, 9), (31, 50)]},
        {"chunks": [(9, 5), (0, 1)], "drafts": 2},
    ],
    ids=["decodes", "drafts", "mixed", "chunks-beside-drafts"],
)
@pytest.mark.parametrize("exact", [False, True])
def test_recall(tuned, half, spans, exact):
    dtype, sizes = (torch.float32, (2, 4, 16)) if exact else (getattr(torch, half), (1, 2, 128))
    check_recall(*tuned, delta_case(dtype, *sizes, **spans, slab_rows=20 if exact else 256))


def test_recall_with_more_chunks_than_programs(device, monkeypatch):
    monkeypatch.setattr(import_module(f"{kernels.__name__}.delta"), "SCANS", 2)
    check_recall(kernels, device, delta_case(torch.float32, 1, 1, 16, chunks=[(start, 7) for start in range(5)]))


def test_recall_of_one_token_repeated(tuned, half):
    """Equal keys at full strength are the hardest triangular system. The state ends up in a few of its rows."""
    projected, net, states, batch = delta_case(getattr(torch, half), 1, 1, 32, chunks=[(0, 64)])
    projected[:64] = projected[0]
    projected[:64, 4 * 32] = 8
    check_recall(*tuned, (projected, net, states, batch), together=4)


def test_recall_at_full_size(gpu_only):
    decodes = [(100 + 7 * row, 100 + 7 * row, 1) for row in range(20)]
    check_recall(
        kernels, "cuda", delta_case(torch.bfloat16, 16, 32, 128, decodes, [(0, 300), (777, 100)], slab_rows=256)
    )


def test_neither_a_neighbour_nor_an_earlier_owner_of_its_pages_reaches_a_chunk(tuned, half):
    ops, device = tuned
    projected, net, states, batch = delta_case(getattr(torch, half), 1, 2, 16, chunks=[(0, 5), (0, 6), (0, 4)])
    expected = reference.recall(*moved((projected, net, states, batch), "cpu"))
    states.values[:] = projected[:5] = torch.nan
    projected[11:] = torch.inf
    assert_near(ops.recall(*moved((projected, net, states, batch), device))[5:11], expected[5:11], 0.04)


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
    logits, table, tips = pick_case(13000, [(5, 4, 1, 0), (5, 3, 0.7, 0), (1, 0, 0.9, 0)] * 6)
    logits[:, 7::4096] = torch.tensor([40.0, 40.5, 41.0, 39.5])
    logits[9:, [8, 12999]] = 40.0
    picked = kernels.pick(*moved((logits, table, tips), device), filtered=True).tolist()
    assert picked == reference.pick(logits, table, tips, filtered=True).tolist()
    assert len(set(picked)) > 3


def test_pick_takes_the_first_of_equals_and_survives_nan(device, half):
    logits, table, tips = pick_case(5000, [(0, 0, 1, 0), (0, 0, 1, 0), (1, 5, 0.9, 0.1)], getattr(torch, half))
    logits[0, [70, 71, 4000]] = 50
    logits[1:] = torch.nan
    for ops, where in ((kernels, device), (cpu, "cpu"), (reference, "cpu")):
        first, *others = ops.pick(*moved((logits, table, tips), where), filtered=True).tolist()
        assert first == 70
        assert all(0 <= token < 5000 for token in others)


def test_propose_locate_and_append(device):
    rng = random.Random(0)
    histories = [[7], [1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], [5, 6, 5, 6], rng.choices(range(3), k=1500)]
    slots = ints([slot for slot in range(4) for _ in range(4)] + [1, -1])  # decodes, a chunk of one row, and padding
    positions, ahead = ints([0] * 16 + [4, 0]), ints([0, 1, 2, 3] * 4 + [0])
    decodes, tips = Tips(ints([*slots[:16], -1]), ahead), Tips(slots[:16], ahead[:16])
    sampled = ints([7, 7, 7, 1, 4, 8, 2, 2, 9, 6, 5, 6, *rng.choices(range(3), k=4)])
    results = []
    for ops, where in ((kernels, device), (reference, "cpu")):
        table = moved(table_of(histories, 1600), where)
        ops.propose(table, moved(decodes, where))
        located = ops.locate(table, *moved((slots, positions, decodes), where))
        kept = ops.append(table, *moved((tips, sampled), where))
        results.append([tensor.tolist() for tensor in (*located, kept, table.header, table.tokens)])
    assert results[0] == results[1]
    _, tokens, kept, *_ = results[0]
    assert tokens[16:] == [9, 0]
    assert tokens[4:12] == [3, 4, 9, 2, 6, 5, 6, 5]
    assert kept[:12] == [7, 7, 7, 1, 4, 8, -1, -1, 9, -1, -1, -1]
