"""One process's share of the model, with its KV cache and slot table. Every rank gets the same calls in order."""

import logging
from pathlib import Path

from torch import Tensor

from .api import EngineConfig, Limits
from .graphs import Graphs, graph_shapes
from .layout import Layout, Shape
from .models.checkpoint import Checkpoint, RandomCheckpoint
from .models.spec import Spec
from .models.weights import Loader
from .ops import ops_for
from .ops.records import Batch
from .parallel import Group
from .sizing import allocate_cache, count_blocks
from .slots import Changes, SlotTable, staged, upload

log = logging.getLogger("paged.engine")


class Rank:
    def __init__(self, folder: Path, spec: Spec, config: EngineConfig, group: Group) -> None:
        assert config.max_model_len and config.block_size and config.max_num_seqs
        self.device = device = group.device
        self._group, self._ops = group, ops_for(device.type)
        log.info("Loading weights: %s, %d layers, %s on %s", spec.family, spec.layers, config.dtype, device)
        source = RandomCheckpoint(device) if config.load_format == "dummy" else Checkpoint(folder, device)
        self.model = Loader(spec, source, config, self._ops, group).load()
        blocks = group.least(count_blocks(config, spec, device))
        self.limits = Limits(spec.vocab_size, config.max_model_len, blocks * config.block_size)
        self.slots = SlotTable(config.max_num_seqs, self.limits.context, config.block_size, spec.vocab_size, device)
        self._cache = allocate_cache(config, spec, blocks, device)
        self.tile_rows: int = self._ops.tile_rows(self.model.layers[0].attention)
        self.shapes = graph_shapes(config, self.tile_rows) if group.capturable else []
        self._graphs = Graphs(self._forward, self.shapes, device) if self.shapes else None
        if self.shapes and config.warmup:
            self._compile()

    def forward(self, changes: Changes | None, layout: Layout) -> tuple[Tensor, Tensor]:
        """Returns the hidden states of the output rows, and the picks of those that sample."""
        shape = layout.shape
        if changes is not None:
            self.slots.write(changes)
        if self._graphs and shape in self.shapes:
            data, hidden = self._graphs.run(shape, staged(layout.data, self.device))
        else:
            data = upload(layout.data, self.device)
            hidden = self._forward(shape, data)
        return hidden, shape.picks(data, layout.samples)

    def append(self, picks: Tensor, tokens: Tensor) -> Tensor:
        """Give the leader's tokens to every rank's slots."""
        return self._ops.append(self.slots.table, picks, self._group.broadcast(tokens))

    def _compile(self) -> None:
        """Compile side by side what warming up would meet one at a time. Results mean nothing here."""
        from .ops.kernels.launch import compiling_together

        log.info("Compiling kernels")
        with compiling_together():
            last, embedding = self.model.layers[-1], self.model.embedding
            for shape in self.shapes:  # this product's tiling depends on its rows, and scoring can bring any number
                x = embedding.new_zeros(shape.rows, embedding.shape[1])
                self._ops.linear(x, last.up, last.mlp_norm, self.model.activation)
            for shape in self.shapes[:1] + self.shapes[3:4] + self.shapes[-1:]:  # one row, a few, and a mixed batch
                data = upload(shape.blank().data, self.device)
                hidden, picks = self._forward(shape, data), shape.picks(data, shape.outputs)
                if self._group.leads:
                    logits = self.model.logits(hidden)
                    for scores in (logits, logits.float()):
                        self._ops.append(self.slots.table, picks, self._ops.pick(scores, self.slots.table, picks, True))

    def _forward(self, shape: Shape, data: Tensor) -> Tensor:
        table = self.slots.table
        slots, offsets, decodes, tiles, outputs, _ = shape.split(data)
        if shape.drafts:
            self._ops.propose(table, decodes, offsets[: shape.decodes])
        positions, tokens = self._ops.locate(table, slots, offsets)
        batch = Batch(
            blocks=table.blocks,
            slots=slots,
            positions=positions,
            tokens=tokens,
            decodes=decodes,
            tiles=tiles.view(shape.tiles, 2),
            outputs=outputs if shape.tiles else None,
            independent=not (shape.tiles or shape.drafts),
        )
        return self.model.forward(batch, self._cache)
