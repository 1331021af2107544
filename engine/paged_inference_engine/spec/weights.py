"""Where in a checkpoint a weight lies. Names take no part in equality, so that layers which compute alike are equal."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class NormSpec:
    name: str = field(compare=False)
    width: int
    eps: float
    layer_norm: bool = False  # otherwise RMSNorm
    gains_from_zero: bool = False  # it multiplies by 1 + what is stored
    replaces_input: bool = False  # a part adds its output to the normed values, not to those that it was given


@dataclass(frozen=True, slots=True, kw_only=True)
class Piece:
    """Consecutive outputs of one stored matrix. Ranks divide each piece on its own, so that Q, K and V stay in step."""

    name: str = field(compare=False)
    first: int
    count: int
    stored: int  # outputs in the whole matrix


@dataclass(frozen=True, slots=True, kw_only=True)
class LinearSpec:
    pieces: tuple[Piece, ...]  # stacked in this order
    inputs: int
    bias: bool = False
    transposed: bool = False  # stored as [inputs, outputs]
    scale: float = 1.0  # of the result

    @property
    def outputs(self) -> int:
        return sum(piece.count for piece in self.pieces)

    @property
    def size(self) -> int:
        return self.outputs * self.inputs


def separate(outputs: dict[str, int]) -> tuple[Piece, ...]:
    """Whole matrices, by name."""
    return tuple(Piece(name=name, first=0, count=count, stored=count) for name, count in outputs.items())


def fused(name: str, *counts: int) -> tuple[Piece, ...]:
    """One matrix that holds pieces of these sizes."""
    return tuple(
        Piece(name=name, first=sum(counts[:index]), count=count, stored=sum(counts))
        for index, count in enumerate(counts)
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class StackedExperts:
    """Two tensors hold all the experts. These are whole names, as some lack `.weight`."""

    router: str
    gate_up: str  # [expert, gates then what they gate, hidden]
    down: str  # [expert, hidden, width]


@dataclass(frozen=True, slots=True, kw_only=True)
class SeparateExperts:
    """Each expert has three matrices. In these whole names, {} stands for its number."""

    router: str
    gate: str
    up: str
    down: str


@dataclass(frozen=True, slots=True, kw_only=True)
class InterleavedExperts:
    """Stacked, but each gate is followed by what it gates, plain matrices are transposed, and all have biases."""

    router: str
    router_bias: str
    gate_up: str  # a bias's name ends in _bias
    down: str


ExpertLayout = StackedExperts | SeparateExperts | InterleavedExperts


@dataclass(frozen=True, slots=True, kw_only=True)
class SharedExpert:
    """One more expert of the same width, which every row takes."""

    share: str = field(compare=False)  # one more row for the router
    gate: str = field(compare=False)
    up: str = field(compare=False)
    down: str = field(compare=False)
