"""Describes a vision tower, which turns each tile of an image into features: one for each of its image tokens.

A tower is a stem, then transformer layers, and then a projector. Families differ most in the first and the last, so
each of those is a list of small *stages*. A stage looks at no more than the square of patches behind one image token.
"""

from dataclasses import dataclass, field
from typing import Literal

from ...api import ImageInput
from ..rope import Frequencies
from ..weights import LinearSpec, NormSpec, separate

CHANNELS = 3
TowerActivation = Literal["gelu", "gelu_pytorch_tanh", "silu"]  # These are Transformers' names. The first is exact.


@dataclass(frozen=True, slots=True, kw_only=True)
class ProductSpec:
    """Multiplies by one stored matrix, which adapters may change."""

    name: str
    inputs: int
    outputs: int
    bias: bool = False
    clamps: str | None = None  # This module holds the least and the most of the product's inputs and outputs.

    @property
    def linear(self) -> LinearSpec:
        return LinearSpec(pieces=separate({self.name: self.outputs}), inputs=self.inputs, bias=self.bias)


@dataclass(frozen=True, slots=True, kw_only=True)
class BareMatrixSpec:
    """Multiplies by a tensor that belongs to no module, and that is stored as [inputs, outputs]."""

    name: str
    inputs: int
    outputs: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ConvolutionSpec:
    """Embeds each patch with a kernel of its own size."""

    name: str
    side: int
    outputs: int
    bias: bool
    frames: int | None = None  # A kernel for video has so many frames, and an image stands for each of them.

    @property
    def inputs(self) -> int:
        return CHANNELS * self.side**2


@dataclass(frozen=True, slots=True, kw_only=True)
class GridPositionsSpec:
    """Adds a position embedding from a square grid, which is stretched bilinearly over the tile's patches."""

    name: str
    side: int
    width: int


@dataclass(frozen=True, slots=True, kw_only=True)
class AxisPositionsSpec:
    """Adds one embedding for the patch's column, and one for its row."""

    name: str
    positions: int
    width: int
    axis_first: bool  # It is stored as [axis, position, width], and otherwise as [position, axis, width].


@dataclass(frozen=True, slots=True)
class ActivationSpec:
    kind: TowerActivation


@dataclass(frozen=True, slots=True, kw_only=True)
class JoinSpec:
    """Joins an image token's patches into one row, in row-major order."""

    channel_first: bool = False  # One channel's values are then adjacent, and otherwise one patch's.


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolSpec:
    """Averages an image token's patches, and scales the result."""

    scale: float = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class StandardizeSpec:
    """Subtracts one stored vector, and multiplies by another."""

    bias: str
    scale: str
    width: int


StageSpec = (
    NormSpec
    | ProductSpec
    | BareMatrixSpec
    | ConvolutionSpec
    | GridPositionsSpec
    | AxisPositionsSpec
    | ActivationSpec
    | JoinSpec
    | PoolSpec
    | StandardizeSpec
)
Stages = tuple[StageSpec, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class TowerRopeSpec:
    """A pair of a head's channels rotates by the patch's row times one frequency, plus its column times another."""

    row_frequencies: Frequencies
    column_frequencies: Frequencies
    sections: int = 1  # A head is cut into so many, and in each the first half is paired with the second.


@dataclass(frozen=True, slots=True, kw_only=True)
class TowerLayerSpec:
    """A layer is pre-norm attention among a tile's patches, and then a pre-norm MLP."""

    heads: int
    attention_norm: NormSpec
    qkv: tuple[ProductSpec, ...]  # This is one fused matrix, or three.
    head_norms: tuple[NormSpec, ...] = ()  # If there are any, Q, K and V have one each.
    scale: float | None = None  # It multiplies the scores, in place of the usual one.
    window: int = 0  # If this is not 0, patches attend only within squares of so many image tokens a side.
    out: Stages
    mlp_norm: NormSpec
    gate: ProductSpec | None = None  # With one, the activation of its result multiplies that of `up`.
    up: ProductSpec
    activation: TowerActivation
    down: Stages

    @property
    def stages(self) -> Stages:
        """Returns all that has weights in it."""
        gate = (self.gate,) if self.gate else ()
        return self.attention_norm, *self.qkv, *self.head_norms, *self.out, self.mlp_norm, *gate, self.up, *self.down


@dataclass(frozen=True, slots=True, kw_only=True)
class DeepstackSpec:
    """Makes further features from the output of one of the tower's layers."""

    layer: int
    projector: Stages


@dataclass(frozen=True, slots=True, kw_only=True)
class TowerSpec:
    token_id: int  # The features replace the embeddings of this token.
    tile_side: int | None  # in pixels. Without one, each image is a single tile of its own size.
    most_tokens: int  # No tile has more image tokens.
    patch_side: int  # in pixels
    merged_side: int  # Each square with so many patches a side becomes one feature.
    # An 8-bit value of a channel is multiplied by the first of these, and the second is added.
    pixel_scales: tuple[float, ...]
    pixel_shifts: tuple[float, ...]
    width: int
    stem: Stages  # It is given each patch's values in the order (y, x, channel).
    rope: TowerRopeSpec | None = None
    layers: tuple[TowerLayerSpec, ...]
    projector: Stages
    patterns: tuple[str, ...] = field(compare=False)  # Every tensor that matches one of these must be the tower's.

    # The rest says how the decoder treats an image's rows.
    deepstack: tuple[DeepstackSpec, ...] = ()  # The features of the n-th are added after the decoder's n-th layer.
    # With M-RoPE, each of the decoder's frequencies goes by one coordinate: 0 is time, 1 the row and 2 the column.
    mrope_axes: tuple[int, ...] = ()
    bidirectional_layers: tuple[int, ...] = ()  # In these of the decoder's layers, a tile's rows all see each other.
    layer_input_token: int | None = None  # An image's rows look this token up in the table of `LayerInputsSpec`.

    @property
    def input(self) -> ImageInput:
        return ImageInput(
            token_id=self.token_id,
            tile_side=self.tile_side,
            token_side=self.token_side,
            most_tokens=self.most_tokens,
            unbroken=bool(self.mrope_axes or self.bidirectional_layers),
            bidirectional=bool(self.bidirectional_layers),
        )

    @property
    def token_side(self) -> int:
        return self.patch_side * self.merged_side

    @property
    def token_patches(self) -> int:
        return self.merged_side**2

    @property
    def patch_values(self) -> int:
        return CHANNELS * self.patch_side**2

    @property
    def depth(self) -> int:
        """Returns the layers that a tile's work is planned in. A tower without any counts as one."""
        return max(1, len(self.layers))

    @property
    def stages(self) -> Stages:
        """Returns all that has weights in it."""
        in_layers = (stage for layer in self.layers for stage in layer.stages)
        in_deepstack = (stage for level in self.deepstack for stage in level.projector)
        return *self.stem, *in_layers, *self.projector, *in_deepstack

    def patches_in(self, height: int, width: int) -> int:
        return (height // self.token_side) * (width // self.token_side) * self.token_patches

    def layer_multiplications(self, patches: int) -> int:
        """Counts what an average layer computes for a tile with so many patches, in its products and its attention."""
        if not self.layers:
            return patches * _weights_in(self.stages)
        windows = [layer.window**2 * self.token_patches or patches for layer in self.layers]
        seen = sum(min(window, patches) for window in windows) // len(windows)
        return patches * (_weights_in(self.layers[0].stages) + 2 * seen * self.width)


def _weights_in(stages: Stages) -> int:
    return sum(stage.inputs * stage.outputs for stage in stages if isinstance(stage, ProductSpec))
