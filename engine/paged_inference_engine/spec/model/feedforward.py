"""Describes the parts that work on each row alone."""

from dataclasses import dataclass, field
from typing import Literal

from ..activation import Activation, halves
from ..weights import ExpertLayout, LinearSpec, NormSpec, SeparateExperts, SharedExpert
from .ending import EndingSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class MlpSpec:
    norm: NormSpec
    up: LinearSpec
    down: LinearSpec
    activation: Activation
    beside: "BesideSpec | None" = None
    ending: EndingSpec | None = None

    @property
    def width(self) -> int:
        return self.down.inputs

    @property
    def divided(self) -> dict[str, int]:
        return {"MLP units": self.width} | (self.beside.experts.divided if self.beside else {})

    @property
    def working_values(self) -> int:
        return self.norm.width + 4 * self.width + (self.beside.experts.working_values if self.beside else 0)

    def weights_read(self, rows: float) -> float:
        return self.up.size + self.down.size + (self.beside.experts.weights_read(rows) if self.beside else 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class SigmoidRoutingSpec:
    """Describes routing by sigmoids. `ops.records.SigmoidRouting` says what it computes."""

    bias_names: tuple[str, ...] = field(compare=False)  # The bias may be saved under any of these.
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentSpec:
    """The routed experts work in a narrower space, between these two products. Every rank does all of both."""

    narrow: LinearSpec
    widen: LinearSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertsSpec:
    """Describes a mixture of experts (MoE)."""

    norm: NormSpec
    layouts: tuple[ExpertLayout, ...] = field(compare=False)  # The family may be saved in any of these ways.
    count: int
    chosen: int
    width: int  # This is each expert's.
    renormalize: bool
    sigmoid: SigmoidRoutingSpec | None = None  # Without it, the router takes a softmax.
    scale: float = 1.0  # It multiplies the result.
    shared: SharedExpert | None = None  # Neither `count` nor `chosen` includes it.
    activation: Activation = "swiglu"
    # The router's own norm has these gains, divided by the root of its width.
    router_gains: str | None = field(default=None, compare=False)
    share_scales: str | None = field(default=None, compare=False)
    # The router is not rounded to the engine's precision. Like that precision, this is no part of the fingerprint.
    float32_router: bool = field(default=False, compare=False)
    latent: LatentSpec | None = None  # The router and the shared expert still read the whole hidden state.

    @property
    def inputs(self) -> int:
        """Returns how many values a routed expert reads, and also gives."""
        return self.latent.narrow.outputs if self.latent else self.norm.width

    @property
    def stacked_shared(self) -> int:
        """Returns as how many more routed experts the shared one can run, given that it has their format, or 0."""
        if not self.shared or self.latent or self.shared.width % self.width:
            return 0
        if self.sigmoid:
            return self.shared.width // self.width
        return 1 if self.shared.share and self.shared.width == self.width else 0

    def names_of(self, product: Literal["up", "down"]) -> list[str]:
        """Returns every name under which a config may say how that product of the routed experts is quantised."""
        names = []
        for layout in self.layouts:
            if isinstance(layout, SeparateExperts):  # All experts have one format, so the first stands for them.
                names.append((layout.up if product == "up" else layout.down).format(0))
            else:
                stack = layout.gate_up if product == "up" else layout.down
                owner = stack.rpartition(".")[0]
                names += [stack, owner]
        return names

    @property
    def divided(self) -> dict[str, int]:
        """Leaves out the routed experts, which ranks can divide in two ways. See `routed_divided`."""
        return {"units in the shared expert": self.shared.width} if self.shared else {}

    def routed_divided(self, *, expert_parallel: bool) -> dict[str, int]:
        return {"experts": self.count} if expert_parallel else {"units in each expert": self.width}

    @property
    def working_values(self) -> int:
        routed = self.chosen * (self.width + self.inputs) + (2 * self.inputs if self.latent else 0)
        shared = self.shared.width + self.norm.width if self.shared else 0
        routing = 2 * self.count
        return self.norm.width + routed + shared + routing

    def weights_read(self, rows: float) -> float:
        """Returns the average for rows that choose evenly."""
        used = self.count * (1 - (1 - self.chosen / self.count) ** rows)
        matrices = halves(self.activation) + 1
        routed = matrices * used * self.width * self.inputs
        shared = matrices * self.shared.width * self.norm.width if self.shared else 0
        latent = self.latent.narrow.size + self.latent.widen.size if self.latent else 0
        return self.count * self.norm.width + routed + shared + latent


@dataclass(frozen=True, slots=True, kw_only=True)
class BesideSpec:
    """These experts read the same input as an MLP. The two results are each normed, and then summed."""

    experts: ExpertsSpec
    mlp_norm: NormSpec
    experts_norm: NormSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerInputSpec:
    """Adds this layer's own embedding of the token, gated by the hidden state. Every rank does all of it."""

    layer: int = field(compare=False)
    gate: LinearSpec
    out: LinearSpec
    ending: EndingSpec

    @property
    def width(self) -> int:
        return self.out.inputs

    @property
    def divided(self) -> dict[str, int]:
        return {}

    @property
    def working_values(self) -> int:
        return 2 * (self.width + self.gate.inputs)

    def weights_read(self, rows: float) -> float:
        return self.gate.size + self.out.size


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerInputsSpec:
    """Makes those embeddings: a table's row, plus a normed product with the token's usual embedding."""

    table: str
    projection: LinearSpec
    norm: NormSpec
