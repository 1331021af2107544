"""The passes in which the kernels' candidates are timed: a few of the model's layers, and its head, at each size."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ..model.decoder import Decoder
from ..ops.cuda.matmul.tilings import MOST_TIMED_ROWS, row_class
from ..ops.cuda.tuning import Pass
from ..spec.model import ModelSpec
from .layout import Shape
from .step_copies import upload

LEAST_LAYERS = 4
LEAST_WEIGHTS = 2**28  # so many outgrow the L2 cache in any format, so they come from memory as in a real step

Forward = Callable[[Decoder[Any], Shape, Tensor], Tensor]


def tuning_passes(
    model: Decoder[Any], spec: ModelSpec, shapes: list[Shape], forward: Forward, ranks: int
) -> list[Pass]:
    """Each pass is a blank step, which changes no sequence's memory. Those of plain decodes come first."""
    sample = model.abridged(_sampled_parts(spec, ranks))
    passes: list[Pass] = []
    for shape in _largest_of_each_class(shapes):
        passes.append(partial(forward, sample, shape, upload(shape.blank().data, model.embedding.device)))
        if model.head:
            hidden = model.embedding.new_empty(shape.outputs, spec.hidden).normal_()
            passes.append(partial(model.logits, hidden))
    return passes


def _sampled_parts(spec: ModelSpec, ranks: int) -> list[int]:
    """Returns the parts of the first few layers, and one of each kind that comes only later."""
    parts = 0
    weights = 0.0
    for layers, layer in enumerate(spec.layers, 1):
        parts += len(layer)
        weights += sum(part.weights_read(1) for part in layer) / ranks
        if layers >= LEAST_LAYERS and weights >= LEAST_WEIGHTS:
            break
    # The parts from the last mixer on work on fewer rows than the others, so they are taken only all together.
    if parts > spec.last_mixer:
        return list(range(len(spec.parts)))
    distinct = [index for index in spec.parts_with_distinct_kernels if index < spec.last_mixer]
    return [*range(parts), *(index for index in distinct if spec.parts[index] not in spec.parts[:parts])]


def _largest_of_each_class(shapes: list[Shape]) -> list[Shape]:
    """Returns one shape for each class of rows, without adapters and with them. Plain decodes are preferred."""
    timed = [shape for shape in shapes if shape.rows <= MOST_TIMED_ROWS]
    timed.sort(key=lambda shape: (not shape.tiles, not shape.drafts, shape.rows))
    best = {(row_class(shape.rows), shape.adapted): shape for shape in timed}
    return sorted(best.values(), key=lambda shape: bool(shape.tiles))
