"""Runs a vision tower. It is never in a CUDA graph, and no call here waits for the device.

Only the leading rank has it. Its matrices are plain whatever --quantization says, and a CPU keeps them in float32.
Values have the shape [tile, image token, patch, width], as in `tower_stages.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from math import isqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api import SetupError
from ..api.errors import ImagesUnavailable
from ..machine.group import Group
from ..ops.interface import Ops
from ..spec.model import TowerLayerSpec, TowerSpec
from ..spec.model.tower import CHANNELS
from ..weights.checkpoint import Safetensors
from ..weights.formats import FOR_ACTIVATIONS
from ..weights.reader import Reader
from .tower_stages import Activate, Grid, Product, Stage, load_chain, load_product, load_stage

# Only attention takes more patches at once, which bounds the tower's memory. Smaller tiles share a pass up to so many.
PASS_PATCHES = 8192


@dataclass(frozen=True, slots=True, kw_only=True)
class TowerLayer:
    spec: TowerLayerSpec
    ops: Ops[Any]
    attention_norm: Stage
    qkv: list[Stage]
    head_norms: list[Stage]
    out: Stage
    mlp_norm: Stage
    gate: Stage | None
    up: Product
    activation: Activate
    down: Stage

    def begin(self, x: Tensor, grid: Grid) -> Tensor:
        """Does what needs the whole tile's input. Returns Q, K and V or, if windows make that cheap, their mixture."""
        qkv = _in_pieces(self._heads, grid, x)
        return self._attend_in_windows(qkv, grid).reshape(x.shape) if self.spec.window else qkv

    def finish(self, x: Tensor, begun: Tensor, grid: Grid, tokens: slice) -> None:
        """Adds the layer's results to these image tokens of `x`. `begun` is what `begin` has returned."""
        own = x[:, tokens]
        if self.spec.window:
            mixed = begun[:, tokens]
        else:
            token_patches = x.shape[2]
            patches = range(tokens.start * token_patches, tokens.stop * token_patches)
            mixed = self._attend(begun.flatten(1, 2), patches).reshape(own.shape)
        own_grid = grid.piece(tokens)
        for piece in _pieces(own_grid):
            self._add_results(own[:, piece], mixed[:, piece], own_grid.piece(piece))

    def _heads(self, x: Tensor, grid: Grid) -> Tensor:
        """Returns [tile, image token, patch, Q K or V, head, dim], normed and rotated."""
        normed = self.attention_norm(x, grid)
        results = [matrix(normed, grid) for matrix in self.qkv]
        joined = torch.cat(results, 3) if len(results) > 1 else results[0]
        qkv = joined.unflatten(3, (3, self.spec.heads, -1))
        for index, norm in enumerate(self.head_norms):
            qkv[:, :, :, index] = norm(qkv[:, :, :, index], grid)
        if grid.rope:
            cos, sin = grid.rope
            self.ops.rotate_patches(qkv.flatten(1, 2), cos.flatten(0, 1), sin.flatten(0, 1))
        return qkv

    def _attend(self, qkv: Tensor, patches: range) -> Tensor:
        """Takes [group, patch, Q K or V, head, dim], and returns [group, patch, head, dim] for those patches."""
        scale = self.spec.scale or qkv.shape[-1] ** -0.5
        return self.ops.attend_to_patches(qkv.contiguous(), patches, scale)

    def _attend_in_windows(self, qkv: Tensor, grid: Grid) -> Tensor:
        """The windows at the right and at the bottom may be smaller, so there are up to four sizes and calls."""
        merged_side = isqrt(qkv.shape[2])
        rows = grid.height // merged_side
        columns = grid.width // merged_side
        qkv = qkv.unflatten(1, (rows, columns))
        mixed = torch.empty_like(qkv[:, :, :, :, 0])
        for down, across in product(_window_runs(rows, self.spec.window), _window_runs(columns, self.spec.window)):
            windows = _as_windows(qkv, down, across).flatten(0, 2).flatten(1, 3)
            target = _as_windows(mixed, down, across)
            target.copy_(self._attend(windows, range(windows.shape[1])).reshape(target.shape))
        return mixed

    def _add_results(self, x: Tensor, mixed: Tensor, grid: Grid) -> None:
        x += self.out(mixed, grid)
        normed = self.mlp_norm(x, grid)
        if self.gate:
            wide = self.activation(self.gate(normed, grid), grid).mul_(self.up(normed, grid))
        else:
            wide = self.up.activated(normed, grid, self.activation)
        x += self.down(wide, grid)


