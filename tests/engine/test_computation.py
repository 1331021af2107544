"""`Info.computation`, the part of the fingerprint that follows the config and the settings."""

import json

import pytest

from paged.bench.shapes import write_shape
from paged_inference_engine import EngineConfig
from paged_inference_engine.families import read_spec
from paged_inference_engine.machine.computation import digest_computation
from paged_inference_engine.machine.settle import settle

LONGROPE = {
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 18, "long_factor": [4.0] * 18},
    "original_max_position_embeddings": 64,
}


def digest(folder, **settings):
    spec = read_spec(folder)
    return digest_computation(folder, spec, settle(EngineConfig(device="cpu", **settings), spec))


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({"embedding_multiplier": 11.0}, {}),
        ({"attention_multiplier": 0.12}, {}),
        ({"residual_multiplier": 0.23}, {}),
        ({"logits_scaling": 0.9}, {}),
        ({"rms_norm_eps": 1e-3}, {}),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 777.0}}, {}),
        ({}, {"kv_cache_dtype": "int8"}),
        ({}, {"quantization": "int8"}),
    ],
)
def test_what_changes_answers_changes_it(tiny, edited, config, settings):
    assert digest(edited("granite", **config), **settings) != digest(tiny("granite"))


@pytest.mark.parametrize("key", ["suppress_tokens", "eos_token_id"])
def test_the_models_own_tokens_change_it(tiny, edited, key):
    folder = edited()
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2} | {key: [7]}))
    assert digest(folder) != digest(tiny())


def test_the_context_changes_it_only_through_longropes_choice(edited):
    folder = edited("phi3", **LONGROPE)
    assert digest(folder) == digest(folder, max_model_len=32) != digest(folder, max_model_len=65)
    assert digest(folder, max_model_len=65) == digest(folder, max_model_len=512)


def test_the_folder_the_precision_and_sizes_do_not_change_it(load, tiny, edited):
    folder = edited(transformers_version="1.0", dtype="bfloat16", max_position_embeddings=256)
    settings = {"dtype": "bfloat16", "max_model_len": 99, "max_num_seqs": 3, "block_size": 32}
    assert load(folder, **settings).info.computation == digest(tiny())


def test_it_is_the_same_in_every_release(tmp_path):
    """Otherwise an upgrade would pass for new weights, and batches would not resume. So rename no field of a spec."""
    folder = write_shape("qwen3-30b-a3b", tmp_path, num_hidden_layers=1, num_experts=8, vocab_size=300)
    assert digest(folder) == "8a42f69d82fe13f5"
