"""The integers that describe a step, and which graph serves it."""

import pytest

from paged.bench.shapes import SHAPES as MODELS
from paged_inference_engine import Request
from paged_inference_engine.families import FAMILIES
from paged_inference_engine.machine.settled import Settled
from paged_inference_engine.ops.records import ExpandedChunk
from paged_inference_engine.run.cudnn_chunks import cudnn_chunks, rehearsed_chunks, space_shape
from paged_inference_engine.run.expanded_chunks import least_expanded_pairs
from paged_inference_engine.run.graphs import graph_shapes
from paged_inference_engine.run.layout import Shape, lay_out
from paged_inference_engine.schedule.plan import Plan, Span
from paged_inference_engine.schedule.scheduler import Scheduler
from tests.engine.fake_device import FakeRunner

SIZES = {"max_model_len": 8192, "max_num_seqs": 256, "max_num_batched_tokens": 8192, "block_size": 64}
CONFIG, SPEC = Settled(device="cuda", dtype="bfloat16", **SIZES), FAMILIES["qwen3"](MODELS["qwen3-0.6b"])
SHAPES = graph_shapes(SPEC, CONFIG, 32, adapters=False)


def span(**fields):
    return Span(seq=None, epoch=0, **fields)


@pytest.mark.parametrize("padded", [False, True])
def test_the_contents_of_a_mixed_step(padded):
    plan = Plan(
        drafts=2,
        decodes=[span(slot=7, start=90, rows=3, samples=3), span(slot=2, start=40, rows=1, samples=1)],
        chunks=[
            span(slot=5, start=0, rows=3, samples=0, scored=range(2, 4)),
            span(slot=1, start=16, rows=5, samples=1),
        ],
    )
    graph = Shape(rows=14, decodes=5, tiles=4, outputs=8, drafts=2)
    layout = lay_out(plan, 4, [graph] if padded else [])
    assert layout.shape == (graph if padded else Shape(rows=12, decodes=4, tiles=3, outputs=7, drafts=2))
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


@pytest.mark.parametrize(("start", "rows"), [(4100, 2068), (3072, 1024), (5000, 1700), (100, 5000)])
def test_each_row_of_a_long_chunk_goes_to_either_cudnn_or_our_kernel(start, rows):
    decode, chunk = span(slot=1, start=9, rows=1, samples=1), span(slot=0, start=start, rows=rows, samples=1)
    layout = lay_out(Plan(decodes=[decode], chunks=[chunk]), 16, SHAPES, least_cudnn_pairs=1)
    fields, (taken,) = layout.shape.fields(layout.data), layout.cudnn_chunks
    ours = [row for first, count in fields.tiles[: layout.other_tiles] for row in range(first, first + count)]
    assert sorted([*taken.rows, *ours]) == list(range(1, 1 + rows))
    assert len(ours) < len(taken.rows)
    for row, place in enumerate(fields.cudnn_places):
        if row in taken.rows:  # The square's row for a position is that position less the past.
            assert place - taken.place == fields.positions[row] - taken.past < taken.side
        else:
            assert place == -1
    for row in ours:  # Shared tiles divide most of their long past, and never reach a later position.
        assert fields.positions[row] / 2 < fields.shared_rows[row, 0] <= fields.positions[row]


def test_a_step_with_enough_latent_attention_expands_its_long_chunks_and_gives_up_its_graph():
    least = least_expanded_pairs(FAMILIES["glm4_moe_lite"](MODELS["glm-4.7-flash"]), CONFIG)

    def layout(past):
        decode = span(slot=2, start=9, rows=1, samples=1)
        chunks = [span(slot=0, start=0, rows=40, samples=1), span(slot=1, start=past, rows=600, samples=1)]
        return lay_out(Plan(decodes=[decode], chunks=chunks), 32, SHAPES, least_expanded_pairs=least)

    assert layout(past=0).shape in SHAPES and not layout(past=0).expanded_chunks
    deep = layout(past=7000)
    assert deep.shape not in SHAPES
    assert deep.expanded_chunks == [ExpandedChunk(slot=1, rows=range(41, 641), start=7000)]
    assert deep.shape.fields(deep.data).tiles[: deep.other_tiles].tolist() == [[33, 8], [1, 32]]


@pytest.mark.parametrize("sequences", [1, 3, 13, 32, 33, 100, 256])
def test_every_step_of_decodes_has_a_graph_whatever_it_drafts(sequences):
    runner = FakeRunner(blocks=600, seqs=256, budget=8192, speculative_tokens=4)
    scheduler = Scheduler(
        runner.config, runner.info, rule=None, finds_shared=False, paces=False, drafting=runner.drafting
    )
    for name in range(sequences):
        scheduler.add(Request(str(name), [1]))
    scheduler.plan()
    plan, shapes = scheduler.plan(), graph_shapes(SPEC, runner.config, 32, adapters=False)
    assert len(plan.decodes) == sequences
    assert lay_out(plan, 32, shapes).shape in shapes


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
