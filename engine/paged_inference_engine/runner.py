"""Runs plans on the device. `forward` and `sample` only queue work; `wait` is the one call that blocks."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from .api import EngineConfig, Info, SetupError
from .layout import Layout, lay_out
from .models.end_tokens import read_end_tokens
from .models.spec import Spec, read_spec
from .parallel import Followers, Group, place_ranks
from .plan import Outcome, Plan
from .rank import Rank
from .sampler import Report, Sampler, read
from .sizing import settle
from .slots import Changes


class Runner:
    def __init__(self, folder: Path, spec: Spec, config: EngineConfig, groups: list[Group]) -> None:
        assert config.max_num_seqs
        self.config = config
        end_tokens = read_end_tokens(folder, spec.vocab_size)
        self._followers = Followers(groups, (folder, spec, config)) if groups[0].backend else None
        try:
            self._rank = Rank(folder, spec, config, groups[0])
        except BaseException:
            self.close()
            raise
        self._sampler = Sampler(self._rank.model, self._rank.slots.table)
        self._done = torch.cuda.Event() if config.device == "cuda" else None
        self.info = Info(config.device, config.dtype, self._rank.limits, config.max_num_seqs, end_tokens)
        # A CPU cannot work in the background. It saves each step for the next `wait`, which would otherwise
        # hold one step's tokens back while the following step ran.
        self._saved: list[Callable[[], None]] = []
        self._next: list[Callable[[], None]] = []
        self._hidden = self._picks = torch.empty(0)
        self._tokens: Tensor | None = None
        self._reports: list[Report] = []

    @classmethod
    def start(cls, folder: Path, config: EngineConfig) -> Self:
        spec = read_spec(folder)
        config = settle(config, spec)
        try:
            with torch.inference_mode():
                return cls(folder, spec, config, place_ranks(config.device, config.tensor_parallel_size))
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
                raise
            remedy = "try --quantization, --tp, fewer --num-blocks or a smaller model"
            raise SetupError(f"too little memory on {config.device} for this model; {remedy}") from error

    def forward(self, plan: Plan) -> None:
        if plan.decodes or plan.chunks:
            changes, layout = self._rank.slots.changes(plan), lay_out(plan, self._rank.tile_rows, self._rank.shapes)
            self._queue(partial(self._forward, changes, layout))

    def sample(self, plan: Plan, masks: dict[int, bytes]) -> None:
        if plan.decodes or plan.chunks:
            self._queue(partial(self._sample, plan, masks))
        self._saved, self._next = self._next, []

    def wait(self) -> Outcome:
        """The outcome of the last plan that was sampled, which is empty if that plan was."""
        with torch.inference_mode():
            for work in self._saved:
                work()
        if self._done:
            self._done.synchronize()  # not the stream, which already holds the next forward pass
        outcome = read(self._tokens, self._reports)
        self._tokens, self._reports = None, []
        return outcome

    def capture(self) -> None:
        """Run each graph's shape once, the largest first, so that the others reuse its memory."""
        for shape in sorted(self._rank.shapes, reverse=True):
            self._queue(partial(self._forward, None, shape.blank()))

    def close(self) -> None:
        if self._followers:
            self._followers.close()
            self._followers = None

    def _queue(self, work: Callable[[], None]) -> None:
        if self._done:
            with torch.inference_mode():
                work()
        else:
            self._next.append(work)

    def _forward(self, changes: Changes | None, layout: Layout) -> None:
        if self._followers:
            self._followers.send((changes, layout))
        self._hidden, self._picks = self._rank.forward(changes, layout)

    def _sample(self, plan: Plan, masks: dict[int, bytes]) -> None:
        if samples := len(self._picks):
            tokens, self._reports = self._sampler.sample(plan, self._hidden[:samples], self._picks, masks)
            self._tokens = self._rank.append(self._picks, tokens).to("cpu", non_blocking=True)
        self._reports += self._sampler.score(plan, self._hidden, samples)
        if self._done:
            self._done.record()
