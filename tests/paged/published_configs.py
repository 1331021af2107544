"""The keys that decide the size and the structure of large published models, from their `config.json`."""

FULL, SLIDING = "full_attention", "sliding_attention"
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def sizes(model_type, *, layers, hidden, mlp, heads, kv_heads, vocab, context):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "dtype": "bfloat16",
    }


def experts(count, *, chosen, width):
    return {"n_routed_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width}


def latents(*, q_rank, plain, value):
    ranks = {"q_lora_rank": q_rank, "kv_lora_rank": 512}
    return ranks | {"qk_nope_head_dim": plain, "qk_rope_head_dim": 64, "v_head_dim": value}


def yarn(factor):
    scaling = {"type": "yarn", "factor": factor, "original_max_position_embeddings": 4096}
    return {"rope_scaling": scaling | {"mscale": 1.0, "mscale_all_dim": 1.0}}


def compressed(form, weights, ignore):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights | {"symmetric": True}}}
    keys = {"quant_method": "compressed-tensors", "format": form, "config_groups": groups, "ignore": ignore}
    return {"quantization_config": keys}


def deepseek_v3():
    config = sizes(
        "deepseek_v3", layers=61, hidden=7168, mlp=18432, heads=128, kv_heads=128, vocab=129280, context=163840
    )
    config |= experts(256, chosen=8, width=2048) | {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4}
    return config | latents(q_rank=1536, plain=128, value=128) | yarn(40) | FP8


def kimi_k25():
    text = sizes("kimi_k2", layers=61, hidden=7168, mlp=18432, heads=64, kv_heads=64, vocab=163840, context=262144)
    text |= experts(384, chosen=8, width=2048) | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
    text |= latents(q_rank=1536, plain=128, value=128) | yarn(64)
    int4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    plain = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    return {"model_type": "kimi_k25", "text_config": text | compressed("pack-quantized", int4, plain)}


def glm_4_7():
    config = sizes("glm4_moe", layers=92, hidden=5120, mlp=12288, heads=96, kv_heads=8, vocab=151552, context=202752)
    return config | experts(160, chosen=8, width=1536) | {"head_dim": 128, "first_k_dense_replace": 3}


def glm_4_7_flash():
    config = sizes(
        "glm4_moe_lite", layers=47, hidden=2048, mlp=10240, heads=20, kv_heads=20, vocab=154880, context=202752
    )
    return config | experts(64, chosen=4, width=1536) | latents(q_rank=768, plain=192, value=256)


def minimax_m2():
    config = sizes("minimax_m2", layers=62, hidden=3072, mlp=1536, heads=48, kv_heads=8, vocab=200064, context=204800)
    return config | {"head_dim": 128, "rotary_dim": 64, "num_local_experts": 256, "num_experts_per_tok": 8} | FP8


def mimo_v2_flash():
    config = sizes(
        "mimo_v2_flash", layers=48, hidden=4096, mlp=16384, heads=64, kv_heads=4, vocab=152576, context=262144
    )
    config |= {"head_dim": 192, "v_head_dim": 128, "partial_rotary_factor": 0.334, "sliding_window_size": 128}
    config |= {"hybrid_layer_pattern": [0, 1, 1, 1, 1, 0] + [1, 1, 1, 1, 1, 0] * 7, "moe_layer_freq": [0] + [1] * 47}
    return config | experts(256, chosen=8, width=2048) | FP8


def qwen3_next():
    config = sizes("qwen3_next", layers=48, hidden=2048, mlp=5120, heads=16, kv_heads=2, vocab=151936, context=262144)
    config |= {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
    config |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    config |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    return config | experts(512, chosen=10, width=512) | {"shared_expert_intermediate_size": 512}


def muse_glimmer():
    text = sizes(
        "muse_glimmer_text", layers=52, hidden=6656, mlp=19968, heads=32, kv_heads=2, vocab=202048, context=131072
    )
    text |= {"head_dim": 128, "sliding_window": 2048, "rope_parameters": {"rope_theta": 500000.0}}
    text |= {"layer_types": [SLIDING, SLIDING, SLIDING, FULL] * 13, "layer_rope_theta": [5e5, 5e5, 5e5, 0] * 13}
    return {"model_type": "muse_glimmer", "text_config": text}


def nemotron(pattern, *, hidden, width, mamba_heads, context):
    config = sizes(
        "nemotron_h", layers=len(pattern), hidden=hidden, mlp=width, heads=32, kv_heads=2, vocab=131072, context=context
    )
    config |= {"hybrid_override_pattern": pattern, "head_dim": 128, "moe_shared_expert_intermediate_size": 2 * width}
    return config | {"mamba_num_heads": mamba_heads, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128}


def nemotron_30b(context):
    pattern = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
    config = nemotron(pattern, hidden=2688, width=1856, mamba_heads=64, context=context)
    return config | experts(128, chosen=6, width=1856)


def nemotron_super():
    pattern = "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME"
    config = nemotron(pattern, hidden=4096, width=2688, mamba_heads=128, context=262144)
    return config | experts(512, chosen=22, width=2688) | {"moe_latent_size": 1024}


def laguna(*, layers, hidden, window_heads, chosen, width):
    config = sizes(
        "laguna", layers=layers, hidden=hidden, mlp=4 * hidden, heads=48, kv_heads=8, vocab=100352, context=262144
    )
    config |= {"layer_types": [FULL, SLIDING, SLIDING, SLIDING] * (layers // 4), "sliding_window": 512}
    config |= {"num_attention_heads_per_layer": [48, *[window_heads] * 3] * (layers // 4), "head_dim": 128}
    config |= experts(256, chosen=chosen, width=width) | {"shared_expert_intermediate_size": width}
    blocks = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
    return config | compressed("float-quantized", blocks, ["lm_head", r"re:.*\.self_attn\..*", r"re:.*\.mlp\.gate$"])


# Nemotron and GLM-4.7 are in 16 bits here, which takes more memory than their quantised forms.
PUBLISHED = {
    "deepseek-v3": deepseek_v3(),
    "glm-4.7": glm_4_7(),
    "glm-4.7-flash": glm_4_7_flash(),
    "kimi-k2.5": kimi_k25(),
    "laguna-s": laguna(layers=48, hidden=3072, window_heads=72, chosen=10, width=1024),
    "laguna-xs": laguna(layers=40, hidden=2048, window_heads=64, chosen=8, width=512),
    "mimo-v2-flash": mimo_v2_flash(),
    "minimax-m2.7": minimax_m2(),
    "muse-glimmer-30b": muse_glimmer(),
    "nemotron-3-nano": nemotron_30b(context=262144),
    "nemotron-3-super": nemotron_super(),
    "nemotron-3.5-lightning": nemotron_30b(context=1048576),
    "qwen3-next": qwen3_next(),
}
