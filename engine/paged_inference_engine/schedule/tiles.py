"""Plans the vision tower's work for a prompt, so that an image holds up other streams no longer than text does.

The tower reads each tile on its own, and only once a chunk reaches that tile's first image token. Its work is charged
to the step as the number of the decoder's rows that compute as much. A tile that costs more than a step has left is
spread over several steps, a few *slices* in each. A slice is usually one of the tower's layers. But a CPU can take
minutes for one layer of a photo, so there a large tile has several slices in each layer, each for some of its tokens.

A step may therefore leave one tile unfinished: either its slices have not all run, or its features have not all been
read. The device keeps that tile for the next step. The scheduler admits nothing while a sequence has tiles left, so
only one such tile takes memory. The exception is a last tile that is nearly read, as when a chunk has had to end inside
it for a snapshot. Its unread features are fewer than the chunk's rows, so all of those together fit one step.

In some decoders a tile's rows all see each other. A chunk then never ends inside a tile. It may start inside one, after
a cache hit, because the cached rows were computed together with the whole of that same tile.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..api import Request
from ..spec.model import TowerSpec

# On a CPU, a slice attends between at most so many pairs of patches. In Qwen3.5's towers, that computes about as much
# as a step of text does in the smallest of its decoders.
CPU_SLICE_PAIRS = 8192**2


class TowerCost(NamedTuple):
    tower: TowerSpec
    row_multiplications: float  # One rank computes so many for a row of the decoder. The leader runs the tower alone.
    is_on_cpu: bool = False

    def slices_per_layer(self, height: int, width: int) -> int:
        if not (self.is_on_cpu and self.tower.layers):
            return 1
        return math.ceil(self.tower.patches_in(height, width) ** 2 / CPU_SLICE_PAIRS)

    def rows_per_slice(self, height: int, width: int) -> int:
        multiplications = self.tower.layer_multiplications(self.tower.patches_in(height, width))
        return math.ceil(multiplications / self.slices_per_layer(height, width) / self.row_multiplications)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class TileWork:
    """Says what one step does with one tile. Unless `slices` starts at 0, it is the tile that its slot has kept."""

    slot: int
    adapter: int
    pixels: NDArray[np.uint8]
    slices: range  # These run now. There are none if the features are ready.
    slices_per_layer: int
    features: slice  # The step's chunk reads these features of the tile,
    positions: NDArray[np.intp]  # at these positions.
    is_kept: bool  # The next step goes on with this tile.


@dataclass(slots=True, kw_only=True)
class _Tile:
    pixels: NDArray[np.uint8]
    positions: NDArray[np.intp]  # Its image tokens are at these.
    read_until: int  # A chunk that reaches its first image token must go on to this position, at least.
    slices_per_layer: int
    rows_per_slice: int
    slices_left: int

    @property
    def first(self) -> int:
        return int(self.positions[0])

    @property
    def cost(self) -> int:
        return self.slices_left * self.rows_per_slice

    def least_rows(self, start: int) -> int:
        """Returns the rows of the shortest chunk from `start` that reads any of it."""
        return max(1, self.read_until - start)


class Tiles:
    """Holds the tiles that a running sequence has yet to read, in order."""

    def __init__(self, request: Request, cost: TowerCost, *, cached: int, slot: int, adapter: int) -> None:
        """Leaves out the tiles that lie wholly in the first `cached` positions."""
        self._slot = slot
        self._adapter = adapter
        self._layers = cost.tower.depth
        self._left: deque[_Tile] = deque()
        for image in request.images:
            if image.end <= cached:
                continue
            count, height, width, _ = image.pixels.tiles.shape
            slices_per_layer = cost.slices_per_layer(height, width)
            rows_per_slice = cost.rows_per_slice(height, width)
            is_image_token = np.array(request.tokens[image.start : image.end]) == cost.tower.token_id
            positions_by_tile = (image.start + np.flatnonzero(is_image_token)).reshape(count, -1)
            self._left += [
                _Tile(
                    pixels=pixels,
                    positions=positions,
                    read_until=1 + int(positions[-1 if cost.tower.bidirectional_layers else 0]),
                    slices_per_layer=slices_per_layer,
                    rows_per_slice=rows_per_slice,
                    slices_left=self._layers * slices_per_layer,
                )
                for pixels, positions in zip(image.pixels.tiles, positions_by_tile, strict=True)
                if positions[-1] >= cached
            ]

    def __bool__(self) -> bool:
        return bool(self._left)

    @property
    def cost(self) -> int:
        """Returns the rows that all the tower's remaining work is charged as."""
        return sum(tile.cost for tile in self._left)

    def are_nearly_read(self, start: int, end: int) -> bool:
        """Tells whether a chunk of these positions has left only features that are ready, and fewer than its rows."""
        if len(self._left) != 1 or self._left[0].slices_left:
            return False
        return int(np.count_nonzero(self._left[0].positions >= end)) < end - start

    def affordable_rows(self, start: int, allowance: int) -> int:
        """Returns how many rows a chunk from `start` may have, if the allowance pays for them and for their tiles."""
        for tile in self._left:
            if tile.least_rows(start) + tile.cost > allowance:
                return min(max(0, tile.first - start), allowance)
            allowance -= tile.cost
        return allowance

    def least_rows(self, start: int) -> int:
        """Returns the rows of the shortest chunk that can start there."""
        tile = self._left[0]
        return tile.least_rows(start) if tile.first <= start else 1

    def chunk_end(self, start: int, end: int) -> int:
        """Moves a chunk's end back to the start of a tile that it may not end in, or to the chunk's own start."""
        for tile in self._left:
            if tile.read_until > end:
                return max(start, min(tile.first, end))
        return end

    def prepare(self, allowance: int, work: list[TileWork]) -> int:
        """Plans as many of the next tile's slices as the allowance pays for, and at least one. Returns their cost."""
        tile = self._left[0]
        slices = min(tile.slices_left, max(1, allowance // tile.rows_per_slice))
        work.append(self._run(tile, slices=slices, features=slice(0, 0)))
        return slices * tile.rows_per_slice

    def read(self, start: int, end: int, work: list[TileWork]) -> int:
        """Plans the features for a chunk of these positions, with all the slices that they lack. Returns their cost."""
        cost = 0
        while self._left and self._left[0].first < end:
            tile = self._left[0]
            cost += tile.cost
            first, stop = tile.positions.searchsorted([start, end]).tolist()
            work.append(self._run(tile, slices=tile.slices_left, features=slice(first, stop)))
            if work[-1].is_kept:
                break
            self._left.popleft()
        return cost

    def _run(self, tile: _Tile, *, slices: int, features: slice) -> TileWork:
        done = self._layers * tile.slices_per_layer - tile.slices_left
        tile.slices_left -= slices
        return TileWork(
            slot=self._slot,
            adapter=self._adapter,
            pixels=tile.pixels,
            slices=range(done, done + slices),
            slices_per_layer=tile.slices_per_layer,
            features=features,
            positions=tile.positions[features],
            is_kept=features.stop < len(tile.positions),
        )
