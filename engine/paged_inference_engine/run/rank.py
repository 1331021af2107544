"""One process's share of the model, with its pages and slot table. Every rank gets the same calls in order."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..api import Limits, WindowPages
from ..machine.group import Group
from ..machine.settled import Settled
from ..model.attention import AttentionPart
from ..model.decoder import Decoder
from ..model.loader import Setup, load_decoder
from ..ops.interface import ops_for
from ..ops.records import LENGTH, RUN_ROWS, SECOND_TEXT, STATE_LENGTH, Batch, Cudnn, DecodeRows, Shared
from ..spec.model import ModelSpec
from .arena import Arena
from .budget import count_blocks
from .cudnn_chunks import cudnn_layer, least_pairs, rehearsed_chunks, space_shape
from .graphs import Graphs, compiled_shapes, graph_shapes
from .layout import Layout, Shape
from .sampler import SCORED_ROWS
from .slots import Changes, SlotTable, staged, upload

log = logging.getLogger("paged.engine")


class Rank:
    def __init__(self, setup: Setup, group: Group) -> None:
        spec, config = setup.spec, setup.config
        self.device = device = group.device
        self._group, self._ops = group, ops_for(device.type)
        log.info("Loading weights: %d layers, %s on %s", len(spec.layers), config.dtype, device)
        self.model = load_decoder(setup, self._ops, group)
        group.connect()
        pages = group.least(count_blocks(spec, config, device))
        self.arena = Arena(spec, config, pages, device)
        self.limits = _limits(spec, config, self.arena, pages)
        self.slots = SlotTable(config, self.limits, self.arena.state_pages, device)
        attentions = [part.attention for part in self.model.parts if isinstance(part, AttentionPart)]
        self.tile_rows = max(map(self._ops.tile_rows, attentions))
        layer = cudnn_layer(spec, config)
        if layer and not (torch.backends.cudnn.is_available() and torch.cuda.get_device_capability(device) == (9, 0)):
            layer = None
        self.least_cudnn_pairs = least_pairs(layer, config)
        self._cudnn_space = self.model.embedding.new_zeros(space_shape(layer, config) if layer else 0)
        self.shapes = (
            graph_shapes(spec, config, self.tile_rows, adapters=bool(setup.adapters)) if group.capturable else []
        )
        self.graphs = Graphs(partial(self._forward, self.model), self.shapes, device) if self.shapes else None
        if self.shapes and config.warmup:
            self._compile(spec, config)

    def forward(self, changes: Changes | None, layout: Layout) -> tuple[Tensor, DecodeRows]:
        """Returns the hidden states of the output rows, and the decode_rows of those that sample."""
        shape = layout.shape
        if changes is not None:
            self.slots.write(changes)
        if self.graphs and shape in self.shapes:
            data, hidden = self.graphs.run(shape, staged(layout.data, self.device))
        else:
            data = upload(layout.data, self.device)
            hidden = self._forward(self.model, shape, data, self._cudnn(layout, data))
        fields = shape.fields(data)
        return hidden, DecodeRows(slots=fields.sample_slots[: layout.samples], ahead=fields.ahead[: layout.samples])

    def append(self, decode_rows: DecodeRows, tokens: Tensor) -> Tensor:
        """Give the leader's tokens to every rank's slots."""
        return self._ops.append(self.slots.table, decode_rows, self._group.broadcast(tokens))

    def _cudnn(self, layout: Layout, data: Tensor) -> Cudnn | None:
        if not layout.cudnn_chunks:
            return None
        places = layout.shape.fields(data).cudnn_places
        return Cudnn(chunks=layout.cudnn_chunks, places=places, other_tiles=layout.other_tiles, space=self._cudnn_space)

    def _forward(self, model: Decoder[Any], shape: Shape, data: Tensor, cudnn: Cudnn | None = None) -> Tensor:
        table, fields = self.slots.table, shape.fields(data)
        decodes = DecodeRows(slots=fields.decode_slots, ahead=fields.ahead[: shape.decodes])
        if shape.drafts:
            self._ops.propose(table, decodes)
        positions, tokens = self._ops.locate(table, fields.slots, fields.positions, decodes)
        batch = Batch(
            blocks=table.blocks,
            window_pages=table.windows,
            state_pages=table.states,
            state_lengths=table.header[:, STATE_LENGTH],
            lengths=table.header[:, LENGTH],
            second_texts=table.header[:, SECOND_TEXT],
            slots=fields.slots,
            positions=positions,
            tokens=tokens,
            decodes=decodes.slots,
            tiles=fields.tiles,
            tile_rows=self.tile_rows,
            chunks=fields.chunks,
            outputs=fields.outputs if shape.tiles else None,
            output_tiles=fields.output_tiles,
            shared=Shared(tiles=fields.shared_tiles, rows=fields.shared_rows) if shape.shares else None,
            cudnn=cudnn,
            adapters=fields.adapters if shape.adapted else None,
            output_adapters=fields.output_adapters if shape.adapted else None,
            independent=not (shape.tiles or shape.drafts),
        )
        return model.forward(batch, self.arena.stores)

    def _compile(self, spec: ModelSpec, config: Settled) -> None:
        """Compile side by side what warming up would meet one at a time. Results mean nothing here."""
        from ..ops.cuda.launch import compiling_together

        log.info("Compiling kernels")
        table, last_layer = self.slots.table, len(spec.parts) - len(spec.layers[-1])
        one_of_each = dict(zip(spec.parts[:last_layer], self.model.parts, strict=False))  # equal specs, equal kernels
        abridged = replace(self.model, parts=[*one_of_each.values(), *self.model.parts[last_layer:]])
        most_logits = max(SCORED_ROWS, len(table.header))
        with compiling_together():
            for shape in compiled_shapes(self.shapes):
                data = upload(shape.blank().data, self.device)
                hidden, fields = self._forward(abridged, shape, data), shape.fields(data)
                if self.model.head and spec.quantization and len(hidden) <= most_logits:  # not left to cuBLAS
                    self.model.logits(hidden)
                if self.model.head and shape.rows <= 2:  # the head has a kernel for one row, and one for a few
                    logits, decode_rows = (
                        self.model.logits(hidden),
                        DecodeRows(slots=fields.sample_slots, ahead=fields.ahead),
                    )
                    for scores in (logits, logits.float()):
                        self._ops.append(table, decode_rows, self._ops.pick(scores, table, decode_rows, filtered=True))
            if self._cudnn_space.numel():  # meanwhile, cuDNN makes its plans
                shape = Shape(rows=RUN_ROWS, decodes=1, tiles=1, outputs=1, drafts=False, cudnn=True)
                layout = replace(shape.blank(), cudnn_chunks=rehearsed_chunks(config), other_tiles=1)
                data = upload(layout.data, self.device)
                self._forward(abridged, shape, data, self._cudnn(layout, data))


def _limits(spec: ModelSpec, config: Settled, arena: Arena, pages: int) -> Limits:
    size, context = config.block_size, config.max_model_len
    if window := max(attention.window for attention in spec.attentions):
        windows = WindowPages(
            positions=window, pages=arena.window_pages, full_pages=arena.full_pages, block_size=size, total=pages
        )
        return Limits(spec.vocab_size, context, size, pool_tokens=windows.longest(context), windows=windows)
    state_tokens = arena.state_pages * size
    return Limits(spec.vocab_size, context, size, pool_tokens=pages * size - state_tokens, state_tokens=state_tokens)
