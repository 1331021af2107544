"""Every family against Transformers, and checkpoints in the forms that people publish."""

import json
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from paged_inference_engine import SetupError, host_memory
from paged_inference_engine.models.spec import read_spec
from paged_inference_engine.ops.reference import packing
from tests.checkpoints import FAMILIES, LLAMA3_ROPE, tiny_checkpoint
from tests.engine.driving import assert_logprobs_match, generate, oracle


@pytest.fixture
def edited(tiny, tmp_path):
    """A copy of a tiny checkpoint with other values in its config.json. `...` removes a key."""

    def edit(family="llama", **changes):
        folder = shutil.copytree(tiny(family), tmp_path / "a módel", dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value != ...}))
        return folder

    return edit


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(load, tiny, family):
    assert_logprobs_match(load(tiny(family), max_num_batched_tokens=48), oracle(tiny(family)))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 32}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1}),
    ],
)
def test_variants_match_transformers(load, tmp_path, family, config):
    folder = tiny_checkpoint(tmp_path, family, **config)
    assert_logprobs_match(load(folder), oracle(folder))


@pytest.mark.parametrize("stored", ["a copy too", "another head", "only the head"])
def test_a_tied_head_may_be_in_the_file(load, edited, stored):
    path = edited("qwen2") / "model.safetensors"
    weights = load_file(path)
    assert "lm_head.weight" not in weights
    embedding = (weights.pop if stored == "only the head" else weights.get)("model.embed_tokens.weight")
    save_file(
        weights | {"lm_head.weight": embedding.roll(int(stored == "another head"), 0).clone()}, path, {"format": "pt"}
    )
    assert_logprobs_match(load(path.parent), oracle(path.parent))


def test_mistral_may_have_a_window_in_some_layers(edited):
    assert read_spec(edited("mistral", layer_types=["full_attention", "sliding_attention"])).windows == (0, 24)


def test_weights_stored_in_16_bits_keep_float32_results(load, tiny, tmp_path):
    oracle(tiny("gpt2")).bfloat16().save_pretrained(tmp_path)
    assert_logprobs_match(load(tmp_path), oracle(tmp_path))


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
@pytest.mark.parametrize("form", ["float16", "bfloat16", "oneDNN", "unpacked", "int8"])
def test_every_form_of_weights_in_16_bits_on_a_cpu(load, tiny, monkeypatch, family, form):
    if form == "oneDNN" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bfloat16 on this CPU")
    monkeypatch.setattr(packing, "native_bfloat16", lambda: form == "oneDNN")
    if form == "unpacked":  # as on ARM
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    settings = {"float16": {"dtype": "float16"}, "int8": {"quantization": "int8"}}.get(form, {})
    engine = load(tiny(family), **{"device": "cpu", "dtype": "bfloat16"} | settings)
    assert_logprobs_match(engine, oracle(tiny(family)), 0.03 if form == "float16" else 0.35)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_int8_weights_stay_near(load, tiny, family):
    assert_logprobs_match(load(tiny(family), device="cpu", quantization="int8"), oracle(tiny(family)), 0.35)


@pytest.mark.parametrize(("family", "weight"), [("qwen2", "proj.bias"), ("qwen3", "norm.weight")])
def test_int8_kv_bears_a_huge_key_channel(load, edited, family, weight):
    """The channel's pair is 60 times larger in K and as much smaller in Q, as training tends to leave it."""
    path = edited(family) / "model.safetensors"
    weights = load_file(path)
    for layer in range(2):
        at, half = f"model.layers.{layer}.self_attn", 8 if family == "qwen2" else 16
        weights[f"{at}.k_{weight}"][half - 1 :: half] = 200 if family == "qwen2" else 60
        for name in {weight, weight.replace("bias", "weight")}:
            weights[f"{at}.q_{name}"][half - 1 :: half] /= 60
    save_file(weights, path, {"format": "pt"})
    assert_logprobs_match(load(path.parent, kv_cache_dtype="int8"), oracle(path.parent), 0.3)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_a_request_that_overflows_harms_no_other(load, edited, kv_cache_dtype):
    path = edited() / "model.safetensors"
    weights = load_file(path)
    weights["model.embed_tokens.weight"][9] = torch.inf
    save_file(weights, path)
    engine = load(path.parent, kv_cache_dtype=kv_cache_dtype)
    before = generate(engine, [[5, 6, 7]])
    generate(engine, [[5] * 8 + [9] * 4], max_tokens=2)
    assert generate(engine, [[5, 6, 7]]) == before


