"""Counts, from a vision tower's spec alone, the bytes that images take on a GPU."""

from collections.abc import Callable
from typing import NamedTuple, assert_never

from ..machine.settled import Settled
from ..model.seeing import most_rows
from ..model.tower import PASS_PATCHES
from ..spec.model import TowerSpec
from ..spec.model.tower import (
    ActivationSpec,
    AxisPositionsSpec,
    BareMatrixSpec,
    ConvolutionSpec,
    GridPositionsSpec,
    JoinSpec,
    PoolSpec,
    ProductSpec,
    StageSpec,
    StandardizeSpec,
)
from ..spec.weights import NormSpec

FLOAT32 = 4


def tower_bytes(tower: TowerSpec, itemsize: int, norm_bytes: Callable[[NormSpec], int]) -> int:
    """Counts the tower's weights, which are neither split among ranks nor kept quantised."""

    def stage_bytes(stage: StageSpec) -> int:
        match stage:
            case NormSpec():
                return norm_bytes(stage)
            case ProductSpec() | ConvolutionSpec():
                return stage.outputs * (stage.inputs + stage.bias) * itemsize
            case BareMatrixSpec():
                return stage.outputs * stage.inputs * itemsize
            case GridPositionsSpec():
                return stage.side**2 * stage.width * FLOAT32
            case AxisPositionsSpec():
                return 2 * stage.positions * stage.width * itemsize
            case StandardizeSpec():
                return 2 * stage.width * FLOAT32
            case ActivationSpec() | JoinSpec() | PoolSpec():
                return 0
        assert_never(stage)

    small_values = len(tower.pixel_scales) + len(tower.pixel_shifts)
    if tower.rope:
        small_values += len(tower.rope.row_frequencies) + len(tower.rope.column_frequencies)
    return sum(map(stage_bytes, tower.stages)) + small_values * FLOAT32


class ImageBytes(NamedTuple):
    """Holds bounds on all that `image_features.py` and the tower allocate."""

    lasting: int  # These are in use during a forward pass too.
    passing: int  # These are free again before the forward pass starts.


def image_working_bytes(tower: TowerSpec, config: Settled, hidden: int) -> ImageBytes:
    """`hidden` is the decoder's width."""
    itemsize = config.itemsize
    tokens = min(tower.most_tokens, config.max_model_len)
    feature = (1 + len(tower.deepstack)) * hidden * itemsize
    coordinates = 2 * 8 + (2 * len(tower.rope.row_frequencies) * FLOAT32 if tower.rope else 0)
    kept_tile = tokens * (tower.token_patches * (tower.width * itemsize + coordinates) + feature)
    # The buffer holds a step's features, and so do the tiles that are nearly read. The merge makes up to two more
    # copies of the hidden states.
    lasting = kept_tile + most_rows(config) * (2 * feature + 2 * hidden * itemsize)

    # A layer holds its input, Q, K, V, their mixture and its output. Windows copy Q, K, V and the mixture once more.
    copies = 10 if any(layer.window for layer in tower.layers) else 6
    whole_tile = 2 * tower.patch_values + copies * tower.width * itemsize
    # The most in one piece is in the stem, in RoPE's float32, in the MLP or in the projector.
    widest = max(stage.outputs for stage in tower.stages if isinstance(stage, ProductSpec))
    stem = (3 * tower.patch_values + 3 * tower.width) * FLOAT32
    piece = max(stem, tower.width * (9 * itemsize + 4 * FLOAT32), (4 * tower.width + 3 * widest) * itemsize)
    patches = max(PASS_PATCHES, tokens * tower.token_patches)
    # Features are held by level, by tile, and joined for the step.
    features = (2 * patches // tower.token_patches + 2 * most_rows(config)) * feature
    return ImageBytes(lasting=lasting, passing=patches * whole_tile + PASS_PATCHES * piece + features)
