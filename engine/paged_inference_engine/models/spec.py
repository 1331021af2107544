"""Reads config.json into the one record that describes every supported family, and refuses all else by name."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..api import SetupError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt2")
ROPE_TYPES = ("default", "linear", "llama3")
Config = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Spec:
    family: str
    vocab_size: int
    max_positions: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # for each layer, how many positions attention sees; 0 is all
    norm_eps: float
    rope_frequencies: tuple[float, ...]  # empty for GPT-2, which learns its positions
    tied_head: bool
    biased: tuple[str, ...]  # which of qkv, out, up and down have a bias
    dtype: str | None
    eos_token_ids: tuple[int, ...]

    @property
    def layers(self) -> int:
        return len(self.windows)


def read_json(path: Path) -> Config:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def read_spec(folder: Path) -> Spec:
    config = {key: value for key, value in read_json(folder / "config.json").items() if value is not None}
    generation = folder / "generation_config.json"
    eos: list[int] = []
    for source in (config, read_json(generation) if generation.exists() else {}):
        if (ids := source.get("eos_token_id")) is not None:
            eos += ids if isinstance(ids, list) else [ids]
    family = _require(config, "model_type", FAMILIES, None)
    if "quantization_config" in config:
        raise SetupError("quantized checkpoints are not supported: use the original one, with --quantization")
    try:
        return Spec(
            family=family,
            vocab_size=config["vocab_size"],
            dtype=config.get("dtype", config.get("torch_dtype")),
            eos_token_ids=tuple(token for token in dict.fromkeys(eos) if 0 <= token < config["vocab_size"]),
            **(_gpt2(config) if family == "gpt2" else _llama_like(config)),
        )
    except KeyError as error:
        raise SetupError(f"{folder / 'config.json'} lacks {error}") from error


def _require(config: Config, key: str, supported: tuple[Any, ...], default: Any) -> Any:
    value = config.get(key, default)
    if value not in supported:
        raise SetupError(f"{key} {value!r} is not supported; supported: {', '.join(map(str, supported))}")
    return value


def _gpt2(config: Config) -> Config:
    _require(config, "activation_function", ("gelu_new", "gelu_pytorch_tanh"), "gelu_new")
    _require(config, "scale_attn_weights", (True,), True)
    _require(config, "scale_attn_by_inverse_layer_idx", (False,), False)
    return {
        "max_positions": config["n_positions"],
        "hidden": config["n_embd"],
        "intermediate": config.get("n_inner", 4 * config["n_embd"]),
        "heads": config["n_head"],
        "kv_heads": config["n_head"],
        "head_dim": config["n_embd"] // config["n_head"],
        "windows": (0,) * config["n_layer"],
        "norm_eps": config.get("layer_norm_epsilon", 1e-5),
        "rope_frequencies": (),
        "tied_head": config.get("tie_word_embeddings", True),
        "biased": ("qkv", "out", "up", "down"),
    }


def _llama_like(config: Config) -> Config:
    _require(config, "hidden_act", ("silu",), "silu")
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim", config["hidden_size"] // heads)
    biased = ["qkv"] if config["model_type"] == "qwen2" else ["qkv", "out"] if config.get("attention_bias") else []
    return {
        "max_positions": config["max_position_embeddings"],
        "hidden": config["hidden_size"],
        "intermediate": config["intermediate_size"],
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads", heads),
        "head_dim": head_dim,
        "windows": _windows(config),
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope_frequencies": _rope_frequencies(config, head_dim),
        "tied_head": config.get("tie_word_embeddings", False),
        "biased": tuple(biased + (["up", "down"] if config.get("mlp_bias") else [])),
    }


def _windows(config: Config) -> tuple[int, ...]:
    layers, window = config["num_hidden_layers"], config.get("sliding_window", 0)
    if config["model_type"] != "mistral" and not config.get("use_sliding_window"):
        return (0,) * layers
    if "layer_types" in config:
        return tuple(window * (kind == "sliding_attention") for kind in config["layer_types"])
    if config["model_type"] == "mistral":
        return (window,) * layers
    return tuple(window * (layer >= config.get("max_window_layers", 28)) for layer in range(layers))


def _rope_frequencies(config: Config, head_dim: int) -> tuple[float, ...]:
    """Radians per position for each pair of channels. Older configs keep the same facts under other keys."""
    rope = config | config.get("rope_parameters", {}) | config.get("rope_scaling", {})
    kind = _require(rope, "rope_type", ROPE_TYPES, rope.get("type", "default"))
    _require(rope, "partial_rotary_factor", (1.0,), 1.0)

    def scaled(frequency: float) -> float:
        if kind == "default":
            return frequency
        kept = 0.0
        if kind == "llama3":  # channels that turned often in training stay, slow ones stretch, the rest blend
            turns = rope["original_max_position_embeddings"] * frequency / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = 1.0 if turns >= high else 0.0 if turns <= low else (turns - low) / (high - low)
        return frequency * (kept + (1 - kept) / rope["factor"])

    return tuple(scaled(rope.get("rope_theta", 10000.0) ** (-pair / head_dim)) for pair in range(0, head_dim, 2))
