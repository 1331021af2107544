"""Stacks every adapter's two matrices for each of the model's products."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..api import SetupError
from ..files.adapter import ADAPTER_WEIGHTS, read_adapter_config
from ..ops.records import LowRank
from ..spec.weights import LinearSpec
from .checkpoint import ALL, Safetensors

WRAPPER = "base_model.model."  # what PEFT puts before a module's name
LEAST_RANK, MOST_RANK = 16, 512  # ranks are padded to a power of two, and a kernel's tile is never smaller


class AdapterFile:
    def __init__(self, name: str, folder: Path, prefixes: tuple[str, ...], device: torch.device) -> None:
        self._name, self._config = name, read_adapter_config(folder)
        wrapped = tuple(WRAPPER + prefix for prefix in (*prefixes, ""))
        self._tensors = Safetensors([folder / ADAPTER_WEIGHTS], (*wrapped, *prefixes), device)
        self._used = False

    def read(self, module: str, *, inputs: int, outputs: int) -> tuple[Tensor, Tensor] | None:
        """Whole, in float32: [rank, inputs], and [outputs, rank] with the adapter's scale."""
        tensors, names = self._tensors, [f"{module}.lora_{half}.weight" for half in "AB"]
        if not all(map(tensors.has, names)):
            return None
        down, up = (tensors.read(name, tensors.shape(name), (ALL,)).float() for name in names)
        rank = len(down)
        if (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
            theirs = f"{list(down.shape)} and {list(up.shape)}"
            raise self._refusal(f"is for another model: it has {theirs} for {module}, of {[outputs, inputs]}")
        if not 0 < rank <= MOST_RANK:
            raise self._refusal(f"has rank {rank}, and the most is {MOST_RANK}")
        if not (down.isfinite().all() and up.isfinite().all()):
            raise self._refusal(f"has values for {module} that are not finite")
        self._used = True
        whole_name = tensors.key(names[0]).removeprefix(WRAPPER).removesuffix(".lora_A.weight")
        return down, up * self._config.scale(whole_name, rank)

    def check_all_read(self, ignored: tuple[str, ...]) -> None:
        if left := self._tensors.left_over(ignored):
            raise self._refusal(
                f"holds {left[0]}: it is for another model, or adapts what cannot be (embeddings, the head, experts). "
                "In that case merge it into its model, and serve that"
            )
        if not self._used:
            raise self._refusal("adapts nothing that this model reads text with")

    def _refusal(self, reason: str) -> SetupError:
        return SetupError(f"the adapter {self._name!r} {reason}")


def open_adapters(folders: Mapping[str, Path], prefixes: tuple[str, ...], device: torch.device) -> list[AdapterFile]:
    return [AdapterFile(name, folder, prefixes, device) for name, folder in folders.items()]


def low_rank_of(
    adapters: list[AdapterFile], spec: LinearSpec, outputs: list[slice], inputs: slice, like: Tensor
) -> LowRank | None:
    """For these `outputs` of each piece and these `inputs`, with the type and device of `like`."""
    stored = {piece.name: piece.stored for piece in spec.pieces}
    found = {
        (name, index): pair
        for name, size in stored.items()
        for index, adapter in enumerate(adapters)
        if (pair := adapter.read(name, inputs=spec.inputs, outputs=size))
    }
    if not found:
        return None
    rank = max(LEAST_RANK, *(1 << (len(down) - 1).bit_length() for down, _ in found.values()))
    adapted = list(dict.fromkeys(name for name, _ in found))
    sizes = [rows.stop - rows.start for rows in outputs]
    downs = like.new_zeros(len(adapted), len(adapters), rank, len(range(spec.inputs)[inputs]))
    ups, matrices = like.new_zeros(sum(sizes), len(adapters), rank), like.new_zeros(sum(sizes), dtype=torch.int32)
    for piece, rows, own_ups, own_matrices in zip(
        spec.pieces, outputs, ups.split(sizes), matrices.split(sizes), strict=True
    ):
        for (name, index), (down, up) in found.items():
            if name == piece.name:
                own_matrices[:] = matrix = adapted.index(name)
                downs[matrix, index, : len(down)] = down[:, inputs]
                own_ups[:, index, : len(down)] = up[rows] * spec.scale
    return LowRank(down=downs, up=ups, matrices=matrices)
