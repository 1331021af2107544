"""Reads config.json into the one record that describes every supported family, and refuses all else by name."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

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

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def layer_weights(self) -> int:
        """How many numbers the matrices of all the layers hold."""
        mlp = (2 if self.family == "gpt2" else 3) * self.intermediate
        return self.layers * self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + mlp)


def read_json(path: Path) -> Config:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def read_optional(path: Path) -> Config:
    return read_json(path) if path.exists() else {}


def read_spec(folder: Path) -> Spec:
    path = folder / "config.json"
    config = _without_nulls(read_json(path))
    family = _require(config, "model_type", FAMILIES, None)
    _require(config, "is_causal", (True,), True)
    if "quantization_config" in config:
        raise SetupError("quantized checkpoints are not supported: use the original one, with --quantization")
    try:
        fields = _gpt2(config) if family == "gpt2" else _llama_like(config)
        dtype = config.get("dtype", config.get("torch_dtype"))
        return TypeAdapter(Spec).validate_python(
            fields | {"family": family, "vocab_size": config["vocab_size"], "dtype": dtype}
        )
    except KeyError as error:
        raise SetupError(f"{path} lacks {error}") from error
    except (TypeError, ValueError, ArithmeticError) as error:
        cause = f"{error.errors()[0]['input']!r}" if isinstance(error, ValidationError) else error
        raise SetupError(f"{path} has a value of the wrong kind ({cause}): save the model again") from error


def _without_nulls(config: Config) -> Config:
    return {key: _without_nulls(v) if isinstance(v, dict) else v for key, v in config.items() if v is not None}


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
    _require(config, "hidden_act", ("silu", "swish"), "silu")
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim", 128 if config["model_type"] == "qwen3" else config["hidden_size"] // heads)
    # Older configs keep the same facts under other keys.
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters", {}))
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
        "rope_frequencies": _rope_frequencies(rope, head_dim),
        "tied_head": config.get("tie_word_embeddings", False),
        "biased": tuple(biased + (["up", "down"] if config.get("mlp_bias") else [])),
    }


def _windows(config: Config) -> tuple[int, ...]:
    layers, window = config["num_hidden_layers"], config.get("sliding_window", 0)
    if config["model_type"] == "llama" or not (config["model_type"] == "mistral" or config.get("use_sliding_window")):
        return (0,) * layers
    if "layer_types" in config:
        return tuple(window * (kind == "sliding_attention") for kind in config["layer_types"])
    if config["model_type"] == "mistral":
        return (window,) * layers
    return tuple(window * (layer >= config.get("max_window_layers", 28)) for layer in range(layers))


def _rope_frequencies(rope: Config, head_dim: int) -> tuple[float, ...]:
    """Radians per position for each pair of channels."""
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
