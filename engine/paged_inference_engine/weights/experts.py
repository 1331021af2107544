"""Reads this rank's share of a layer's experts, as two stacks. Ranks split each expert's width."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api import SetupError
from ..ops.weight import Weight
from ..spec.weights import ExpertLayout, InterleavedExperts, SharedExpert, StackedExperts
from .checkpoint import ALL
from .reader import Reader


class Stacks(NamedTuple):
    up: Weight  # gates, then what they gate
    down: Weight

    @property
    def form(self) -> tuple[object, ...]:
        return self.up.form, self.down.form


class Biases(NamedTuple):
    router: Tensor | None = None
    up: Tensor | None = None
    down: Tensor | None = None


def stored_layout(reader: Reader[Any], layouts: tuple[ExpertLayout, ...]) -> ExpertLayout:
    """The one that this checkpoint has, or else the first."""
    return next((layout for layout in layouts if reader.matrices.has(layout.down.format(0))), layouts[0])


def read_router(reader: Reader[Any], name: str, *, rows: int, hidden: int) -> Tensor:
    """It is small, so one that is stored quantised is widened."""
    if reader.matrices.is_quantized(name):
        return reader.as_small(reader.matrices.read(name, (rows, hidden)).widen())
    return reader.small(name, (rows, hidden))


def read_routed(reader: Reader[Any], layout: ExpertLayout, *, count: int, hidden: int, width: int) -> Stacks:
    read, share = reader.matrices.read, reader.group.share
    if isinstance(layout, InterleavedExperts):
        pairs = read(layout.gate_up, (count, 2 * width, hidden), share(2 * width), transposed=True)
        up = _join([pairs.rows(slice(first, None, 2)) for first in (0, 1)], layout.gate_up)
        return Stacks(up, read(layout.down, (count, hidden, width), ALL, share(width), transposed=True))
    if isinstance(layout, StackedExperts):
        halves = [read(layout.gate_up, (count, 2 * width, hidden), share(width, first)) for first in (0, width)]
        return Stacks(_join(halves, layout.gate_up), read(layout.down, (count, hidden, width), ALL, share(width)))
    names = layout.gate, layout.up, layout.down
    each = [_read_one(reader, [name.format(expert) for name in names], hidden, width) for expert in range(count)]
    return stacked(each, layout.down)


def read_biases(reader: Reader[Any], layout: ExpertLayout, *, count: int, hidden: int, width: int) -> Biases:
    """The ranks' results are summed, so only one of them has the last."""
    if not isinstance(layout, InterleavedExperts):
        return Biases()
    pairs = reader.small(f"{layout.gate_up}_bias", (count, 2 * width))[:, reader.group.share(2 * width)]
    down = reader.small(f"{layout.down}_bias", (count, hidden)) if reader.group.leads else None
    return Biases(reader.small(layout.router_bias, (count,)), torch.cat([pairs[:, ::2], pairs[:, 1::2]], 1), down)


def read_shared(reader: Reader[Any], shared: SharedExpert, *, hidden: int, width: int) -> Stacks:
    return _read_one(reader, [shared.gate, shared.up, shared.down], hidden, width)


def stacked(stacks: list[Stacks], name: str) -> Stacks:
    return Stacks(*(_join(list(weights), name, dim=0) for weights in zip(*stacks, strict=True)))


def _read_one(reader: Reader[Any], names: list[str], hidden: int, width: int) -> Stacks:
    read, own, (gate, up, down) = reader.matrices.read, reader.group.share(width), names
    halves = [read(name, (width, hidden), own) for name in (gate, up)]
    matrices = _join(halves, gate), read(down, (hidden, width), ALL, own)
    return Stacks(*(matrix.change(lambda each: each[None]) for matrix in matrices))


def _join(weights: list[Weight], name: str, dim: int = -2) -> Weight:
    if len({weight.form for weight in weights}) > 1:
        raise SetupError(f"the experts of one layer are in different formats, which is not supported: see {name}")
    return Weight.joined(weights, lambda tensors: torch.cat(tensors, dim))
