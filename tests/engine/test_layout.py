"""The integers that describe a step, and which graph serves it."""

from importlib import import_module

import pytest
import torch

from paged.bench.workloads import SHAPES as MODELS
from paged_inference_engine.families import FAMILIES
from paged_inference_engine.machine.settled import Settled
from paged_inference_engine.ops.records import CudnnChunk
from paged_inference_engine.run.cudnn_chunks import cudnn_chunks, rehearsed_chunks, space_shape
from paged_inference_engine.run.graphs import compiled_shapes, graph_shapes
from paged_inference_engine.run.layout import Shape, lay_out
from paged_inference_engine.schedule.plan import Plan, Span
from tests.engine.kernel_cases import experts_case, prepared, quantized

SIZES = {"max_model_len": 8192, "max_num_seqs": 256, "max_num_batched_tokens": 8192, "block_size": 64}
CONFIG, SPEC = Settled(device="cuda", dtype="bfloat16", **SIZES), FAMILIES["qwen3"](MODELS["qwen3-0.6b"])
SHAPES = graph_shapes(SPEC, CONFIG, 32, adapters=False)


def span(**fields):
    return Span(seq=None, epoch=0, **fields)


@pytest.mark.parametrize("padded", [False, True])
def test_the_contents_of_a_mixed_step(padded):
    plan = Plan(
        decodes=[span(slot=7, start=90, rows=3, samples=3), span(slot=2, start=40, rows=1, samples=1)],
        chunks=[
            span(slot=5, start=0, rows=3, samples=0, scored=range(2, 4)),
            span(slot=1, start=16, rows=5, samples=1),
        ],
    )
    graph = Shape(rows=14, decodes=5, tiles=4, outputs=8, drafts=True)
    layout = lay_out(plan, 4, [graph] if padded else [])
    assert layout.shape == (graph if padded else Shape(rows=12, decodes=4, tiles=3, outputs=7, drafts=True))
    assert layout.samples == 5
    fields = layout.shape.fields(layout.data)
    assert fields.slots.tolist() == [7, 7, 7, 2, 5, 5, 5, 1, 1, 1, 1, 1] + [-1, -1] * padded
    assert fields.positions[4:12].tolist() == [0, 1, 2, 16, 17, 18, 19, 20]
    assert fields.decode_slots.tolist() == [7, 7, 7, 2] + [-1] * padded
    assert fields.tiles.tolist() == [[11, 1], [7, 4], [4, 3]] + [[0, 0]] * padded  # the latest position first
    assert fields.chunks.tolist() == [[4, 3], [7, 5], [0, 0]] + [[0, 0]] * padded
    assert fields.outputs.tolist() == [0, 1, 2, 3, 11, 5, 6] + [0] * padded
    assert fields.sample_slots[:5].tolist() == [7, 7, 7, 2, 1]
    assert fields.ahead.tolist() == [0, 1, 2, 0, 0, 0, 0] + [0] * padded


@pytest.mark.parametrize(
    ("prompts", "padded"),
    [([33], 64), ([2000], 2048), ([2049], None), ([8000], None), ([8100], 8192), ([100] * 81 + [92], 8192)],
)
def test_prompts_get_a_graph_unless_its_padding_would_cost_more(prompts, padded):
    chunks = [span(slot=slot, start=0, rows=rows, samples=1) for slot, rows in enumerate(prompts)]
    shape = lay_out(Plan(chunks=chunks), 32, SHAPES).shape
    assert (shape in SHAPES, shape.rows) == (bool(padded), padded or sum(prompts))


@pytest.mark.parametrize(
    ("fields", "needed"),
    [
        ({"samples": 0}, []),
        ({"samples": 1}, [[97, 4]]),
        ({"samples": 0, "scored": range(16, 18)}, [[17, 16], [1, 16]]),  # a score is in the row before its token
    ],
)
def test_the_last_layer_needs_only_the_tiles_that_have_an_output(fields, needed):
    decode, chunk = span(slot=1, start=9, rows=1, samples=1), span(slot=0, start=0, rows=100, **fields)
    layout = lay_out(Plan(decodes=[decode], chunks=[chunk]), 16, SHAPES)
    assert [tile for tile in layout.shape.fields(layout.data).output_tiles.tolist() if tile[1]] == needed


