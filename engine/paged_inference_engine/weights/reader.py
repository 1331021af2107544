"""Reads this rank's share of each weight, in the engine's precision, and fuses the matrices that run as one."""

from dataclasses import dataclass, field, replace
from typing import Generic

import torch
from torch import Tensor

from ..group import Group
from ..ops.interface import Ops
from ..ops.records import Code, Linear, Norm, Packed
from .adapters import AdapterFile, low_rank_of
from .checkpoint import ALL, Checkpoint, Slices
from .spec import ExpertLayout, LinearSpec, NormSpec, SharedExpert, StackedExperts


@dataclass(frozen=True, slots=True, kw_only=True)
class Reader(Generic[Packed]):
    checkpoint: Checkpoint
    ops: Ops[Packed]
    group: Group
    dtype: torch.dtype
    code: Code  # what `pack` makes
    adapters: list[AdapterFile] = field(default_factory=list)

    def tensor(self, name: str, shape: tuple[int, ...], part: Slices = (ALL,)) -> Tensor:
        return self.checkpoint.read(name, shape, part).to(self.dtype)

    def exact(self, name: str, shape: tuple[int, ...], part: Slices = (ALL,)) -> Tensor:
        """In float32, whatever the engine's precision."""
        return self.checkpoint.read(name, shape, part).float()

    def small(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Whole, and never packed. A CPU gets float32, or it would widen the tensor again in every step."""
        values = self.tensor(name, shape)
        return values.float() if values.is_cpu else values

    def norm(self, spec: NormSpec) -> Norm:
        if spec.gains_from_zero:  # the sum needs more bits than the stored gains have
            return Norm(gain=1 + self.exact(f"{spec.name}.weight", (spec.width,)), bias=None, eps=spec.eps)
        bias = self.small(f"{spec.name}.bias", (spec.width,)) if spec.layer_norm else None
        gain = self.small(f"{spec.name}.weight", (spec.width,))
        return Norm(gain=gain, bias=bias, eps=spec.eps, replaces_input=spec.replaces_input)

    def split_outputs(self, spec: LinearSpec) -> Linear[Tensor]:
        """This rank's share of each piece's outputs."""
        return self._linear(spec, [self.group.share(piece.count, piece.first) for piece in spec.pieces], ALL, spec.bias)

    def split_inputs(self, spec: LinearSpec) -> Linear[Tensor]:
        """This rank's share of the inputs. The ranks' results are summed, so only one of them adds the bias."""
        outputs = [slice(piece.first, piece.first + piece.count) for piece in spec.pieces]
        return self._linear(spec, outputs, self.group.share(spec.inputs), spec.bias and self.group.leads)

    def pack(self, layer: Linear[Tensor]) -> Linear[Packed]:
        return Linear(self.ops.prepare(layer.weight, self.code), layer.bias, layer.scale, layer.low_rank)

    def expert_layout(self, layouts: tuple[ExpertLayout, ...]) -> ExpertLayout:
        """The one that this checkpoint has, or else the first."""
        for layout in layouts:
            if self.checkpoint.has(layout.down.format(0)):
                return layout
        return layouts[0]

    def router(self, layout: ExpertLayout, shared: SharedExpert | None, *, count: int, hidden: int) -> Tensor:
        routed = self.small(layout.router, (count, hidden))
        return torch.cat([routed, self.small(shared.share, (1, hidden))]) if shared else routed

    def experts_up(
        self, layout: ExpertLayout, shared: SharedExpert | None, *, count: int, hidden: int, width: int
    ) -> Packed:
        """Ranks split each expert's width."""
        gates, gated = self.group.share(width), self.group.share(width, first=width)
        if isinstance(layout, StackedExperts):
            halves = [self.tensor(layout.gate_up, (count, 2 * width, hidden), (ALL, rows)) for rows in (gates, gated)]
        else:
            halves = [self._stack(name, count, (width, hidden), (gates,)) for name in (layout.gate, layout.up)]
        stack = torch.cat(halves, 1)
        if shared:
            halves = [self.tensor(name, (width, hidden), (gates,)) for name in (shared.gate, shared.up)]
            stack = torch.cat([stack, torch.cat(halves)[None]])
        return self.ops.prepare(stack, self.code)

    def experts_down(
        self, layout: ExpertLayout, shared: SharedExpert | None, *, count: int, hidden: int, width: int
    ) -> Packed:
        inputs = self.group.share(width)
        if isinstance(layout, StackedExperts):
            stack = self.tensor(layout.down, (count, hidden, width), (ALL, ALL, inputs))
        else:
            stack = self._stack(layout.down, count, (hidden, width), (ALL, inputs))
        if shared:
            stack = torch.cat([stack, self.tensor(shared.down, (hidden, width), (ALL, inputs))[None]])
        return self.ops.prepare(stack.contiguous(), self.code)

    def _stack(self, pattern: str, count: int, shape: tuple[int, int], part: Slices) -> Tensor:
        return torch.stack([self.tensor(pattern.format(expert), shape, part) for expert in range(count)])

    def _linear(self, spec: LinearSpec, outputs: list[slice], inputs: slice, bias: bool) -> Linear[Tensor]:
        weights, biases = [], []
        for piece, rows in zip(spec.pieces, outputs, strict=True):
            if spec.transposed:
                weights.append(self.tensor(f"{piece.name}.weight", (spec.inputs, piece.stored), (inputs, rows)).T)
            else:
                weights.append(self.tensor(f"{piece.name}.weight", (piece.stored, spec.inputs), (rows, inputs)))
            if bias:
                biases.append(self.tensor(f"{piece.name}.bias", (piece.stored,), (rows,)))
        weight = torch.cat(weights).contiguous()
        low_rank = low_rank_of(self.adapters, spec, outputs, inputs, like=weight)
        return Linear(weight, torch.cat(biases) if bias else None, spec.scale, low_rank)


def with_outputs(layer: Linear[Tensor], outputs: Tensor) -> Linear[Tensor]:
    """These of its outputs, in this order."""
    bias, low_rank = None if layer.bias is None else layer.bias[outputs], layer.low_rank
    if low_rank:
        low_rank = replace(low_rank, up=low_rank.up[outputs], matrices=low_rank.matrices[outputs])
    return Linear(layer.weight[outputs], bias, layer.scale, low_rank)
