"""Describes a vision tower, which turns each tile of an image into features: one for each of its image tokens."""

from dataclasses import dataclass, field

from ...api import ImageInput
from ..weights import LinearSpec, NormSpec

CHANNELS = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class TowerLayerSpec:
    """A layer is pre-norm attention among all of a tile's patches, and then a pre-norm MLP with tanh GELU."""

    attention_norm: NormSpec
    q: LinearSpec
    k: LinearSpec
    v: LinearSpec
    out: LinearSpec
    mlp_norm: NormSpec
    up: LinearSpec
    down: LinearSpec

    @property
    def products(self) -> tuple[LinearSpec, ...]:
        return self.q, self.k, self.v, self.out, self.up, self.down


@dataclass(frozen=True, slots=True, kw_only=True)
class TowerSpec:
    token_id: int  # The features replace the embeddings of this token.
    tile_side: int  # in pixels
    patch_side: int  # in pixels
    # An 8-bit value of a channel is multiplied by the first of these, and the second is added.
    pixel_scales: tuple[float, ...]
    pixel_shifts: tuple[float, ...]
    patch_embedding: str = field(compare=False)  # This convolution has a bias.
    position_embedding: str = field(compare=False)  # It has a row for each patch, in row-major order.
    heads: int
    layers: tuple[TowerLayerSpec, ...]
    norm: NormSpec
    merged_side: int  # The patches of each square with so many a side are joined, and become one feature.
    projector: LinearSpec
    # These patterns of `ModelSpec.ignored` match the tower's tensors. They no longer apply once it is loaded.
    patterns: tuple[str, ...] = field(compare=False)

    @property
    def width(self) -> int:
        return self.norm.width

    @property
    def input(self) -> ImageInput:
        token_side = self.patch_side * self.merged_side
        return ImageInput(token_id=self.token_id, tile_side=self.tile_side, token_side=token_side)

    @property
    def tile_patches(self) -> int:
        """Returns the number of patches in the largest tile."""
        return self.patches_in(self.tile_side, self.tile_side)

    @property
    def patch_values(self) -> int:
        return CHANNELS * self.patch_side**2

    def patches_in(self, height: int, width: int) -> int:
        return (height // self.patch_side) * (width // self.patch_side)

    def layer_multiplications(self, patches: int) -> int:
        """Counts what one layer computes for a tile with so many patches, in its products and its attention."""
        weights = sum(product.size for product in self.layers[0].products)
        return patches * (weights + 2 * patches * self.width)
