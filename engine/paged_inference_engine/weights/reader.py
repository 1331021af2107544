"""Reads this rank's share of each weight, in the engine's precision, and fuses the matrices that run as one."""

from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import Generic, Self

import torch
from torch import Tensor

from ..api import SetupError
from ..machine.group import Group
from ..ops.interface import Ops
from ..ops.records import Code, Linear, Norm, Packed
from ..ops.weight import Weight
from ..spec.weights import LinearSpec, NormSpec, Piece
from .adapter_stacks import NO_ROOM, AdapterRoom, AdapterStacks
from .checkpoint import ALL, Checkpoint, Slices
from .finite import cast
from .matrices import Matrices


@dataclass(frozen=True, slots=True, kw_only=True)
class Reader(Generic[Packed]):
    matrices: Matrices
    ops: Ops[Packed]
    group: Group
    code: Code  # what `pack` makes of a plain matrix
    adapters: AdapterRoom = NO_ROOM
    expert_parallel: bool = False  # This rank reads some routed experts whole, and not a slice of each.

    @property
    def checkpoint(self) -> Checkpoint:
        return self.matrices.checkpoint

    @property
    def dtype(self) -> torch.dtype:
        return self.matrices.dtype

    @property
    def unquantized(self) -> Self:
        """Returns a reader that leaves plain matrices plain, whatever --quantization says."""
        return replace(self, code="float")

    @property
    def unsplit(self) -> Self:
        """Returns a reader that does not split weights among ranks."""
        return replace(self, group=Group(self.group.device))

    def tensor(self, name: str, shape: tuple[int, ...], part: Slices = (ALL,)) -> Tensor:
        """Reads that part of a tensor in the engine's precision."""
        return cast(name, self.plain(name, shape, part), self.dtype)

    def exact(self, name: str, shape: tuple[int, ...], part: Slices = (ALL,)) -> Tensor:
        """Reads that part of a tensor in float32, whatever the engine's precision."""
        return self.plain(name, shape, part).float()

    def small(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Reads all of a small tensor, such as a norm's gains, which is never packed."""
        return self.as_small(self.tensor(name, shape))

    def as_small(self, values: Tensor) -> Tensor:
        """Rounds to the engine's precision. A CPU then gets float32, or it would convert the tensor in every step."""
        values = values.to(self.dtype)
        return values.float() if values.is_cpu else values

    def norm(self, spec: NormSpec) -> Norm:
        if not spec.has_gains:
            return Norm(gain=self.as_small(torch.ones(spec.width, device=self.group.device)), bias=None, eps=spec.eps)
        if spec.gains_from_zero:  # The sum needs more bits than the stored gains have.
            return Norm(gain=1 + self.exact(f"{spec.name}.weight", (spec.width,)), bias=None, eps=spec.eps)
        bias = self.small(f"{spec.name}.bias", (spec.width,)) if spec.layer_norm else None
        gain = self.small(f"{spec.name}.weight", (spec.width,))
        return Norm(gain=gain, bias=bias, eps=spec.eps, replaces_input=spec.replaces_input)

    def share_of(self, piece: Piece) -> slice:
        """Returns the stored outputs of a piece that this rank holds."""
        return self.group.share(piece.count, piece.first, shares=piece.shares(self.group.size))

    def split_outputs(self, spec: LinearSpec) -> Linear[Weight]:
        """Reads this rank's share of each piece's outputs (column parallelism)."""
        outputs = [self.share_of(piece) for piece in spec.pieces]
        return self._linear(spec, outputs=outputs, inputs=ALL, bias=spec.bias)

    def split_inputs(self, spec: LinearSpec) -> Linear[Weight]:
        """Reads this rank's share of the inputs (row parallelism). Results are summed, so one rank has the bias."""
        outputs = [slice(piece.first, piece.first + piece.count) for piece in spec.pieces]
        inputs = self.group.share(spec.inputs)
        return self._linear(spec, outputs=outputs, inputs=inputs, bias=spec.bias and self.group.leads)

    def prepare(self, weight: Weight) -> Packed:
        return self.ops.prepare(weight.change(Tensor.contiguous), self.code)

    def pack(self, layer: Linear[Weight]) -> Linear[Packed]:
        more = tuple(map(self.prepare, layer.more))
        return Linear(
            self.prepare(layer.weight), bias=layer.bias, scale=layer.scale, low_rank=layer.low_rank, more=more
        )

    def plain(self, name: str, shape: tuple[int, ...], part: Slices) -> Tensor:
        """Reads that part of a tensor in the type that it is stored in."""
        if self.matrices.is_quantized(name):
            raise SetupError(f"{name} is quantised, which is supported only for the layers' products and the head")
        return self.checkpoint.read(name, shape, part)

    def _linear(self, spec: LinearSpec, *, outputs: list[slice], inputs: slice, bias: bool) -> Linear[Weight]:
        weights = []
        biases = []
        for piece, rows in zip(spec.pieces, outputs, strict=True):
            shape = piece.stored, spec.inputs
            weights.append(self.matrices.read(f"{piece.name}.weight", shape, rows, inputs, transposed=spec.transposed))
            if bias:
                biases.append(self.tensor(f"{piece.name}.bias", (piece.stored,), (rows,)))
        first, *more = _fused(weights)
        like = self.as_small(first.codes.new_empty(0, dtype=self.dtype))
        low_rank = self.adapters.stacks_for(spec, outputs, inputs, like=like)
        joined_bias = torch.cat(biases) if bias else None
        return Linear(first, bias=joined_bias, scale=spec.scale, low_rank=low_rank, more=tuple(more))


def with_outputs(layer: Linear[Weight], outputs: Tensor) -> Linear[Weight]:
    """Returns a layer that has these of the given layer's outputs, in this order."""
    bias = None if layer.bias is None else layer.bias[outputs]
    low_rank = layer.low_rank.with_outputs(outputs) if isinstance(layer.low_rank, AdapterStacks) else None
    starts = outputs.new_tensor(list(accumulate((weight.outputs for weight in layer.weights), initial=0)))
    owner_of_each = torch.bucketize(outputs, starts, right=True) - 1  # which of the layer's matrices holds it
    owners, counts = owner_of_each.unique_consecutive(return_counts=True)
    runs = zip(owners.tolist(), outputs.split(counts.tolist()), strict=True)
    first, *more = _fused([layer.weights[owner].rows(rows - starts[owner]) for owner, rows in runs])
    return Linear(first, bias=bias, scale=layer.scale, low_rank=low_rank, more=tuple(more))


def _fused(weights: list[Weight]) -> list[Weight]:
    """Joins neighbours of one form, so that they run as one matrix."""
    return [Weight.joined(list(alike), torch.cat) for _, alike in groupby(weights, lambda weight: weight.form)]
