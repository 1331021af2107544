"""A rank is one process's share of the model, with its pages and slot table. All ranks run the same steps in order."""

import logging
import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api import HostMemory, Limits, SetupError
from ..machine.group import Group, working_alone
from ..machine.settled import Settled
from ..model.adapters import stacks_in
from ..model.attention import AttentionPart
from ..model.decoder import Decoder, Forward
from ..model.frozen import freeze, thaw
from ..model.loader import Setup, load_decoder
from ..ops.interface import ops_for
from ..ops.records import (
    LENGTH,
    RUN_ROWS,
    SECOND_TEXT,
    STATE_LENGTH,
    Batch,
    Cudnn,
    DecodeRows,
    DraftSpans,
    Expanded,
    ExpandedChunk,
    Shared,
)
from ..schedule.plan import Move, Transfer
from ..schedule.segment import PageFormat
from ..schedule.tiles import TileWork
from ..spec.model import ModelSpec
from ..weights.adapter_file import Pair
from .arena import Arena, region_for_pool
from .budget import count_pages, paging_of
from .chores import Chore, Chores
from .cudnn_chunks import cudnn_layer, least_pairs, rehearsed_chunks, space_shape
from .drafts.passes import DraftPasses
from .expanded_chunks import in_rounds, least_expanded_pairs, piece_length
from .graphs import Graphs, compiled_shapes, graph_shapes
from .host_arena import HostArena
from .image_features import ImageFeatures, ImageMarks
from .layout import Layout, Shape
from .regions import Borrowed, Regions
from .sampler import SCORED_ROWS, piece_rows
from .slots import Changes, SlotTable
from .standby_room import check_room_for_standby
from .step_copies import upload

log = logging.getLogger("paged.engine")

TILE_ROWS_WITHOUT_ATTENTION = 128  # Every layout of a chunk has tiles. Latent attention takes them at any length.


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """Holds all that a rank is told about one step. It does these things in this order."""

    chore: Chore | None = None  # A step that has one holds nothing else, and goes to `Rank.chores`.
    host_memory: tuple[HostMemory, PageFormat] | None = None  # One step, before any transfer, says where that is.
    moves: list[Move] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    uploads: dict[int, dict[str, Pair]] = field(default_factory=dict)  # These adapters go to these places.
    changes: Changes | None = None
    started_slots: list[int] = field(default_factory=list)  # The drafter forgets what was in these.
    draft_passes: list[Layout] = field(default_factory=list)
    image_tiles: list[TileWork] = field(default_factory=list)  # Only the leader is told of these.
    slots_with_tiles: list[int] = field(default_factory=list)
    image_marks: ImageMarks | None = None
    layout: Layout | None = None  # A step without one has no forward pass.

    def split_after_drafts(self) -> tuple["Step", "Step"]:
        first = replace(self, image_tiles=[], image_marks=None, layout=None)
        rest = Step(
            image_tiles=self.image_tiles,
            slots_with_tiles=self.slots_with_tiles,
            image_marks=self.image_marks,
            layout=self.layout,
        )
        return first, rest


@dataclass(frozen=True, slots=True, kw_only=True)
class Outputs:
    """Holds the results of a forward pass, which stay valid until the next one."""

    hidden: Tensor  # These are the hidden states of the output rows.
    row_sums: Tensor | None  # See `Batch.row_sums`.
    sampling: DecodeRows  # These are the leading output rows, which each sample a token.


class _Loaded(NamedTuple):
    model: Decoder[Any]  # It has no pages yet.
    pages: int
    regions: Regions | None


