"""Runs a vision tower in plain PyTorch. It is never in a CUDA graph, and no call here waits for the device.

Only the leading rank has it. Its matrices are plain whatever --quantization says, and a CPU keeps them in float32.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..machine.group import Group
from ..ops.records import Linear, Norm
from ..spec.model import TowerLayerSpec, TowerSpec
from ..spec.model.tower import CHANNELS
from ..spec.weights import LinearSpec
from ..weights.reader import Reader

# cuDNN is left out, because it would stop every stream to make a plan for each new number of tiles.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, slots=True, kw_only=True)
class TowerLayer:
    heads: int
    attention_norm: Norm
    q: Linear[Tensor]
    k: Linear[Tensor]
    v: Linear[Tensor]
    out: Linear[Tensor]
    mlp_norm: Norm
    up: Linear[Tensor]
    down: Linear[Tensor]

    def __call__(self, x: Tensor, adapter: int) -> Tensor:
        x = x + _linear(self._attend(_normalize(x, self.attention_norm), adapter), self.out, adapter)
        wide = F.gelu(_linear(_normalize(x, self.mlp_norm), self.up, adapter), approximate="tanh")
        return x + _linear(wide, self.down, adapter)

    def _attend(self, x: Tensor, adapter: int) -> Tensor:
        def by_head(layer: Linear[Tensor]) -> Tensor:
            return _linear(x, layer, adapter).unflatten(2, (self.heads, -1)).transpose(1, 2)

        mixed = F.scaled_dot_product_attention(by_head(self.q), by_head(self.k), by_head(self.v))
        return mixed.transpose(1, 2).flatten(2)


@dataclass(frozen=True, slots=True, kw_only=True)
class Tower:
    """Its three stages are separate calls, so that a tile's layers can be spread over several steps.

    Hidden states have the shape [tile, patch, width]. `adapter` is the place of a LoRA adapter, or -1 for none.
    """

    spec: TowerSpec
    pixel_scales: Tensor  # float32 [channel]
    pixel_shifts: Tensor
    patch_embedding: Linear[Tensor]
    position_embedding: Tensor
    layers: list[TowerLayer]
    norm: Norm
    projector: Linear[Tensor]

    def embed(self, pixels: Tensor) -> Tensor:
        """Takes uint8 [tile, y, x, channel]. Pixels beyond the last whole patch are dropped, as by a convolution."""
        side = self.spec.patch_side
        patches = pixels.unfold(1, side, side).unfold(2, side, side)  # [tile, row, column, channel, y, x]
        values = torch.addcmul(self.pixel_shifts[:, None, None], patches.float(), self.pixel_scales[:, None, None])
        values = values.to(self.position_embedding.dtype).reshape(len(pixels), -1, self.spec.patch_values)
        return _linear(values, self.patch_embedding, adapter=-1) + self.position_embedding

    def run(self, x: Tensor, layers: range, adapter: int) -> Tensor:
        with sdpa_kernel(ATTENTION_BACKENDS):
            for index in layers:
                x = self.layers[index](x, adapter)
        return x

    def project(self, x: Tensor, adapter: int) -> Tensor:
        """Returns the features, as [tile, image token, the decoder's width]."""
        merged = self.spec.merged_side
        squares = self.spec.tile_side // self.spec.patch_side // merged
        grid = _normalize(x, self.norm).reshape(len(x), squares, merged, squares, merged, -1)
        joined = grid.transpose(2, 3).reshape(len(x), squares * squares, -1)
        return _linear(joined, self.projector, adapter)


def load_tower(spec: TowerSpec, reader: Reader[Any]) -> Tower:
    reader = replace(reader, group=Group(reader.group.device))  # No matrix is split among ranks.
    device = reader.group.device
    kernel = reader.small(f"{spec.patch_embedding}.weight", (spec.width, CHANNELS, spec.patch_side, spec.patch_side))
    return Tower(
        spec=spec,
        pixel_scales=torch.tensor(spec.pixel_scales, dtype=torch.float32, device=device),
        pixel_shifts=torch.tensor(spec.pixel_shifts, dtype=torch.float32, device=device),
        patch_embedding=Linear(kernel.flatten(1), bias=reader.small(f"{spec.patch_embedding}.bias", (spec.width,))),
        position_embedding=reader.small(spec.position_embedding, (spec.tile_patches, spec.width)),
        layers=[_load_layer(layer, spec.heads, reader) for layer in spec.layers],
        norm=reader.norm(spec.norm),
        projector=_load_linear(spec.projector, reader),
    )


def _load_layer(spec: TowerLayerSpec, heads: int, reader: Reader[Any]) -> TowerLayer:
    reader.checkpoint.unmap()
    return TowerLayer(
        heads=heads,
        attention_norm=reader.norm(spec.attention_norm),
        q=_load_linear(spec.q, reader),
        k=_load_linear(spec.k, reader),
        v=_load_linear(spec.v, reader),
        out=_load_linear(spec.out, reader),
        mlp_norm=reader.norm(spec.mlp_norm),
        up=_load_linear(spec.up, reader),
        down=_load_linear(spec.down, reader),
    )


def _load_linear(spec: LinearSpec, reader: Reader[Any]) -> Linear[Tensor]:
    """Reads one stored matrix. Few checkpoints quantise their tower, and such a matrix is dequantized for good."""
    layer = reader.split_outputs(spec)
    weight = reader.as_small(layer.weight.dequantize()).contiguous()
    bias = None if layer.bias is None else reader.as_small(layer.bias)
    return Linear(weight, bias=bias, low_rank=layer.low_rank)


def _linear(x: Tensor, layer: Linear[Tensor], adapter: int) -> Tensor:
    y = F.linear(x, layer.weight, layer.bias)
    if layer.low_rank and adapter >= 0:
        y += F.linear(F.linear(x, layer.low_rank.down[0, adapter]), layer.low_rank.up[:, adapter])
    return y


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    return F.layer_norm(x, norm.gain.shape, norm.gain, norm.bias, norm.eps)
