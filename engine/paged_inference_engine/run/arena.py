"""The pool's pages on the device: the one place that knows their layout, and so their size.

A page is the KV of one block. It has a *slab* for the K and for the V of each layer that sees every position, and
the arena is ordered by slab, so that a layer's KV is one tensor. Layers with a window lay their heads side by side in
the slabs of several pages. A recurrent state reads several pages' slabs as rows of float32.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..machine.settled import Settled
from ..ops.records import CONV_HISTORY, INPUT_ROWS, KV, Spread, States, Stores
from ..schedule.plan import Move
from ..spec.model import AttentionSpec, ModelSpec
from .slots import upload


class Arena:
    """This rank's."""

    def __init__(self, spec: ModelSpec, config: Settled, pages: int, device: torch.device) -> None:
        windowed = [attention for attention in spec.keepers if attention.window]
        full = [attention for attention in spec.keepers if not attention.window]
        (kv_heads, dim), *others = {(attention.kv_heads, attention.dim) for attention in full or windowed}
        assert not others, "slabs have one size"
        heads = len(full or windowed), 2, pages, kv_heads // config.tensor_parallel_size, config.block_size
        int8 = config.kv_cache_dtype == "int8"
        dtype = getattr(torch, config.dtype)
        data = _zeros((*heads, dim), torch.int8 if int8 else dtype, device)
        scales = _zeros(heads, torch.float16, device) if int8 else None
        self._slabs = data.flatten(0, 1).flatten(2)  # [slab, page, value]
        hidden = _zeros((pages + 1, config.block_size, spec.hidden), dtype, device) if spec.decision_head else None
        self.page_bytes = data.nbytes // pages + (0 if scales is None else scales.nbytes // pages)
        self.page_bytes += 0 if hidden is None else hidden[0].nbytes
        states, self.state_pages = self._place_states(spec, config)
        whole = (KV(data[layer], None if scales is None else scales[layer]) for layer in range(len(data)))
        spread, self.window_pages = self._place_windows(windowed, config, data, scales)
        self.full_pages = 1 if full else 0
        kv = [spread.pop(0) if attention.window else next(whole) for attention in spec.keepers]
        self.stores = Stores(kv=kv, states=states, hidden=hidden)

    @property
    def block_pages(self) -> int:
        """That hold one block of every layer."""
        return self.full_pages + self.window_pages

    def move(self, moves: list[Move]) -> None:
        """In order. A copy reads all its pages before it writes any, since the two lists may overlap."""
        lists = [pages for move in moves for pages in (move.source or [], move.target)]
        on_device = upload(np.array([page for pages in lists for page in pages], np.int64), self._slabs.device)
        indexes, words = on_device.split(list(map(len, lists))), self._slabs.view(torch.int64)  # wide copies are faster
        for source, target in zip(indexes[::2], indexes[1::2], strict=True):
            if len(source):
                words.index_copy_(1, target, words.index_select(1, source))
            else:
                words.index_fill_(1, target, 0)

    def _place_windows(
        self, layers: list[AttentionSpec], config: Settled, data: Tensor, scales: Tensor | None
    ) -> tuple[list[KV], int]:
        """Each layer's KV, and the pages in an entry. The layers' heads fill one slab after another."""
        if not layers:
            return [], 0
        (kv_heads, dim), *others = {(layer.kv_heads // config.tensor_parallel_size, layer.dim) for layer in layers}
        assert not others, "heads have one size"
        slabs, _, pages, _, block_size, _ = data.shape
        view = data.view(2 * slabs, pages, -1, block_size, dim)
        if scales is not None and dim != data.shape[-1]:
            scales = _zeros(view.shape[:-1], scales.dtype, data.device)
            self.page_bytes += scales.nbytes // pages
        slab_heads, heads = view.shape[2], torch.arange(len(layers) * kv_heads, dtype=torch.int32)
        page, slab, in_slab = heads // (slabs * slab_heads), heads // slab_heads % slabs, heads % slab_heads
        places, entry_pages = torch.stack([page, slab * 2 * pages * slab_heads + in_slab], 1), int(page[-1]) + 1
        spreads = [Spread(own.to(data.device, copy=True), entry_pages) for own in places.split(kv_heads)]
        scales = None if scales is None else scales.view(view.shape[:-1])
        return [KV(view, scales, spread) for spread in spreads], entry_pages

    def _place_states(self, spec: ModelSpec, config: Settled) -> tuple[list[States], int]:
        """Each delta net's rows, and how many pages hold them all."""
        if not spec.deltas:
            return [], 0
        (heads, dim), *others = {(delta.heads // config.tensor_parallel_size, delta.dim) for delta in spec.deltas}
        assert not others, "rows have one size"
        values = self._slabs.view(torch.float32).unflatten(2, (-1, dim))
        layers, most_behind = len(spec.deltas), config.state_interval - 1
        recent = CONV_HISTORY + most_behind + config.speculative_tokens
        state_rows, input_rows = heads * dim, heads * recent * INPUT_ROWS
        states = [
            States(
                values=values,
                states_at=n * state_rows,
                inputs_at=layers * state_rows + n * input_rows,
                recent=recent,
                interval=config.state_interval,
            )
            for n in range(layers)
        ]
        slabs, _, slab_rows, _ = values.shape
        return states, math.ceil(layers * (state_rows + input_rows) / (slabs * slab_rows))


def one_page(spec: ModelSpec, config: Settled) -> Arena:
    """For its sizes. It takes no memory."""
    return Arena(spec, config, 1, torch.device("meta"))


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    untouched = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)  # torch.zeros would write every page
    return torch.from_numpy(untouched).view(dtype).view(shape)
