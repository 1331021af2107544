"""Tiny random checkpoints of each family, saved by Transformers."""

from pathlib import Path

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt2")
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
COMMON = {"vocab_size": 300, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 512}
LLAMA_LIKE = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2}
PARTICULAR = {
    "llama": LLAMA_LIKE | {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 10000.0}},
    "mistral": LLAMA_LIKE | {"sliding_window": 24},
    "qwen2": LLAMA_LIKE | {"tie_word_embeddings": True},
    "qwen3": LLAMA_LIKE | {"head_dim": 32},
    "gpt2": {"n_embd": 64, "n_head": 4},
}


def tiny_checkpoint(folder, family="llama", **overrides) -> Path:
    """Every parameter is random, gains and biases too, and large enough that attention is far from uniform."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **(COMMON | {"num_hidden_layers": 2} | PARTICULAR[family] | overrides))
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        parameter.data.normal_(float(is_gain), 0.15, generator=generator)
    model.save_pretrained(folder)
    return Path(folder)
