"""Reads this rank's share of a MoE layer's experts, as two stacks. Ranks split each expert's width."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api import SetupError
from ..ops.records import SigmoidRouting
from ..ops.weight import Weight
from ..spec.model import SigmoidRoutingSpec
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
    """Returns the layout that this checkpoint has, or else the first."""
    return next((layout for layout in layouts if reader.matrices.has(layout.down.format(0))), layouts[0])


def read_router(reader: Reader[Any], name: str, *, rows: int, hidden: int) -> Tensor:
    """Reads the router's matrix. It is small, so one that is stored quantised is dequantized."""
    if reader.matrices.is_quantized(name):
        return reader.as_small(reader.matrices.read(name, (rows, hidden)).dequantize())
    return reader.small(name, (rows, hidden))


def read_routed(reader: Reader[Any], layout: ExpertLayout, *, count: int, hidden: int, width: int) -> Stacks:
    read = reader.matrices.read
    share = reader.group.share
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
    """The ranks' results are summed, so only the leader gets the down projection's bias."""
    if not isinstance(layout, InterleavedExperts):
        return Biases()
    pairs = reader.small(f"{layout.gate_up}_bias", (count, 2 * width))[:, reader.group.share(2 * width)]
    down = reader.small(f"{layout.down}_bias", (count, hidden)) if reader.group.leads else None
    gates_first = torch.cat([pairs[:, ::2], pairs[:, 1::2]], 1)
    return Biases(router=reader.small(layout.router_bias, (count,)), up=gates_first, down=down)


def read_shared(reader: Reader[Any], shared: SharedExpert, *, hidden: int) -> Stacks:
    stored = (module for module in shared.modules if reader.matrices.has(f"{module}.down_proj.weight"))
    module = next(stored, shared.modules[0])
    names = [f"{module}.{product}_proj.weight" for product in ("gate", "up", "down")]
    return _read_one(reader, names, hidden, shared.width)


def read_sigmoid_routing(reader: Reader[Any], spec: SigmoidRoutingSpec, *, count: int, chosen: int) -> SigmoidRouting:
    """Reads the bias, and shifts it so that it is near 0 for the experts that compete, which changes no choice.

    A GPU compares scores without their last few bits, and a large offset would push real differences into those.
    """
    name = next(filter(reader.matrices.has, spec.bias_names), spec.bias_names[0])
    bias = reader.exact(name, (count,))
    offset = bias.topk(chosen).values[-1]
    return SigmoidRouting(bias=bias - offset, scale=spec.scale, groups=spec.groups, chosen_groups=spec.chosen_groups)


def stacked(stacks: list[Stacks], name: str) -> Stacks:
    up = _join([stack.up for stack in stacks], name, dim=0)
    down = _join([stack.down for stack in stacks], name, dim=0)
    return Stacks(up, down)


def _read_one(reader: Reader[Any], names: list[str], hidden: int, width: int) -> Stacks:
    """Reads one expert's three matrices as stacks of one."""
    gate_name, up_name, down_name = names
    share = reader.group.share(width)
    halves = [reader.matrices.read(name, (width, hidden), outputs=share) for name in (gate_name, up_name)]
    up = _join(halves, gate_name)
    down = reader.matrices.read(down_name, (hidden, width), inputs=share)
    return Stacks(up.change(lambda each: each[None]), down.change(lambda each: each[None]))


def _join(weights: list[Weight], name: str, dim: int = -2) -> Weight:
    if len({weight.form for weight in weights}) > 1:
        raise SetupError(f"the experts of one layer are in different formats, which is not supported: see {name}")
    return Weight.joined(weights, lambda tensors: torch.cat(tensors, dim))
