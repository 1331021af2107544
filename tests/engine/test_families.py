"""Every family against Transformers, on tiny random checkpoints."""

import ast
import json
from math import inf
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from paged_inference_engine import Request, Sampling, SetupError, families
from tests.checkpoints import (
    DENSE_GRANITE4,
    ENCODERS,
    FAMILIES,
    LATENT_EXPERTS,
    WITH_EXPERTS,
    WITH_LATENT_ATTENTION,
    WITH_MAMBA,
    WITH_SIGMOID_ROUTING,
    YARN,
    tiny_checkpoint,
)
from tests.engine.driving import (
    assert_logprobs_match,
    assert_update_matches,
    generate,
    oracle,
    prompt,
    run,
    typical_error,
)

SLOW_FAMILIES = *WITH_LATENT_ATTENTION, "mimo_v2_flash"
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + pair / 20 for pair in range(18)],
    "long_factor": [1 + pair / 2 for pair in range(18)],
}


def test_every_family_is_tested():
    """Transformers has no `kimi_k2`, so test_latent_attention.py makes one from DeepSeek V3."""
    assert {*FAMILIES, *ENCODERS, "kimi_k2"} == set(families.FAMILIES)


def test_nothing_else_in_the_engine_tells_one_family_from_another():
    folder = Path(families.__file__).parent
    others = [path for path in folder.parent.rglob("*.py") if folder not in path.parents]
    nodes = [node for path in others for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert "swiglu" in constants
    assert not constants & {*FAMILIES, *ENCODERS, "model_type", "architectures"}


def test_the_guide_shows_a_whole_family_as_it_is():
    guide = Path(__file__).parents[2] / "docs" / "contributing.md"
    assert Path(families.__file__).with_name("mixtral.py").read_text("utf-8") in guide.read_text("utf-8")


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=pytest.mark.slow if name in SLOW_FAMILIES else ()) for name in FAMILIES]
)
def test_logits_match_transformers_however_a_request_is_scheduled(load, tiny, family):
    model = oracle(tiny(family))
    engine = load(tiny(family), max_num_batched_tokens=48, num_blocks=8 if family == "mistral" else 12)

    def check(prompts, max_tokens):
        updates = run(engine, prompts, logprobs=20, max_tokens=max_tokens)
        for tokens, update in zip(prompts, updates, strict=True):
            assert_update_matches(tokens, update, model)
        return [update.cached for update in updates]

    assert check([prompt(40)], 8) == [0]  # alone
    assert check([prompt(40) + prompt(5)], 8) == [32]
    assert_logprobs_match(engine, model)  # batched, in chunks
    before = engine.stats().preemptions
    check([prompt(30, seed) for seed in range(1, 5)], 30)
    assert engine.stats().preemptions > before


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 32}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
        ("llama", {"rope_parameters": YARN | {"truncate": False, "beta_fast": 4.0, "attention_factor": 0.9}}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1}),
        ("qwen3", {"rope_parameters": YARN}),
        ("qwen3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.4}}),
        ("qwen3_moe", {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 10}),
        ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [1], "shared_expert_intermediate_size": 48}),
        ("glm4_moe", {"n_group": 1, "topk_group": 1, "n_shared_experts": 2, "use_qk_norm": False}),
        ("glm4_moe", {"norm_topk_prob": False, "attention_bias": False, "first_k_dense_replace": 0}),
        ("laguna", {"gating": "per-element", "shared_expert_intermediate_size": 48, "attention_bias": True}),
        ("muse_glimmer", {"layer_rope_theta": [0, 10000.0, 10000.0], "tie_word_embeddings": True}),
        ("mixtral", {"sliding_window": 10}),
        ("gemma3_text", {"attention_bias": True, "final_logit_softcapping": 5.0, "layer_types": None}),
        ("granite", {"attention_bias": True, "mlp_bias": True}),
        ("granitemoehybrid", DENSE_GRANITE4 | {"mamba_n_groups": 1, "mamba_expand": 2, "mamba_n_heads": 4}),
        ("granitemoehybrid", DENSE_GRANITE4 | {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}),
        ("granitemoehybrid", {"layer_types": None, "shared_intermediate_size": 32, "use_cache": False}),
        ("nemotron_h", LATENT_EXPERTS | {"moe_shared_expert_intermediate_size": 32}),
        ("nemotron_h", {"moe_shared_expert_intermediate_size": 48, "norm_topk_prob": False, "layer_norm_epsilon": 0.1}),
        ("phi3", {"partial_rotary_factor": 1.0, "sliding_window": 10}),
    ],
)
def test_variants_match_transformers(load, tmp_path, family, config):
    folder = tiny_checkpoint(tmp_path, family, **config)
    assert_logprobs_match(load(folder), oracle(folder))


