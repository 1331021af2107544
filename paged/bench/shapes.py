"""The shapes of the models behind the published figures, as the config.json files that they are run from."""

import hashlib
import json
import string
import tempfile
from itertools import islice, product
from pathlib import Path
from typing import Any


def _sizes(*, hidden: int, intermediate: int, layers: int, head_dim: int, tied: bool) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "head_dim": head_dim,
        "tie_word_embeddings": tied,
    }


_COMMON = {
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "num_key_value_heads": 8,
    "dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = _COMMON | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
_QWEN = _COMMON | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151936,
    "num_attention_heads": 16,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000.0,
}
_EXPERTS = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_LONG = {"max_position_embeddings": 131072}
_LAST_TOKEN = {
    "modules.json": [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ],
    "1_Pooling/config.json": {"word_embedding_dimension": 1024, "pooling_mode_lasttoken": True},
}
_HYBRID = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "num_key_value_heads": 4,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "mamba_ssm_dtype": "float32",
}
_HYBRID_EXPERTS = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_SLIDING = "sliding_attention"
_FULL = "full_attention"
_GPT_OSS = _COMMON | _sizes(hidden=2880, intermediate=2880, layers=24, head_dim=64, tied=False) | _LONG
_GPT_OSS |= {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "num_attention_heads": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "layer_types": [_SLIDING, _FULL] * 12,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    },
}
_GEMMA4 = _COMMON | _sizes(hidden=2816, intermediate=2112, layers=30, head_dim=256, tied=True) | _LONG
_GEMMA4 |= {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "num_attention_heads": 16,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "layer_types": ([_SLIDING] * 5 + [_FULL]) * 5,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "final_logit_softcapping": 30.0,
}
_SIGMOID_ROUTING = {"n_shared_experts": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
_GLM_FLASH = _COMMON | _SIGMOID_ROUTING
_GLM_FLASH |= {
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "model_type": "glm4_moe_lite",
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "tie_word_embeddings": False,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "routed_scaling_factor": 1.8,
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 0,
}
_NEMOTRON = _COMMON | _SIGMOID_ROUTING | _sizes(hidden=2688, intermediate=1856, layers=52, head_dim=128, tied=False)
_NEMOTRON |= {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "vocab_size": 131072,
    "max_position_embeddings": 262144,
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "layer_norm_epsilon": 1e-5,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "conv_kernel": 4,
    "chunk_size": 128,
    "mamba_ssm_cache_dtype": "float32",
    "mlp_hidden_act": "relu2",
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}
_INT4_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4_WEIGHTS}},
}
_LEFT_PLAIN = "linear_attn.in_proj_a", "linear_attn.in_proj_b", "mlp.gate", "mlp.shared_expert_gate"
_FP8_BLOCKS = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": ["lm_head", *(f"model.layers.{n}.{name}" for n in range(64) for name in _LEFT_PLAIN)],
}

# Each is a config.json, run with random weights. Speed does not depend on what a model has learned, once its routing
# is even.
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": _QWEN | _sizes(hidden=1024, intermediate=3072, layers=28, head_dim=128, tied=True),
    "llama-3.2-1b": _LLAMA | _sizes(hidden=2048, intermediate=8192, layers=16, head_dim=64, tied=True),
    "llama-3.1-8b": _LLAMA | _sizes(hidden=4096, intermediate=14336, layers=32, head_dim=128, tied=False) | _LONG,
    "qwen3-30b-a3b": _QWEN | _sizes(hidden=2048, intermediate=6144, layers=48, head_dim=128, tied=False) | _EXPERTS,
    "qwen3.5-9b": _QWEN | _sizes(hidden=4096, intermediate=12288, layers=32, head_dim=256, tied=False) | _HYBRID,
}
SHAPES["llama-3.1-8b-int4"] = SHAPES["llama-3.1-8b"] | {"quantization_config": _INT4}
SHAPES["qwen3.5-35b-a3b-fp8"] = SHAPES["qwen3.5-9b"] | _HYBRID_EXPERTS | {"quantization_config": _FP8_BLOCKS}
SHAPES["gpt-oss-20b"] = _GPT_OSS
SHAPES["gemma-4-26b-a4b"] = _GEMMA4
SHAPES["qwen3-8b"] = _QWEN | _sizes(hidden=4096, intermediate=12288, layers=36, head_dim=128, tied=False)
SHAPES["qwen3-8b"] |= {"num_attention_heads": 32}
SHAPES["qwen3-32b-int4"] = SHAPES["qwen3-8b"] | {
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "quantization_config": _INT4,
}
SHAPES["qwen3.5-27b-fp8"] = SHAPES["qwen3.5-9b"] | {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "quantization_config": _FP8_BLOCKS,
}
SHAPES["gpt-oss-120b"] = _GPT_OSS | {
    "num_hidden_layers": 36,
    "layer_types": [_SLIDING, _FULL] * 18,
    "num_local_experts": 128,
}
SHAPES["gemma-4-31b"] = _GEMMA4 | {
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 60,
    "layer_types": ([_SLIDING] * 5 + [_FULL]) * 10,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "enable_moe_block": False,
    **dict.fromkeys(["num_experts", "top_k_experts", "moe_intermediate_size"]),  # vLLM goes by these being null.
}
SHAPES["glm-4.7-flash"] = _GLM_FLASH
SHAPES["nemotron-3-nano"] = _NEMOTRON
SHAPES["qwen3-embedding-0.6b"] = SHAPES["qwen3-0.6b"]
_OTHER_FILES = {"qwen3-embedding-0.6b": _LAST_TOKEN}


def write_shape(name: str, folder: Path | None = None, **changes: Any) -> Path:
    """Writes a shape's files. The default folder never changes, because vLLM keys its compile cache by the path."""
    folder = folder or Path(tempfile.gettempdir(), "paged-shapes", name)
    for file, content in ({"config.json": SHAPES[name] | changes} | _OTHER_FILES.get(name, {})).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    if name in _OTHER_FILES:  # vLLM does not embed without one
        write_tokenizer(folder, SHAPES[name]["vocab_size"])
    return folder


def mtp_keys(name: str) -> dict[str, Any]:
    """Returns the keys that give a shape the MTP head which its published model has."""
    shape = SHAPES.get(name, {})
    if "num_nextn_predict_layers" in shape:
        return {"num_nextn_predict_layers": 1}
    return {"mtp_num_hidden_layers": 1} if "linear_key_head_dim" in shape else {}


def folder_for_config(file: Path) -> Path:
    """Returns a model folder that holds this file as its config.json. The same content always gets the same folder."""
    content = file.read_bytes()
    folder = Path(tempfile.gettempdir(), "paged-shapes", hashlib.sha256(content).hexdigest()[:16])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_bytes(content)
    return folder


def write_tokenizer(folder: Path, size: int) -> None:
    """Writes a byte-level tokenizer with a word for each id, so that detokenizing costs what it really does."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ("Ġ" + "".join(letters) for letters in product(string.ascii_lowercase, repeat=4))
    pieces = [*alphabet, *islice(words, size - len(alphabet))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
