"""From hidden states to tokens and logprobs, without waiting for the device.

Penalties are worked out afresh from the slot's tokens, so preemption and resuming have no sampler state to restore.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..api import Logprob
from ..model.decoder import Decoder
from ..ops.records import DecodeRows, Table
from ..schedule.plan import Plan, StepResult
from ..schedule.sequence import Sequence
from .slots import upload

SCORED_ROWS = 256  # projected at a time: 8,192 rows of a 152k vocabulary would take 5 GB
PENALIZED_TOKENS = 2**22  # of history at a time
BANNED = -1e9  # finite, so that a grammar with nothing left but a stop token overrules min_tokens
LOWEST_LOGPROB = -9999.0


@dataclass(frozen=True, slots=True)
class PendingLogprobs:
    """On their way to the host."""

    rows: list[tuple[int, int]]  # (output row, alternatives wanted)
    values: Tensor  # [row, 1 + alternatives]: the token's own comes first
    alternatives: Tensor


def read(tokens: Tensor | None, pending: list[PendingLogprobs]) -> StepResult:
    """Call it once the copies to the host are done."""
    logprobs = {}
    for each in pending:
        for (row, wanted), values, ids in zip(each.rows, each.values.tolist(), each.alternatives.tolist(), strict=True):
            logprobs[row] = Logprob(values[0], list(zip(ids[:wanted], values[1:], strict=False)))
    return StepResult([] if tokens is None else tokens.tolist(), logprobs)


class Sampler:
    def __init__(self, model: Decoder[Any], table: Table) -> None:
        self._model, self._table, self._device = model, table, table.tokens.device

    def sample(
        self, plan: Plan, hidden: Tensor, decode_rows: DecodeRows, masks: dict[int, bytes]
    ) -> tuple[Tensor, list[PendingLogprobs]]:
        """A token for each sampling row, and the logprobs that were asked for."""
        steered, reported, filtered, row = [], [], False, 0
        for span in plan.spans:
            seq = span.seq
            if span.samples and span.live:
                filtered |= seq.filtered
                if seq.steered:
                    steered.append((row, seq))
                if seq.logprobs is not None:
                    reported += [(row + draft, seq.logprobs) for draft in range(span.samples)]
            row += span.samples
        logits = self._model.logits(hidden)
        tokens = self._model.ops.pick(self._steer(logits, steered, masks), self._table, decode_rows, filtered=filtered)
        if not reported:
            return tokens, []
        rows = self._indexes([row for row, _ in reported])
        return tokens, [_fetch_logprobs(reported, logits[rows], tokens[rows])]

    def score(self, plan: Plan, hidden: Tensor, first: int) -> list[PendingLogprobs]:
        """The logprobs of given tokens, from the output rows that start at `first`."""
        given = [(span.seq, position) for span in plan.chunks for position in span.scored]
        pending = []
        for start in range(0, len(given), SCORED_ROWS):
            some, row = given[start : start + SCORED_ROWS], first + start
            rows = [(row + offset, seq.logprobs or 0) for offset, (seq, _) in enumerate(some)]
            tokens = self._indexes([seq.tokens[position] for seq, position in some])
            pending.append(_fetch_logprobs(rows, self._model.logits(hidden[row : row + len(some)]), tokens))
        return pending

    def _steer(self, logits: Tensor, steered: list[tuple[int, Sequence]], masks: dict[int, bytes]) -> Tensor:
        """Apply penalties, then biases and min_tokens, then grammars, to a copy."""
        if not steered:
            return logits
        logits = logits.to(torch.float32, copy=True)
        vocab_size = logits.shape[1]
        if penalized := [(row, seq) for row, seq in steered if seq.penalized]:
            count = max(1, PENALIZED_TOKENS // max(len(seq.tokens) for _, seq in penalized))
            for start in range(0, len(penalized), count):
                self._penalize(logits, penalized[start : start + count])
        shifts: dict[int, float] = {}
        for row, seq in steered:
            banned = dict.fromkeys(seq.stop_ids, BANNED) if seq.too_short else {}
            shifts |= {row * vocab_size + token: shift for token, shift in (seq.sampling.logit_bias | banned).items()}
        if shifts:
            amounts = upload(np.array(list(shifts.values()), np.float32), self._device)
            logits.view(-1).index_add_(0, self._indexes(list(shifts)), amounts)
        if masked := {row: masks[seq.slot] for row, seq in steered if seq.slot in masks}:
            size = -(-vocab_size // 8)
            joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masked.values())
            packed = upload(np.frombuffer(joined, np.uint8), self._device).view(len(masked), size, 1)
            allowed = (packed >> torch.arange(8, dtype=torch.uint8, device=self._device)) & 1
            rows = self._indexes(list(masked))
            logits[rows] = logits[rows].masked_fill_(allowed.flatten(1)[:, :vocab_size] == 0, -torch.inf)
        return logits

    def _penalize(self, logits: Tensor, penalized: list[tuple[int, Sequence]]) -> None:
        """Repetition counts the prompt too; presence and frequency count only the reply."""
        facts = [(row, seq.slot, seq.prompt_len, len(seq.tokens)) for row, seq in penalized]
        weights = [
            (seq.sampling.repetition_penalty, seq.sampling.presence_penalty, seq.sampling.frequency_penalty)
            for _, seq in penalized
        ]
        rows, slots, prompt_len, length = upload(np.array(facts), self._device).split(1, 1)
        repetition, presence, frequency = upload(np.array(weights, np.float32), self._device).split(1, 1)
        positions = torch.arange(max(fact[3] for fact in facts), device=self._device)
        positions = positions * (positions < length)  # shorter rows repeat their first token, which is prompt
        history = self._table.tokens[slots, positions].long()
        counts = logits.new_zeros(len(facts), logits.shape[1])
        counts = counts.scatter_add_(1, history, (positions >= prompt_len).float()).gather(1, history)
        seen = logits[rows, history]
        seen = torch.where(seen > 0, seen / repetition, seen * repetition)
        logits[rows, history] = seen - presence * (counts > 0) - frequency * counts

    def _indexes(self, values: list[int]) -> Tensor:
        return upload(np.array(values, np.int64), self._device)


def _fetch_logprobs(rows: list[tuple[int, int]], logits: Tensor, tokens: Tensor) -> PendingLogprobs:
    logprobs = logits.log_softmax(1, torch.float32)
    best = logprobs.topk(min(max(wanted for _, wanted in rows), logits.shape[1]))
    values = torch.cat([logprobs.gather(1, tokens.long()[:, None]), best.values], 1)
    values = values.nan_to_num_(LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)
    return PendingLogprobs(rows, values.to("cpu", non_blocking=True), best.indices.to("cpu", non_blocking=True))
