"""Works out where M-RoPE places a sequence's tokens.

An image of h x w tokens advances RoPE's position by only max(h, w), so after it a token's position for RoPE differs
from its place in the sequence. That difference is its *shift*. It follows from the request alone, so a cache hit, a
preemption or a resume changes nothing.
"""

import numpy as np
from numpy.typing import NDArray

from ..api import Request
from ..spec.model import TowerSpec


class RopeShifts:
    def __init__(self, request: Request, tower: TowerSpec) -> None:
        ends = []
        shifts = [0]
        for image in request.images:
            _, height, width, _ = image.pixels.tiles.shape
            rows = height // tower.token_side
            columns = width // tower.token_side
            ends.append(request.tokens.index(tower.token_id, image.start) + rows * columns)
            shifts.append(shifts[-1] + max(rows, columns) - rows * columns)
        self._ends = np.array(ends)
        self._shifts = np.array(shifts)
        self.last = shifts[-1]  # Every token after the last image has this shift.

    def at(self, positions: NDArray[np.intp]) -> NDArray[np.intp]:
        """Returns the shift of each position. Inside an image, that is the shift of the text before it."""
        return self._shifts[self._ends.searchsorted(positions, side="right")]
