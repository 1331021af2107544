"""Tiny models of the families that read an image whole, and what Transformers' own processors make of images."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from tests.checkpoints import GEMMA4_MOE, IMAGE_TOKEN, SIGLIP, tiny_checkpoint

COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
QWEN_TOWER = {"depth": 3, "hidden_size": 48, "intermediate_size": 80, "num_heads": 2, "patch_size": 2}
QWEN_TOWER |= {"out_hidden_size": 96}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 25}
QWEN3_VL_TOWER = QWEN3_TOWER | {"deepstack_visual_indexes": [0, 2]}
QWEN_PROCESSOR = COLOURS | {"patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 800}}
TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 2}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 210}
GEMMA4_PROCESSOR = {"patch_size": 2, "max_soft_tokens": 70}


@dataclass(frozen=True)
class Seer:
    family: str
    vision: dict
    processor: dict
    text: dict = field(default_factory=dict)
    outer: dict = field(default_factory=dict)

    @property
    def outer_keys(self):
        token_key = "image_token_index" if self.family in ("gemma3", "mistral3") else "image_token_id"
        return {"vision_config": self.vision, token_key: IMAGE_TOKEN} | self.outer

    def save(self, folder, **overrides):
        from safetensors.torch import load_file, save_file

        tiny_checkpoint(folder, self.family, outer=self.outer_keys, **self.text | overrides)
        # Transformers would take an image token in a reply for part of an image. With a logit of 0, it is not chosen.
        weights = load_file(Path(folder, "model.safetensors"))
        for key, weight in weights.items():
            if key.endswith(("lm_head.weight", "embed_tokens.weight")):
                weight[IMAGE_TOKEN] = 0
        save_file(weights, Path(folder, "model.safetensors"))
        Path(folder, "preprocessor_config.json").write_text(json.dumps(self.processor))
        return Path(folder)


SEERS = {
    "qwen3_5": Seer("qwen3_5", QWEN3_TOWER, QWEN_PROCESSOR),
    "qwen3_5_moe": Seer("qwen3_5_moe", QWEN3_TOWER, QWEN_PROCESSOR),
    "qwen3_vl": Seer("qwen3_vl", QWEN3_VL_TOWER, QWEN_PROCESSOR),
    "qwen3_vl_moe": Seer("qwen3_vl_moe", QWEN3_VL_TOWER, QWEN_PROCESSOR),
    "qwen2_5_vl": Seer(
        "qwen2_5_vl",
        QWEN_TOWER | {"window_size": 12, "fullatt_block_indexes": [1]},
        {"patch_size": 2, "min_pixels": 64, "max_pixels": 800},
    ),
    # An image has 25 tokens, which are more than the decoder's window.
    "gemma3": Seer(
        "gemma3",
        SIGLIP | {"image_size": 20, "patch_size": 2, "vision_use_head": False},
        COLOURS | {"size": {"height": 20, "width": 20}},
        outer={"mm_tokens_per_image": 25},
    ),
    "gemma4_small": Seer("gemma4", GEMMA4_TOWER | {"use_clipped_linears": True}, GEMMA4_PROCESSOR, {"pad_token_id": 4}),
    "gemma4_large": Seer(
        "gemma4",
        GEMMA4_TOWER | {"standardize": True},
        GEMMA4_PROCESSOR,
        GEMMA4_MOE | {"num_kv_shared_layers": 0, "use_bidirectional_attention": "vision"},
    ),
    "gemma4_unified": Seer(
        "gemma4_unified",
        {"patch_size": 2, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 70},
        GEMMA4_PROCESSOR,
    ),
    "mistral3": Seer(
        "mistral3",
        TOWER | {"model_type": "pixtral", "image_size": 28, "hidden_act": "silu"},
        COLOURS | {"patch_size": 2, "size": {"longest_edge": 28}},
        outer={"multimodal_projector_bias": True},
    ),
}


def processed(folder, pictures, **overrides):
    """Returns the arguments that the model's Pillow processor makes of the pictures, for Transformers' `forward`."""
    import transformers

    config = json.loads((folder / "config.json").read_text())
    family = config["model_type"]
    settings = json.loads((folder / "preprocessor_config.json").read_text()) | overrides
    if family.startswith("qwen"):
        processor = transformers.Qwen2VLImageProcessorPil(**settings)
    elif family == "gemma3":
        processor = transformers.Gemma3ImageProcessorPil(**settings)
    elif family == "gemma4":
        processor = transformers.Gemma4ImageProcessorPil(**settings)
    elif family == "gemma4_unified":  # Its own processor needs torchvision. It makes one patch of each token's square.
        whole_squares = {"patch_size": 3 * settings["patch_size"], "pooling_kernel_size": 1}
        processor = transformers.Gemma4ImageProcessorPil(**settings | whole_squares)
    else:  # PixtralProcessor, which needs torchvision, rounds to whole tokens in this way.
        whole_tokens = {"patch_size": config["spatial_merge_size"] * settings["patch_size"]}
        processor = transformers.PixtralImageProcessorPil(**settings | whole_tokens)
    inputs = processor(pictures, return_tensors="pt")
    return {key: value for key, value in inputs.items() if key not in ("num_crops", "num_soft_tokens_per_image")}


def seeing_forward(model, tokens, inputs):
    """Runs Transformers' model on [1, position] tokens, whose image tokens all belong to those processed images."""
    family = model.config.model_type
    is_image = (tokens == model.config.image_token_id).long()
    inputs = {key: value.to(model.device) for key, value in inputs.items()}
    if family == "gemma4_unified":
        return model(tokens, attention_mask=_masks_of_gemma4(model, is_image), **inputs)
    if family == "mistral3":
        return model(tokens, **inputs)
    return model(tokens, **inputs, **{"token_type_ids" if family == "gemma3" else "mm_token_type_ids": is_image})


def _masks_of_gemma4(model, is_image):
    """Without a static cache, Transformers lets all the unified model's layers look ahead. Google's code does not."""
    import torch
    from transformers.models.gemma4 import modeling_gemma4

    return modeling_gemma4.create_masks_for_vision_model(
        config=model.config.text_config,
        inputs_embeds=torch.zeros(*is_image.shape, 1, dtype=model.dtype, device=model.device),
        attention_mask=None,
        cache=None,
        position_ids=torch.arange(is_image.shape[1], device=model.device)[None],
        block_sequence_ids=modeling_gemma4.get_block_sequence_ids_for_mask(is_image, model.device),
    )