class _WindowRun(NamedTuple):
    """These rows or columns of image tokens are cut into windows with so many a side."""

    tokens: slice
    side: int


def _window_runs(length: int, window: int) -> list[_WindowRun]:
    whole = length - length % window
    runs = _WindowRun(slice(0, whole), window), _WindowRun(slice(whole, length), length - whole)
    return [run for run in runs if run.tokens.start < run.tokens.stop]


def _as_windows(x: Tensor, down: _WindowRun, across: _WindowRun) -> Tensor:
    """Views a region of [tile, row, column, ...] as [tile, window's row, window's column, row, column, ...]."""
    region = x[:, down.tokens, across.tokens]
    return region.unflatten(2, (-1, across.side)).unflatten(1, (-1, down.side)).transpose(2, 3)


def _pieces(grid: Grid) -> list[slice]:
    """Cuts a tile's image tokens into runs of at most PASS_PATCHES patches."""
    tokens, token_patches = grid.rows.shape
    most = PASS_PATCHES // token_patches
    return [slice(first, first + most) for first in range(0, tokens, most)]


def _in_pieces(function: Callable[..., Tensor], grid: Grid, *inputs: Tensor) -> Tensor:
    """Calls a function that does not mix image tokens on one piece of a tile at a time, and joins its results."""
    pieces = _pieces(grid)
    if len(pieces) == 1:
        return function(*inputs, grid)
    whole = None
    for own in pieces:
        result = function(*(each[:, own] for each in inputs), grid.piece(own))
        if whole is None:
            whole = result.new_empty(len(result), len(grid.rows), *result.shape[2:])
        whole[:, own] = result
    assert whole is not None
    return whole


class Progress(NamedTuple):
    """Holds tiles that are on their way through the tower."""

    grid: Grid
    hidden: Tensor
    deepstack: dict[int, Tensor]  # The layers so far have given these features. The key is the layer.
    begun: Tensor | None = None  # Between two slices of a layer, this is the result of its `begin`.


