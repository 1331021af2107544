"""Whole models on the GPU's kernels, in Triton's interpreter. It shows how parts and kernels fit, with no GPU."""

import pytest

from paged_inference_engine.run import expanded_chunks, rank
from tests.checkpoints import LATENT_EXPERTS, tiny_checkpoint
from tests.engine.driving import assert_update_matches, oracle, prompt, run
from tests.quantizing import PRODUCTS, compress

kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")


@pytest.fixture(autouse=True)
def interpreted(device, monkeypatch):
    if device == "cuda":
        pytest.skip("the other tests run the kernels themselves")
    monkeypatch.setattr(rank, "ops_for", lambda _: kernels)


def assert_matches(engine, model):
    """A batch, whose longer prompt outgrows a window and takes two chunks. Then one row alone."""
    for prompts, max_tokens in ([prompt(40), prompt(3)], 2), ([prompt(1)], 1):
        for tokens, update in zip(prompts, run(engine, prompts, logprobs=20, max_tokens=max_tokens), strict=True):
            assert_update_matches(tokens, update, model, 5e-4)


def test_a_small_model_prefills_and_decodes(load, tmp_path):
    """It is tiny, to be quick. Its steps are a prefill, a prefill beside a decode, and a decode alone."""
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
    }
    folder = tiny_checkpoint(tmp_path, "qwen3", num_hidden_layers=1, vocab_size=32, **sizes)
    prompts, model = [list(range(3, 20)), [9, 4, 30]], oracle(folder)
    updates = run(load(folder, max_num_batched_tokens=17), prompts, logprobs=20, max_tokens=2)
    for tokens, update in zip(prompts, updates, strict=True):
        assert_update_matches(tokens, update, model, 5e-4)


@pytest.mark.slow
def test_windows_sinks_and_experts(load, tiny):
    assert_matches(load(tiny("gpt_oss"), max_num_batched_tokens=37), oracle(tiny("gpt_oss")))


@pytest.mark.slow
def test_formats_mixed_by_matrix(load, tmp_path):
    plain = tiny_checkpoint(
        tmp_path / "plain", "qwen3_5_moe_text", num_hidden_layers=2, layer_types=None, full_attention_interval=2
    )
    kinds = {r".*(k_proj|shared_expert\..*)": "int4-zeros", r".*proj_qkv": "fp8-blocks", PRODUCTS: "nvfp4"}
    packed, twin = compress(plain, tmp_path, kinds)
    assert_matches(load(packed, max_num_batched_tokens=37), oracle(twin))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["laguna", "minimax_m2"])
def test_sigmoid_routing_with_gated_heads_or_a_norm_across_heads(load, tmp_path, family):
    folder = tiny_checkpoint(tmp_path, family, hidden_size=48, head_dim=16, intermediate_size=32, num_experts_per_tok=2)
    assert_matches(load(folder, max_num_batched_tokens=37), oracle(folder))


@pytest.mark.slow
def test_latent_attention(load, tmp_path, monkeypatch):
    """The first chunk is expanded in pieces, and all other rows are absorbed."""
    monkeypatch.setattr(expanded_chunks, "LEAST_ROWS", 20)
    monkeypatch.setattr(rank, "least_expanded_pairs", lambda spec, config: 1)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    folder = tiny_checkpoint(tmp_path, "mistral4", first_k_dense_replace=2, **sizes)
    assert_matches(load(folder, max_num_batched_tokens=37), oracle(folder))


@pytest.mark.slow
def test_mamba_and_ungated_experts_in_a_narrower_space(load, tmp_path):
    sizes = {"hybrid_override_pattern": "ME-M", "hidden_size": 32, "intermediate_size": 32, "mamba_num_heads": 2}
    sizes |= {"moe_latent_size": 16, "moe_shared_expert_intermediate_size": 32, "num_experts_per_tok": 2}
    folder = tiny_checkpoint(tmp_path, "nemotron_h", **LATENT_EXPERTS | sizes, use_cache=False)
    assert_matches(load(folder, max_num_batched_tokens=37), oracle(folder))
