"""Takes the sampler's place for requests that want numbers about a whole prompt. Nothing here waits for the device."""

from collections import defaultdict
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..api import QUESTION_KINDS, Adapter, Questions
from ..model.decision_head import Asked, DecisionHead, Spans
from ..model.decoder import Decoder
from ..model.pooling_head import Dense
from ..ops.records import Table
from ..schedule.plan import Plan, Span
from ..spec.model import ModelSpec
from .step_copies import download, upload


class Pooler(Protocol):
    def pool(self, plan: Plan, outputs: Tensor) -> dict[int, Tensor]:
        """Returns, by slot, the values of each prompt that ends in this step. They are on their way to the host."""


class MeanPooler:
    """Averages the pooled rows. A prompt may take several steps, so each slot has a running sum."""

    def __init__(self, model: Decoder[Any], slots: int) -> None:
        self._model = model
        self._sums = model.embedding.new_zeros(slots, model.embedding.shape[1], dtype=torch.float32)

    def pool(self, plan: Plan, outputs: Tensor) -> dict[int, Tensor]:
        if spans := [span for span in plan.chunks if span.pooled]:
            self._add(spans, outputs)
        by_head: dict[Adapter | None, list[Span]] = defaultdict(list)  # None stands for the model's own head.
        for span in plan.chunks:
            if span.start + span.rows == len(span.seq.tokens):
                adapter = span.seq.adapter
                by_head[adapter if adapter and adapter.weights.head else None].append(span)
        results: dict[int, Tensor] = {}
        for adapter, ended in by_head.items():
            results |= self._finish(ended, adapter.weights.head if adapter else {})
        return results

    def _finish(self, ended: list[Span], replaced: dict[int, Dense]) -> dict[int, Tensor]:
        """Runs the head on these prompts' means, with an adapter's own steps in place of some of the model's."""
        slots, counts = self._columns([(span.slot, len(span.seq.pooled)) for span in ended])
        values = self._sums[slots] / counts[:, None]
        for index, own in enumerate(self._model.pooling_head):
            step = replaced[index].to(values.device) if index in replaced else own
            assert step
            values = step(values)
        on_host = download(values)
        return {span.slot: row for span, row in zip(ended, on_host, strict=True)}

    def _add(self, spans: list[Span], outputs: Tensor) -> None:
        *starts, rows = accumulate((len(span.pooled) for span in spans), initial=0)
        slots, first_rows, earlier_rows = self._columns(
            [
                (span.slot, start, span.pooled.start - span.seq.pooled.start)
                for span, start in zip(spans, starts, strict=True)
            ]
        )
        normed = self._model.ops.normalize(outputs[:rows], self._model.norm).float()
        # An embedding bag sums without atomics, so a result repeats to the last bit.
        sums = F.embedding_bag(torch.arange(rows, device=normed.device), normed, first_rows, mode="sum")
        self._sums[slots] = sums + self._sums[slots].where(earlier_rows[:, None] > 0, 0)

    def _columns(self, rows: list[tuple[int, ...]]) -> Tensor:
        return upload(np.array(rows, np.int64).T.copy(), self._sums.device)


class DecisionPooler:
    """Runs a decision head over the hidden states that a prompt's pages have kept."""

    def __init__(self, head: DecisionHead, table: Table, hidden: Tensor) -> None:
        self._head = head
        self._table = table
        self._hidden = hidden

    def pool(self, plan: Plan, outputs: Tensor) -> dict[int, Tensor]:
        results = {}
        for span in plan.chunks:
            request = span.seq.request
            length = span.start + span.rows
            if isinstance(request.pooling, Questions) and span.live and length == len(request.tokens):
                block_size = self._hidden.shape[1]
                pages = self._table.page_tables["all"][span.slot, : -(-length // block_size)]
                hidden = self._hidden.index_select(0, pages).flatten(0, 1)[:length]
                asked = _asked(request.pooling, hidden.device)
                logits = self._head(hidden, self._table.tokens[span.slot, :length], asked)
                results[span.slot] = download(logits)
        return results


def pooler_for(spec: ModelSpec, model: Decoder[Any], table: Table) -> Pooler | None:
    if model.decision_head and model.hidden_states is not None:
        return DecisionPooler(model.decision_head, table, model.hidden_states)
    if spec.pooling:
        return MeanPooler(model, slots=len(table.header))
    return None


def _asked(pooling: Questions, device: torch.device) -> Asked:
    def indexes(values: list[int]) -> Tensor:
        return upload(np.array(values, np.int64), device)

    def spans(runs: list[tuple[int, int]]) -> Spans:
        starts = accumulate((stop - start for start, stop in runs[:-1]), initial=0)
        return Spans(positions=indexes([at for run in runs for at in range(*run)]), starts=indexes(list(starts)))

    questions = pooling.questions
    return Asked(
        kinds=indexes([QUESTION_KINDS.index(question.kind) for question in questions]),
        questions=spans([question.wording for question in questions]),
        options=spans([option for question in questions for option in question.options]),
        owners=indexes([index for index, question in enumerate(questions) for _ in question.options]),
    )
