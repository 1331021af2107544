"""Fits a decoder to its vision tower. A model that is served without the tower gets none of these changes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..machine.settled import Settled
from ..ops.records import RUN_ROWS, Batch, Packed, Rotation
from ..spec.model import ModelSpec
from .attention import AttentionPart
from .decoder import Decoder
from .part import Part


@dataclass(frozen=True, slots=True)
class WithDeepstack:
    """Runs a layer's last part, and then adds one level of the tower's further features to the images' rows."""

    part: Part
    level: int

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.part(x, batch)
        if not batch.images:
            return x
        return torch.where(batch.images.is_image, x + batch.images.deepstack[:, self.level], x)


def most_rows(config: Settled) -> int:
    """Counts the rows of the largest forward pass. However small steps are, compiling may run one of RUN_ROWS."""
    return max(config.max_num_batched_tokens, RUN_ROWS)


def part_fitter(spec: ModelSpec, config: Settled) -> Callable[[int, Part], Part]:
    """Returns the function that fits each of the model's parts, given with its index."""
    tower = config.tower_of(spec)
    layer_of = [layer for layer, parts in enumerate(spec.layers) for _ in parts]

    @cache  # The layers go on sharing one table.
    def with_spare_rows(rotation: Rotation) -> Rotation:
        """Adds a row to RoPE's table for each row of a step, where an image's angles are put. See `run/mrope.py`."""
        return replace(rotation, table=F.pad(rotation.table, (0, 0, 0, most_rows(config))))

    def fitted(index: int, part: Part) -> Part:
        if tower is None:
            return part
        layer = layer_of[index]
        if isinstance(part, AttentionPart):
            attention = replace(part.attention, looks_ahead=layer in tower.bidirectional_layers)
            if tower.mrope_axes and attention.rotation:
                attention = replace(attention, rotation=with_spare_rows(attention.rotation))
            part = replace(part, attention=attention)
        ends_layer = layer not in layer_of[index + 1 :]
        return WithDeepstack(part, level=layer) if ends_layer and layer < len(tower.deepstack) else part

    return fitted


def fitted_to_tower(decoder: Decoder[Packed], spec: ModelSpec, config: Settled) -> Decoder[Packed]:
    """Fits all of the decoder but its parts, which are fitted as they are loaded."""
    tower = config.tower_of(spec)
    if not (tower and decoder.layer_inputs):
        return decoder
    return replace(decoder, layer_inputs=replace(decoder.layer_inputs, image_token=tower.layer_input_token))
