"""Finds Clef's two files. Its config.json is that of a plain Qwen3.5, so only they tell the two apart."""

from pathlib import Path
from typing import NamedTuple

# The first pair is as Cloudflare publishes them, and the second as the `clef_vllm` plugin's conversions do.
HEAD_FILES = {
    "joint_head_config.json": "joint_head.safetensors",
    "clef_head/joint_head_config.json": "clef_head/joint_head.safetensors",
}


class HeadFiles(NamedTuple):
    config: Path
    weights: Path  # This file may not have been fetched.


def find_head(folder: Path) -> HeadFiles | None:
    for config, weights in HEAD_FILES.items():
        if (folder / config).exists():
            return HeadFiles(config=folder / config, weights=folder / weights)
    return None
