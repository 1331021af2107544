"""Reads LoRA adapters, and stacks every adapter's two matrices for each of the model's products."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..api import SetupError
from ..files.adapter import ADAPTER_WEIGHTS, read_adapter_config
from ..ops.records import LowRank
from ..spec.model import ModelSpec
from ..spec.weights import LinearSpec
from .checkpoint import ALL, Checkpoint, Safetensors
from .finite import cast
from .formats import is_quantized

WRAPPER = "base_model.model."  # PEFT puts this before a module's name.
LEAST_RANK = 16  # Ranks are padded to a power of two, and a kernel's tile is never smaller than this.
MOST_RANK = 512
COMPARED_ROWS = 8192  # of an embedding at a time


class AdapterFile:
    def __init__(self, name: str, folder: Path, prefixes: tuple[str, ...], device: torch.device) -> None:
        self._name = name
        self._config = read_adapter_config(folder)
        wrapped = tuple(WRAPPER + prefix for prefix in (*prefixes, ""))
        self._tensors = Safetensors([folder / ADAPTER_WEIGHTS], (*wrapped, *prefixes), device)
        self._used = False

    def read(self, module: str, *, inputs: int, outputs: int) -> tuple[Tensor, Tensor] | None:
        """Returns the module's full pair in float32: A, [rank, inputs], and B times the scale, [outputs, rank]."""
        down_name = f"{module}.lora_A.weight"
        up_name = f"{module}.lora_B.weight"
        if not (self._tensors.has(down_name) and self._tensors.has(up_name)):
            return None
        down = self._read_whole(down_name)
        up = self._read_whole(up_name)
        rank = len(down)
        if down.shape != (rank, inputs) or up.shape != (outputs, rank):
            theirs = f"{list(down.shape)} and {list(up.shape)}"
            raise self._refusal(f"is for another model: it has {theirs} for {module}, of {[outputs, inputs]}")
        if not 0 < rank <= MOST_RANK:
            raise self._refusal(f"has rank {rank}, and the most is {MOST_RANK}")
        self._used = True
        whole_name = self._tensors.key(down_name).removeprefix(WRAPPER).removesuffix(".lora_A.weight")
        return down, up * self._config.scale(whole_name, rank)

    def check_embeddings(self, spec: ModelSpec, checkpoint: Checkpoint) -> None:
        """Accepts the copies of the embedding and the head that PEFT may save, if they equal the model's own."""
        pair = spec.embedding, spec.head
        for name in pair:
            if name not in self._tensors.left_over(spec.ignored):
                continue
            stored = [each for each in (name, *pair) if checkpoint.has(each) and (each == name or spec.tied_head)]
            if not (stored and isinstance(checkpoint, Safetensors) and self._is_copy(name, checkpoint, stored[0])):
                remedy = "merge it into its model, and serve that"
                raise self._refusal(f"holds {self._tensors.key(name)}, which differs from the model's: {remedy}")

    def check_all_read(self, ignored: tuple[str, ...]) -> None:
        self._tensors.check_tails()
        if left := self._tensors.left_over(ignored):
            raise self._refusal(
                f"holds {self._tensors.key(left[0])}: it is for another model, or adapts what cannot be (embeddings, "
                "the head, experts). In that case merge it into its model, and serve that"
            )
        if not self._used:
            raise self._refusal("adapts nothing that this model reads text with")

    def _is_copy(self, name: str, checkpoint: Safetensors, original_name: str) -> bool:
        """A trainer may have loaded the model in 16 bits, so the copy may be rounded to either of those types."""
        shape = self._tensors.shape(name)
        if checkpoint.shape(original_name) != shape or is_quantized(checkpoint, original_name):
            return False
        for start in range(0, shape[0], COMPARED_ROWS):
            rows = (slice(start, min(start + COMPARED_ROWS, shape[0])),)
            copy = self._tensors.read(name, shape, rows)
            original = checkpoint.read(original_name, shape, rows)
            roundings = copy.dtype, torch.bfloat16, torch.float16
            if not any(torch.equal(original.to(dtype).to(copy.dtype), copy) for dtype in roundings):
                return False
        return True

    def _read_whole(self, name: str) -> Tensor:
        return self._tensors.read(name, self._tensors.shape(name), (ALL,)).float()

    def _refusal(self, reason: str) -> SetupError:
        return SetupError(f"the adapter {self._name!r} {reason}")


def open_adapters(folders: Mapping[str, Path], prefixes: tuple[str, ...], device: torch.device) -> list[AdapterFile]:
    return [AdapterFile(name, folder, prefixes, device) for name, folder in folders.items()]


def low_rank_of(
    adapters: list[AdapterFile], spec: LinearSpec, outputs: list[slice], inputs: slice, like: Tensor
) -> LowRank | None:
    """Stacks the adapters for these `outputs` of each piece and these `inputs`, with the type and device of `like`."""
    stored_outputs = {piece.name: piece.stored for piece in spec.pieces}
    pairs: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}  # by the module's name and the adapter's index
    for module, count in stored_outputs.items():
        for index, adapter in enumerate(adapters):
            if pair := adapter.read(module, inputs=spec.inputs, outputs=count):
                pairs[module, index] = pair
    if not pairs:
        return None

    largest_rank = max(len(down) for down, _ in pairs.values())
    rank = max(LEAST_RANK, 1 << (largest_rank - 1).bit_length())
    adapted = list(dict.fromkeys(module for module, _ in pairs))
    sizes = [rows.stop - rows.start for rows in outputs]
    input_count = len(range(spec.inputs)[inputs])
    downs = like.new_zeros(len(adapted), len(adapters), rank, input_count)
    ups = like.new_zeros(sum(sizes), len(adapters), rank)
    matrices = like.new_zeros(sum(sizes), dtype=torch.int32)  # Each output reads this one of `downs`.
    by_piece = zip(spec.pieces, outputs, ups.split(sizes), matrices.split(sizes), strict=True)
    for piece, rows, own_ups, own_matrices in by_piece:
        for (module, index), (down, up) in pairs.items():
            if module == piece.name:
                matrix = adapted.index(module)
                own_matrices[:] = matrix
                downs[matrix, index, : len(down)] = cast(f"{module}.lora_A", down[:, inputs], like.dtype)
                own_ups[:, index, : len(down)] = cast(f"{module}.lora_B", up[rows] * spec.scale, like.dtype)
    return LowRank(down=downs, up=ups, matrices=matrices)
