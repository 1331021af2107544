"""Allocates the pool's pages on one rank's device, and cuts out each part's view of them as `spec.paging` planned.

Each array is ordered by slab and then by page, so that one layer's KV is one tensor.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..model.part import View
from ..ops.records import Spread
from ..schedule.plan import Move
from ..spec.memory import ArraySpec, Need
from ..spec.paging import Paging
from .slots import upload


class Arena:
    def __init__(self, paging: Paging, pages: int, device: torch.device) -> None:
        self._paging = paging
        self._device = device
        self._arrays = [_allocate(array, pages, paging.geometry.block_size, device) for array in paging.arrays]
        self._words = [array.flatten(2).view(torch.int64) for array in self._arrays]  # Wide copies are faster.
        cutters = {"all": self._whole_view, "window": self._window_view, "state": self._state_view}
        views = {need: cutters[need.keeps](need) for need in paging.places}
        self.views = [views[need] if need else None for need in paging.needs]

    def move(self, moves: list[Move]) -> None:
        """Does the moves in order. A copy reads all its pages before it writes any, since the two lists may overlap."""
        lists = [pages for move in moves for pages in (move.source or [], move.target)]
        on_device = upload(np.array([page for pages in lists for page in pages], np.int64), self._device)
        indexes = on_device.split([len(pages) for pages in lists])
        for source, target in zip(indexes[::2], indexes[1::2], strict=True):
            for words in self._words:
                if len(source):
                    words.index_copy_(1, target, words.index_select(1, source))
                else:
                    words.index_fill_(1, target, 0)

    def _whole_view(self, need: Need) -> View:
        arrays = []
        for array, place in zip(need.arrays, self._paging.places[need], strict=True):
            own_slabs = array.shape[0]
            arrays.append(self._arrays[place.array][place.first : place.first + own_slabs])
        return View(arrays=tuple(arrays))

    def _window_view(self, need: Need) -> View:
        """Gives a layer the whole arrays, and the places of its heads. They fill one pair of slabs after another."""
        places = self._paging.places[need]
        arrays = []
        for array, place in zip(need.arrays, places, strict=True):
            slabs, pages, _, block_size, _ = self._arrays[place.array].shape
            arrays.append(self._arrays[place.array].view(slabs, pages, -1, block_size, array.shape[2]))

        slabs, pages, slab_heads, _, _ = arrays[0].shape
        own_slabs, own_heads, _ = need.arrays[0].shape  # The slabs are K and V.
        store = next(store for store in self._paging.geometry.stores if store.keeps == need.keeps)
        heads = np.arange(own_heads) + places[0].first
        page, pair, head_in_slab = np.unravel_index(heads, (store.pages_per_block, slabs // own_slabs, slab_heads))
        heads_in_k_and_v = own_slabs * pages * slab_heads
        first_row = pair * heads_in_k_and_v + head_in_slab
        head_places = torch.tensor(np.stack([page, first_row], 1), dtype=torch.int32, device=self._device)
        return View(arrays=tuple(arrays), spread=Spread(head_places, store.pages_per_block))

    def _state_view(self, need: Need) -> View:
        places = self._paging.places[need]
        arrays = []
        for array, place in zip(need.arrays, places, strict=True):
            values = self._arrays[place.array].flatten(2).view(getattr(torch, array.dtype))
            arrays.append(values.unflatten(2, (-1, array.shape[1])))
        return View(arrays=tuple(arrays), first_rows=tuple(place.first for place in places))


def _allocate(array: ArraySpec, pages: int, block_size: int, device: torch.device) -> Tensor:
    """Returns zeros of the shape [slab, page, head, token, dim]."""
    slabs, heads, dim = array.shape
    shape = slabs, pages + 1 if array.spare_page else pages, heads, block_size, dim
    dtype: torch.dtype = getattr(torch, array.dtype)
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    untouched = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)  # torch.zeros would write to every page.
    return torch.from_numpy(untouched).view(dtype).view(shape)