@pytest.mark.parametrize("family", [*WITH_EXPERTS, *WITH_SIGMOID_ROUTING, *WITH_MAMBA, "mistral3"])
def test_the_layout_that_transformers_holds_in_memory_loads_too(load, tiny, tmp_path, family):
    folder = tiny_checkpoint(tmp_path, family, as_in_memory=True)
    assert load_file(folder / "model.safetensors").keys() != load_file(tiny(family) / "model.safetensors").keys()
    assert_logprobs_match(load(folder), oracle(tiny(family)))


def test_gemmas_tensors_for_images_and_sound_are_skipped(load, tiny, edited):
    path = edited("gemma4_unified") / "model.safetensors"
    owners = "vision_embedder", "vision_tower", "audio_tower", "embed_vision", "embed_audio"
    weights = load_file(path)
    save_file(weights | {f"model.{owner}.dense.weight": weights[min(weights)].clone() for owner in owners}, path)
    assert generate(load(path.parent), [prompt(9)]) == generate(load(tiny("gemma4_unified")), [prompt(9)])


def test_gemma_as_google_spells_its_config(load, tiny, edited):
    """Transformers saves other keys than those that it was published with."""
    old = {"rope_parameters": ..., "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 1e4}
    assert_logprobs_match(load(edited("gemma3_text", **old)), oracle(tiny("gemma3_text")))
    old = {"per_layer_config": ..., "global_head_dim": 32, "num_global_key_value_heads": 2}
    assert_logprobs_match(load(edited("gemma4_text", **old)), oracle(tiny("gemma4_text")))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("granitemoehybrid", {"layer_types": ["mamba", "attention", "mamba"], "time_step_limit": ...}),
        ("nemotron_h", {"layers_block_type": ["mamba", "mlp", "attention", "mamba", "moe"], "rope_theta": 10000}),
        ("nemotron_h", {"layers_block_type": ..., "hybrid_override_pattern": "M-*ME", "time_step_limit": [0, inf]}),
        ("nemotron_h", {"time_step_limit": [0.0, 1e308]}),
    ],
)
def test_mamba_families_as_their_makers_spell_their_configs(load, tiny, edited, family, config):
    assert generate(load(edited(family, **config)), [prompt(9)]) == generate(load(tiny(family)), [prompt(9)])


@pytest.mark.parametrize(
    ("family", "config", "name"),
    [
        ("glm4_moe", {"num_nextn_predict_layers": 1}, "model.layers.2.eh_proj.weight"),
        ("minimax_m2", {"num_mtp_modules": 3}, "model.layers.4.eh_proj.weight"),
        ("qwen3_next", {}, "mtp.fc.weight"),
        ("nemotron_h", {"num_nextn_predict_layers": 1}, "mtp.layers.0.eh_proj.weight"),
    ],
)
def test_an_mtp_head_is_skipped_with_a_notice_but_no_other_layer_is(load, edited, caplog, family, config, name):
    path = edited(family, **config) / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {name: weights[min(weights)].clone()}, path)
    with caplog.at_level("INFO", "paged.engine"):
        load(path.parent)
    assert "Skipped 1 tensors of the MTP head" in caplog.text
    save_file(weights | {"model.layers.20.eh_proj.weight": weights[min(weights)].clone()}, path)
    with pytest.raises(SetupError, match=r"holds model\.layers\.20"):
        load(path.parent)


