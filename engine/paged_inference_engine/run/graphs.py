"""Captures passes of the model in CUDA graphs. Lengths and page tables are device data, so one serves many steps."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..machine.settled import Settled
from ..ops.capture import capturing
from ..spec.model import ModelSpec
from .layout import PADDED_ROWS, Shape, decoding_shape
from .step_copies import upload_into

Results = TypeVar("Results")

FEW_ROWS = (1, 2, 4, 8, 16, 24)
DECODE_ROWS = (*FEW_ROWS, *range(32, 256, 16), *range(256, 1025, 64))
DRAFTED_ROWS = (*DECODE_ROWS, *range(1152, PADDED_ROWS + 1, 128))
MIXED_ROWS = (32, 64, 96, 128, *range(192, 512, 64), *range(512, PADDED_ROWS + 1, 128))
SPARE_TILES = 24  # Each chunk ends in a partial tile, so a graph has this many more for every PADDED_ROWS.


def graph_shapes(spec: ModelSpec, config: Settled, tile_rows: int, *, adapters: bool) -> list[Shape]:
    """Returns the shapes to capture, cheapest first. Only a step with a LoRA adapter pays for adapters' kernels."""
    shapes = _generating(config, tile_rows)
    if spec.task != "generate":
        shapes = [shape._replace(decodes=0, drafts=0) for shape in shapes if shape.tiles]
    if spec.pooling and spec.pooling.rule.positions == "all":
        shapes = [shape._replace(outputs=shape.rows) for shape in shapes]
    return _also_adapted(shapes) if adapters else shapes


def _also_adapted(shapes: list[Shape]) -> list[Shape]:
    return shapes + [shape._replace(adapted=True) for shape in shapes]


def _generating(config: Settled, tile_rows: int) -> list[Shape]:
    budget = config.max_num_batched_tokens
    drafts = config.speculative_tokens
    most_sequences = min(config.max_num_seqs, budget)
    most_drafted = min(config.max_num_seqs * (1 + drafts), budget, PADDED_ROWS) if drafts else 0

    shapes = [decoding_shape(rows, drafts=0) for rows in up_to(most_sequences, DECODE_ROWS)]
    shapes += [decoding_shape(rows, drafts=drafts) for rows in up_to(most_drafted, DRAFTED_ROWS) if rows > 1]
    for rows in up_to(budget, (*MIXED_ROWS, budget)):  # While prompts are waiting, every step is full.
        tiles = rows // tile_rows + SPARE_TILES * -(-rows // PADDED_ROWS)
        # Room for decodes costs time even where it is not used, so the room for many drafts is in a graph of its own.
        for decodes in up_to(rows, (most_sequences, max(most_sequences, most_drafted))):
            shapes.append(Shape(rows=rows, decodes=decodes, tiles=tiles, outputs=decodes, drafts=drafts))
    return shapes


def up_to(most: int, sizes: tuple[int, ...]) -> list[int]:
    """Returns the sizes in rising order, with those above `most` cut down to it."""
    return sorted({min(size, most) for size in sizes} - {0})


def compiled_shapes(shapes: list[Shape]) -> list[Shape]:
    """Returns steps that reach every kernel that any step can, with a graph or without.

    A product's tiling depends on its rows. Scoring can bring the last layer any number of them, and so can a step
    that fits no graph.
    """
    sizes = sorted({*FEW_ROWS, *(shape.rows for shape in shapes)})
    exact = [Shape(rows=rows, decodes=0, tiles=1, outputs=rows, drafts=0) for rows in sizes]
    has_adapters = any(shape.adapted for shape in shapes)
    return shapes + (_also_adapted(exact) if has_adapters else exact)


class Graphs(Generic[Results]):
    def __init__(self, forward: Callable[[Shape, Tensor], Results], shapes: list[Shape], device: torch.device) -> None:
        self._forward = forward
        self._data = torch.empty(max(shape.size for shape in shapes), dtype=torch.int32, device=device)
        self._uploaded = b""  # The device's data begins with these bytes. No pass writes to it.
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._captured: dict[Shape, tuple[torch.cuda.CUDAGraph, Tensor, Results]] = {}

    def run(self, shape: Shape, data: NDArray[np.int32]) -> tuple[Tensor, Results]:
        """Returns the data on the device and the results, both valid until the next call."""
        if shape not in self._captured:
            self._capture(shape)
        graph, inputs, results = self._captured[shape]
        if (content := data.tobytes()) != self._uploaded:  # From one step of decodes to the next, it seldom changes.
            upload_into(inputs, data)
            self._uploaded = content
        graph.replay()
        return inputs, results

    def destroy(self) -> None:
        torch.cuda.synchronize()
        for graph, _, _ in self._captured.values():
            graph.reset()
        self._captured.clear()

    def _capture(self, shape: Shape) -> None:
        graph = torch.cuda.CUDAGraph()
        inputs = self._data[: shape.size]
        inputs.copy_(torch.from_numpy(shape.blank().data))  # A real step would advance states twice.
        self._uploaded = b""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if not self._captured:  # cuBLAS and NCCL set themselves up on first use, which cannot be captured.
                self._forward(shape, inputs)
                torch.cuda.empty_cache()  # No other stream could use what that left.
            with capturing(graph, self._pool):
                results = self._forward(shape, inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        self._captured[shape] = graph, inputs, results
