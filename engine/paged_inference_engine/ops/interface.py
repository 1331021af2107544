"""Says what each operation means. A set of operations is a module, and mypy checks it against `Ops`."""

from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from ..spec.activation import Activation
from .records import (
    KV,
    Attention,
    Batch,
    Branch,
    Code,
    DecodeRows,
    Delta,
    Experts,
    LatentAttention,
    Linear,
    Mamba,
    Norm,
    Packed,
    States,
    Table,
)
from .weight import Weight


class Ops(Protocol[Packed]):
    def prepare(self, weight: Weight, code: Code) -> Packed:
        """Puts a matrix, or a stack of experts' matrices, in the form that is fastest to multiply by.

        A quantised one stays as small as it is.
        """

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        """Applies a norm on its own, for values that are needed twice. `linear` and `moe` apply theirs on the way."""

    def add_normed(self, x: Tensor, y: Tensor, norm: Norm, scale: float) -> Tensor:
        """Returns (x + norm(y)) * scale."""

    def add_branches(self, x: Tensor, first: Branch, second: Branch, norm: Norm, scale: float) -> Tensor:
        """Does what `add_normed` does, with the sum of the two branches as y."""

    def linear(
        self,
        x: Tensor,
        layer: Linear[Packed],
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """Returns activation(layer(norm(x))) + add_to. It may overwrite `add_to`."""

    def mlp(
        self,
        x: Tensor,
        up: Linear[Packed],
        down: Linear[Packed],
        *,
        norm: Norm | None,
        activation: Activation,
        add_to: Tensor | None,
    ) -> Tensor:
        """Returns down(activation(up(norm(x)))) + add_to. It may overwrite `add_to`."""

    def adapted(
        self,
        x: Tensor,
        layer: Linear[Packed],
        adapters: Tensor,
        *,
        activation: Activation | None,
        add_to: Tensor | None,
    ) -> Tensor:
        """Does what `linear` does, and adds each row's LoRA adapter, or none for -1. It takes one option at most."""

    def moe(
        self,
        x: Tensor,
        experts: Experts[Packed],
        *,
        norm: Norm,
        slots: Tensor | None,
        add_to: Tensor | None,
        latent: Tensor | None = None,
    ) -> Tensor:
        """Returns experts(norm(x)) + add_to, and reads only the experts that some row chose. It may overwrite `add_to`.

        A row whose slot is -1 is padding: it goes to no expert, and its result means nothing.

        With `latent`, only the router reads norm(x). The experts read those rows instead, and the result is as wide.
        """

    def tile_rows(self, attention: Attention) -> int:
        """Returns how many rows `attend` takes at a time. Longer `Batch.tiles` are divided."""

    def attend(self, qkv: Tensor, attention: Attention, kv: KV, batch: Batch, *, only_outputs: bool = False) -> Tensor:
        """Norms Q and K, applies RoPE, stores K and V, and attends. [rows, Q K V] gives [rows, heads * dim].

        It may overwrite `qkv`. Padding rows store nothing, and their results mean nothing. With `only_outputs`, nor do
        the results of any rows but `Batch.outputs`.

        A row whose K or V cannot be stored (see `KV`) has a NaN in its result. Unless the batch is `independent`, the
        first value of its row of `qkv` is left as NaN too, which shows the overflow where the result is skipped.
        """

    def store_kv(self, keys_and_values: Tensor, attention: Attention, kv: KV, batch: Batch) -> None:
        """Stores K and V as `attend` does, and attends to nothing. It is given [rows, K V], which it may overwrite."""

    def attend_to_latents(
        self,
        queries: Tensor,
        latents: Tensor,
        attention: LatentAttention,
        cache: Tensor,
        batch: Batch,
        *,
        only_outputs: bool = False,
    ) -> Tensor:
        """Does for latent attention what `attend` does, on tiles of any length. It returns [rows, heads * value_dim].

        `queries` are [rows, heads * (plain + rotated)], and `latents` are [rows, latent + shared key], before their
        norm and RoPE. Either may be some columns of a wider matrix. `cache` is [page, token, latent + shared key].

        A row that cannot be stored (see `KV`) has a NaN in its result, and as the first value of its `queries`.
        """

    def rotate_patches(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Applies a vision tower's RoPE to Q and K, in place. `qkv` is contiguous [group, patch, Q K or V, head, dim].

        `cos` and `sin` are float32 [patch, section, pair]. In each section of a head, the first half pairs with the
        second.
        """

    def attend_to_patches(self, qkv: Tensor, patches: range, scale: float) -> Tensor:
        """Lets these patches of each group attend to all of that group's. It returns [group, patch, head, dim]."""

    def delta_rule(self, projected: Tensor, net: Delta, states: States, batch: Batch) -> Tensor:
        """Advances each span's state by its rows, and returns their normed and gated outputs: [rows, heads * dim].

        A chunk writes its state. A decode first applies the kept inputs that the stored state lacks, and writes it, if
        that is due, after its first row: a draft may be rejected. Padding rows store nothing.
        """

    def selective_scan(self, projected: Tensor, net: Mamba, states: States, batch: Batch) -> Tensor:
        """Does for Mamba-2 what `delta_rule` does for a delta net, and writes its states by the same rule."""

    def propose(self, table: Table, decodes: DecodeRows) -> None:
        """Writes the drafts, which are what followed the longest and latest earlier match of the slot's last tokens."""

    def locate(self, table: Table, slots: Tensor, positions: Tensor, decodes: DecodeRows) -> tuple[Tensor, Tensor]:
        """Returns each row's position and token. `positions` has only the chunks', as `decodes` places the others."""

    def rescore(self, logits: Tensor, x: Tensor, matrix: Tensor) -> None:
        """Replaces the largest of some rough logits by their exact values, which are those of x @ matrix.T.

        Runs of RESCORED_RUN tokens are dealt out to RESCORED_LANES lanes, and each lane's two largest are replaced.
        """

    def pick(self, logits: Tensor, table: Table, rows: DecodeRows, *, filtered: bool) -> Tensor:
        """Samples a token for each row, as the largest of logit / temperature + Gumbel noise.

        The noise depends only on seed, position and token, so batching, drafts and resuming do not change a draw.
        `filtered` says that some row has top-k, top-p or min-p. A row whose logits allow no draw gets
        NOT_FINITE or NONE_ALLOWED, from `spec.tokens`.
        """

    def append(self, table: Table, rows: DecodeRows, tokens: Tensor) -> Tensor:
        """Adds sampled tokens to their slots, for as long as the drafts foresaw them. Returns them, or REJECTED.

        A draft's row that is given as REJECTED ends its span, even if the draft was right.

        Where `pick` found no token, the slot gets token 0, since the next step may already be queued and will embed it.
        A slot's length before them becomes its STATE_LENGTH, if its recurrent state was written in this step.
        """


def ops_for(device_type: str) -> Ops[Any]:
    """Imports a device's operations on demand, because Triton exists only for Linux."""
    if device_type == "cuda":
        from . import cuda

        return cuda
    from . import cpu

    return cpu


if TYPE_CHECKING:
    from . import reference

    _oracle: Ops[Tensor] = reference