@pytest.mark.parametrize(
    "family", ["gemma4", "gpt_oss", "qwen3_next", "muse_glimmer", *WITH_SIGMOID_ROUTING, *WITH_MAMBA]
)
def test_drafts_and_an_int8_cache(load, tiny, family):
    model, tokens = oracle(tiny(family)), [7] * 50 + prompt(5) * 9
    engine = load(tiny(family), speculative_tokens=4, max_num_batched_tokens=40)
    (update,) = run(engine, [tokens], logprobs=20, max_tokens=60)
    assert_update_matches(tokens, update, model)
    assert engine.stats().drafted_tokens > 0
    assert 1e-4 < typical_error(load(tiny(family), kv_cache_dtype="int8"), model) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    ["qwen3_next", "muse_glimmer", "mimo_v2_flash", *WITH_SIGMOID_ROUTING, *WITH_MAMBA, *WITH_LATENT_ATTENTION],
)
def test_a_new_engine_continues_a_reply_as_after_a_kill(load, tiny, family):
    """A worker's replacement gets only the prompt and the tokens so far. tests/system kills real workers."""
    tokens = prompt(21)
    sampling = {"temperature": 1.0, "seed": 3, "max_tokens": 30, "logprobs": 20, "ignore_eos": True}
    (undisturbed,) = generate(load(tiny(family)), [tokens], **sampling)
    before_the_kill = undisturbed[:18]

    replacement = load(tiny(family))
    replacement.add(Request("resumed", tokens + before_the_kill, Sampling(**sampling), prompt_len=len(tokens)))
    rest = replacement.run_until_done()["resumed"]
    assert before_the_kill + rest.tokens == undisturbed
    assert_update_matches(tokens + before_the_kill, rest, oracle(tiny(family)))


def test_mistral3_under_the_names_that_mistral_publishes(load, tiny, edited):
    path = edited("mistral3") / "model.safetensors"
    weights = load_file(tiny_checkpoint(path.parent, "mistral3", as_in_memory=True) / path.name)
    published = {
        name.replace("lm_head", "language_model.lm_head")
        .removeprefix("model.")
        .replace("language_model.", "language_model.model.", "lm_head" not in name): weight
        for name, weight in weights.items()
    }
    assert {"language_model.model.norm.weight", "language_model.lm_head.weight"} < published.keys()
    save_file(published, path)
    assert_logprobs_match(load(path.parent), oracle(tiny("mistral3")))


@pytest.mark.parametrize(("context", "lengths"), [(None, (1, 19, 36)), (512, (49, 83))], ids=["default", "long"])
def test_longrope_takes_the_factors_for_the_context_that_is_served(load, tmp_path, context, lengths):
    """Transformers goes by each sequence's length, so these lengths are all on one side of the original context."""
    folder = tiny_checkpoint(tmp_path, "phi3", original_max_position_embeddings=48, rope_parameters=LONGROPE)
    assert_logprobs_match(load(folder, max_model_len=context), oracle(folder), lengths=lengths)


def test_partial_rope_works_for_a_family_in_which_transformers_lacks_it(load, tiny, edited):
    """Phi-3 with its matrices apart is a Llama."""
    folder, weights = edited("phi3", model_type="llama", architectures=["LlamaForCausalLM"]), {}
    assert "partial_rotary_factor" in json.loads((folder / "config.json").read_text())["rope_parameters"]
    apart = {"qkv": {"q": 192, "k": 96, "v": 96}, "gate_up": {"gate": 160, "up": 160}}
    for name, weight in load_file(folder / "model.safetensors").items():
        fused = name.split(".")[-2].removesuffix("_proj")
        sizes = apart.get(fused, {fused: len(weight)})
        for piece, rows in zip(sizes, weight.split(list(sizes.values())), strict=True):
            weights[name.replace(fused, piece)] = rows.clone()
    save_file(weights, folder / "model.safetensors")
    assert_logprobs_match(load(folder), oracle(tiny("phi3")))


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
@pytest.mark.slow
def test_drafts_change_nothing_with_experts(load, tiny, kv_cache_dtype):
    prompts, settings = [[7] * 30, prompt(5) * 9], {"kv_cache_dtype": kv_cache_dtype}
    engine, plain = load(tiny("granitemoe"), speculative_tokens=4, **settings), load(tiny("granitemoe"), **settings)
    sampling = {"max_tokens": 60, "temperature": 4.0, "seed": 3}
    assert generate(engine, prompts, **sampling) == generate(plain, prompts, **sampling)
    assert 0 < engine.stats().accepted_tokens < engine.stats().drafted_tokens
