"""What is particular to MiMo. test_families.py schedules it in every way."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import tiny_checkpoint
from tests.engine.driving import assert_logprobs_match, assert_update_matches, oracle, prompt, run, typical_error

pytestmark = pytest.mark.slow


def test_as_xiaomi_spells_its_config(load, tmp_path):
    """Its layers are in another order than the default's, and its window does not count a row's own position."""
    layers = {"layer_types": ["sliding_attention", "full_attention"], "mlp_layer_types": ["sparse", "dense"]}
    folder = tiny_checkpoint(tmp_path, "mimo_v2_flash", rms_norm_eps=0.01, attention_bias=True, **layers)
    model = oracle(folder)
    saved = json.loads((folder / "config.json").read_text())
    published = {key: value for key, value in saved.items() if key not in (*layers, "rope_parameters", "rms_norm_eps")}
    published |= {"hybrid_layer_pattern": [1, 0], "moe_layer_freq": [1, 0], "layernorm_epsilon": 0.01}
    published |= {"sliding_window": 19, "sliding_window_size": 19, "rope_theta": 5000000, "swa_rope_theta": 10000}
    published |= {"n_shared_experts": None, "routed_scaling_factor": None}
    (folder / "config.json").write_text(json.dumps(published))
    assert_logprobs_match(load(folder), model)


def test_drafts_and_an_int8_cache(load, tiny):
    folder = tiny("mimo_v2_flash")
    tokens = [7] * 50 + prompt(5) * 9
    engine = load(folder, speculative_tokens=4, max_num_batched_tokens=40)
    (update,) = run(engine, [tokens], logprobs=20, max_tokens=60)
    assert_update_matches(tokens, update, oracle(folder))
    assert engine.stats().drafted_tokens > 0
    assert 1e-4 < typical_error(load(folder, kv_cache_dtype="int8"), oracle(folder)) < 0.1


def test_fp8_blocks_that_run_on_from_a_heads_key_into_its_value(load, tmp_path):
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 192, "v_head_dim": 128}
    twin = tiny_checkpoint(tmp_path / "twin", "mimo_v2_flash", **sizes)
    packed = shutil.copytree(twin, tmp_path / "packed")
    stored = load_file(twin / "model.safetensors")
    values = dict(stored)
    key, value = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "kv")
    by_head = torch.cat([stored[key].view(2, 192, 128), stored[value].view(2, 128, 128)], 1)
    scales = torch.tensor([[1.0, 2.0, 4.0], [8.0, 3.0, 5.0]]) / 100  # [head, block]
    by_row = scales.repeat_interleave(128, 1)[:, :320, None]
    codes = (by_head / by_row).to(torch.float8_e4m3fn)
    for name, rows, blocks in (key, slice(192), slice(2)), (value, slice(192, None), slice(2, None)):
        stored[name] = codes[:, rows].flatten(0, 1).clone()
        stored[f"{name}_scale_inv"] = scales[:, blocks].reshape(-1, 1).contiguous()
        values[name] = (codes.float() * by_row)[:, rows].flatten(0, 1).clone()
    save_file(stored, packed / "model.safetensors")
    save_file(values, twin / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (packed / "config.json").write_text(json.dumps(config))
    assert_logprobs_match(load(packed), oracle(twin), 1e-3)
