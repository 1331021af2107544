"""The model shapes and the workloads behind the published figures."""

import hashlib
import json
import random
import string
import tempfile
from dataclasses import dataclass
from itertools import islice, product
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
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GPT_OSS = _COMMON | dict(zip(_SIZES, (2880, 2880, 24, 64, False), strict=True)) | _LONG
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
_GEMMA4 = _COMMON | dict(zip(_SIZES, (2816, 2112, 30, 256, True), strict=True)) | _LONG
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
    "qwen3-0.6b": _QWEN | dict(zip(_SIZES, (1024, 3072, 28, 128, True), strict=True)),
    "llama-3.2-1b": _LLAMA | dict(zip(_SIZES, (2048, 8192, 16, 64, True), strict=True)),
    "llama-3.1-8b": _LLAMA | dict(zip(_SIZES, (4096, 14336, 32, 128, False), strict=True)) | _LONG,
    "qwen3-30b-a3b": _QWEN | dict(zip(_SIZES, (2048, 6144, 48, 128, False), strict=True)) | _EXPERTS,
    "qwen3.5-9b": _QWEN | dict(zip(_SIZES, (4096, 12288, 32, 256, False), strict=True)) | _HYBRID,
}
SHAPES["llama-3.1-8b-int4"] = SHAPES["llama-3.1-8b"] | {"quantization_config": _INT4}
SHAPES["qwen3.5-35b-a3b-fp8"] = SHAPES["qwen3.5-9b"] | _HYBRID_EXPERTS | {"quantization_config": _FP8_BLOCKS}
SHAPES["gpt-oss-20b"], SHAPES["gemma-4-26b-a4b"] = _GPT_OSS, _GEMMA4
SHAPES["qwen3-8b"] = _QWEN | {"num_attention_heads": 32} | dict(zip(_SIZES, (4096, 12288, 36, 128, False), strict=True))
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
}
SHAPES["qwen3-embedding-0.6b"] = SHAPES["qwen3-0.6b"]
_OTHER_FILES = {"qwen3-embedding-0.6b": _LAST_TOKEN}


def write_shape(name: str, folder: Path | None = None, **changes: Any) -> Path:
    """The default folder is always the same, because vLLM's compile cache is keyed by the path."""
    folder = folder or Path(tempfile.gettempdir(), "paged-shapes", name)
    for file, content in ({"config.json": SHAPES[name] | changes} | _OTHER_FILES.get(name, {})).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    if name in _OTHER_FILES:  # vLLM does not embed without one
        write_tokenizer(folder, SHAPES[name]["vocab_size"])
    return folder


def folder_for_config(file: Path) -> Path:
    """Returns a model folder that holds this file as its config.json. The same content always gets the same folder."""
    content = file.read_bytes()
    folder = Path(tempfile.gettempdir(), "paged-shapes", hashlib.sha256(content).hexdigest()[:16])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_bytes(content)
    return folder


def write_tokenizer(folder: Path, size: int) -> None:
    """Byte-level like Llama 3's, with a word for each id, so that detokenizing costs what it really does."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ("Ġ" + "".join(letters) for letters in product(string.ascii_lowercase, repeat=4))
    pieces = [*alphabet, *islice(words, size - len(alphabet))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


@dataclass(frozen=True, slots=True)
class Workload:
    """Requests that are all submitted at once and ignore end tokens."""

    temperature: float
    sizes: list[tuple[int, int]]  # (new prompt tokens, output tokens). With no output, a request is for an embedding
    prefix: int = 0  # tokens before each prompt, which are cached before the clock starts
    shared: bool = False  # all have the same prefix
    turns: int = 1  # over HTTP, so many requests in a row are one chat, and each repeats its history

    @property
    def context(self) -> int:
        return self.prefix + max(map(sum, self.sizes))

    @property
    def embeds(self) -> bool:
        return not any(output for _, output in self.sizes)

    @property
    def counted(self) -> int:
        """Output tokens, or prompt tokens where each request has one at most."""
        return sum(prompt if output <= 1 else output for prompt, output in self.sizes)

    def prompts(self, seed: object, vocab_size: int) -> list[list[int]]:
        """Use a new seed for each run, or the prefix cache answers it."""
        rng, ids = random.Random(f"{seed} {self.sizes}"), range(10, min(30000, vocab_size))
        common = rng.choices(ids, k=self.prefix if self.shared else 0)
        return [common + rng.choices(ids, k=self.prefix - len(common) + length) for length, _ in self.sizes]

    def prefixes(self, prompts: list[list[int]]) -> list[list[int]]:
        """What to run first. Each has a token more, since a prompt's last is never taken from the cache."""
        return [prompt[: self.prefix + 1] for prompt in prompts[: 1 if self.shared else None] if self.prefix]


CHAT_TURNS = 4


def _chat_sizes(chats: int) -> list[tuple[int, int]]:
    """A turn is long with a chance of one in ten, and no chat has two that are."""
    sizes = []
    for n in range(chats * CHAT_TURNS):
        chat, turn = divmod(n, CHAT_TURNS)
        is_long = random.Random(chat).randrange(10) == turn
        sizes.append((8000 if is_long else 50 + n * 397 % 451, 100 + n * 613 % 301))
    return sizes


WORKLOADS = {
    "single": Workload(0.0, [(128, 512)]),
    "batch16": Workload(0.6, [(512, 256)] * 16),
    "mixed": Workload(0.6, [(100 + n * 397 % 925, 100 + n * 613 % 925) for n in range(256)]),
    "prefill": Workload(0.0, [(2048, 1)] * 64),
    "long": Workload(0.0, [(8000, 1)] * 8),
    "long32k": Workload(0.0, [(32000, 1)] * 2),
    "deep": Workload(0.6, [(64, 256)] * 4, prefix=30720),
    "agents": Workload(0.6, [(192, 256)] * 64, prefix=12288, shared=True),
    "chats": Workload(0.6, _chat_sizes(chats=100), turns=CHAT_TURNS),
    "embed": Workload(0.0, [(32 + n * 397 % 481, 0) for n in range(2048)]),
    "short": Workload(0.0, [(64, 64)]),
    "short16": Workload(0.0, [(64, 64)] * 16),
}
DEFAULTS = {"cuda": ["single", "batch16", "mixed", "prefill"], "cpu": ["short", "short16"]}
