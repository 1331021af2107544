"""Runs plans on the device. `forward` and `sample` only queue work, and only `wait` and `drafts` block.

A step whose start would hold back the tokens of the step before is deferred until those have been handed over. On a
CPU, which cannot work in the background, that is every step. On a GPU it is a step without a graph after a short one,
since launching a long prompt's kernels one by one takes up to 100 ms. At most one step is deferred at a time.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..api import Adapter, HostMemory, Info, Loan, OtherNodes, SetupError
from ..api.errors import TooLittleMemory
from ..files.end_tokens import read_end_tokens
from ..files.suppressed_tokens import read_suppressed_tokens
from ..machine.computation import digest_computation
from ..machine.group import Group, place_ranks
from ..model.adapters import AdapterReader, AdapterWeights
from ..model.loader import Setup
from ..schedule.drafting import DraftPolicy
from ..schedule.host_pool import HostPool
from ..schedule.plan import Masks, Plan, StepResult
from ..schedule.segment import PageFormat
from ..schedule.tiles import TowerCost
from .chores import Chore
from .drafts.forcing import ForcedAcceptance
from .drafts.passes import draft_counts
from .followers import Followers
from .handover import Handover
from .host_arena import page_format
from .image_features import image_marks
from .layout import PADDED_ROWS, Layout, lay_out
from .pooler import pooler_for
from .rank import Outputs, Rank, Step
from .regions import Borrowed, Findings, Regions
from .sampler import PendingLogprobs, Sampler, read_logprobs
from .step_copies import download


class _Deferred(NamedTuple):
    step: Step
    plan: Plan
    masks: Masks


class Runner:
    def __init__(
        self, setup: Setup, groups: list[Group], nodes: OtherNodes | None = None, borrowed: Borrowed | None = None
    ) -> None:
        spec = setup.spec
        config = setup.config
        self.setup = setup
        self.config = config
        self.rule = spec.pooling.rule if spec.pooling else None
        self.reads_shared = config.device == "cuda" and any(not attention.window for attention in spec.attentions)
        self.gains_by_pacing = not spec.has_experts  # Even a short chunk reads every expert.
        self.draft = spec.draft
        self.drafting = DraftPolicy(counts=draft_counts(spec, config), pauses=spec.draft is None)
        tower = config.tower_of(spec)
        row_multiplications = spec.weights_read(1) / config.tensor_parallel_size
        self.tower_cost = TowerCost(tower, row_multiplications, is_on_cpu=config.device == "cpu") if tower else None
        found = borrowed.manifest.findings if borrowed else None
        if found:
            self.drafting = found.drafting
        end_tokens = found.info.eos_token_ids if found else read_end_tokens(setup.folder, spec.vocab_size)
        suppressed = found.suppressed if found else read_suppressed_tokens(setup.folder, spec.vocab_size)

        self._followers = Followers(groups, setup, nodes) if groups[0].backend else None
        try:
            self._rank = Rank(setup, groups[0], borrowed)
            self._adapter_reader = AdapterReader(setup, self._rank.model)
            adapters = found.adapters if found else self._read_adapters(setup.adapters)
        except BaseException:
            self._end_followers()
            raise
        self._sampler = Sampler(self._rank.model, self._rank.slots.table, suppressed)
        self._pooler = pooler_for(spec, self._rank.model, self._rank.slots.table)
        self.info = Info(
            device=config.device,
            dtype=config.dtype,
            limits=self._rank.limits,
            max_num_seqs=config.max_num_seqs,
            eos_token_ids=end_tokens,
            max_num_batched_tokens=config.max_num_batched_tokens,
            task=spec.task,
            adapters=tuple(setup.adapters),
            computation=found.info.computation if found else digest_computation(setup.folder, spec, config),
            images=tower.input if tower else None,
            max_loras=setup.adapter_places,
            max_lora_rank=config.max_lora_rank or 0,
            drafter=spec.draft.method if spec.draft else "ngram" if self._rank.drafts else "",
            needs_adapter=any(step is None for step in self._rank.model.pooling_head),
            can_sleep=config.device == "cpu" or config.uses_regions,
        )
        self.adapters = {  # `HostMemory.weights` covers their contents, so their names are enough to tell them apart.
            name: replace(self._adapter(name, each), identity=f"start-up {name}") for name, each in adapters.items()
        }
        self._findings = Findings(
            setup=setup, info=self.info, suppressed=suppressed, adapters=adapters, drafting=self.drafting
        )

        self._done = torch.cuda.Event() if config.device == "cuda" else None
        self._rows_before = 0
        self._ran_tower = False
        self._has_forward_pass = False  # This says whether the newest plan has one.
        # Between `forward` and `sample`, a step has either not begun, or has begun and has its outputs.
        self._not_begun: Step | None = None
        self._outputs: Outputs | None = None
        self._deferred: _Deferred | None = None
        # Constraints will check the drafts of these slots, so the host gets a copy before the forward pass has run.
        self._checked_slots: list[int] = []
        self._draft_count = 0
        self._drafts: Tensor | None = None
        self._drafts_done = torch.cuda.Event() if config.device == "cuda" else None
        self._forced: ForcedAcceptance | None = None
        self._handover: Handover | None = None
        # These results of the last step that was sampled are on their way to the host.
        self._tokens: Tensor | None = None
        self._logprobs: list[PendingLogprobs] = []
        self._pooled: dict[int, Tensor] = {}
        self._row_sums: Tensor | None = None

    @classmethod
    def start(cls, setup: Setup, nodes: OtherNodes | None = None, borrowed: Borrowed | None = None) -> Self:
        config = setup.config
        try:
            with torch.inference_mode():
                return cls(setup, place_ranks(config), nodes, borrowed)
        except (RuntimeError, MemoryError) as error:
            # Torch's CPU allocator has no error class of its own, so only its words tell.
            if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
                raise
            remedy = "try --quantization, --tp, fewer --num-blocks or a smaller model"
            raise TooLittleMemory(f"too little memory on {config.device} for this model; {remedy}") from error

    @property
    def regions(self) -> Regions:
        assert self._rank.regions
        return self._rank.regions

    def lend(self) -> Loan:
        return self.regions.lend(self._findings._replace(drafting=self.drafting))

    def take_over(self, is_gone: Callable[[], bool]) -> None:
        self._handover = Handover(self.regions, is_gone)

    def read_adapter(self, name: str, folder: Path) -> Adapter:
        """Touches neither the device nor any state, so any thread may call it."""
        if not self.info.max_lora_rank:
            raise SetupError("no room was kept for adapters that are loaded at run time: start with --max-lora-rank")
        weights = self._adapter_reader.read(name, folder, max_rank=self.info.max_lora_rank)
        return self._adapter(name, weights)

    def _read_adapters(self, folders: dict[str, Path]) -> dict[str, AdapterWeights]:
        return {name: self._adapter_reader.read(name, folder) for name, folder in folders.items()}

    def _adapter(self, name: str, weights: AdapterWeights) -> Adapter:
        return Adapter(name=name, made_for=self.info, weights=weights, reads_images=weights.reads_images)

    def use_host_memory(self, memory: HostMemory) -> HostPool:
        """Has every rank map the segments, and returns the index of what they hold."""
        step = Step(host_memory=(memory, self._page_format(memory)))
        with torch.inference_mode():  # The leader goes first, since it must have the segment's lock alone for a moment.
            self._rank.begin(step)
        if self._followers:
            self._followers.send(step)
        assert self._rank.host_arena
        return HostPool(self._rank.host_arena.segments)

    def map_host_memory(self, memory: HostMemory) -> None:
        self._rank.map_host_memory(memory, self._page_format(memory))

    @property
    def is_pinning(self) -> bool:
        return bool(self._rank.host_arena and self._rank.host_arena.is_pinning)

    def do(self, chore: Chore) -> None:
        """Has every rank do it after the steps so far. Raises `SetupError` if any could not."""
        self._run_deferred()
        self._finish_handover()
        if self._followers:
            self._followers.send(Step(chore=chore))
        with torch.inference_mode():
            error = self._rank.chores.do(chore)
        if error:
            raise error

    def forward(self, plan: Plan) -> None:
        """Begins the plan's step, unless it must be deferred."""
        rank = self._rank
        marks = image_marks(plan, self.tower_cost.tower, self.config.max_model_len) if self.tower_cost else None
        looks_ahead = marks is not None and marks.sees_until is not None  # cuDNN's attention is always causal.
        layout = None
        if plan.decodes or plan.chunks:
            least_cudnn_pairs = math.inf if looks_ahead else rank.least_cudnn_pairs
            layout = lay_out(plan, rank.tile_rows, rank.shapes, least_cudnn_pairs, rank.least_expanded_pairs)
        self._has_forward_pass = layout is not None
        defers = True
        if self._done:
            self._run_deferred()
            defers = self._would_hold_back(layout, plan)
            self._rows_before = layout.shape.rows if layout else 0
            self._ran_tower = any(work.slices for work in plan.image_tiles)
        drafting = [span for span in plan.decodes if span.rows > 1] if plan.drafts else []
        self._checked_slots = [span.slot for span in drafting if span.seq.request.constraint]
        self._draft_count = plan.drafts
        step = Step(
            moves=plan.moves,
            transfers=plan.transfers,
            uploads={upload.place: upload.adapter.weights.pairs for upload in plan.uploads},
            changes=rank.slots.changes(plan),
            started_slots=[seq.slot for seq in plan.loads] if self.draft else [],
            draft_passes=rank.drafts.lay_out([span.slot for span in drafting], plan.drafts) if rank.drafts else [],
            image_tiles=plan.image_tiles,
            slots_with_tiles=plan.slots_with_tiles,
            image_marks=marks,
            layout=layout,
        )
        if defers:
            self._not_begun = step
        else:
            self._outputs = self._begin(self._begin_drafts(step) if self._checked_slots else step)

    def drafts(self) -> dict[int, list[int]]:
        """Returns the newest plan's drafts, for the slots that have a constraint. Call it before `sample`."""
        if self._not_begun:
            self._not_begun = self._begin_drafts(self._not_begun)
        if self._drafts_done:
            self._drafts_done.synchronize()
        assert self._drafts is not None
        return dict(zip(self._checked_slots, self._drafts.tolist(), strict=True))

    def force_acceptance(self, length: float) -> None:
        self._forced = ForcedAcceptance(length, self._rank.slots.table, self.info.limits.vocab_size)

    def sample(self, plan: Plan, masks: Masks) -> None:
        """Finishes the step that `forward` was given, or defers it whole if it has not begun."""
        if self._not_begun:
            self._deferred = _Deferred(self._not_begun, plan, masks)
        elif self._outputs:
            self._finish(self._outputs, plan, masks)
        self._not_begun = None
        self._outputs = None

    def wait(self) -> StepResult:
        """Returns the result of the last plan that was sampled, which is empty if that plan was."""
        self._run_deferred()
        if self._done:
            self._done.synchronize()  # The stream itself already holds the next forward pass.
        result = StepResult(
            tokens=[] if self._tokens is None else self._tokens.tolist(),
            logprobs=read_logprobs(self._logprobs),
            pooled={slot: values.tolist() for slot, values in self._pooled.items()},
        )
        if self._row_sums is not None:
            result.overflowed = np.flatnonzero(~np.isfinite(self._row_sums.numpy())).tolist()
        if host_arena := self._rank.host_arena:
            transferred = host_arena.transferred(is_idle=not (result.tokens or self._has_forward_pass))
            result.transferred = 0 if self._handover else transferred
        self._tokens = None
        self._row_sums = None
        self._logprobs = []
        self._pooled = {}
        return result

    def capture(self) -> None:
        """Runs each graph's shape once. The largest goes first, so that the others reuse its memory."""
        for shape in sorted(self._rank.shapes, reverse=True):
            self._begin(Step(layout=shape.blank()))
        if drafts := self._rank.drafts:
            self._begin(Step(draft_passes=[shape.blank() for shape in sorted(drafts.shapes, reverse=True)]))

    def close(self) -> None:
        if self._rank.host_arena:
            self._rank.host_arena.close()
        if self._followers and self._rank.graphs:  # NCCL would wait for ever on graphs that hold its collectives.
            self._rank.graphs.destroy()
            if self._rank.drafts and self._rank.drafts.graphs:
                self._rank.drafts.graphs.destroy()
        self._end_followers()

    def _page_format(self, memory: HostMemory) -> PageFormat:
        paging = self._rank.paging
        return page_format(weights=memory.weights, computation=self.info.computation, config=self.config, paging=paging)

    def _end_followers(self) -> None:
        if self._followers:
            self._followers.close()
            self._followers = None

    def _would_hold_back(self, layout: Layout | None, plan: Plan) -> bool:
        lacks_graph = bool(layout and self._rank.graphs and layout.shape not in self._rank.shapes)
        runs_tower = any(work.slices for work in plan.image_tiles)  # No graph holds its kernels.
        if self._ran_tower:  # The step before is then long enough to launch another one's tower in.
            runs_tower = False
        return (lacks_graph or runs_tower or bool(plan.uploads)) and 0 < self._rows_before <= PADDED_ROWS

    def _run_deferred(self) -> None:
        if self._deferred:
            step, plan, masks = self._deferred
            self._deferred = None
            if outputs := self._begin(step):
                self._finish(outputs, plan, masks)

    def _begin_drafts(self, step: Step) -> Step:
        """Queues a step up to the end of its drafts, and then their copy to the host. Returns the rest of the step."""
        first, rest = step.split_after_drafts()
        self._begin(first)
        with torch.inference_mode():
            self._drafts = download(self._rank.slots.drafts(self._checked_slots, self._draft_count))
        if self._drafts_done:
            self._drafts_done.record()
        return rest

    def _finish_handover(self) -> None:
        if self._handover:
            self._handover.finish(self._rank.host_arena)
            self._handover = None

    def _begin(self, step: Step) -> Outputs | None:
        if self._handover and not self._handover.lets_begin(step):
            self._finish_handover()
        if self._followers:
            self._followers.send(step)
        with torch.inference_mode():
            return self._rank.begin(step)

    def _finish(self, outputs: Outputs, plan: Plan, masks: Masks) -> None:
        samples = len(outputs.sampling.slots)
        with torch.inference_mode():
            if samples:
                tokens, self._logprobs = self._sampler.sample(plan, outputs.hidden[:samples], outputs.sampling, masks)
                if self._forced:
                    tokens = self._forced.apply(tokens, outputs.sampling)
                self._tokens = download(self._rank.finish(outputs, tokens))
            self._logprobs += self._sampler.score(plan, outputs.hidden, samples)
            if self._pooler:
                self._pooled = self._pooler.pool(plan, outputs.hidden)
            if plan.chunks and outputs.row_sums is not None:
                self._row_sums = download(outputs.row_sums)
        if self._done:
            self._done.record()
