"""What each operation means. A set of operations is a module, and mypy checks it against `Ops`."""

from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from ..spec.activation import Activation
from .records import KV, Attention, Batch, Branch, Code, DecodeRows, Delta, Experts, Linear, Norm, Packed, States, Table
from .weight import Weight


class Ops(Protocol[Packed]):
    def prepare(self, weight: Weight, code: Code) -> Packed:
        """Put a matrix, or a stack of experts' matrices, in the form that is fastest to multiply by.

        A quantised one stays as small as it is.
        """

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        """On its own, for values that are needed twice. `linear` and `moe` do it on the way."""

    def add_normed(self, x: Tensor, y: Tensor, norm: Norm, scale: float) -> Tensor:
        """(x + norm(y)) * scale"""

    def add_branches(self, x: Tensor, first: Branch, second: Branch, norm: Norm, scale: float) -> Tensor:
        """As `add_normed`, where y is the sum of the two."""

    def linear(
        self,
        x: Tensor,
        layer: Linear[Packed],
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """activation(layer(norm(x))) + add_to. It may overwrite `add_to`."""

    def adapted(
        self,
        x: Tensor,
        layer: Linear[Packed],
        adapters: Tensor,
        *,
        activation: Activation | None,
        add_to: Tensor | None,
    ) -> Tensor:
        """As `linear`, for a layer with a `low_rank`. Each row has its adapter, or -1. It takes one option at most."""

    def moe(
        self, x: Tensor, experts: Experts[Packed], *, norm: Norm, slots: Tensor | None, add_to: Tensor | None
    ) -> Tensor:
        """experts(norm(x)) + add_to, reading only the experts that some row chose. It may overwrite `add_to`.

        A row whose slot is -1 is padding: it goes to no expert, and its result means nothing.
        """

    def tile_rows(self, attention: Attention) -> int:
        """The rows that it takes at a time. Longer `Batch.tiles` are divided."""

    def attend(self, qkv: Tensor, attention: Attention, kv: KV, batch: Batch, *, only_outputs: bool = False) -> Tensor:
        """Norm and rotate Q and K, store K and V, then attend. [rows, Q K V] gives [rows, heads * dim].

        It may overwrite `qkv`. Padding rows store nothing, and their results mean nothing. With `only_outputs`, nor do
        the results of any rows but `Batch.outputs`.
        """

    def delta_rule(self, projected: Tensor, net: Delta, states: States, batch: Batch) -> Tensor:
        """Advance each span's state by its rows, and return what they recall, normed and gated: [rows, heads * dim].

        A chunk writes its state. A decode first applies the kept inputs that the stored state lacks, and writes it, if
        that is due, after its first row: a draft may be rejected. Padding rows store nothing.
        """

    def propose(self, table: Table, decodes: DecodeRows) -> None:
        """Write the drafts: what followed the longest, then latest, earlier match of the slot's last tokens."""

    def locate(self, table: Table, slots: Tensor, positions: Tensor, decodes: DecodeRows) -> tuple[Tensor, Tensor]:
        """Each row's position and token. `positions` has only the chunks', since `decodes` place the leading rows."""

    def pick(self, logits: Tensor, table: Table, rows: DecodeRows, *, filtered: bool) -> Tensor:
        """Sample a token for each row, as the largest of logit / temperature + Gumbel noise.

        The noise depends only on seed, position and token, so batching, drafts and resuming do not change a draw.
        `filtered` says that some row has top-k, top-p or min-p. A row whose logits allow no draw gets
        NOT_FINITE or NONE_ALLOWED, from `spec.tokens`.
        """

    def append(self, table: Table, rows: DecodeRows, tokens: Tensor) -> Tensor:
        """Add sampled tokens to their slots, for as long as the drafts foresaw them. Returns them, or REJECTED.

        Where `pick` found no token, the slot gets token 0, since the next step may already be queued and will embed it.
        A slot's length before them becomes its STATE_LENGTH, if `delta_rule` has written its state in this step.
        """


def ops_for(device_type: str) -> Ops[Any]:
    """Imported on demand, because Triton exists only for Linux."""
    if device_type == "cuda":
        from . import cuda

        return cuda
    from . import cpu

    return cpu


if TYPE_CHECKING:
    from . import reference

    _oracle: Ops[Tensor] = reference
