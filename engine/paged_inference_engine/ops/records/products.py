"""These records describe linear layers, norms and experts."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from torch import Tensor

from ...spec.activation import Activation

Code = Literal["float", "fp8", "int8"]  # A plain weight is to become one of these.
Packed = TypeVar("Packed")  # This is a weight as one set of operations keeps it. Only they look inside.
LEAST_TOTAL_SHARE = 1e-20  # It is added to the sum that divides routing's shares, since every sigmoid may be 0.


@dataclass(frozen=True, slots=True, kw_only=True)
class LowRank:
    """Each LoRA adapter adds up @ down @ x to a product. Zeros pad the ranks, and stand for an adapter that has none.

    A product may fuse several matrices, and each has a `down` of its own.
    """

    down: Tensor  # [matrix, adapter, rank, inputs]
    up: Tensor  # [outputs, adapter, rank]. Every scale is multiplied into it.
    matrices: Tensor  # int32 [outputs]. Each output is from this matrix.


@dataclass(frozen=True, slots=True)
class Linear(Generic[Packed]):
    """A linear layer computes (x @ weight.T + bias) * scale."""

    weight: Packed  # [outputs, inputs]
    bias: Tensor | None = None
    scale: float = 1.0
    low_rank: LowRank | None = None  # Only `Ops.adapted` reads it.
    more: tuple[Packed, ...] = ()  # These give further outputs, where the matrices that it fuses differ in format.

    @property
    def weights(self) -> tuple[Packed, ...]:
        return self.weight, *self.more


@dataclass(frozen=True, slots=True)
class Norm:
    gain: Tensor
    bias: Tensor | None  # With one it is LayerNorm, and without one it is RMSNorm.
    eps: float
    replaces_input: bool = False  # See `Site.enter`.


@dataclass(frozen=True, slots=True)
class Branch:
    """A branch stands for norm(values), where the norm is an RMSNorm."""

    values: Tensor
    norm: Norm


@dataclass(frozen=True, slots=True, kw_only=True)
class SigmoidRouting:
    """Each expert's score is the sigmoid of its logit. It is chosen by score + bias, but its share is the score alone.

    The experts form `groups` equal runs. A group is as good as the sum of its two best, with their biases, and only the
    experts of the best `chosen_groups` compete.
    """

    bias: Tensor  # float32 [routed expert]
    scale: float = 1.0  # It multiplies the routed experts' shares, but not a shared expert's.
    groups: int = 1
    chosen_groups: int = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Experts(Generic[Packed]):
    """The experts of an MoE are MLPs, which are gated if their activation is.

    A row goes to the `chosen` that its router scores highest, and each has its share of a softmax, or of `sigmoid`.
    """

    router: Tensor  # [expert, hidden]. It may be float32 in a model that is not.
    up: Packed  # [expert, any gates then what they gate, hidden]
    down: Packed  # [expert, hidden, width]
    # Under expert parallelism the stacks and their biases hold only these experts, and a row gets nothing from any
    # other that it chose. There is then no `shared` one.
    owned: range | None = None
    chosen: int
    renormalize: bool  # The shares of the chosen are divided by their sum.
    sigmoid: SigmoidRouting | None = None
    scale: float = 1.0  # It multiplies the result.
    # Every row also takes so many last experts, which are no rivals. With `sigmoid`, each has a share of 1. Without it
    # there is at most one, and its share is its logit's sigmoid.
    shared: int = 0
    activation: Activation = "swiglu"
    router_norm: Norm | None = None  # The router may have a norm of its own.
    router_bias: Tensor | None = None
    up_bias: Tensor | None = None  # [expert, outputs]
    down_bias: Tensor | None = None
    share_scales: Tensor | None = None  # float32 [expert]

    @property
    def held(self) -> range:
        """Returns the experts that the stacks hold, by their rows of the router."""
        return self.owned or range(len(self.router))
