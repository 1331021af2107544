"""Tiny random checkpoints of each family, saved by Transformers, and the real ones that tests download."""

import json
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 16.0, "original_max_position_embeddings": 32}
COMMON = {
    "vocab_size": 300,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 512,
    "num_hidden_layers": 2,
}
LLAMA_LIKE = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2}
GRANITE = LLAMA_LIKE | {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.22,
    "logits_scaling": 0.8,
    "tie_word_embeddings": True,
}
MINISTRAL3 = LLAMA_LIKE | {
    "head_dim": 32,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}
QWEN3_5 = LLAMA_LIKE | {
    "head_dim": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [3, 3, 2]},
}
QWEN3_5_MOE = QWEN3_5 | {
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
QWEN3_VL = LLAMA_LIKE | {"head_dim": 32, "num_hidden_layers": 3}
QWEN3_VL |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [8, 5, 3]}}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_position_embeddings": 16}
# As in SmolVLM-2.2B, a tile is not whole patches. It has 6 x 6 of them, and so 9 image tokens.
SIGLIP = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 2}
SIGLIP |= {"image_size": 26, "patch_size": 4}
IMAGE_TOKEN = 299
IMAGE_PROCESSOR = {"size": {"longest_edge": 52}, "max_image_size": {"longest_edge": 26}}
IMAGE_PROCESSOR |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA3 = LLAMA_LIKE | {
    "head_dim": 32,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING],
    "sliding_window": 20,
    "query_pre_attn_scalar": 20,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = LLAMA_LIKE | {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "sliding_window": 20,
    "final_logit_softcapping": 8.0,
}
WIDE_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
GEMMA4_MOE = GEMMA4 | WIDE_KEYS | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
GEMMA4_MOE |= {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_SMALL = GEMMA4 | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 300}
GEMMA4_SMALL |= {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL]}
GEMMA4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
SIGMOID_MOE = LLAMA_LIKE | {"head_dim": 32, "moe_intermediate_size": 32, "num_experts_per_tok": 3}
GLM4_MOE = SIGMOID_MOE | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
GLM4_MOE |= {"attention_bias": True, "use_qk_norm": True}
LAGUNA = SIGMOID_MOE | {
    "num_experts": 8,
    "shared_expert_intermediate_size": 32,
    "moe_routed_scaling_factor": 2.5,
    "layer_types": [FULL, SLIDING],
    "num_attention_heads_per_layer": [4, 6],
    "sliding_window": 20,
    "rope_parameters": {
        FULL: YARN | {"partial_rotary_factor": 0.5, "attention_factor": 1.3},
        SLIDING: {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0},
    },
}
MUSE_GLIMMER = LLAMA_LIKE | {"head_dim": 32, "sliding_window": 20, "num_hidden_layers": 3, "post_norm_eps": 0.01}
MUSE_GLIMMER |= {"output_multiplier": 0.7, "final_logit_softcapping": 8.0}
MUSE_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
GRANITE4 = GRANITE | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "num_key_value_heads": 6,  # A page is then large enough that a state takes only two.
    "mamba_expand": 1,
    "mamba_n_heads": 6,
    "mamba_n_groups": 2,
    "mamba_d_state": 16,
    "intermediate_size": 32,
    "shared_intermediate_size": 64,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
}
DENSE_GRANITE4 = {"num_local_experts": 0, "num_experts_per_tok": 0}
NEMOTRON_H = SIGMOID_MOE | {
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "M-*ME",
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 32,
    "n_routed_experts": 8,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
}
LATENT_EXPERTS = {"hybrid_override_pattern": "ME*E", "num_hidden_layers": 4, "moe_latent_size": 48}
LATENT_ATTENTION = SIGMOID_MOE | {"num_attention_heads": 4, "num_key_value_heads": 4, "n_routed_experts": 8}
LATENT_ATTENTION |= {"q_lora_rank": 64, "kv_lora_rank": 96, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
LATENT_ATTENTION |= {"v_head_dim": 48}
del LATENT_ATTENTION["head_dim"]
DEEPSEEK_V3 = LATENT_ATTENTION | {"first_k_dense_replace": 1, "n_routed_experts": 12, "n_group": 4, "topk_group": 2}
DEEPSEEK_V3 |= {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}
KIMI_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
KIMI_VISION |= {"pos_emb_height": 4, "pos_emb_width": 4}
MIMO = SIGMOID_MOE | {"num_attention_heads": 8, "head_dim": 48, "v_head_dim": 32, "n_routed_experts": 8}
MIMO |= {"layer_types": [FULL, SLIDING], "sliding_window": 20}
FAMILIES = {
    "mimo_v2_flash": MIMO,
    "deepseek_v3": DEEPSEEK_V3,
    "glm4_moe_lite": LATENT_ATTENTION,
    "kimi_k25": DEEPSEEK_V3 | {"n_group": 1, "topk_group": 1, "rms_norm_eps": 0.01},
    "mistral4": LATENT_ATTENTION | {"rope_parameters": MINISTRAL3["rope_parameters"]},
    "granitemoehybrid": GRANITE4,
    "nemotron_h": NEMOTRON_H,
    "muse_glimmer": MUSE_GLIMMER,
    "glm4_moe": GLM4_MOE,
    "hy_v3": SIGMOID_MOE | {"num_experts": 8},
    "laguna": LAGUNA,
    "minimax_m2": LLAMA_LIKE
    | {"head_dim": 32, "rotary_dim": 16, "intermediate_size": 32, "num_local_experts": 8, "num_experts_per_tok": 3},
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3 | {"tie_word_embeddings": False},
    "gemma4": GEMMA4_SMALL,
    "gemma4_text": GEMMA4_MOE,
    "gemma4_unified": GEMMA4 | WIDE_KEYS,
    "gemma4_unified_text": GEMMA4,
    "gpt_oss": LLAMA_LIKE
    | {"head_dim": 16, "intermediate_size": 64, "sliding_window": 20, "num_local_experts": 8, "num_experts_per_tok": 3}
    | {"rope_parameters": YARN | {"truncate": False}},
    "llama": LLAMA_LIKE | {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 10000.0}},
    "idefics3": LLAMA_LIKE,
    "smolvlm": LLAMA_LIKE | {"attention_bias": True},
    "mistral": LLAMA_LIKE | {"sliding_window": 24},
    "ministral": LLAMA_LIKE
    | {"head_dim": 16, "sliding_window": 24, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": MINISTRAL3,
    "mistral3": MINISTRAL3,
    "mixtral": LLAMA_LIKE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": LLAMA_LIKE | {"tie_word_embeddings": True},
    "qwen3": LLAMA_LIKE | {"head_dim": 32},
    "qwen3_moe": LLAMA_LIKE
    | {"head_dim": 32, "moe_intermediate_size": 64}
    | {"num_experts": 10, "num_experts_per_tok": 3, "norm_topk_prob": True},
    "qwen2_5_vl": LLAMA_LIKE | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL | {"moe_intermediate_size": 32, "num_experts": 6, "num_experts_per_tok": 2},
    "qwen3_5": QWEN3_5,
    "qwen3_5_text": QWEN3_5 | {"layer_types": ["linear_attention"] * 2 + ["full_attention"], "attention_bias": True},
    "qwen3_5_moe": QWEN3_5_MOE,
    "qwen3_5_moe_text": QWEN3_5_MOE | {"tie_word_embeddings": True},
    "qwen3_next": QWEN3_5_MOE | {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}},
    "granite": GRANITE,
    "granitemoe": GRANITE | {"intermediate_size": 64, "num_local_experts": 8, "num_experts_per_tok": 4},
    "phi3": LLAMA_LIKE
    | {"hidden_size": 192, "num_attention_heads": 4, "partial_rotary_factor": 0.75, "pad_token_id": 0},
    "gpt2": {"n_embd": 64, "n_head": 4},
}
ENCODER = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "max_position_embeddings": 130}
ENCODERS = {
    "bert": ENCODER,
    "roberta": ENCODER | {"type_vocab_size": 1, "hidden_act": "gelu_new"},
    "xlm-roberta": ENCODER | {"type_vocab_size": 1},
}
WITH_EXPERTS = ("mixtral", "qwen3_moe", "granitemoe", "qwen3_5_moe")
WITH_SIGMOID_ROUTING = ("glm4_moe", "hy_v3", "laguna", "minimax_m2")
WITH_MAMBA = ("granitemoehybrid", "nemotron_h")
WITH_LATENT_ATTENTION = ("deepseek_v3", "glm4_moe_lite", "kimi_k25", "mistral4")
WITH_IMAGES = ("idefics3", "smolvlm")
MULTIMODAL = ("mistral3", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_unified", "muse_glimmer", *WITH_IMAGES)
MULTIMODAL += ("kimi_k25", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")


def download(model):
    from huggingface_hub import snapshot_download

    return snapshot_download(model, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"])


def model_class(family):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    if family == "mistral4":  # It is a text model, but only this class lists it.
        return AutoModelForImageTextToText
    return AutoModelForImageTextToText if family in MULTIMODAL else AutoModelForCausalLM


def counts_from_zero(family, name):
    if family != "muse_glimmer" and name.startswith(("model.visual.", "model.vision_tower.")):
        return False
    if family == "muse_glimmer":
        return name.endswith("layernorm.weight")
    return family.startswith(("qwen3_5", "qwen3_next", "gemma3")) and not name.endswith("linear_attn.norm.weight")


def config_of(family, keys):
    """A multimodal family gets these keys for its text model, and a tiny vision tower. `outer` has other keys."""
    from transformers import AutoConfig

    outer = keys.pop("outer", {})
    if family == "mistral3":
        text = {"model_type": "ministral3"} | keys
        keys = {"text_config": text, "vision_config": VISION | {"model_type": "pixtral"}, "tie_word_embeddings": False}
    elif family.startswith("gemma") and family in MULTIMODAL:
        keys = {"text_config": keys} | ({"vision_config": VISION} if family == "gemma3" else {})
    elif family == "kimi_k25":
        keys = {"text_config": keys, "vision_config": dict(KIMI_VISION), "projection_hidden_size": 32}
        keys |= {"tie_word_embeddings": False}
    elif family == "muse_glimmer":
        keys = {"text_config": keys, "vision_config": dict(MUSE_VISION)}
        keys |= {"out_hidden_size": 128, "projector_hidden_size": 32}
    elif family in WITH_IMAGES:
        image_token = keys.pop("image_token_id", IMAGE_TOKEN)
        vision = keys.pop("vision_config", SIGLIP)
        keys = {"text_config": keys, "vision_config": dict(vision), "image_token_id": image_token, "pad_token_id": 0}
    elif family in MULTIMODAL:
        keys = {"text_config": keys, "vision_config": QWEN_VISION | {"out_hidden_size": keys["hidden_size"]}}
    return AutoConfig.for_model(family, **keys | outer)


def tiny_checkpoint(folder, family="llama", *, as_in_memory=False, kind=None, **overrides) -> Path:
    """Every parameter is random, gains, biases and routers too, and large enough that attention is far from uniform.

    Transformers saves the published layout, unless `as_in_memory`. `kind` is one of its Auto classes.
    """
    import torch

    keys = json.loads(
        json.dumps(COMMON | (FAMILIES | ENCODERS)[family] | overrides)
    )  # Transformers edits what it is given
    model = (kind or model_class(family)).from_config(config_of(family, keys))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith(("weight", "scale"))
        parameter.data.normal_(float(is_gain and not counts_from_zero(family, name)), 0.15, generator=generator)
        if name.endswith("A_log"):  # from heads that forget at once to those that remember a whole prompt
            parameter.data += torch.linspace(-5, 1, len(parameter))
        if name.endswith(("conv1d.weight", "sinks", "gate_up_proj_bias")):
            parameter.data *= 4 if "conv" in name else 25  # past gpt-oss's clamps
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "std_scale", "std_bias", "put_max")):
            buffer.uniform_(0.5, 1.5, generator=generator)
        if name.endswith("put_min"):  # These and the maxima clamp the products of Gemma 4's tower.
            buffer.uniform_(-1.5, -0.5, generator=generator)
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(2.0, 0.15, generator=generator)
    model.save_pretrained(folder, save_original_format=not as_in_memory)
    if family == "kimi_k25":
        _as_moonshot_names_layers(Path(folder, "model.safetensors"))
    if family in WITH_IMAGES:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(IMAGE_PROCESSOR))
    return Path(folder)


def _as_moonshot_names_layers(path):
    """Transformers saves the text model's `layers` as `blocks`, which Moonshot calls only the vision tower's."""
    from safetensors.torch import load_file, save_file

    renamed = {name.replace("model.blocks.", "model.layers."): each for name, each in load_file(path).items()}
    save_file(renamed, path, {"format": "pt"})


def add_modules(folder, **modules):
    """Each is a class's name, and its config."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for name, config in modules.items():
        listed.append({"path": name, "type": f"sentence_transformers.models.{name}"})
        (folder / name).mkdir(exist_ok=True)
        if config is not None:
            (folder / name / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder
