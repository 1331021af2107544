"""Takes the sampler's place for requests that want numbers about a whole prompt. Nothing here waits for the device."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ..api import QUESTION_KINDS, Questions
from ..model.decision_head import Asked, DecisionHead, Spans
from ..ops.records import Table
from ..schedule.plan import Plan
from .slots import upload


class Pooler:
    def __init__(self, head: DecisionHead, table: Table, hidden: Tensor) -> None:
        self._head, self._table, self._hidden = head, table, hidden

    def pool(self, plan: Plan) -> dict[int, Tensor]:
        """By slot, for each prompt that ends in this step. The values are on their way to the host."""
        results = {}
        for span in plan.chunks:
            request, length = span.seq.request, span.start + span.rows
            if isinstance(request.pooling, Questions) and span.live and length == len(request.tokens):
                blocks = self._table.blocks[span.slot, : -(-length // self._hidden.shape[1])]
                hidden = self._hidden.index_select(0, blocks).flatten(0, 1)[:length]
                asked = _asked(request.pooling, hidden.device)
                logits = self._head(hidden, self._table.tokens[span.slot, :length], asked)
                results[span.slot] = logits.nan_to_num_().to("cpu", non_blocking=True)
        return results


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
