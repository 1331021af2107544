"""Allocates the pool's pages on one rank's device, and cuts out each part's view of them as a `Paging` says.

Each array is ordered by slab and then by page, so that one layer's KV is one tensor.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..machine.virtual_memory import SCRATCH_BYTES, Region, round_up
from ..model.frozen import ALIGNMENT
from ..model.part import View
from ..schedule.plan import Move
from ..spec.memory import ArraySpec
from ..spec.paging import Paging, Place
from .step_copies import upload


class Arena:
    def __init__(self, paging: Paging, pages: int, device: torch.device, region: Region | None = None) -> None:
        """The arrays lie in `region`, if one is given. It must be mapped, and the caller clears it."""
        self._device = device
        sizes = _array_sizes(paging, pages)
        memory = _pieces_of(region, sizes) if region else [_zeros(size, device) for size in sizes]
        self._arrays = [
            piece.view(getattr(torch, array.dtype)).view(_shape(array, pages, paging.geometry.block_size))
            for array, piece in zip(paging.arrays, memory, strict=True)
        ]
        self.words = [array.flatten(2).view(torch.int64) for array in self._arrays]  # Wide copies are faster.
        stores = {store.keeps: store for store in paging.geometry.stores}
        views = {}
        for need, places in paging.places.items():
            views[need] = View(
                arrays=tuple(self._cut(place) for place in places),
                firsts=tuple(place.first for place in places),
                store=stores[need.keeps],
            )
        self.views = [views[need] if need else None for need in paging.needs]

    def move(self, moves: list[Move]) -> None:
        """Does the moves in order. A copy reads all its pages before it writes any, since the two lists may overlap."""
        lists = [pages for move in moves for pages in (move.source or [], move.target)]
        on_device = upload(np.array([page for pages in lists for page in pages], np.int64), self._device)
        indexes = on_device.split([len(pages) for pages in lists])
        for source, target in zip(indexes[::2], indexes[1::2], strict=True):
            for words in self.words:
                if len(source):
                    words.index_copy_(1, target, words.index_select(1, source))
                else:
                    words.index_fill_(1, target, 0)

    def _cut(self, place: Place) -> Tensor:
        array = self._arrays[place.array]
        if place.slabs is not None:
            array = array[place.slabs.start : place.slabs.stop]
        return array.flatten(2).view(getattr(torch, place.dtype)).unflatten(2, place.shape)


def region_for_pool(paging: Paging, pages: int, device: torch.device, *, further_bytes: int) -> Region:
    """Returns a region that is not mapped yet, and that can take scratch memory."""
    size = sum(round_up(size, ALIGNMENT) for size in _array_sizes(paging, pages))
    return Region(round_up(size + further_bytes, SCRATCH_BYTES), device)


def _shape(array: ArraySpec, pages: int, block_size: int) -> tuple[int, ...]:
    """Returns [slab, page, head, token, dim]."""
    slabs, heads, dim = array.shape
    return slabs, pages + 1 if array.spare_page else pages, heads, block_size, dim


def _array_sizes(paging: Paging, pages: int) -> list[int]:
    return [
        math.prod(_shape(array, pages, paging.geometry.block_size)) * getattr(torch, array.dtype).itemsize
        for array in paging.arrays
    ]


def _pieces_of(region: Region, sizes: list[int]) -> list[Tensor]:
    pieces = []
    rest = region.as_tensor()
    for size in sizes:
        pieces.append(rest[:size])
        rest = rest[round_up(size, ALIGNMENT) :]
    return pieces


def _zeros(size: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(size, dtype=torch.uint8, device=device)
    return torch.from_numpy(np.zeros(size, np.uint8))  # torch.zeros would write to every page.
