"""A miswired head gives the right text slowly, so these tests compare each head's own logits with its oracle."""

from collections import defaultdict

import pytest
import torch

from paged_inference_engine.machine.settled import Settled
from paged_inference_engine.ops.records import LENGTH
from paged_inference_engine.run.drafts.drawing import Drawing
from tests import heads
from tests.engine.driving import generate, prompt

pytestmark = pytest.mark.slow
SLIDING = {"layer_types": ["sliding_attention"], "sliding_window": 9, "use_sliding_window": True}


@pytest.fixture
def drawn(monkeypatch, device):
    """Records the logits and the token of every draft, by the tokens that its sequence had then."""
    if device == "cuda":  # A graph would replay the draws without this spy.
        monkeypatch.setattr("paged_inference_engine.machine.group.Group.capturable", False)
    monkeypatch.setattr(Settled, "draft_code", "float")
    records = defaultdict(dict)
    pick = Drawing.pick

    def spy(drawing, logits, rows):
        tokens = pick(drawing, logits, rows)
        for own_logits, token, slot, ahead in zip(logits, tokens, rows.slots, rows.ahead, strict=True):
            history = drawing.table.tokens[slot, : drawing.table.header[slot, LENGTH]]
            records[tuple(history.tolist())][int(ahead)] = own_logits.float().cpu(), int(token)
        return tokens

    monkeypatch.setattr(Drawing, "pick", spy)
    return records


def assert_drafts_match(engine, drawn, oracle):
    """One prompt takes several chunks, and decodes of unequal length share their steps. Some drafts are accepted."""
    engine._runner.force_acceptance(2.5)
    generate(engine, [prompt(45, 1), prompt(2, 2), prompt(20, 3)], max_tokens=11, temperature=1.0, seed=0)
    assert len(drawn) >= 9 and engine.stats().accepted_tokens >= 9
    for history, drafts in drawn.items():
        logits, tokens = zip(*(drafts[ahead] for ahead in range(3)), strict=True)
        torch.testing.assert_close(torch.stack(logits), oracle(list(history), list(tokens)), atol=1e-3, rtol=0)


@pytest.fixture
def drafting(load):
    return lambda folder, draft=None: load(folder, draft=draft, speculative_tokens=3, max_num_batched_tokens=24)


@pytest.mark.parametrize(
    "family", ["qwen3_5", "qwen3_5_moe_text", "glm4_moe", "deepseek_v3", "glm4_moe_lite", "nemotron_h"]
)
def test_built_in_mtp(drafting, tiny, tmp_path, drawn, family):
    folder = heads.with_mtp(tiny(family), tmp_path)
    assert_drafts_match(drafting(folder), drawn, heads.mtp_oracle(folder))


@pytest.mark.parametrize(
    ("keys", "authors_layout"),
    [
        ({"draft_vocab_size": 150, "norm_before_residual": False}, True),
        ({"norm_before_residual": True, "norm_before_fc": True, "eagle_aux_hidden_state_layer_ids": [1, 0]}, False),
        ({"fc_norm": True, "norm_output": True, "layers": {"model_type": "qwen3"}}, False),
    ],
    ids=["original", "speculators", "eagle-3.1"],
)
def test_eagle3(drafting, tiny, tmp_path, drawn, keys, authors_layout):
    target = heads.load_target(tiny())
    head = heads.speculators_head("eagle3", target, tmp_path, **keys)
    if authors_layout:
        heads.in_authors_layout(tmp_path)
    assert_drafts_match(drafting(tiny(), tmp_path), drawn, heads.eagle3_oracle(head, target))


@pytest.mark.parametrize(
    ("method", "keys", "authors_layout"),
    [
        ("dflash", {"aux_hidden_state_layer_ids": [1, 2]}, True),
        (
            "dflash",
            {"layers": SLIDING | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 99}},
            False,
        ),
        ("dflash2", {"selector_rank": 8, "selector_top_k": 5, "conv_kernel_size": 3}, False),
        ("dspark", {"block_size": 3, "markov_rank": 8, "aux_hidden_state_layer_ids": [1]}, True),
        ("dspark", {"sample_from_anchor": False, "markov_rank": 8, "draft_vocab_size": 150}, False),
    ],
    ids=["dflash", "dflash-causal-layer", "dflash2", "dspark", "dspark-speculators"],
)
def test_block_heads(drafting, tiny, tmp_path, drawn, method, keys, authors_layout):
    target = heads.load_target(tiny("qwen3"))
    head = heads.speculators_head(method, target, tmp_path, **keys)
    if authors_layout:
        heads.in_authors_layout(tmp_path)
    assert_drafts_match(drafting(tiny("qwen3"), tmp_path), drawn, heads.block_oracle(head, target))


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma4_text", {}),
        ("gemma4", {"use_ordered_embeddings": True, "num_centroids": 20, "centroid_intermediate_top_k": 3}),
    ],
)
def test_gemmas_assistant(drafting, tiny, tmp_path, drawn, family, keys):
    oracle = heads.assistant(heads.load_target(tiny(family)), tmp_path, **keys)
    assert_drafts_match(drafting(tiny(family), tmp_path), drawn, oracle)
