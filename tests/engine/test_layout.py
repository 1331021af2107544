"""Which graph serves a step."""

import pytest

from paged_inference_engine import EngineConfig
from paged_inference_engine.graphs import graph_shapes
from paged_inference_engine.layout import lay_out
from paged_inference_engine.plan import Plan, Span

SHAPES = graph_shapes(EngineConfig(max_num_seqs=256, max_num_batched_tokens=8192), 32)


@pytest.mark.parametrize(
    ("prompts", "padded"),
    [([33], 64), ([2000], 2048), ([2049], None), ([8000], None), ([8100], 8192), ([100] * 81 + [92], 8192)],
)
def test_prompts_get_a_graph_unless_its_padding_would_cost_more(prompts, padded):
    shape = lay_out(Plan(chunks=[Span(None, 0, slot, 0, n, 1) for slot, n in enumerate(prompts)]), 32, SHAPES).shape
    assert (shape in SHAPES, shape.rows) == (bool(padded), padded or sum(prompts))
