"""Runs plans on the device. `forward` and `sample` only queue work; `wait` is the one call that blocks.

A step whose start would hold back the tokens of the step before is saved until those have been handed over. On a CPU,
which cannot work in the background, that is every step. On a GPU it is one without a graph after a short one: launching
a long prompt's kernels one by one takes up to 100 ms.
"""

from collections.abc import Callable
from functools import partial
from typing import Self

import torch
from torch import Tensor

from ..api import Info, SetupError
from ..files.end_tokens import read_end_tokens
from ..machine.group import Group, place_ranks
from ..model.loader import Setup
from ..ops.records import DecodeRows
from ..schedule.plan import Move, Plan, StepResult
from .followers import Followers
from .layout import PADDED_ROWS, Layout, lay_out
from .pooler import DecisionPooler, MeanPooler, Pooler
from .rank import Rank
from .sampler import PendingLogprobs, Sampler, read
from .slots import Changes


class Runner:
    def __init__(self, setup: Setup, groups: list[Group]) -> None:
        spec, config = setup.spec, setup.config
        self.config, self.rule = config, spec.pooling.rule if spec.pooling else None
        self.reads_shared = config.device == "cuda" and not all(attention.window for attention in spec.attentions)
        self.gains_by_pacing = not spec.has_experts  # even a short chunk reads every expert
        end_tokens = read_end_tokens(setup.folder, spec.vocab_size)
        self._followers = Followers(groups, setup) if groups[0].backend else None
        try:
            self._rank = Rank(setup, groups[0])
        except BaseException:
            self._end_followers()
            raise
        self._sampler = Sampler(self._rank.model, self._rank.slots.table)
        head, hidden = self._rank.model.decision_head, self._rank.arena.stores.hidden
        self._pooler: Pooler | None = None
        if head and hidden is not None:
            self._pooler = DecisionPooler(head, self._rank.slots.table, hidden)
        elif spec.pooling:
            self._pooler = MeanPooler(self._rank.model, config.max_num_seqs)
        self._done = torch.cuda.Event() if config.device == "cuda" else None
        self.info = Info(
            device=config.device,
            dtype=config.dtype,
            limits=self._rank.limits,
            max_num_seqs=config.max_num_seqs,
            eos_token_ids=end_tokens,
            max_num_batched_tokens=config.max_num_batched_tokens,
            task=spec.task,
            adapters=tuple(setup.adapters),
        )
        self._saves = not self._done  # whether this step's work is saved, not started
        self._saved: list[Callable[[], None]] = []
        self._next: list[Callable[[], None]] = []
        self._rows_before = 0
        self._hidden = torch.empty(0)
        self._decode_rows = DecodeRows(slots=torch.empty(0), ahead=torch.empty(0))
        self._tokens: Tensor | None = None
        self._logprobs: list[PendingLogprobs] = []
        self._pooled: dict[int, Tensor] = {}

    @classmethod
    def start(cls, setup: Setup) -> Self:
        config = setup.config
        try:
            with torch.inference_mode():
                return cls(setup, place_ranks(config.device, config.tensor_parallel_size))
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
                raise
            remedy = "try --quantization, --tp, fewer --num-blocks or a smaller model"
            raise SetupError(f"too little memory on {config.device} for this model; {remedy}") from error

    def forward(self, plan: Plan) -> None:
        rank = self._rank
        layout = lay_out(plan, rank.tile_rows, rank.shapes, rank.least_cudnn_pairs) if plan.spans else None
        if self._done:
            self._start_saved()
            self._saves = self._would_hold_back(layout)
            self._rows_before = layout.shape.rows if layout else 0
        if plan.moves:
            self._queue(partial(self._move, plan.moves))
        if layout:
            self._queue(partial(self._forward, rank.slots.changes(plan), layout))

    def sample(self, plan: Plan, masks: dict[int, bytes]) -> None:
        if plan.decodes or plan.chunks:
            self._queue(partial(self._sample, plan, masks))
        self._saved, self._next = self._next, []

    def wait(self) -> StepResult:
        """The result of the last plan that was sampled, which is empty if that plan was."""
        self._start_saved()
        if self._done:
            self._done.synchronize()  # not the stream, which already holds the next forward pass
        result = read(self._tokens, self._logprobs)
        result.pooled = {slot: values.tolist() for slot, values in self._pooled.items()}
        self._tokens, self._logprobs, self._pooled = None, [], {}
        return result

    def capture(self) -> None:
        """Run each graph's shape once, the largest first, so that the others reuse its memory."""
        for shape in sorted(self._rank.shapes, reverse=True):
            self._queue(partial(self._forward, None, shape.blank()))

    def close(self) -> None:
        if self._followers and self._rank.graphs:  # NCCL would wait for ever on graphs that hold its collectives
            self._rank.graphs.destroy()
        self._end_followers()

    def _end_followers(self) -> None:
        if self._followers:
            self._followers.close()
            self._followers = None

    def _would_hold_back(self, layout: Layout | None) -> bool:
        lacks_graph = bool(layout and self._rank.graphs and layout.shape not in self._rank.shapes)
        return lacks_graph and 0 < self._rows_before <= PADDED_ROWS

    def _queue(self, work: Callable[[], None]) -> None:
        if self._saves:
            self._next.append(work)
        else:
            with torch.inference_mode():
                work()

    def _start_saved(self) -> None:
        saved, self._saved = self._saved, []
        with torch.inference_mode():
            for work in saved:
                work()

    def _move(self, moves: list[Move]) -> None:
        if self._followers:
            self._followers.send(moves)
        self._rank.arena.move(moves)

    def _forward(self, changes: Changes | None, layout: Layout) -> None:
        if self._followers:
            self._followers.send((changes, layout))
        self._hidden, self._decode_rows = self._rank.forward(changes, layout)

    def _sample(self, plan: Plan, masks: dict[int, bytes]) -> None:
        if samples := len(self._decode_rows.slots):
            tokens, self._logprobs = self._sampler.sample(plan, self._hidden[:samples], self._decode_rows, masks)
            self._tokens = self._rank.append(self._decode_rows, tokens).to("cpu", non_blocking=True)
        self._logprobs += self._sampler.score(plan, self._hidden, samples)
        if self._pooler:
            self._pooled = self._pooler.pool(plan, self._hidden)
        if self._done:
            self._done.record()
