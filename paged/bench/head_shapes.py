"""The shapes of the separate draft heads behind the published figures. Each is named after its model's shape."""

import json
import tempfile
from pathlib import Path
from typing import Any

from .shapes import SHAPES

_ASSISTANT_LAYERS = {
    "hidden_size": 1024,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 4,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    "vocab_size_per_layer_input": 0,
}
HEAD_SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-8b-dflash": SHAPES["qwen3-8b"]
    | {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": 5,
        "num_target_layers": 36,
        "block_size": 16,
        "dflash_config": {"mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]},
    },
    "gpt-oss-20b-eagle3": {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": 2880,
        "intermediate_size": 17280,
        "num_hidden_layers": 1,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 4096,
        "vocab_size": 201088,
        "draft_vocab_size": 32000,
        "tie_word_embeddings": False,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 11, 21]},
    },
    "gemma-4-31b-assistant": {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "dtype": "bfloat16",
        "backbone_hidden_size": SHAPES["gemma-4-31b"]["hidden_size"],
        "tie_word_embeddings": True,
        "text_config": SHAPES["gemma-4-31b"] | _ASSISTANT_LAYERS,
    },
}


def write_head_shape(name: str) -> Path:
    """The folder never changes, because vLLM keys its compile cache by the path."""
    folder = Path(tempfile.gettempdir(), "paged-shapes", name)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(HEAD_SHAPES[name]))
    return folder
