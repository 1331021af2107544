"""Says where in a checkpoint a weight lies. Names take no part in equality, so layers that compute alike are equal."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, slots=True)
class NormSpec:
    name: str = field(compare=False)
    width: int
    eps: float
    layer_norm: bool = False  # Otherwise it is RMSNorm.
    gains_from_zero: bool = False  # It multiplies by 1 + what is stored.
    has_gains: bool = True  # Otherwise nothing is stored for it.
    replaces_input: bool = False  # A part adds its output to the normed values, not to those that it was given.


@dataclass(frozen=True, slots=True, kw_only=True)
class Piece:
    """A piece is consecutive outputs of one stored matrix. Ranks divide each on its own, so Q, K and V stay in step."""

    name: str = field(compare=False)
    first: int
    count: int
    stored: int  # The whole matrix has so many outputs.
    # K and V have so many heads, which are never cut. Further ranks hold copies, which changes no result.
    kv_heads: int | None = field(default=None, compare=False)

    def shares(self, ranks: int) -> int:
        """Returns the number of different shares that so many ranks hold."""
        return min(ranks, self.kv_heads or ranks)


@dataclass(frozen=True, slots=True, kw_only=True)
class LinearSpec:
    pieces: tuple[Piece, ...]  # They are stacked in this order.
    inputs: int
    bias: bool = False
    transposed: bool = False  # It is stored as [inputs, outputs].
    scale: float = 1.0  # It multiplies the result.

    @property
    def outputs(self) -> int:
        return sum(piece.count for piece in self.pieces)

    @property
    def size(self) -> int:
        return self.outputs * self.inputs


def separate(outputs: dict[str, int]) -> tuple[Piece, ...]:
    """Returns one piece for each whole matrix, given their names and outputs."""
    return tuple(Piece(name=name, first=0, count=count, stored=count) for name, count in outputs.items())


def fused(name: str, *counts: int) -> tuple[Piece, ...]:
    """Returns the pieces of one matrix that holds several, given their sizes."""
    return tuple(
        Piece(name=name, first=sum(counts[:index]), count=count, stored=sum(counts))
        for index, count in enumerate(counts)
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class StackedExperts:
    """Two tensors hold all the experts. These are whole names, as some lack `.weight`."""

    router: str
    gate_up: str  # [expert, any gates then what they gate, hidden]
    down: str  # [expert, hidden, width]
    may_be_transposed: bool = field(default=False, compare=False)  # The tensors' shapes then tell.


@dataclass(frozen=True, slots=True, kw_only=True)
class SeparateExperts:
    """Each expert has three matrices, or two if it has no gate. In these whole names, {} stands for its number."""

    router: str
    gate: str | None
    up: str
    down: str


@dataclass(frozen=True, slots=True, kw_only=True)
class InterleavedExperts:
    """The experts are stacked, with each gate beside what it gates. All have biases, and plain ones are transposed."""

    router: str
    router_bias: str
    gate_up: str  # A bias's name ends in _bias.
    down: str


ExpertLayout = StackedExperts | SeparateExperts | InterleavedExperts


@dataclass(frozen=True, slots=True, kw_only=True)
class SharedExpert:
    """Every row takes this one more expert, which is an MLP with the others' activation."""

    modules: tuple[str, ...] = field(compare=False)  # It may be saved under any of these names.
    width: int
    # Its share is the sigmoid of this one more row for the router. Without that row, its share is 1.
    share: str | None = field(default=None, compare=False)
    # These are its matrices, inside the module. A single name for `up` holds any gates, and then what they gate.
    up: tuple[str, ...] = field(default=("gate_proj", "up_proj"), compare=False)
    down: str = field(default="down_proj", compare=False)

    def names_of(self, product: Literal["up", "down"]) -> list[str]:
        matrix = self.up[-1] if product == "up" else self.down
        return [f"{module}.{matrix}.weight" for module in self.modules]
