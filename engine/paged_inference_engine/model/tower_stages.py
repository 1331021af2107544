"""Runs the stages that a vision tower's stem and projector are made of, and the products and norms of its layers.

Values have the shape [tile, image token, patch, width]. An image token's patches are in row-major order, and once they
are joined or pooled it has only one. A stage with weights first converts its input to their type.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isqrt
from typing import Any, Protocol, Self, assert_never

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.interface import Ops
from ..ops.records import Linear, Norm
from ..spec.model.tower import (
    CHANNELS,
    ActivationSpec,
    AxisPositionsSpec,
    BareMatrixSpec,
    ConvolutionSpec,
    GridPositionsSpec,
    JoinSpec,
    PoolSpec,
    ProductSpec,
    StageSpec,
    StandardizeSpec,
    TowerActivation,
)
from ..spec.weights import NormSpec
from ..weights.reader import Reader


@dataclass(frozen=True, slots=True, kw_only=True)
class Grid:
    """Describes tiles that go through the tower together. They have one size and one adapter."""

    adapter: int  # This is the place of a LoRA adapter, or -1 for none.
    height: int  # in patches
    width: int
    rows: Tensor  # [image token, patch]. Each patch is in this row of the tile,
    columns: Tensor  # and in this column.
    rope: tuple[Tensor, Tensor] | None  # RoPE's cosines and sines are float32 [image token, patch, section, pair].

    def piece(self, tokens: slice) -> Self:
        rope = (self.rope[0][tokens], self.rope[1][tokens]) if self.rope else None
        return replace(self, rows=self.rows[tokens], columns=self.columns[tokens], rope=rope)


class Stage(Protocol):
    def __call__(self, x: Tensor, grid: Grid) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class Chain:
    stages: list[Stage]

    def __call__(self, x: Tensor, grid: Grid) -> Tensor:
        for stage in self.stages:
            x = stage(x, grid)
        return x


@dataclass(frozen=True, slots=True)
class Product:
    layer: Linear[Tensor]
    input_range: tuple[float, float] | None = None
    output_range: tuple[float, float] | None = None

    def __call__(self, x: Tensor, grid: Grid) -> Tensor:
        layer = self.layer
        x = x.to(layer.weight.dtype)
        if self.input_range:
            x = x.clamp(*self.input_range)
        y = F.linear(x, layer.weight, layer.bias)
        if layer.low_rank and grid.adapter >= 0:
            y += F.linear(F.linear(x, layer.low_rank.down[0, grid.adapter]), layer.low_rank.up[:, grid.adapter])
        return y.clamp_(*self.output_range) if self.output_range else y

    def activated(self, x: Tensor, grid: Grid, activation: "Activate") -> Tensor:
        """Applies an activation to the product. cuBLAS can apply one kind of GELU on its way."""
        layer = self.layer
        is_plain = not (self.input_range or self.output_range or (layer.low_rank and grid.adapter >= 0))
        if not (x.is_cuda and is_plain and layer.bias is not None and activation.kind == "gelu_pytorch_tanh"):
            return activation(self(x, grid), grid)
        rows = x.to(layer.weight.dtype).flatten(0, 2)
        return torch._addmm_activation(layer.bias, rows, layer.weight.T, use_gelu=True).unflatten(0, x.shape[:3])


@dataclass(frozen=True, slots=True)
class Normalize:
    ops: Ops[Any]
    norm: Norm

    def __call__(self, x: Tensor, grid: Grid) -> Tensor:
        rows = x.to(self.norm.gain.dtype).contiguous().flatten(0, -2)
        return self.ops.normalize(rows, self.norm).view(x.shape)


@dataclass(frozen=True, slots=True)
class GridPositions:
    table: Tensor  # float32 [row and column, width]

    def __call__(self, x: Tensor, grid: Grid) -> Tensor:
        """Each patch takes a weighted sum of four entries. `grid_sample` would take ten times as long on a GPU."""
        side = isqrt(len(self.table))
        above, down = _between(grid.rows.flatten(), grid.height, side)
        left, across = _between(grid.columns.flatten(), grid.width, side)
        corners = (above[:, :, None] * side + left[:, None, :]).flatten(1)
        weights = (down[:, :, None] * across[:, None, :]).flatten(1)
        sampled = F.embedding_bag(corners, self.table, per_sample_weights=weights, mode="sum")
        return x + sampled.view(x.shape[1:]).to(x.dtype)


def _between(places: Tensor, count: int, side: int) -> tuple[Tensor, Tensor]:
    """Stretches `count` places over `side` entries. Returns the two entries around each place, and their weights."""
    stretched = places * ((side - 1) / max(1, count - 1))
    before = stretched.long()
    share = stretched - before
    return torch.stack([before, before + 1], 1).clamp_(max=side - 1), torch.stack([1 - share, share], 1)


@dataclass(frozen=True, slots=True)
class AxisPositions:
    table: Tensor  # [column or row, position, width]

    def __call__(self, x: Tensor, grid: Grid) -> Tensor:
        return x + (self.table[0][grid.columns] + self.table[1][grid.rows])


@dataclass(frozen=True, slots=True)
class Activate:
    kind: TowerActivation

    def __call__(self, x: Tensor, grid: Grid) -> Tensor:
        if self.kind == "silu":
            return F.silu(x)
        return F.gelu(x, approximate="none" if self.kind == "gelu" else "tanh")


@dataclass(frozen=True, slots=True)
class Join:
    channel_first: bool

    def __call__(self, x: Tensor, grid: Grid) -> Tensor:
        ordered = x.transpose(2, 3) if self.channel_first else x
        return ordered.flatten(2)[:, :, None]


@dataclass(frozen=True, slots=True)
class Pool:
    scale: float

    def __call__(self, x: Tensor, grid: Grid) -> Tensor:
        return x.mean(2, keepdim=True, dtype=torch.float32) * self.scale


@dataclass(frozen=True, slots=True)
class Standardize:
    bias: Tensor  # float32
    scale: Tensor

    def __call__(self, x: Tensor, grid: Grid) -> Tensor:
        return (x - self.bias) * self.scale


def load_chain(specs: Sequence[StageSpec], reader: Reader[Any]) -> Chain:
    return Chain([load_stage(spec, reader) for spec in specs])


def load_stage(spec: StageSpec, reader: Reader[Any]) -> Stage:
    match spec:
        case NormSpec():
            return Normalize(reader.ops, reader.norm(spec))
        case ProductSpec():
            return load_product(spec, reader)
        case BareMatrixSpec():
            return Product(Linear(reader.small(spec.name, (spec.inputs, spec.outputs)).T.contiguous()))
        case ConvolutionSpec():
            return _load_convolution(spec, reader)
        case GridPositionsSpec():
            return GridPositions(reader.exact(spec.name, (spec.side**2, spec.width)).clone())
        case AxisPositionsSpec():
            if spec.axis_first:
                return AxisPositions(reader.small(spec.name, (2, spec.positions, spec.width)))
            return AxisPositions(reader.small(spec.name, (spec.positions, 2, spec.width)).transpose(0, 1))
        case ActivationSpec():
            return Activate(spec.kind)
        case JoinSpec():
            return Join(spec.channel_first)
        case PoolSpec():
            return Pool(spec.scale)
        case StandardizeSpec():
            return Standardize(reader.exact(spec.bias, (spec.width,)), reader.exact(spec.scale, (spec.width,)))
    assert_never(spec)


def load_product(spec: ProductSpec, reader: Reader[Any]) -> Product:
    """Few checkpoints quantise their tower, and such a matrix is dequantized for good."""
    stored = reader.split_outputs(spec.linear)
    weight = reader.as_small(stored.weight.dequantize()).contiguous()
    bias = None if stored.bias is None else reader.as_small(stored.bias)
    layer = Linear(weight, bias=bias, low_rank=stored.low_rank)
    if not spec.clamps:
        return Product(layer)

    def range_of(side: str) -> tuple[float, float]:
        least, most = (reader.exact(f"{spec.clamps}.{side}_{end}", (), ()).item() for end in ("min", "max"))
        return least, most

    return Product(layer, input_range=range_of("input"), output_range=range_of("output"))


def _load_convolution(spec: ConvolutionSpec, reader: Reader[Any]) -> Product:
    """Turns the kernel into a matrix over (y, x, channel). Every frame is the same image, so theirs are summed."""
    frames = () if spec.frames is None else (spec.frames,)
    kernel = reader.exact(f"{spec.name}.weight", (spec.outputs, CHANNELS, *frames, spec.side, spec.side))
    if frames:
        kernel = kernel.sum(2)
    weight = reader.as_small(kernel.permute(0, 2, 3, 1).flatten(1))
    bias = reader.small(f"{spec.name}.bias", (spec.outputs,)) if spec.bias else None
    return Product(Linear(weight, bias=bias))
