"""Tensors by name, from safetensors files or at random. Only the part that a rank asks for is read."""

import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..api import SetupError
from .shards import INDEX, shard_names

Part = tuple[slice, ...]


class Checkpoint:
    def __init__(self, folder: Path, device: torch.device) -> None:
        names = shard_names(folder / INDEX if (folder / INDEX).exists() else None)
        self._device = device
        self._places: dict[str, tuple[Path, str]] = {}
        for path in (folder / name for name in names):
            try:
                with safe_open(path, "pt") as file:
                    keys = file.keys()
            except (OSError, SafetensorError) as error:
                raise SetupError(f"cannot read {path} ({error}); weights must be safetensors files") from error
            # A checkpoint saved from the bare model, as GPT-2's was, has no prefix.
            self._places |= {key.removeprefix("model.").removeprefix("transformer."): (path, key) for key in keys}

    def has(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        if name not in self._places:
            raise SetupError(f"the checkpoint lacks the weight {name}")
        path, key = self._places[name]
        with safe_open(path, "pt") as file:  # mapped anew each time, so that pages already used leave our memory
            stored = file.get_slice(key)
            if tuple(stored.get_shape()) != shape:
                raise SetupError(f"{key} has shape {stored.get_shape()}, but config.json implies {list(shape)}")
            return stored[part].to(self._device, copy=True)


class RandomCheckpoint:
    """Weights scaled so that activations stay near 1, the same in every process."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        generator = self._generator.manual_seed(zlib.crc32(name.encode()))
        mean, spread = (0.0, shape[1] ** -0.5) if len(shape) == 2 else (float(name.endswith("weight")), 0.02)
        weight = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
        return weight.normal_(mean, spread, generator=generator)[part]
