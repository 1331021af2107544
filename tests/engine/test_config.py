"""config.json and the settings: what they mean, and what stops start-up before any weights are needed."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import torch

from paged import supervisor
from paged_common.settings import ServeSettings, WorkerSettings
from paged_inference_engine import Engine, SetupError
from paged_inference_engine.families import read_spec
from paged_inference_engine.machine import host_memory, spinning
from paged_inference_engine.machine import settle as machine
from tests.checkpoints import LLAMA3_ROPE, YARN, add_modules
from tests.engine.driving import assert_logprobs_match, oracle


def windows(folder):
    return [attention.window for attention in read_spec(folder).attentions]


def test_mistrals_window_may_be_absent_null_or_in_some_layers(edited):
    assert windows(edited("mistral", sliding_window=..., max_position_embeddings=32768)) == [4096, 4096]
    assert windows(edited("mistral", sliding_window=None)) == windows(edited("mistral", sliding_window=-1)) == [0, 0]
    assert windows(edited("mistral", layer_types=["full_attention", "sliding_attention"])) == [0, 24]


def test_yarn_that_a_user_adds_raises_the_limit(edited):
    added = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    assert read_spec(edited("qwen3", rope_scaling=added)).max_positions == 1024


def test_old_and_new_rope_keys_agree(edited):
    def old(scaling):
        return read_spec(edited(rope_parameters=..., rope_theta=777.0, rope_scaling=scaling))

    def new(parameters):
        return read_spec(edited(rope_parameters=parameters | {"rope_theta": 777.0}))

    by_type = {key.removeprefix("rope_"): value for key, value in LLAMA3_ROPE.items()}
    assert old(LLAMA3_ROPE) == old(by_type) == new(LLAMA3_ROPE)
    assert old(None) == old({"type": "default"}) == new({"rope_type": "default"}) != new(LLAMA3_ROPE)


def test_lagunas_layers_with_a_window_have_their_own_rope_in_older_configs_too(edited):
    full = YARN | {"rope_theta": 777.0, "partial_rotary_factor": 0.5}
    sliding = {"rope_theta": 55.0, "partial_rotary_factor": 1.0}
    newer = read_spec(edited("laguna", rope_parameters={"full_attention": full, "sliding_attention": sliding}))
    older = read_spec(edited("laguna", rope_parameters=full, swa_rope_parameters=sliding))
    assert older == newer
    assert len({attention.rope for attention in older.attentions}) == 2


def test_head_dim_may_be_absent_or_null(edited):
    assert [read_spec(edited(head_dim=given)).attentions[0].dim for given in (..., None)] == [16, 16]


def test_dtype_has_two_spellings_and_a_default(load, edited, device):
    def settled(**keys):
        return load(edited(**{"dtype": ...} | keys), dtype="auto").info.dtype

    fast = device == "cuda" or torch.cpu._is_avx512_bf16_supported()
    assert settled(dtype="bfloat16") == settled(torch_dtype="bfloat16") == ("bfloat16" if fast else "float32")
    assert settled() == ("bfloat16" if device == "cuda" else "float32")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported; supported: bert, deepseek_v3, "),
        ({"model_type": ...}, "lacks 'model_type'"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification is not supported"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "LlamaForCausalLMEagle3 is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type 'dynamic', which is not supported; supported: 'de"),
        ({"rope_parameters": {"rope_type": "linear"}}, "lacks 'factor', which rope_type 'linear' needs"),
        ({"rope_parameters": YARN | {"factor": "four"}}, "has a bad factor, 'four'"),
        ({"partial_rotary_factor": 0.2}, "turn 3 of a head's 16 channels"),
        ({"hidden_act": "relu"}, "hidden_act 'relu', which is not supported"),
        ({"text_config": {"quantization_config": {"quant_method": "bitsandbytes"}}}, "quant_method 'bitsandbytes'"),
        ({"quantization": {"bits": 4}}, "quantised for MLX"),
        ({"hidden_size": ...}, "lacks 'hidden_size'"),
        ({"is_causal": False}, "is_causal False, which is not supported"),
        ({"num_hidden_layers": "2"}, "config.json has a bad num_hidden_layers, '2': must be a number"),
        ({"num_attention_heads": 0}, "has a bad num_attention_heads, 0"),
        ({"num_key_value_heads": 4}, "which num_key_value_heads 4 does not divide"),
        ({"vocab_size": "many"}, "has a bad vocab_size, 'many'"),
        ({"eos_token_id": [2, "7"]}, "has a bad eos_token_id, '7'"),
        ({"family": "mixtral", "num_experts_per_tok": 5}, "num_experts_per_tok 5, of 4 experts"),
        ({"family": "ministral", "layer_types": ["full_attention", "mamba"]}, "layer_types.1 'mamba', which is not"),
        ({"family": "ministral", "layer_types": ["full_attention"]}, "1 layer_types for 2 layers"),
        ({"family": "mistral3", "text_config": {"model_type": "llama"}}, "text_config.model_type 'llama'"),
        ({"family": "mistral3", "text_config": {"model_type": "deepseek_v32"}}, "DeepSeek V3.2.* lacks sparse"),
        ({"model_type": "falcon_h1"}, "Falcon-H1.* lacks layers in which attention and Mamba-2 read the same input$"),
        ({"model_type": "deepseek_v4"}, r"\(DeepSeek V4\).* lacks compressed attention, sparse attention and several"),
        ({"model_type": "minimax_m3_vl"}, r"\(MiniMax M3\).* lacks sparse attention$"),
        ({"model_type": "qwen4_exp"}, r"\(Qwen3.8-Flash-Next\).* lacks sparse attention, several residual streams and"),
        ({"model_type": "glm_moe_dsa"}, r"GLM-5.* lacks sparse attention$"),
        ({"model_type": "glm5_next_text"}, r"GLM-5.3-Flash.*, Kimi delta attention \(KDA\) and several residual"),
        ({"family": "phi3", "rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "in long_factor"),
        ({"family": "qwen3_5_text", "linear_value_head_dim": 32}, "linear_value_head_dim unlike"),
        ({"family": "qwen3_5_text", "linear_num_key_heads": 4}, "linear_num_key_heads that does not divide"),
        ({"family": "qwen3_5_text", "linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim 3, which is not supported"),
        ({"family": "granitemoehybrid", "mamba_n_heads": 4}, "mamba_n_heads 4, whose size is no multiple of 16"),
        ({"family": "granitemoehybrid", "mamba_n_groups": 5}, "mamba_n_groups that does not divide"),
        ({"family": "granitemoehybrid", "num_experts_per_tok": 0}, "num_experts_per_tok 0, of 8 experts"),
        ({"family": "granitemoehybrid", "time_step_limit": [0.0, 0.1]}, "only steps without a limit"),
        ({"family": "nemotron_h", "layers_block_type": ...}, "lists no Mamba-2 or attention layer"),
        ({"family": "nemotron_h", "hybrid_override_pattern": "MX"}, "bad hybrid_override_pattern, 'MX'"),
        ({"family": "nemotron_h", "mamba_head_dim": 24}, "mamba_head_dim, 24: must be a multiple of 16"),
        ({"family": "nemotron_h", "n_groups": 3}, "n_groups that does not divide"),
        ({"family": "nemotron_h", "ssm_state_size": 96}, "ssm_state_size 96, which is not supported"),
        ({"family": "glm4_moe", "n_group": 5}, "n_group 5, which makes no equal groups"),
        ({"family": "glm4_moe", "topk_group": 5}, "topk_group 5, of 4 groups"),
        ({"family": "glm4_moe", "n_group": 6, "topk_group": 1}, "leaves fewer experts than num_experts_per_tok"),
        ({"family": "hy_v3", "mlp_layer_types": ["dense"]}, "1 mlp_layer_types for 2 layers"),
        ({"family": "laguna", "num_attention_heads_per_layer": [4, 5]}, "that 2 KV heads do not divide"),
        ({"family": "laguna", "moe_router_logit_softcapping": 30.0}, "moe_router_logit_softcapping"),
        ({"family": "laguna", "moe_router_score_func": "sqrtsoftplus"}, "'sqrtsoftplus', which is not supported"),
        ({"family": "laguna", "moe_router_use_sigmoid": False}, "moe_router_use_sigmoid False"),
        ({"family": "laguna", "use_bidirectional_attention": True}, "use_bidirectional_attention True"),
        ({"family": "laguna", "rope_parameters": {"rope_theta": 777.0}}, "no rope_parameters for its sliding_att"),
        ({"family": "laguna", "rope_scaling": YARN}, "change rope_parameters instead"),
        ({"family": "hy_v3", "route_norm": False}, "route_norm False, which is not supported"),
        ({"family": "hy_v3", "moe_router_use_sigmoid": False}, "moe_router_use_sigmoid False"),
        ({"family": "minimax_m2", "qk_norm_type": "per_head"}, "qk_norm_type 'per_head', which is not supported"),
        ({"intermediate_size": 2**40}, "too little memory: the weights need at least"),
        ({"family": "mixtral", "num_local_experts": 2**30}, "too little memory: the weights need at least"),
    ],
)
def test_a_model_that_cannot_run_is_refused_in_one_line_before_the_download(edited, config, message):
    folder = edited(**config)
    (folder / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=message) as refusal:
        Engine.check(folder)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"max_position_embeddings": 2**58}, {"device": "cpu"}, "too little memory on cpu"),
        ({}, {"device": "cpu", "num_blocks": None, "cpu_kv_share": 1e-9}, "raise --cpu-kv-share"),
        ({}, {"max_model_len": 513}, "limit of 512"),
        ({}, {"device": "cpu", "quantization": "fp8"}, "fp8 cannot run here"),
        ({}, {"device": "cpu", "tensor_parallel_size": 3}, "does not divide the model's 2 KV heads"),
        (
            {"family": "mixtral", "intermediate_size": 7},
            {"tensor_parallel_size": 2, "enable_expert_parallel": False},
            "7 units in each expert",
        ),
    ],
)
def test_settings_that_cannot_run_stop_start_up(load, edited, config, settings, message):
    with pytest.raises(SetupError, match=message):
        load(edited(**config), **settings)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}),
        ("llama", {"hidden_act": "swish"}),
        ("llama", {"max_position_embeddings": 512.0}),
        ("llama", {"architectures": ["FSDPLlamaForCausalLM"]}),
        ("llama", {"architectures": None, "rms_norm_eps": None, "rope_scaling": None, "quantization_config": None}),
        ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": None}}),
        ("qwen3_moe", {"num_local_experts": ..., "num_experts": 10}),
        ("minimax_m2", {"rope_parameters": ..., "partial_rotary_factor": ..., "rotary_dim": 16, "rope_theta": 5e6}),
        ("glm4_moe", {"rope_parameters": ..., "partial_rotary_factor": ...}),
        ("mixtral", {"rope_parameters": ..., "rms_norm_eps": ..., "sliding_window": ...}),
        ("ministral", {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}),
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
    (folder / "generation_config.json").write_text('{"eos_token_id": [7.0, 9.0, null]}', "utf-8-sig")
    assert load(folder).info.eos_token_ids == (7, 9)
    (folder / "tokenizer.json").write_text('{"added_tokens": [{"id": 11, "content": "<end>"}]}')
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    assert load(folder).info.eos_token_ids == (7, 9, 11)
    listed = {"eos_token": {"content": "<stop>"}, "added_tokens_decoder": {"12": {"content": "<stop>"}}}
    (folder / "tokenizer_config.json").write_text(json.dumps(listed))
    assert load(folder).info.eos_token_ids == (7, 9, 12)


def test_a_stale_end_token_in_config_json_counts_only_if_it_is_special(load, edited):
    folder = edited(eos_token_id=[7, 8])
    (folder / "generation_config.json").write_text('{"eos_token_id": 9}')
    added = [{"id": 8, "content": "<turn>", "special": True}, {"id": 11, "content": "<end>", "special": True}]
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    assert load(folder).info.eos_token_ids == (8, 9, 11)
    (folder / "generation_config.json").write_text('{"temperature": 0.6}')
    assert load(folder).info.eos_token_ids == (7, 8, 11)


OWN_CODE = {"AutoModel": "modeling_own.OwnModel", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"auto_map": OWN_CODE}, "auto_map to modeling_own.OwnModel"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention True"),
        ({"causal": False}, "causal False"),
        ({"attn_type": "bidirectional"}, "attn_type 'bidirectional'"),
        ({"architectures": ["LlamaBidirectionalModel"]}, "LlamaBidirectionalModel"),
    ],
)
def test_an_embedder_that_is_not_the_stock_model_is_refused_but_a_generator_is_not(edited, changes, message):
    folder = edited(**changes)
    Engine.check(folder)
    with pytest.raises(SetupError, match=message):
        Engine.check(add_modules(folder, Pooling={}))


def test_sentence_transformers_own_arguments_may_change_attentions_direction(edited):
    folder = add_modules(edited(), Pooling={})
    (folder / "sentence_bert_config.json").write_text('{"config_args": {"is_causal": false}}')
    with pytest.raises(SetupError, match=r"sentence_bert_config\.json has is_causal False"):
        Engine.check(folder)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phi3", {"auto_map": {"AutoModel": "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3Model"}}),
        ("llama", {"auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}}),
        ("llama", {"is_causal": True, "use_bidirectional_attention": False, "is_decoder": False}),
    ],
)
def test_an_embedder_may_have_keys_that_change_nothing(edited, family, changes):
    assert read_spec(add_modules(edited(family, **changes), Pooling={})).pooling


def test_a_multimodal_model_keeps_its_end_token_with_its_text(load, edited):
    folder = edited("mistral3")
    (folder / "generation_config.json").unlink()
    assert load(folder).info.eos_token_ids == (2,)


def test_a_containers_memory_limit_bounds_the_pool(load, tiny, tmp_path, monkeypatch):
    limit, room = tmp_path / "memory.max", 2**28
    (tmp_path / "own").write_text("0::/\n")
    monkeypatch.setattr(host_memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "CGROUP_MOUNT", tmp_path)

    def pool_bytes(text):
        limit.write_text(f"{text}\n")
        return load(tiny(), device="cpu", num_blocks=None).info.limits.pool_tokens * 512

    assert pool_bytes(psutil.Process().memory_info().rss + room) < room / 2 < pool_bytes("max")


@pytest.mark.parametrize(
    ("family", "flags", "share"),
    [("llama", {}, 0.9), ("mixtral", {}, 1.0), ("mixtral", {"gpu_memory_utilization": 0.9}, 0.9)],
)
def test_experts_take_all_free_gpu_memory_unless_the_server_was_given_a_share(tiny, family, flags, share):
    settings = ServeSettings(model=str(tiny(family)), device="cpu", **flags)
    (worker,), _ = supervisor.plan_workers(settings)
    config = WorkerSettings(**worker.orders["settings"]).engine_config
    assert machine.settle(config, read_spec(tiny(family))).gpu_memory_utilization == share


def test_importing_the_engine_leaves_the_environment_alone():
    program = "import os; old = {**os.environ}; from paged_inference_engine import Engine; print(old == os.environ)"
    environment = {name: value for name, value in os.environ.items() if name != spinning.VARIABLE}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"True\n"
