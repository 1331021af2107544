"""Fits a decoder to its vision tower. A model that is served without the tower gets none of these changes."""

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


def fitted_to_tower(decoder: Decoder[Packed], spec: ModelSpec, config: Settled) -> Decoder[Packed]:
    tower = config.tower_of(spec)
    if tower is None:
        return decoder

    @cache  # The layers go on sharing one table.
    def with_spare_rows(rotation: Rotation) -> Rotation:
        """Adds a row to RoPE's table for each row of a step, where an image's angles are put. See `run/mrope.py`."""
        return replace(rotation, table=F.pad(rotation.table, (0, 0, 0, most_rows(config))))

    def fitted(part: Part, layer: int) -> Part:
        if not isinstance(part, AttentionPart):
            return part
        attention = replace(part.attention, looks_ahead=layer in tower.bidirectional_layers)
        if tower.mrope_axes and attention.rotation:
            attention = replace(attention, rotation=with_spare_rows(attention.rotation))
        return replace(part, attention=attention)

    parts: list[Part] = []
    for layer, own in enumerate(spec.layers):
        parts += [fitted(part, layer) for part in decoder.parts[len(parts) : len(parts) + len(own)]]
        if layer < len(tower.deepstack):
            parts[-1] = WithDeepstack(parts[-1], level=layer)
    layer_inputs = decoder.layer_inputs
    if layer_inputs:
        layer_inputs = replace(layer_inputs, image_token=tower.layer_input_token)
    return replace(decoder, parts=parts, layer_inputs=layer_inputs)
