"""This part keeps a recurrent state. `delta.py` and `mamba.py` each load one, around a net of their own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from ..ops.records import Batch, Delta, Linear, Mamba, Norm, Packed, States
from ..ops.weight import Weight
from ..spec.memory import CacheConfig
from ..spec.model import recent_tokens
from .part import Site, View

Net = TypeVar("Net", Delta, Mamba)
ROW_MULTIPLE = 16  # A few values for each head would leave the projected rows unaligned.


@dataclass(frozen=True, slots=True, kw_only=True)
class RecurrentPart(Generic[Packed, Net]):
    site: Site[Packed]
    norm: Norm
    projection: Linear[Packed]
    net: Net
    mix: Callable[[Tensor, Net, States, Batch], Tensor]  # This is the operation that runs such a net.
    out: Linear[Packed]
    cache: CacheConfig
    states: States | None = None

    def with_memory(self, view: View) -> Self:
        return replace(self, states=_states_in(view, self.cache))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        assert self.states
        projected = self.site.linear(x, self.projection, batch.adapters, norm=self.norm)
        mixed = self.mix(projected, self.net, self.states, batch)
        return self.site.add_mixed(x, mixed, self.out, batch)


def _states_in(view: View, cache: CacheConfig) -> States:
    """Returns the memory of a part whose `Need` has its states first, and then its recent inputs."""
    states_at, inputs_at = view.firsts
    return States(
        values=view.arrays[0],
        states_at=states_at,
        inputs_at=inputs_at,
        recent=recent_tokens(cache),
        interval=cache.state_interval,
    )


def aligned_outputs(projection: Linear[Weight]) -> Tensor:
    """Lists a projection's outputs, and repeats the last until their number is a multiple of ROW_MULTIPLE."""
    outputs = sum(weight.outputs for weight in projection.weights)
    padded = torch.arange(outputs + -outputs % ROW_MULTIPLE, device=projection.weight.codes.device)
    return padded.clamp(max=outputs - 1)
