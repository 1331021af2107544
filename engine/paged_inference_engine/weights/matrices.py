"""A checkpoint's matrices, each in the format that it is stored in."""

from dataclasses import dataclass

import torch

from ..api import SetupError
from ..files.quantization import Quantization
from ..ops.weight import Weight
from .checkpoint import ALL, Checkpoint, RandomWeights, Safetensors
from .formats import Shape, is_quantized, random_quantized, read_quantized


@dataclass(frozen=True, slots=True, kw_only=True)
class Matrices:
    checkpoint: Checkpoint
    quantization: Quantization | None
    prefixes: tuple[str, ...]
    dtype: torch.dtype  # for plain ones

    def has(self, name: str) -> bool:
        return self.checkpoint.has(name) or self.is_quantized(name)

    def is_quantized(self, name: str) -> bool:
        """As stored."""
        return isinstance(self.checkpoint, Safetensors) and is_quantized(self.checkpoint, name)

    def read(
        self, name: str, shape: Shape, outputs: slice = ALL, inputs: slice = ALL, *, transposed: bool = False
    ) -> Weight:
        """`transposed` is how a plain one is stored. Quantising turns it the usual way round."""
        experts = [ALL] * len(shape[:-2])
        if transposed and self.checkpoint.has(name):
            if self.is_quantized(name):
                raise SetupError(f"{name} is quantised and transposed, which is not supported")
            stored = self.checkpoint.read(name, (*shape[:-2], shape[-1], shape[-2]), (*experts, inputs, outputs))
            return Weight(stored.mT.to(self.dtype))
        whole = self._quantized(name, shape)
        if whole is None:
            return Weight(self.checkpoint.read(name, shape, (*experts, outputs, inputs)).to(self.dtype))
        if any((edge or 0) % whole.inputs_per_code for edge in (inputs.start, inputs.stop)):
            raise SetupError(f"--tp would split a byte of {name}: choose fewer ranks")
        return whole.rows(outputs).columns(inputs)

    def _quantized(self, name: str, shape: Shape) -> Weight | None:
        checkpoint, quantization = self.checkpoint, self.quantization
        if isinstance(checkpoint, RandomWeights) and quantization:
            scheme = quantization.scheme_of([prefix + name.removesuffix(".weight") for prefix in (*self.prefixes, "")])
            return random_quantized(checkpoint, scheme, name, shape) if scheme else None
        if isinstance(checkpoint, Safetensors) and is_quantized(checkpoint, name):
            if quantization is None:
                raise SetupError(f"{name} is quantised, but config.json has no quantization_config to say how")
            return read_quantized(checkpoint, quantization, name, shape)
        return None
