"""A tiny Clef, and Cloudflare's own code to judge by. The package `clef-finetune` carries a copy of their file."""

import hashlib
import json
from pathlib import Path
from types import SimpleNamespace

from tokenizers import Tokenizer

from tests.checkpoints import IMAGE_TOKEN, tiny_checkpoint
from tests.seers import SEERS, processed

CLOUDFLARES_FILE = "0e304cf7c6500e8bb59bef7e2afd2c6373f82596dfb3b57d1aa93c175e2dc3a3"
HEAD = {"width": 48, "routing_layers": 2, "layers": 2, "heads": 3, "feedforward": 80}


def cloudflare():
    from clef_finetune._vendor import joint_schema_model

    assert hashlib.sha256(Path(joint_schema_model.__file__).read_bytes()).hexdigest() == CLOUDFLARES_FILE
    return joint_schema_model


def tiny_clef(folder, head_folder=".", *, sees=False):
    """Every parameter of the head is moved from where it starts: zeros and ones would hide mistakes."""
    import torch
    from safetensors.torch import save_file

    if sees:
        SEERS["qwen3_5"].save(folder, max_position_embeddings=32768)
    else:
        tiny_checkpoint(folder, "qwen3_5", max_position_embeddings=32768)
    config, generator = HEAD | {"hidden_size": 96}, torch.Generator().manual_seed(1)
    head = cloudflare().JointSchemaHead(**config)
    for name, parameter in head.named_parameters():
        is_gain, spread = parameter.dim() == 1 and name.endswith("weight"), 0.15 if parameter.dim() else 0.3
        parameter.data.normal_(1.0 if is_gain or not parameter.dim() else 0.0, spread, generator=generator)
    (folder / head_folder).mkdir(exist_ok=True)
    (folder / head_folder / "joint_head_config.json").write_text(json.dumps(config))
    save_file(head.state_dict(), folder / head_folder / "joint_head.safetensors")
    return folder


def clef_oracle(folder, head_folder="."):
    import torch
    from safetensors.torch import load_file
    from transformers import Qwen3_5ForConditionalGeneration

    head = cloudflare().JointSchemaHead(**json.loads((folder / head_folder / "joint_head_config.json").read_text()))
    head.load_state_dict(load_file(folder / head_folder / "joint_head.safetensors"))
    backbone = Qwen3_5ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    return cloudflare().ClefModel(backbone, head).requires_grad_(False).eval()


def answering(folder, head_folder=".", dtype=None):
    """Cloudflare's function from a request's body to its reply."""
    model, tokenizer = clef_oracle(folder, head_folder).to(dtype), Tokenizer.from_file(str(folder / "tokenizer.json"))

    def encode(text, add_special_tokens):
        return SimpleNamespace(input_ids=tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def processor(text, images, **_):
        """Stands in for Qwen's whole processor, which needs torchvision."""
        import torch

        inputs = processed(folder, images)
        first, *rest = text[0].split("<|image_pad|>")
        counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
        expanded = first + "".join("<|image_pad|>" * count + after for count, after in zip(counts, rest, strict=True))
        tokens = torch.tensor([encode(expanded, False).input_ids])
        return inputs | {"input_ids": tokens, "mm_token_type_ids": (tokens == IMAGE_TOKEN).long()}

    encode.pad_token_id = 0
    processor.tokenizer = encode
    return lambda body, **options: cloudflare().systemone(model, processor, body, **options)
