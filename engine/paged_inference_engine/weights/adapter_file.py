"""Reads the tensors of one LoRA adapter, as PEFT saves them, into host memory."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..api import MAX_LORA_RANK, SetupError
from ..files.adapter import ADAPTER_WEIGHTS, read_adapter_config
from ..spec.model import ModelSpec
from .checkpoint import ALL, Checkpoint, Safetensors
from .finite import cast, is_finite
from .formats import is_quantized

WRAPPER = "base_model.model."  # PEFT puts this before a module's name.
COMPARED_ROWS = 8192  # of an embedding at a time
HOST = torch.device("cpu")


class Target(NamedTuple):
    """Describes a stored matrix of the model that adapters may change."""

    inputs: int
    outputs: int
    scale: float  # The model multiplies this matrix's results by it.
    dtype: torch.dtype  # Its adapters are kept in this type.


class Pair(NamedTuple):
    """Holds an adapter's two matrices for one module, before any rank has taken its share."""

    down: Tensor  # This is A: [rank, inputs].
    up: Tensor  # This is B, times every scale: [outputs, rank].


class AdapterFile:
    def __init__(self, name: str, folder: Path, prefixes: tuple[str, ...]) -> None:
        self._name = name
        self._config = read_adapter_config(folder)
        wrapped = tuple(WRAPPER + prefix for prefix in (*prefixes, ""))
        self._tensors = Safetensors([folder / ADAPTER_WEIGHTS], (*wrapped, *prefixes), HOST)

    def rank_of(self, module: str) -> int:
        """Returns the rank of this module's pair, or 0 if the adapter leaves the module alone. It reads no values."""
        down_name, up_name = _names_of(module)
        if not (self._tensors.has(down_name) and self._tensors.has(up_name)):
            return 0
        shape = self._tensors.shape(down_name)
        rank = shape[0] if shape else 0
        if not 0 < rank <= MAX_LORA_RANK:
            raise self.refusal(f"has rank {rank}, and the most is {MAX_LORA_RANK}")
        return rank

    def read_pair(self, module: str, target: Target) -> Pair:
        down_name, up_name = _names_of(module)
        rank = self.rank_of(module)
        down_shape = self._tensors.shape(down_name)
        up_shape = self._tensors.shape(up_name)
        if down_shape != (rank, target.inputs) or up_shape != (target.outputs, rank):
            theirs = f"{list(down_shape)} and {list(up_shape)}"
            ours = [target.outputs, target.inputs]
            raise self.refusal(f"is for another model: it has {theirs} for {module}, of {ours}")
        whole_name = self._tensors.key(down_name).removeprefix(WRAPPER).removesuffix(".lora_A.weight")
        down = self._read_whole(down_name)
        up = self._read_whole(up_name) * self._config.scale(whole_name, rank) * target.scale
        if not is_finite(up):
            raise self.refusal(f"has a lora_alpha with which {module} overflows")
        return Pair(down=cast(down_name, down, target.dtype), up=cast(up_name, up, target.dtype))

    def read_replacement(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        """Returns the adapter's own version of a whole tensor in float32, if it has saved one."""
        if not self._tensors.has(name):
            return None
        if self._tensors.shape(name) != shape:
            theirs = f"{list(self._tensors.shape(name))} for {name}, of {list(shape)}"
            raise self.refusal(f"is for another model, or another number of labels: it has {theirs}")
        return self._read_whole(name)

    def check_embeddings(self, spec: ModelSpec, open_model: Callable[[], Checkpoint]) -> None:
        """Accepts the copies of the embedding and the head that PEFT may save, if they equal the model's own."""
        pair = spec.embedding, spec.head
        for name in pair:
            if name not in self._tensors.left_over(spec.ignored):
                continue
            checkpoint = open_model()
            stored = [each for each in (name, *pair) if checkpoint.has(each) and (each == name or spec.tied_head)]
            if not (stored and isinstance(checkpoint, Safetensors) and self._is_copy(name, checkpoint, stored[0])):
                remedy = "merge it into its model, and serve that"
                raise self.refusal(f"holds {self._tensors.key(name)}, which differs from the model's: {remedy}")

    def check_all_read(self, ignored: tuple[str, ...]) -> None:
        self._tensors.check_tails()
        if left := self._tensors.left_over(ignored):
            raise self.refusal(
                f"holds {self._tensors.key(left[0])}: it is for another model, or adapts what cannot be (embeddings, "
                "the head, experts). In that case merge it into its model, and serve that"
            )

    def has_unread(self, patterns: tuple[str, ...]) -> bool:
        return bool(self._tensors.unread_among(patterns))

    def refusal(self, reason: str) -> SetupError:
        return SetupError(f"the adapter {self._name!r} {reason}")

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


def _names_of(module: str) -> tuple[str, str]:
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"
