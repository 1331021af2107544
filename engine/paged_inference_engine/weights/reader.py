"""Reads this rank's share of each weight, in the engine's precision, and fuses the matrices that run as one."""

from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import Generic

import torch
from torch import Tensor

from ..api import SetupError
from ..machine.group import Group
from ..ops.interface import Ops
from ..ops.records import Code, Linear, Norm, Packed
from ..ops.weight import Weight
from ..spec.weights import LinearSpec, NormSpec
from .adapters import AdapterFile, low_rank_of
from .checkpoint import ALL, Checkpoint, Slices
from .matrices import Matrices


@dataclass(frozen=True, slots=True, kw_only=True)
class Reader(Generic[Packed]):
    matrices: Matrices
    ops: Ops[Packed]
    group: Group
    code: Code  # what `pack` makes of a plain matrix
    adapters: list[AdapterFile] = field(default_factory=list)

    @property
    def checkpoint(self) -> Checkpoint:
        return self.matrices.checkpoint

    @property
    def dtype(self) -> torch.dtype:
        return self.matrices.dtype

    def tensor(self, name: str, shape: tuple[int, ...], part: Slices = (ALL,)) -> Tensor:
        return self.plain(name, shape, part).to(self.dtype)

    def exact(self, name: str, shape: tuple[int, ...], part: Slices = (ALL,)) -> Tensor:
        """In float32, whatever the engine's precision."""
        return self.plain(name, shape, part).float()

    def small(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Whole, and never packed."""
        return self.as_small(self.tensor(name, shape))

    def as_small(self, values: Tensor) -> Tensor:
        """A CPU gets float32, or it would widen the tensor again in every step."""
        values = values.to(self.dtype)
        return values.float() if values.is_cpu else values

    def norm(self, spec: NormSpec) -> Norm:
        if spec.gains_from_zero:  # the sum needs more bits than the stored gains have
            return Norm(gain=1 + self.exact(f"{spec.name}.weight", (spec.width,)), bias=None, eps=spec.eps)
        bias = self.small(f"{spec.name}.bias", (spec.width,)) if spec.layer_norm else None
        gain = self.small(f"{spec.name}.weight", (spec.width,))
        return Norm(gain=gain, bias=bias, eps=spec.eps, replaces_input=spec.replaces_input)

    def split_outputs(self, spec: LinearSpec) -> Linear[Weight]:
        """This rank's share of each piece's outputs."""
        return self._linear(spec, [self.group.share(piece.count, piece.first) for piece in spec.pieces], ALL, spec.bias)

    def split_inputs(self, spec: LinearSpec) -> Linear[Weight]:
        """This rank's share of the inputs. The ranks' results are summed, so only one of them adds the bias."""
        outputs = [slice(piece.first, piece.first + piece.count) for piece in spec.pieces]
        return self._linear(spec, outputs, self.group.share(spec.inputs), spec.bias and self.group.leads)

    def prepare(self, weight: Weight) -> Packed:
        return self.ops.prepare(weight.change(Tensor.contiguous), self.code)

    def pack(self, layer: Linear[Weight]) -> Linear[Packed]:
        more = tuple(map(self.prepare, layer.more))
        return Linear(self.prepare(layer.weight), layer.bias, layer.scale, layer.low_rank, more)

    def plain(self, name: str, shape: tuple[int, ...], part: Slices) -> Tensor:
        """In the type that it is stored in."""
        if self.matrices.is_quantized(name):
            raise SetupError(f"{name} is quantised, which is supported only for the layers' products and the head")
        return self.checkpoint.read(name, shape, part)

    def _linear(self, spec: LinearSpec, outputs: list[slice], inputs: slice, bias: bool) -> Linear[Weight]:
        weights, biases = [], []
        for piece, rows in zip(spec.pieces, outputs, strict=True):
            name, shape = f"{piece.name}.weight", (piece.stored, spec.inputs)
            weights.append(self.matrices.read(name, shape, rows, inputs, transposed=spec.transposed))
            if bias:
                biases.append(self.tensor(f"{piece.name}.bias", (piece.stored,), (rows,)))
        first, *more = _fused(weights)
        like = self.as_small(first.codes.new_empty(0, dtype=self.dtype))
        low_rank = low_rank_of(self.adapters, spec, outputs, inputs, like=like)
        return Linear(first, torch.cat(biases) if bias else None, spec.scale, low_rank, tuple(more))


def with_outputs(layer: Linear[Weight], outputs: Tensor) -> Linear[Weight]:
    """These of its outputs, in this order."""
    bias, low_rank = None if layer.bias is None else layer.bias[outputs], layer.low_rank
    if low_rank:
        low_rank = replace(low_rank, up=low_rank.up[outputs], matrices=low_rank.matrices[outputs])
    starts = outputs.new_tensor(list(accumulate((weight.outputs for weight in layer.weights), initial=0)))
    owners, counts = (torch.bucketize(outputs, starts, right=True) - 1).unique_consecutive(return_counts=True)
    runs = zip(owners.tolist(), outputs.split(counts.tolist()), strict=True)
    first, *more = _fused([layer.weights[owner].rows(rows - starts[owner]) for owner, rows in runs])
    return Linear(first, bias, layer.scale, low_rank, tuple(more))


def _fused(weights: list[Weight]) -> list[Weight]:
    """Neighbours of one form run as one matrix."""
    return [Weight.joined(list(alike), torch.cat) for _, alike in groupby(weights, lambda weight: weight.form)]
