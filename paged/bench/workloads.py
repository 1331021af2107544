"""The model shapes and the workloads behind the published figures."""

import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim", "tie_word_embeddings"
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
_HYBRID = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "num_key_value_heads": 4,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
}

# Each is a config.json, run with random weights. Speed does not depend on what a model has learned, once its routing
# is even.
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": _QWEN | dict(zip(_SIZES, (1024, 3072, 28, 128, True), strict=True)),
    "llama-3.2-1b": _LLAMA | dict(zip(_SIZES, (2048, 8192, 16, 64, True), strict=True)),
    "llama-3.1-8b": _LLAMA | dict(zip(_SIZES, (4096, 14336, 32, 128, False), strict=True)),
    "qwen3-30b-a3b": _QWEN | dict(zip(_SIZES, (2048, 6144, 48, 128, False), strict=True)) | _EXPERTS,
    "qwen3.5-9b": _QWEN | dict(zip(_SIZES, (4096, 12288, 32, 256, False), strict=True)) | _HYBRID,
}


def write_shape(name: str, folder: Path | None = None, **changes: Any) -> Path:
    """The default folder is always the same, because vLLM's compile cache is keyed by the path."""
    folder = folder or Path(tempfile.gettempdir(), "paged-shapes", name)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[name] | changes))
    return folder


@dataclass(frozen=True, slots=True)
class Workload:
    """Requests that are all submitted at once and ignore end tokens."""

    temperature: float
    sizes: list[tuple[int, int]]  # (prompt tokens, output tokens)

    @property
    def counted(self) -> int:
        """Output tokens, or prompt tokens where each request stops at its first."""
        return sum(prompt if output == 1 else output for prompt, output in self.sizes)

    def prompts(self, seed: object, vocab_size: int) -> list[list[int]]:
        """Use a new seed for each run, or the prefix cache answers it."""
        rng = random.Random(f"{seed} {self.sizes}")
        return [rng.choices(range(10, min(30000, vocab_size)), k=length) for length, _ in self.sizes]


WORKLOADS = {
    "single": Workload(0.0, [(128, 512)]),
    "batch16": Workload(0.6, [(512, 256)] * 16),
    "mixed": Workload(0.6, [(100 + n * 397 % 925, 100 + n * 613 % 925) for n in range(256)]),
    "prefill": Workload(0.0, [(2048, 1)] * 64),
    "long": Workload(0.0, [(8000, 1)] * 8),
    "short": Workload(0.0, [(64, 64)]),
    "short16": Workload(0.0, [(64, 64)] * 16),
}
DEFAULTS = {"cuda": ["single", "batch16", "mixed", "prefill"], "cpu": ["short", "short16"]}
