"""Reads this rank's share of a MoE layer's experts, as two stacks. That is a slice of each, or some whole."""

from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api import SetupError
from ..ops.records import SigmoidRouting
from ..ops.weight import Weight
from ..spec.activation import halves
from ..spec.model import ExpertsSpec, SigmoidRoutingSpec
from ..spec.weights import ExpertLayout, InterleavedExperts, SharedExpert, StackedExperts
from .checkpoint import ALL
from .finite import cast
from .reader import Reader


class Stacks(NamedTuple):
    up: Weight  # any gates, then what they gate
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


def read_router(reader: Reader[Any], name: str, *, rows: int, hidden: int, float32: bool = False) -> Tensor:
    """Reads the router's matrix. It is small, so one that is stored quantised is dequantized.

    With `float32`, a plain one stays in float32 if the engine's precision would change it.
    """
    if reader.matrices.is_quantized(name):
        return reader.as_small(reader.matrices.read(name, (rows, hidden)).dequantize())
    if not float32:
        return reader.small(name, (rows, hidden))
    exact = reader.exact(name, (rows, hidden))
    rounded = reader.as_small(cast(name, exact, reader.dtype))
    return rounded if torch.equal(rounded.float(), exact) else exact


def owned_experts(reader: Reader[Any], spec: ExpertsSpec) -> range | None:
    """Returns the routed experts that this rank has whole, or None if it has its slice of every one."""
    if not reader.expert_parallel or reader.group.size == 1:
        return None
    return range(spec.count)[reader.group.share(spec.count)]


def read_routed(reader: Reader[Any], layout: ExpertLayout, spec: ExpertsSpec) -> Stacks:
    reader, experts = _share_of_routed(reader, spec)
    read = partial(reader.matrices.read, experts=experts)
    share = reader.group.share
    width = spec.width
    up_shape = spec.count, halves(spec.activation) * width, spec.inputs
    down_shape = spec.count, spec.inputs, width
    if isinstance(layout, InterleavedExperts):
        pairs = read(layout.gate_up, up_shape, share(2 * width), transposed=True)
        up = _join([pairs.rows(slice(first, None, 2)) for first in (0, 1)], layout.gate_up)
        return Stacks(up, read(layout.down, down_shape, ALL, share(width), transposed=True))
    if isinstance(layout, StackedExperts):
        shapes = {layout.gate_up: up_shape, layout.down: down_shape}  # One of the two may be square.
        transposed = layout.may_be_transposed and any(starmap(reader.matrices.is_transposed, shapes.items()))
        up = _read_halves(reader, layout.gate_up, up_shape, width, transposed=transposed, experts=experts)
        return Stacks(up, read(layout.down, down_shape, ALL, share(width), transposed=transposed))
    names = [name for name in (layout.gate, layout.up, layout.down) if name]
    held = range(spec.count)[experts]
    others = [name.format(expert) for expert in range(spec.count) if expert not in held for name in names]
    reader.checkpoint.leave_to_other_ranks(name.removesuffix(".weight") for name in others)
    each = [
        _read_one(reader, [name.format(expert) for name in names], spec, hidden=spec.inputs, width=width)
        for expert in held
    ]
    return stacked(each, layout.down)


def read_biases(reader: Reader[Any], layout: ExpertLayout, spec: ExpertsSpec) -> Biases:
    """The ranks' results are summed, so only the first rank that has an expert gets its down projection's bias."""
    if not isinstance(layout, InterleavedExperts):
        return Biases()
    reader, experts = _share_of_routed(reader, spec)
    own_outputs = reader.group.share(2 * spec.width)
    pairs = reader.small(f"{layout.gate_up}_bias", (spec.count, 2 * spec.width))[experts, own_outputs]
    gates_first = torch.cat([pairs[:, ::2], pairs[:, 1::2]], 1)
    down = None
    if reader.group.leads:
        down = reader.small(f"{layout.down}_bias", (spec.count, spec.inputs))[experts].clone()
    return Biases(router=reader.small(layout.router_bias, (spec.count,)), up=gates_first, down=down)


def _share_of_routed(reader: Reader[Any], spec: ExpertsSpec) -> tuple[Reader[Any], slice]:
    """Returns a reader whose group is the ranks that divide one expert, and the experts that it is to read."""
    owned = owned_experts(reader, spec)
    return (reader.unsplit, slice(owned.start, owned.stop)) if owned else (reader, ALL)


def read_shared(reader: Reader[Any], shared: SharedExpert, spec: ExpertsSpec) -> Stacks:
    stored = (module for module in shared.modules if reader.matrices.has(f"{module}.{shared.down}.weight"))
    module = next(stored, shared.modules[0])
    names = [f"{module}.{matrix}.weight" for matrix in (*shared.up, shared.down)]
    return _read_one(reader, names, spec, hidden=spec.norm.width, width=shared.width)


def cut_into_pieces(expert: Stacks, count: int) -> list[Stacks]:
    """Divides an expert's units among so many narrower experts, whose results add up to its own."""
    if count == 1:
        return [expert]
    width = expert.down.inputs
    units_by_half = torch.arange(expert.up.outputs, device=expert.up.codes.device).view(-1, width)
    runs = [slice(index * width // count, (index + 1) * width // count) for index in range(count)]
    return [Stacks(expert.up.rows(units_by_half[:, run].flatten()), expert.down.columns(run)) for run in runs]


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


def _read_one(reader: Reader[Any], names: list[str], spec: ExpertsSpec, *, hidden: int, width: int) -> Stacks:
    """Reads one expert's matrices as stacks of one. The last name is that of its down projection."""
    *up_names, down_name = names
    rows_each = halves(spec.activation) * width // len(up_names)
    up = _join([_read_halves(reader, name, (rows_each, hidden), width) for name in up_names], up_names[0])
    down = reader.matrices.read(down_name, (hidden, width), inputs=reader.group.share(width))
    return Stacks(up.change(lambda each: each[None]), down.change(lambda each: each[None]))


def _read_halves(
    reader: Reader[Any],
    name: str,
    shape: tuple[int, ...],
    width: int,
    *,
    transposed: bool = False,
    experts: slice = ALL,
) -> Weight:
    """Reads this rank's share of each run of `width` outputs. A matrix that holds gates too has two such runs."""
    shares = [reader.group.share(width, first) for first in range(0, shape[-2], width)]
    first, *more = (
        reader.matrices.read(name, shape, share, transposed=transposed, experts=experts) for share in shares
    )
    return _join([first, *more], name) if more else first


def _join(weights: list[Weight], name: str, dim: int = -2) -> Weight:
    if len({weight.form for weight in weights}) > 1:
        raise SetupError(f"the experts of one layer are in different formats, which is not supported: see {name}")
    return Weight.joined(weights, lambda tensors: torch.cat(tensors, dim))
