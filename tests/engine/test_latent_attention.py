"""What is particular to the families with latent attention. test_families.py schedules each of them in every way."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from paged_inference_engine import SetupError
from paged_inference_engine.families import read_spec
from paged_inference_engine.run import expanded_chunks
from tests.checkpoints import FAMILIES, tiny_checkpoint
from tests.engine.driving import (
    assert_failed,
    assert_logprobs_match,
    assert_update_matches,
    generate,
    oracle,
    prompt,
    run,
)
from tests.engine.test_adapters import adapt, run_each
from tests.quantizing import as_fp8, compress, rewrite

pytestmark = pytest.mark.slow


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_only_the_latent_and_the_shared_key_are_kept(load, tiny):
    sizes = FAMILIES["deepseek_v3"]
    layers, block_size, float32 = 2, 16, 4
    kept = sizes["kv_lora_rank"] + sizes["qk_rope_head_dim"]
    assert load(tiny("deepseek_v3")).info.limits.geometry.page_bytes == layers * block_size * kept * float32


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("deepseek_v3", {"q_lora_rank": None}),
        ("glm4_moe_lite", {"rope_interleave": False, "mlp_layer_types": ["sparse", "dense"]}),
        ("mistral3", FAMILIES["mistral4"] | {"model_type": "mistral4", "head_dim": 48, "first_k_dense_replace": 1}),
    ],
    ids=["full-rank-queries", "rope-in-halves", "mistral-small-4-as-published"],
)
def test_variants_match_transformers(load, tmp_path, family, config):
    folder = tiny_checkpoint(tmp_path, family, **config)
    assert_logprobs_match(load(folder), oracle(folder))


def test_kimi_k2_as_moonshot_spells_its_config(load, tiny, edited):
    rope = FAMILIES["deepseek_v3"]["rope_parameters"]
    scaling = {"type": "yarn"} | {key: value for key, value in rope.items() if not key.startswith("rope_")}
    keys = {"rope_parameters": ..., "rope_interleave": ..., "rope_scaling": scaling, "rope_theta": rope["rope_theta"]}
    folder = edited("deepseek_v3", model_type="kimi_k2", scoring_func="sigmoid", topk_method="noaux_tc", **keys)
    assert_logprobs_match(load(folder), oracle(tiny("deepseek_v3")))


@pytest.mark.parametrize("family", ["kimi_k25", "mistral4"])
def test_drafts(load, tiny, family):
    """test_draft_heads.py has the families that bring an MTP head."""
    tokens = [7] * 50 + prompt(5) * 9
    engine = load(tiny(family), speculative_tokens=4, max_num_batched_tokens=40)
    (update,) = run(engine, [tokens], logprobs=20, max_tokens=60)
    assert_update_matches(tokens, update, oracle(tiny(family)))
    assert engine.stats().drafted_tokens > 0


def test_long_prompts_are_expanded_beside_short_ones(gpu_only, load, tmp_path, monkeypatch):
    """The longest takes two chunks, and the second of those has two pieces."""
    monkeypatch.setattr(expanded_chunks, "LEAST_FLOPS", 1)
    folder = tiny_checkpoint(tmp_path, "glm4_moe_lite", max_position_embeddings=4096)
    prompts = [prompt(9), prompt(3000), prompt(40), prompt(600)]
    updates = run(load(folder, max_num_batched_tokens=2048, num_blocks=512), prompts, logprobs=20, max_tokens=3)
    for tokens, update in zip(prompts, updates, strict=True):
        assert_update_matches(tokens, update, oracle(folder))


def test_deepseeks_fp8_whose_latent_ends_inside_a_block(load, tmp_path):
    sizes = {"hidden_size": 256, "q_lora_rank": 128, "kv_lora_rank": 256, "qk_nope_head_dim": 128, "v_head_dim": 128}
    plain = tiny_checkpoint(tmp_path / "plain", "deepseek_v3", num_hidden_layers=1, qk_rope_head_dim=64, **sizes)
    packed, twin = compress(plain, tmp_path, {r".*_proj(_with_mqa)?": "fp8-blocks"})
    rewrite(packed, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}, as_fp8)
    assert_logprobs_match(load(packed), oracle(twin), 1e-3)


def test_kimis_int4_experts_which_only_its_text_config_describes(load, tiny, tmp_path):
    packed, twin = compress(tiny("kimi_k25"), tmp_path, {r".*\.experts\..*_proj": "int4"})
    config = json.loads((packed / "config.json").read_text())
    config["text_config"] |= {"model_type": "kimi_k2", "quantization_config": config.pop("quantization_config")}
    (packed / "config.json").write_text(json.dumps(config))
    assert read_spec(packed).quantization
    assert_logprobs_match(load(packed), oracle(twin))


def test_mistrals_fp8_with_a_scale_for_each_expert_of_a_stack(load, tiny, tmp_path):
    packed, twin = (shutil.copytree(tiny("mistral4"), tmp_path / name) for name in ("packed", "twin"))
    stored = load_file(packed / "model.safetensors")
    values = dict(stored)
    products = [name for name in stored if "_proj" in name]
    assert "model.layers.0.mlp.experts.gate_up_proj" in products
    for name in products:
        scales = stored[name].abs().amax((-2, -1), keepdim=True) / 448
        stored[name] = (stored[name] / scales).to(torch.float8_e4m3fn)
        values[name] = stored[name].float() * scales
        is_stack = scales.dim() == 3
        stored[f"{name}_scale_inv"] = scales if is_stack else scales.view(())
        activation_scale = f"{name}_activation_scale" if is_stack else name.replace("weight", "activation_scale")
        stored[activation_scale] = torch.ones(scales.shape[:-2])
    save_file(stored, packed / "model.safetensors")
    save_file(values, twin / "model.safetensors", {"format": "pt"})
    change_config(packed, quantization_config={"quant_method": "fp8", "weight_block_size": None})
    assert_logprobs_match(load(packed), oracle(twin))


def test_an_adapter_may_change_every_product_but_the_one_that_is_absorbed(load, tiny, tmp_path):
    folder = tiny("glm4_moe_lite")
    targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    models = {None: oracle(folder), "tuned": adapt(oracle(folder), tmp_path / "tuned", r=4, target_modules=targets)}
    tokens = prompt(30)
    for name, update in run_each(load(folder, {"tuned": tmp_path / "tuned"}), list(models), tokens).items():
        assert_update_matches(tokens, update, models[name])
    adapt(oracle(folder), tmp_path / "absorbed", r=4, target_modules=["o_proj", "kv_b_proj"])
    with pytest.raises(SetupError, match=r"kv_b_proj.*merge it"):
        load(folder, {"absorbed": tmp_path / "absorbed"})


def test_an_overflow_in_a_row_that_the_last_layer_drops_ends_its_request(load, tmp_path):
    """Only token 9 has channel 0, from which the one layer makes a shared key that is out of range."""
    path = tiny_checkpoint(tmp_path, "deepseek_v3", num_hidden_layers=1) / "model.safetensors"
    weights = load_file(path)
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.embed_tokens.weight"][9, 0] = 100
    weights["model.layers.0.self_attn.kv_a_proj_with_mqa.weight"][-1, 0] = 60_000
    save_file(weights, path)
    sound, spoilt = run(load(tmp_path), [[5, 6, 7], [5, 9, 7]], may_fail=True, max_tokens=1)
    assert sound.finish == "length"
    assert_failed(spoilt, [])


def test_the_mtp_layer_is_skipped(load, tiny, edited):
    path = edited("glm4_moe_lite", num_nextn_predict_layers=1) / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"model.layers.2.eh_proj.weight": weights[min(weights)].clone()}, path)
    assert generate(load(path.parent), [prompt(9)]) == generate(load(tiny("glm4_moe_lite")), [prompt(9)])


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({}, {"kv_cache_dtype": "int8"}, "int8 is not supported with latent attention"),
        ({}, {"tensor_parallel_size": 3}, "does not divide the model's 4 attention heads"),
        ({"scoring_func": "softmax"}, {}, "scoring_func"),
        ({"attention_bias": True}, {}, "attention_bias"),
    ],
)
def test_what_would_be_wrong_is_refused(load, edited, config, settings, message):
    with pytest.raises(SetupError, match=message):
        load(edited("deepseek_v3", **config), **settings)
