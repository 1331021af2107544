"""Reads a checkpoint's matrices, each in the format that it is stored in."""

from dataclasses import dataclass, field

import torch

from ..api import SetupError
from ..files.quantization import Quantization
from ..ops.weight import Weight
from .checkpoint import ALL, Checkpoint, RandomWeights, Safetensors
from .finite import cast
from .formats import Shape, is_quantized, random_quantized, read_quantized


@dataclass(frozen=True, slots=True, kw_only=True)
class Matrices:
    checkpoint: Checkpoint
    quantization: Quantization | None
    prefixes: tuple[str, ...]
    dtype: torch.dtype  # for matrices that are not quantised
    already_read: dict[str, Weight] = field(default_factory=dict)  # whole matrices that cannot be read on their own

    def has(self, name: str) -> bool:
        return self.checkpoint.has(name) or self.is_quantized(name)

    def is_quantized(self, name: str) -> bool:
        """Says whether the checkpoint stores the matrix quantised."""
        return isinstance(self.checkpoint, Safetensors) and is_quantized(self.checkpoint, name)

    def is_transposed(self, name: str, shape: Shape) -> bool:
        """Says whether a stored matrix has that shape only with its last two dimensions swapped."""
        if not (isinstance(self.checkpoint, Safetensors) and self.checkpoint.has(name)) or shape[-1] == shape[-2]:
            return False
        return self.checkpoint.shape(name) == (*shape[:-2], shape[-1], shape[-2])

    def read(
        self,
        name: str,
        shape: Shape,
        outputs: slice = ALL,
        inputs: slice = ALL,
        *,
        transposed: bool = False,
        experts: slice = ALL,
    ) -> Weight:
        """Reads those outputs and inputs, and of a stack only those experts.

        With `transposed`, the matrix is stored as [inputs, outputs].
        """
        stack = [experts] * len(shape[:-2])
        transposed = transposed and self.checkpoint.has(name)  # Packed layouts have other names, and their own order.
        if transposed and not self.is_quantized(name):
            stored_shape = *shape[:-2], shape[-1], shape[-2]
            stored = self.checkpoint.read(name, stored_shape, (*stack, inputs, outputs))
            return Weight(cast(name, stored.mT, self.dtype))
        whole = self._quantized(name, shape, transposed=transposed)
        if whole is None:
            stored = self.checkpoint.read(name, shape, (*stack, outputs, inputs))
            return Weight(cast(name, stored, self.dtype))
        if any((edge or 0) % whole.inputs_per_code for edge in (inputs.start, inputs.stop)):
            raise SetupError(f"--tp would split a byte of {name}: choose fewer ranks")
        if experts != ALL:  # A view would keep the other ranks' experts in memory.
            whole = whole.change(lambda each: each[experts].clone())
        return whole.rows(outputs).columns(inputs)

    def _quantized(self, name: str, shape: Shape, *, transposed: bool) -> Weight | None:
        if name in self.already_read:
            return self.already_read[name]
        checkpoint = self.checkpoint
        quantization = self.quantization
        if isinstance(checkpoint, RandomWeights) and quantization:
            scheme = quantization.scheme_of([prefix + name.removesuffix(".weight") for prefix in (*self.prefixes, "")])
            return random_quantized(checkpoint, scheme, name, shape) if scheme else None
        if isinstance(checkpoint, Safetensors) and is_quantized(checkpoint, name):
            if quantization is None:
                raise SetupError(f"{name} is quantised, but config.json has no quantization_config to say how")
            return read_quantized(checkpoint, quantization, name, shape, transposed=transposed)
        return None
