"""Holds what the parts that keep a recurrent state have in common."""

import torch
from torch import Tensor

from ..ops.records import Linear, States
from ..ops.weight import Weight
from ..spec.memory import CacheConfig
from ..spec.model import recent_tokens
from .part import View

ROW_MULTIPLE = 16  # A few values for each head would leave the projected rows unaligned.


def states_in(view: View, cache: CacheConfig) -> States:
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