class Rank:
    def __init__(self, setup: Setup, group: Group, borrowed: Borrowed | None = None) -> None:
        spec = setup.spec
        config = setup.config
        self.device = group.device
        self._group = group
        self._ops = ops_for(self.device.type)
        if self.device.type == "cuda":  # Even preparing a weight can make Triton compile something.
            from ..ops.cuda.tuning_cache import keep_kernels_compilable

            keep_kernels_compilable()
        paging = paging_of(spec, config)
        self.paging = paging
        layer = cudnn_layer(spec, config)
        if layer and not self._has_fast_cudnn():
            layer = None
        cudnn_shape = space_shape(layer, config) if layer else (0,)
        self._cudnn_bytes = math.prod(cudnn_shape) * config.itemsize
        self._is_borrower = borrowed is not None
        model, pages, self.regions = self._borrow(borrowed) if borrowed else self._load(setup)
        self.limits = Limits.of_pool(
            vocab_size=spec.vocab_size, max_model_len=config.max_model_len, geometry=paging.geometry, pages=pages
        )
        self._arena = Arena(paging, pages, self.device, self.regions.pool if self.regions else None)
        self.host_arena: HostArena | None = None
        self.model = model.with_memory(self._arena.views)
        self.chores = Chores(setup, group, model=self.model, views=self._arena.views, regions=self.regions)
        self._adapter_stacks = list(stacks_in(self.model))
        self.slots = SlotTable(config, self.limits, self.device)
        self._images = None
        if tower := config.tower_of(spec):
            self._images = ImageFeatures(tower, model, config, group)

        attentions = [part.attention for part in self.model.parts if isinstance(part, AttentionPart)]
        self.tile_rows = max(map(self._ops.tile_rows, attentions), default=TILE_ROWS_WITHOUT_ATTENTION)
        self.least_cudnn_pairs = least_pairs(layer, config)
        self.least_expanded_pairs = least_expanded_pairs(spec, config)
        self._piece_length = piece_length(config)
        if self.regions and layer:  # It lies after the pages, so that a standby needs none of its own.
            last_bytes = self.regions.pool.as_tensor()[-self._cudnn_bytes :]
            self._cudnn_space = last_bytes.view(self.model.embedding.dtype).view(cudnn_shape)
        else:
            self._cudnn_space = self.model.embedding.new_zeros(cudnn_shape)

        self.shapes: list[Shape] = []
        self.graphs: Graphs[Forward] | None = None
        self.drafts: DraftPasses | None = None
        if config.speculative_tokens and spec.task == "generate":
            table = self.slots.table
            self.drafts = DraftPasses(spec, config, model=self.model, table=table, group=group, batch_of=self._batch)
        if group.capturable:
            self.shapes = graph_shapes(spec, config, self.tile_rows, adapters=setup.adapter_places > 0)
        if self.shapes:
            self.graphs = Graphs(partial(self._forward, self.model), self.shapes, self.device)
            if config.warmup:
                self._tune(spec)
                self._compile(spec, config)

    def begin(self, step: Step) -> Outputs | None:
        """Queues the step's work on the device, up to the end of its forward pass."""
        if step.host_memory:
            self._use_host_memory(*step.host_memory)
        if step.moves:
            self._arena.move(step.moves)
        if self.host_arena:
            self.host_arena.begin(step.transfers)
        for place, pairs in step.uploads.items():
            for stacks in self._adapter_stacks:
                stacks.write(place, pairs)
        if step.changes is not None:
            self.slots.write(step.changes)
        if self.drafts:
            self.drafts.begin(step.started_slots, step.draft_passes)
        if self._images:
            self._images.write(step.image_tiles, step.slots_with_tiles, step.image_marks)
        layout = step.layout
        if layout is None:
            return None
        shape = layout.shape
        if self.graphs and shape in self.shapes:
            data, results = self.graphs.run(shape, layout.data)
        else:
            data = upload(layout.data, self.device)
            results = self._forward(self.model, shape, data, self._cudnn(layout, data), self._expanded(layout))
        sampling = DecodeRows(
            slots=shape.leading(data, "sample_slots", layout.samples),
            ahead=shape.leading(data, "ahead", layout.samples),
        )
        return Outputs(hidden=results.hidden, row_sums=results.row_sums, sampling=sampling)

    def finish(self, outputs: Outputs, tokens: Tensor) -> Tensor:
        """Appends the leader's tokens to every rank's slots. Returns them as `Ops.append` does."""
        return self._ops.append(self.slots.table, outputs.sampling, self._group.broadcast(tokens))

    def follow(self, step: Step) -> None:
        """Does a follower's whole step. It gives its share of the logits in the pieces that the `Sampler` asks for."""
        outputs = self.begin(step)
        if outputs is None or step.layout is None:
            return
        samples = step.layout.samples
        if samples:
            for hidden in outputs.hidden[:samples].split(piece_rows(self.slots.table)):
                self.model.logits(hidden)
            self.finish(outputs, torch.empty_like(outputs.sampling.slots))
        if step.layout.scores:
            for hidden in outputs.hidden[samples : samples + step.layout.scores].split(SCORED_ROWS):
                self.model.logits(hidden)

    def map_host_memory(self, memory: HostMemory, format: PageFormat) -> HostArena:
        """Maps it unless that has been done, and on a GPU begins to pin it."""
        if self.host_arena is None:
            self.host_arena = HostArena(memory, format, self._arena.words, self._group)
        return self.host_arena

    def _use_host_memory(self, memory: HostMemory, format: PageFormat) -> None:
        host_arena = self.map_host_memory(memory, format)
        try:
            host_arena.lock()
        except SetupError:
            self.host_arena = None
            host_arena.close()
            raise

    def _load(self, setup: Setup) -> _Loaded:
        spec = setup.spec
        config = setup.config
        log.info("Loading weights: %d layers, %s on %s", len(spec.layers), config.dtype, self.device)
        model = load_decoder(setup, self._ops, self._group)
        frozen = freeze(model, config.tower_of(spec), self.device) if config.uses_regions else None
        self._group.connect()
        in_regions = sum(region.size for region in frozen.regions) if frozen else 0
        check_room_for_standby(spec, config, self.device, in_regions)
        pages = self._group.least(count_pages(spec, config, self.paging.geometry, self.device, in_regions))
        if frozen is None:
            return _Loaded(model, pages, None)

        for region in frozen.regions:
            region.protect(writable=False)
        pool = region_for_pool(self.paging, pages, self.device, further_bytes=self._cudnn_bytes)
        pool.allocate()
        regions = Regions(skeleton=frozen.skeleton, weights=frozen.regions, pool=pool)
        regions.clear_pool()
        return _Loaded(model, pages, regions)

    def _borrow(self, borrowed: Borrowed) -> _Loaded:
        frozen = borrowed.map_weights(self.device)
        pages = borrowed.manifest.findings.info.limits.pages
        pool = region_for_pool(self.paging, pages, self.device, further_bytes=self._cudnn_bytes)
        pool.allocate_scratch()
        regions = Regions(skeleton=frozen.skeleton, weights=frozen.regions, pool=pool)
        regions.clear_pool()
        return _Loaded(thaw(frozen, self._ops, self._group), pages, regions)

    def _has_fast_cudnn(self) -> bool:
        return torch.backends.cudnn.is_available() and torch.cuda.get_device_capability(self.device) == (9, 0)

    def _cudnn(self, layout: Layout, data: Tensor) -> Cudnn | None:
        if not layout.cudnn_chunks:
            return None
        places = layout.shape.fields(data).cudnn_places
        return Cudnn(chunks=layout.cudnn_chunks, places=places, other_tiles=layout.other_tiles, space=self._cudnn_space)

    def _expanded(self, layout: Layout) -> Expanded | None:
        if not layout.expanded_chunks:
            return None
        rounds = in_rounds(layout.expanded_chunks, self._piece_length, self.device)
        return Expanded(chunks=layout.expanded_chunks, other_tiles=layout.other_tiles, rounds=rounds)

    def _forward(
        self,
        model: Decoder[Any],
        shape: Shape,
        data: Tensor,
        cudnn: Cudnn | None = None,
        expanded: Expanded | None = None,
    ) -> Forward:
        batch = replace(self._batch(shape, data), cudnn=cudnn, expanded=expanded)
        if self._images:
            results = model.forward(
                replace(batch, **self._images.batch_fields(shape.rows, has_chunks=shape.has_chunks))
            )
        else:
            results = model.forward(batch)
        if self.drafts:
            self.drafts.drafter.absorb(batch, results.taps)
        return results._replace(taps=[])  # A graph would keep their memory for good.

    def _batch(self, shape: Shape, data: Tensor) -> Batch:
        """Describes the rows as text. That is all that a drafter sees of them."""
        table = self.slots.table
        fields = shape.fields(data)
        decodes = DecodeRows(slots=fields.decode_slots, ahead=fields.ahead[: shape.decodes])
        positions, tokens = self._ops.locate(table, fields.slots, fields.positions, decodes)
        return Batch(
            page_tables=table.page_tables,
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
            row_sums=data.new_empty(len(tokens), dtype=torch.float32) if shape.tiles else None,
            draft_spans=DraftSpans(ahead=decodes.ahead, longest=1 + shape.drafts) if shape.drafts else None,
            shared=Shared(tiles=fields.shared_tiles, rows=fields.shared_rows) if shape.shares else None,
            adapters=fields.adapters if shape.adapted else None,
            output_adapters=fields.output_adapters if shape.adapted else None,
            independent=not (shape.tiles or shape.drafts),
        )

    def _tune(self, spec: ModelSpec) -> None:
        """Chooses the kernels of matrix products, by timing them on this card unless an earlier start has."""
        from ..ops.cuda.matmul.tilings import MOST_TIMED_ROWS
        from ..ops.cuda.tuning import tune
        from .tuning_passes import tuning_passes

        def forward(model: Decoder[Any], shape: Shape, data: Tensor) -> Tensor:
            return self._forward(model, shape, data).hidden

        passes = tuning_passes(self.model, spec, self.shapes, forward, ranks=self._group.size)
        with working_alone():
            tune([*passes, *(self.drafts.blank_passes(MOST_TIMED_ROWS) if self.drafts else ())])

    def _compile(self, spec: ModelSpec, config: Settled) -> None:
        """Compiles side by side the kernels that warming up would meet one at a time. No result means anything here."""
        from ..ops.cuda.launch import compiling_together

        log.info("Compiling kernels")
        abridged = self.model.abridged(spec.parts_with_distinct_kernels)
        with compiling_together():
            for shape in compiled_shapes(self.shapes):
                data = upload(shape.blank().data, self.device)
                hidden = self._forward(abridged, shape, data).hidden
                if self.model.head:
                    self._compile_sampling(shape, data, hidden)
                if self._is_borrower:  # Each larger pass would leave more memory cached, and the lender has the rest.
                    torch.cuda.empty_cache()
            for run in self.drafts.blank_passes() if self.drafts else ():
                run()
            if math.isfinite(self.least_expanded_pairs):
                shape = Shape(rows=RUN_ROWS, decodes=1, tiles=1, outputs=1, drafts=0, expands=True)
                chunk = ExpandedChunk(slot=0, rows=range(RUN_ROWS), start=0)
                layout = replace(shape.blank(), expanded_chunks=[chunk], other_tiles=1)
                self._forward(abridged, shape, upload(layout.data, self.device), expanded=self._expanded(layout))
            if self._cudnn_space.numel():  # Meanwhile, cuDNN makes its plans.
                shape = Shape(rows=RUN_ROWS, decodes=1, tiles=1, outputs=1, drafts=0, cudnn=True)
                layout = replace(shape.blank(), cudnn_chunks=rehearsed_chunks(config), other_tiles=1)
                data = upload(layout.data, self.device)
                self._forward(abridged, shape, data, self._cudnn(layout, data))

    def _compile_sampling(self, shape: Shape, data: Tensor, hidden: Tensor) -> None:
        table = self.slots.table
        most_logits = max(SCORED_ROWS, len(table.header))
        if len(hidden) <= most_logits:
            self.model.logits(hidden)
        if shape.rows <= 2:  # The head has one kernel for a single row, and one for a few.
            logits = self.model.logits(hidden)
            fields = shape.fields(data)
            rows = DecodeRows(slots=fields.sample_slots, ahead=fields.ahead)
            for scores in (logits, logits.float()):
                tokens = self._ops.pick(scores, table, rows, filtered=True)
                self._ops.append(table, rows, tokens)
