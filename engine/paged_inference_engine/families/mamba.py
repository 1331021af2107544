"""Makes the Mamba-2 part, whose tensors have the same names in every family that has one."""

import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from ..spec.model import MambaSpec
from ..spec.weights import LinearSpec, NormSpec, fused, separate
from .config import Size

HEAD_MULTIPLE = 16  # A GPU's kernels take a head in pieces of at least so many channels.


def _whole_pieces(head_dim: int) -> int:
    if head_dim % HEAD_MULTIPLE:
        raise ValueError(f"must be a multiple of {HEAD_MULTIPLE}")
    return head_dim


def _limits_nothing(limit: Any) -> Any:
    """Transformers saves infinity as an object. Other configs have JSON's unofficial word for it, or a huge number."""
    if limit not in ([0, math.inf], [0, {"__float__": "Infinity"}], [0, 1e308]):
        raise ValueError("only steps without a limit are supported")
    return limit


HeadDim = Annotated[Size, AfterValidator(_whole_pieces)]
StateSize = Literal[16, 32, 64, 128, 256]
NoStepLimit = Annotated[Any, AfterValidator(_limits_nothing)]


def mamba(
    name: str, norm: NormSpec, *, heads: int, head_dim: int, groups: int, state_size: int, out_scale: float = 1.0
) -> MambaSpec:
    """`name` is the module's, and `norm` is the one before it."""
    width = heads * head_dim
    group_channels = groups * state_size
    pieces = fused(f"{name}.in_proj", width, width, group_channels, group_channels, heads)
    return MambaSpec(
        norm=norm,
        projection=LinearSpec(pieces=pieces, inputs=norm.width),
        out=LinearSpec(pieces=separate({f"{name}.out_proj": norm.width}), inputs=width, scale=out_scale),
        heads=heads,
        head_dim=head_dim,
        groups=groups,
        state_size=state_size,
        conv=f"{name}.conv1d",
        log_decay_rates=f"{name}.A_log",
        step_biases=f"{name}.dt_bias",
        skip_gains=f"{name}.D",
        group_norm=f"{name}.norm.weight",
    )