@dataclass(frozen=True, slots=True, kw_only=True)
class Tower:
    """`embed`, `run` and `project` are separate calls, so that a tile's layers can be spread over several steps."""

    spec: TowerSpec
    pixel_scales: Tensor  # float32 [channel]
    pixel_shifts: Tensor
    frequencies: Tensor | None  # float32 [row or column, pair of channels]
    stem: Stage
    layers: list[TowerLayer]
    projector: Stage
    deepstack: list[Stage]

    def embed(self, pixels: Tensor, adapter: int) -> Progress:
        """Takes uint8 [tile, y, x, channel]. Pixels beyond the last whole patch are dropped, as by a convolution."""
        spec = self.spec
        tiles, height, width, _ = pixels.shape
        rows = height // spec.token_side
        columns = width // spec.token_side
        square = spec.merged_side, spec.patch_side
        cropped = pixels[:, : rows * spec.token_side, : columns * spec.token_side]
        by_token = cropped.reshape(tiles, rows, *square, columns, *square, CHANNELS).permute(0, 1, 4, 2, 5, 3, 6, 7)
        patches = by_token.reshape(tiles, rows * columns, spec.token_patches, -1, CHANNELS)
        grid = self._grid(rows, columns, adapter)
        return Progress(grid, _in_pieces(self._embed_patches, grid, patches), deepstack={})

    def run(self, progress: Progress, slices: range, slices_per_layer: int = 1) -> Progress:
        """Each slice is one layer's work for an equal share of the image tokens. It overwrites their hidden states."""
        if not self.layers:
            return progress
        grid, x, deepstack, begun = progress
        tokens = len(grid.rows)
        projectors = {level.layer: stage for level, stage in zip(self.spec.deepstack, self.deepstack, strict=True)}
        for number in slices:
            index, share = divmod(number, slices_per_layer)
            layer = self.layers[index]
            if begun is None:
                begun = layer.begin(x, grid)
            own = slice(tokens * share // slices_per_layer, tokens * (share + 1) // slices_per_layer)
            layer.finish(x, begun, grid, own)
            if share + 1 < slices_per_layer:
                continue
            begun = None
            if index in projectors:
                deepstack = deepstack | {index: _in_pieces(projectors[index], grid, x)}
        return Progress(grid, x, deepstack, begun)

    def project(self, progress: Progress) -> Tensor:
        """Returns the features, as [tile, image token, level, the decoder's width]. Deepstack's levels start at 1."""
        features = _in_pieces(self.projector, progress.grid, progress.hidden)
        deeper = [progress.deepstack[level.layer] for level in self.spec.deepstack]
        return torch.cat([features, *deeper], 2) if deeper else features

    def _embed_patches(self, patches: Tensor, grid: Grid) -> Tensor:
        values = torch.addcmul(self.pixel_shifts, patches.float(), self.pixel_scales)
        return self.stem(values.flatten(3), grid)

    def _grid(self, token_rows: int, token_columns: int, adapter: int) -> Grid:
        merged = self.spec.merged_side
        device = self.pixel_scales.device
        token = torch.arange(token_rows * token_columns, device=device)[:, None]
        patch = torch.arange(merged * merged, device=device)
        rows = token // token_columns * merged + patch // merged
        columns = token % token_columns * merged + patch % merged
        return Grid(
            adapter=adapter,
            height=token_rows * merged,
            width=token_columns * merged,
            rows=rows,
            columns=columns,
            rope=self._rope(rows, columns),
        )

    def _rope(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor] | None:
        """Returns the cosines and the sines of `Grid.rope`."""
        if self.spec.rope is None or self.frequencies is None:
            return None
        angles = rows[..., None] * self.frequencies[0] + columns[..., None] * self.frequencies[1]
        angles = angles.view(*rows.shape, self.spec.rope.sections, -1)
        return angles.cos(), angles.sin()


def load_tower(spec: TowerSpec, reader: Reader[Any]) -> Tower:
    """Raises `ImagesUnavailable` unless the checkpoint has exactly this tower."""
    checkpoint = reader.checkpoint
    reader = replace(reader, group=Group(reader.group.device))  # No matrix is split among ranks.
    if not isinstance(checkpoint, Safetensors):  # Towers are nearly all plain, but a config need not say so.
        return _read_tower(spec, replace(reader, matrices=replace(reader.matrices, quantization=None)))
    try:
        tower = _read_tower(spec, reader)
    except SetupError as error:
        raise ImagesUnavailable(str(error)) from None
    if left := checkpoint.unread_among(spec.patterns, ignored=(FOR_ACTIVATIONS,)):
        raise ImagesUnavailable(f"the checkpoint holds {checkpoint.key(left[0])}, which config.json's tower lacks")
    return tower


def _read_tower(spec: TowerSpec, reader: Reader[Any]) -> Tower:
    def floats(values: tuple[Any, ...]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=reader.group.device)

    return Tower(
        spec=spec,
        pixel_scales=floats(spec.pixel_scales),
        pixel_shifts=floats(spec.pixel_shifts),
        frequencies=floats((spec.rope.row_frequencies, spec.rope.column_frequencies)) if spec.rope else None,
        stem=load_chain(spec.stem, reader),
        layers=[_read_layer(layer, reader) for layer in spec.layers],
        projector=load_chain(spec.projector, reader),
        deepstack=[load_chain(level.projector, reader) for level in spec.deepstack],
    )


def _read_layer(spec: TowerLayerSpec, reader: Reader[Any]) -> TowerLayer:
    reader.checkpoint.unmap()
    return TowerLayer(
        spec=spec,
        ops=reader.ops,
        attention_norm=load_stage(spec.attention_norm, reader),
        qkv=[load_stage(matrix, reader) for matrix in spec.qkv],
        head_norms=[load_stage(norm, reader) for norm in spec.head_norms],
        out=load_chain(spec.out, reader),
        mlp_norm=load_stage(spec.mlp_norm, reader),
        gate=load_stage(spec.gate, reader) if spec.gate else None,
        up=load_product(spec.up, reader),
        activation=Activate(spec.activation),
        down=load_chain(spec.down, reader),
    )
