"""Prefixes that decodes share: finding them, cutting them into tiles, and attending to them once."""

import dataclasses
import random
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from paged_inference_engine.ops import reference
from paged_inference_engine.ops.records import Shared
from paged_inference_engine.run.layout import lay_out
from paged_inference_engine.schedule import sharing
from paged_inference_engine.schedule.plan import Plan, Span
from paged_inference_engine.schedule.sequence import Held
from tests.engine.driving import assert_update_matches, oracle, prompt, run
from tests.engine.kernel_cases import attention_case, batch_of, moved

BLOCK = 64

# The interpreter is patched only if the kernels have been imported by the time that tests are collected.
kernels = import_module("paged_inference_engine.ops.cuda") if find_spec("triton") else None


def decodes_of(tables, rows=1):
    spans = [
        Span(
            seq=SimpleNamespace(held=[Held(blocks)]),
            epoch=0,
            slot=slot,
            start=len(blocks) * BLOCK - 9,
            rows=rows,
            samples=rows,
        )
        for slot, blocks in enumerate(tables)
    ]
    return sorted(spans, key=lambda span: -span.start)


def tables_of(*paths):
    """A path is runs of blocks, each a name and a length. Every table ends in a block of its own."""
    return [[(name, n) for name, length in path for n in range(length)] + [own] for own, path in enumerate(paths)]


def groups_in(*paths):
    _, groups = sharing.arrange(decodes_of(tables_of(*paths)), BLOCK)
    return [({span.slot for span in group.spans}, group.positions // BLOCK) for group in groups]


def test_several_groups_are_found_and_each_takes_the_prefix_that_saves_most():
    system, other = ("system", 200), ("other", 150)
    assert groups_in([other], [system], [("alone", 900)], [system], [other], [system]) == [
        ({1, 3, 5}, 200),
        ({0, 4}, 150),
    ]
    assert groups_in([system, ("a", 9)], [system, ("a", 9)], [system]) == [({0, 1, 2}, 200)]
    brief, first, second = ("brief", 8), ("first", 300), ("second", 200)
    choices = [[brief, first]] * 2 + [[brief, second]] * 2 + [[brief]]
    assert groups_in(*choices) == [({0, 1}, 308), ({2, 3}, 208)]


def test_a_small_saving_is_left():
    assert groups_in(*[[("system", 100)]] * 3) == groups_in(*[[("system", 3)]] * 200) == []
    assert groups_in(*[[("system", 100)]] * 4) == [({0, 1, 2, 3}, 100)]


def test_each_rows_tiles_cover_just_the_blocks_that_it_shares():
    covered = 0
    for seed in range(60):
        rng, tile_rows = random.Random(seed), [1, 8, 16][seed % 3]
        paths = [[]]
        for name in range(rng.choice([3, 20, 200])):
            paths.append([*rng.choice(paths), (name, rng.choice([0, 1, 5, 150]))])
        tables, plan = tables_of(*paths), Plan()
        plan.decodes, plan.shared = sharing.arrange(decodes_of(tables, rows=1 + seed % 2), BLOCK)
        assert sorted(span.slot for span in plan.decodes) == list(range(len(tables)))
        layout = lay_out(plan, tile_rows, [])
        fields = layout.shape.fields(layout.data)
        for row, (positions, first_part, parts) in enumerate(fields.shared_rows.tolist()):
            tile, place = divmod(first_part, tile_rows)
            reached, blocks = 0, slice(positions // BLOCK)
            for first_row, count, start, stop in fields.shared_tiles[tile : tile + parts].tolist():
                assert (first_row + place, start) == (row, reached) and place < count and start < stop
                assert tables[fields.slots[first_row]][blocks] == tables[fields.slots[row]][blocks]
                reached = stop
            assert reached == positions
            covered += parts > 0
    assert covered > 1000


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        {"heads": 16, "kv_heads": 1, "dim": 64, "turned": 32, "extras": "norm gates sinks"},
        {"heads": 6, "kv_heads": 2, "dim": 48, "int8": True},
        {"heads": 2, "kv_heads": 1, "dim": 16, "window": 100},
    ],
    ids=["gated", "int8", "window"],
)
def test_the_kernels_read_a_shared_prefix_through_the_first_rows_table_alone(device, half, monkeypatch, model):
    if kernels is None:
        pytest.skip("Triton exists for Linux only")
    monkeypatch.setattr(sharing, "WORTHWHILE", 1)
    torch.manual_seed(0)
    paths = [[("a", 9), (own, own)] for own in (0, 1, 4)] + [[("b", 4)]] * 2 + [[("alone", 5)]]
    numbers, plan = {}, Plan()
    tables = [[numbers.setdefault(block, len(numbers) + 1) for block in table] for table in tables_of(*paths)]
    plan.decodes, plan.shared = sharing.arrange(decodes_of(tables, rows=2), BLOCK)
    qkv, attention, kv, _ = attention_case(kernels, getattr(torch, half), block=BLOCK, decodes=[900] * 12, **model)
    tile_rows = kernels.tile_rows(attention) * (2 if attention.gated else 1)
    layout = lay_out(plan, tile_rows, [])
    fields = layout.shape.fields(torch.from_numpy(layout.data))
    batch = batch_of([(span.start, span.rows) for span in plan.decodes], [], 15, tile_rows)
    for slot, span in enumerate(plan.decodes):
        batch.blocks[slot, : len(span.seq.held[0].pages)] = torch.tensor(span.seq.held[0].pages)
    shared = Shared(tiles=fields.shared_tiles, rows=torch.nn.functional.pad(fields.shared_rows, (0, 0, 0, 1)))
    batch = dataclasses.replace(batch, shared=shared, independent=False)
    expected = reference.attend(*moved((qkv, attention, kv, batch), "cpu"))[:-1]
    if not attention.window:
        at_a_time, tiles = kernels.tile_rows(attention), shared.tiles.tolist()
        leading = {int(batch.slots[row + done]) for row, count, _, _ in tiles for done in range(0, count, at_a_time)}
        others = [row for row in range(12) if int(batch.slots[row]) not in leading and shared.rows[row, 0]]
        assert others
        for row in others:
            batch.blocks[batch.slots[row], : shared.rows[row, 0] // BLOCK] = 0
    actual = kernels.attend(*moved((qkv, attention, kv, batch), device))[:-1].cpu().float()
    assert ((actual - expected).norm(dim=1) < 0.02 * expected.norm(dim=1)).all()


@pytest.mark.parametrize(("family", "drafts"), [("qwen3", 0), ("qwen3_5", 0), ("ministral", 2)])
def test_groups_in_graphs_match_transformers(gpu_only, load, tiny, monkeypatch, family, drafts):
    from paged_inference_engine.run import layout

    monkeypatch.setattr(sharing, "WORTHWHILE", 1)
    groups, fill = [], layout.fill_shared
    monkeypatch.setattr(layout, "fill_shared", lambda plan, *rest: (groups.append(len(plan.shared)), fill(plan, *rest)))
    prompts = [prompt(400, seed % 2) + prompt(10 + seed // 4, seed // 4) for seed in range(24)] + [prompt(300, 9)]
    engine, model = load(tiny(family), num_blocks=2000, speculative_tokens=drafts), oracle(tiny(family))
    for tokens, update in zip(prompts, run(engine, prompts, logprobs=20, temperature=1.0), strict=True):
        assert_update_matches(tokens, update, model, 5e-4)
    assert groups.count(2) > 3