def test_only_the_shards_in_the_index_are_read(load, tiny, tmp_path):
    model = oracle(tiny())
    model.save_pretrained(tmp_path, max_shard_size="400KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    (tmp_path / "consolidated.safetensors").write_text("not weights")
    assert_logprobs_match(load(tmp_path), model)


def test_missing_or_misshapen_weights_are_named(load, edited):
    with pytest.raises(SetupError, match=r"gate_proj\.weight has shape"):
        load(edited(intermediate_size=64))
    path = edited() / "model.safetensors"
    save_file({name: weight for name, weight in load_file(path).items() if "lm_head" not in name}, path)
    with pytest.raises(SetupError, match=r"lacks the weight lm_head\.weight"):
        load(path.parent)
    path.unlink()
    with pytest.raises(SetupError, match="must be safetensors"):
        load(path.parent)


def test_old_and_new_rope_keys_agree(edited):
    def old(scaling):
        return read_spec(edited(rope_parameters=..., rope_theta=777.0, rope_scaling=scaling))

    def new(parameters):
        return read_spec(edited(rope_parameters=parameters | {"rope_theta": 777.0}))

    by_type = {key.removeprefix("rope_"): value for key, value in LLAMA3_ROPE.items()}
    assert old(LLAMA3_ROPE) == old(by_type) == new(LLAMA3_ROPE)
    assert old(None) == old({"type": "default"}) == new({"rope_type": "default"}) != new(LLAMA3_ROPE)


def test_head_dim_may_be_absent_or_null(edited):
    assert read_spec(edited(head_dim=...)).head_dim == read_spec(edited(head_dim=None)).head_dim == 16


def test_dtype_has_two_spellings_and_a_default(load, edited, device):
    def settled(**keys):
        return load(edited(**{"dtype": ...} | keys), dtype="auto").info.dtype

    fast = device == "cuda" or torch.cpu._is_avx512_bf16_supported()
    assert settled(dtype="bfloat16") == settled(torch_dtype="bfloat16") == ("bfloat16" if fast else "float32")
    assert settled() == ("bfloat16" if device == "cuda" else "float32")


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"model_type": "mixtral"}, {}, "'mixtral' is not supported; supported: llama, mistral"),
        ({"rope_parameters": {"rope_type": "yarn"}}, {}, "'yarn' is not supported; supported: default"),
        ({"hidden_act": "relu"}, {}, "'relu' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantized checkpoints"),
        ({"hidden_size": ...}, {}, "lacks 'hidden_size'"),
        ({"is_causal": False}, {}, "is_causal False is not supported"),
        ({"num_hidden_layers": "2"}, {}, "config.json has a value of the wrong kind"),
        ({"vocab_size": "many"}, {}, "config.json has a value of the wrong kind .'many'"),
        ({"intermediate_size": 2**40}, {"device": "cpu"}, "too little memory: the weights need at least"),
        ({"max_position_embeddings": 2**58}, {"device": "cpu"}, "too little memory on cpu"),
        ({}, {"device": "cpu", "num_blocks": None, "cpu_kv_share": 1e-9}, "raise --cpu-kv-share"),
        ({}, {"max_model_len": 513}, "limit of 512"),
        ({}, {"device": "cpu", "quantization": "fp8"}, "fp8 cannot run here"),
        ({}, {"device": "cpu", "tensor_parallel_size": 3}, "does not divide the model's 2 KV heads"),
    ],
)
def test_what_is_unsupported_stops_start_up(load, edited, config, settings, message):
    with pytest.raises(SetupError, match=message):
        load(edited(**config), **settings)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}),
        ("llama", {"hidden_act": "swish"}),
        ("llama", {"max_position_embeddings": 512.0}),
        ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": None}}),
    ],
)
def test_other_spellings_of_one_model(tiny, edited, family, changes):
    assert repr(read_spec(edited(family, **changes))) == repr(read_spec(tiny(family)))


def test_rope_scaling_replaces_rope_parameters_as_in_transformers(load, edited):
    folder = edited(
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        rope_scaling={"rope_type": "linear", "factor": 2.0},
    )
    assert_logprobs_match(load(folder), oracle(folder))


def test_end_tokens_come_from_both_configs_and_the_tokenizer(load, edited):
    folder = edited(eos_token_id=7)
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9, null]}', "utf-8-sig")
    assert load(folder).info.eos_token_ids == (7, 9)
    (folder / "tokenizer.json").write_text('{"added_tokens": [{"id": 11, "content": "<end>"}]}')
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    assert load(folder).info.eos_token_ids == (7, 9, 11)
    listed = {"eos_token": {"content": "<stop>"}, "added_tokens_decoder": {"12": {"content": "<stop>"}}}
    (folder / "tokenizer_config.json").write_text(json.dumps(listed))
    assert load(folder).info.eos_token_ids == (7, 9, 12)


def test_a_containers_memory_limit_bounds_the_pool(load, tiny, tmp_path, monkeypatch):
    limit, room = tmp_path / "memory.max", 2**28
    monkeypatch.setattr(host_memory, "CONTAINER_LIMITS", [limit])

    def pool_bytes(text):
        limit.write_text(f"{text}\n")
        return load(tiny(), device="cpu", num_blocks=None).info.limits.pool_tokens * 512

    assert pool_bytes(psutil.Process().memory_info().rss + room) < room / 2 < pool_bytes("max")