def test_a_short_end_of_a_chunk_is_left_to_our_kernel():
    decode, chunk = span(slot=1, start=9, rows=1, samples=1), span(slot=0, start=4100, rows=2048 + 20, samples=1)
    layout = lay_out(Plan(decodes=[decode], chunks=[chunk]), 16, SHAPES, least_cudnn_pairs=1)
    assert layout.cudnn_chunks == [CudnnChunk(0, range(1, 2049), start=4100, past=4096, side=3072, place=0)]
    fields = layout.shape.fields(layout.data)
    assert fields.tiles[: layout.other_tiles].tolist() == [[2065, 4], [2049, 16]]
    assert fields.cudnn_places.tolist() == [-1, *range(4, 2052), *[-1] * 20]
    assert fields.shared_rows[:, 0].tolist() == [0] * 2049 + [6144] * 20  # which divides their past


@pytest.mark.parametrize("context", [5000, 16384, 2**17])
def test_warm_up_plans_cudnns_shapes_for_prompts_of_up_to_16k(context):
    config, end = CONFIG.model_copy(update={"max_model_len": context}), min(context, 16384)
    sizes = [(start, min(rows, end - start)) for start in range(0, end, 63) for rows in (1024, 1700, 5000, 8192)]
    spans = [span(slot=0, start=start, rows=rows, samples=1) for start, rows in sizes]
    needed, rehearsed = cudnn_chunks(spans, first_row=0, least=1), rehearsed_chunks(config)
    assert needed
    assert {chunk.past for chunk in needed} <= {chunk.past for chunk in rehearsed}
    assert {chunk.side for chunk in needed} <= {chunk.side for chunk in rehearsed}
    assert max(chunk.past + chunk.side for chunk in needed + rehearsed) <= space_shape(SPEC.attentions[0], config)[1]


def test_only_a_step_with_an_adapter_takes_a_graph_with_their_kernels():
    def layout(adapter):
        decodes = [span(slot=7, start=90, rows=1, samples=1)]
        chunks = [span(slot=5, start=0, rows=3, samples=1, adapter=adapter), span(slot=1, start=0, rows=2, samples=1)]
        return lay_out(Plan(decodes=decodes, chunks=chunks), 32, graph_shapes(SPEC, CONFIG, 32, adapters=True))

    plain, adapted = layout(-1), layout(3)
    assert plain.shape in SHAPES and adapted.shape == plain.shape._replace(adapted=True)
    fields = adapted.shape.fields(adapted.data)
    assert fields.adapters[:7].tolist() == [-1, 3, 3, 3, -1, -1, -1]
    assert fields.output_adapters[:4].tolist() == [-1, 3, -1, -1]


def test_the_compiled_shapes_reach_every_tiling_that_a_step_can_need():
    """So that none is left to compile while serving."""
    kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")
    tilings = import_module(f"{kernels.__name__}.matmul.tilings")
    compiled = {shape.outputs for shape in compiled_shapes(SHAPES)}
    experts = prepared(experts_case(torch.float16, 1, count=2, chosen=1, hidden=16, width=16)[1], kernels)
    for share in 8 / 256, 8 / 128, 8 / 32, 2 / 8:  # of the experts, for each row
        chosen = {rows: tilings.for_groups(rows * share, experts, 2) for rows in range(2, 8193)}
        assert set(chosen.values()) <= {chosen[rows] for rows in compiled if rows > 1}
    for outputs in 512, 4096, 6144, 28672:
        weight = kernels.prepare(quantized("int4", outputs, 32), "float")
        chosen = {rows: tilings.for_decoding(rows, weight, 2) for rows in range(2, 8193)}
        assert set(chosen.values()) <= {chosen[rows] for rows in compiled if rows > 1}
    for outputs in range(256, 60000, 704):
        chosen = {rows: tilings._filling(rows, outputs) for rows in (*range(33, 8192, 31), *compiled) if rows > 32}
        assert set(chosen.values()) <= {chosen[rows] for rows in compiled if rows > 32}
