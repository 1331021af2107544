"""Turns hidden states into tokens and logprobs, without waiting for the device.

Penalties are worked out afresh from the slot's tokens, so preemption and resuming have no sampler state to restore.
"""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..api import Logprob
from ..files.suppressed_tokens import SuppressedTokens
from ..model.decoder import Decoder
from ..ops.records import DecodeRows, Table
from ..schedule.plan import Masks, Plan
from ..schedule.sequence import Sequence
from ..spec.tokens import REJECTED
from .processed_logits import processed_logits
from .slots import aligned
from .step_copies import download, upload

SCORED_ROWS = 256  # So many rows are scored at a time. The logits of 8,192 rows by 152k tokens would take 5 GB.
PENALIZED_TOKENS = 2**22  # So many tokens of history are penalized at a time.
BANNED = -1e9  # It is finite, so that a grammar with nothing left but a stop token overrules min_tokens.
LOWEST_LOGPROB = -9999.0


class Row(NamedTuple):
    """Describes a row that needs more than a plain draw."""

    row: int  # This is its place among the step's output rows.
    seq: Sequence
    ahead: int = 0  # So many drafts come before its token.
    mask: bytes | None = None


@dataclass(slots=True)
class _Piece:
    """Lists what is to be done for consecutive sampling rows, whose logits are computed together."""

    first_row: int
    filtered: bool = False
    steered: list[Row] = field(default_factory=list)
    raw: list[Row] = field(default_factory=list)  # These report the model's own logprobs.
    processed: list[Row] = field(default_factory=list)
    starting: list[int] = field(default_factory=list)  # Each of these rows gives the first token of a reply.
    unchecked: list[int] = field(default_factory=list)  # A constraint has no mask for these rows.


@dataclass(frozen=True, slots=True)
class PendingLogprobs:
    """Holds logprobs that are on their way to the host."""

    rows: list[tuple[int, int]]  # Each is an output row, and the number of alternatives that it wants.
    values: Tensor  # The shape is [row, 1 + alternatives], and the token's own logprob comes first.
    alternatives: Tensor
    ranks: Tensor


def read_logprobs(pending: list[PendingLogprobs]) -> dict[int, Logprob]:
    """Returns the logprobs by output row. The copies to the host must be done."""
    logprobs = {}
    for each in pending:
        columns = each.values.tolist(), each.alternatives.tolist(), each.ranks.tolist()
        for (row, wanted), values, ids, rank in zip(each.rows, *columns, strict=True):
            logprobs[row] = Logprob(values[0], list(zip(ids[:wanted], values[1:], strict=False)), rank)
    return logprobs


def piece_rows(table: Table) -> int:
    """Returns how many rows are sampled at a time. Only drafts make more. It keeps each piece's integers aligned."""
    return aligned(max(SCORED_ROWS, len(table.header)))


class Sampler:
    def __init__(self, model: Decoder[Any], table: Table, suppressed: SuppressedTokens) -> None:
        self._model = model
        self._table = table
        self._device = table.tokens.device
        self._piece_rows = piece_rows(table)
        self._suppressed = self._indexes(list(suppressed.always)) if suppressed.always else None
        self._suppressed_at_start = self._indexes(list(suppressed.at_start)) if suppressed.at_start else None

    def sample(
        self, plan: Plan, hidden: Tensor, rows: DecodeRows, masks: Masks
    ) -> tuple[Tensor, list[PendingLogprobs]]:
        """Returns a token for each sampling row, as `Ops.pick` does, and the logprobs that were asked for."""
        tokens = []
        pending: list[PendingLogprobs] = []
        for piece in self._pieces(plan, len(hidden), masks):
            own = slice(piece.first_row, piece.first_row + self._piece_rows)
            own_rows = DecodeRows(slots=rows.slots[own], ahead=rows.ahead[own])
            tokens.append(self._sample_piece(piece, hidden[own], own_rows, pending))
        return tokens[0] if len(tokens) == 1 else torch.cat(tokens), pending

    def score(self, plan: Plan, hidden: Tensor, first_row: int) -> list[PendingLogprobs]:
        """Returns the logprobs of given tokens, from the output rows that start at `first_row`. All of them are raw."""
        given = [(span.seq, position) for span in plan.chunks for position in span.scored]
        pending = []
        for start in range(0, len(given), SCORED_ROWS):
            some = given[start : start + SCORED_ROWS]
            row = first_row + start
            rows = [Row(row + offset, seq) for offset, (seq, _) in enumerate(some)]
            tokens = self._indexes([seq.tokens[position] for seq, position in some])
            pending += _fetch_logprobs(rows, self._model.logits(hidden[row : row + len(some)]), tokens)
        return pending

    def _pieces(self, plan: Plan, count: int, masks: Masks) -> list[_Piece]:
        """Sorts the plan's `count` sampling rows into pieces. With drafts, all their logits might not fit at once."""
        size = self._piece_rows
        pieces = [_Piece(first_row) for first_row in range(0, count, size)]
        first_row = 0
        for index, span in enumerate(plan.spans):
            seq = span.seq
            is_chunk = index >= len(plan.decodes)
            if is_chunk and span.samples and span.start + span.rows == seq.prompt_len:
                pieces[first_row // size].starting.append(first_row)
            if span.live and (seq.filtered or seq.steered or seq.logprobs is not None):
                own_masks = masks.get(span.slot) or [None] * span.samples
                for ahead in range(span.samples):
                    row = first_row + ahead
                    if ahead < len(own_masks):
                        _add_row(pieces[row // size], Row(row, seq, ahead, own_masks[ahead]))
                    else:
                        pieces[row // size].unchecked.append(row)
            first_row += span.samples
        return pieces

    def _sample_piece(self, piece: _Piece, hidden: Tensor, rows: DecodeRows, pending: list[PendingLogprobs]) -> Tensor:
        """Returns the piece's tokens, and adds its logprobs to `pending`."""
        raw = sorted(piece.raw, key=_reports_logits)  # Neighbours of one kind are fetched together.
        processed = sorted(piece.processed, key=_reports_logits)
        logits = self._model.logits(hidden)
        if raw:
            raw_rows = self._indexes([each.row - piece.first_row for each in raw])
            unedited = logits[raw_rows]  # This is a copy, so these logprobs stay the model's own.
        self._suppress(logits, [row - piece.first_row for row in piece.starting])
        logits = self._steer(logits, [each._replace(row=each.row - piece.first_row) for each in piece.steered])
        tokens = self._model.ops.pick(logits, self._table, rows, filtered=piece.filtered)
        if piece.unchecked:
            tokens.index_fill_(0, self._indexes([row - piece.first_row for row in piece.unchecked]), REJECTED)

        if raw:
            pending += _fetch_logprobs(raw, unedited, _chosen(tokens, raw_rows))
        if processed:
            processed_rows = self._indexes([each.row - piece.first_row for each in processed])
            chosen = _chosen(tokens, processed_rows)
            drawn_from = processed_logits(logits[processed_rows], chosen, [each.seq for each in processed])
            pending += _fetch_logprobs(processed, drawn_from, chosen)
        return tokens

    def _suppress(self, logits: Tensor, starting_rows: list[int]) -> None:
        """Forbids the model's suppressed tokens in place. It touches only their columns, and is the same for drafts."""
        if self._suppressed is not None:
            logits.index_fill_(1, self._suppressed, -torch.inf)
        if self._suppressed_at_start is not None:
            for row in starting_rows:
                logits[row].index_fill_(0, self._suppressed_at_start, -torch.inf)

    def _steer(self, logits: Tensor, steered: list[Row]) -> Tensor:
        """Applies penalties, then biases and min_tokens, then grammars, to a copy of the logits."""
        if not steered:
            return logits
        logits = logits.to(torch.float32, copy=True)
        if penalized := [each for each in steered if each.seq.penalized]:
            at_once = max(1, PENALIZED_TOKENS // max(map(_length, penalized)))
            for start in range(0, len(penalized), at_once):
                self._penalize(logits, penalized[start : start + at_once])
        self._bias(logits, steered)
        if masked := {each.row: each.mask for each in steered if each.mask is not None}:
            self._mask(logits, masked)
        return logits

    def _penalize(self, logits: Tensor, penalized: list[Row]) -> None:
        """Applies the three penalties. Repetition counts the prompt too, but presence and frequency only the reply."""
        facts = [(each.row, each.seq.slot, each.seq.prompt_len, _length(each)) for each in penalized]
        settings = [each.seq.sampling for each in penalized]
        weights = [(each.repetition_penalty, each.presence_penalty, each.frequency_penalty) for each in settings]
        rows, slots, prompt_len, length = upload(np.array(facts), self._device).split(1, 1)
        repetition, presence, frequency = upload(np.array(weights, np.float32), self._device).split(1, 1)

        positions = torch.arange(max(map(_length, penalized)), device=self._device)
        positions = positions * (positions < length)  # Shorter rows repeat their first token, which is in the prompt.
        history = self._table.tokens[slots, positions].long()
        in_reply = (positions >= prompt_len).float()
        counts_by_token = logits.new_zeros(len(facts), logits.shape[1]).scatter_add_(1, history, in_reply)
        counts = counts_by_token.gather(1, history)
        seen = logits[rows, history]
        seen = torch.where(seen > 0, seen / repetition, seen * repetition)
        logits[rows, history] = seen - presence * (counts > 0) - frequency * counts

    def _bias(self, logits: Tensor, steered: list[Row]) -> None:
        """Adds each row's logit_bias, and bans its stop tokens while it is below min_tokens."""
        vocab_size = logits.shape[1]
        shifts: dict[int, float] = {}
        for row, seq, ahead, _ in steered:
            banned = dict.fromkeys(seq.stop_ids, BANNED) if seq.is_too_short(ahead) else {}
            shifts |= {row * vocab_size + token: shift for token, shift in (seq.sampling.logit_bias | banned).items()}
        if shifts:
            amounts = upload(np.array(list(shifts.values()), np.float32), self._device)
            logits.view(-1).index_add_(0, self._indexes(list(shifts)), amounts)

    def _mask(self, logits: Tensor, masks_by_row: dict[int, bytes]) -> None:
        vocab_size = logits.shape[1]
        mask_bytes = 4 * -(-vocab_size // 32)  # Whole words are uploaded without waiting for other copies.
        joined = bytearray().join(mask[:mask_bytes].ljust(mask_bytes, b"\0") for mask in masks_by_row.values())
        words = upload(np.frombuffer(joined, np.int32), self._device)
        packed = words.view(torch.uint8).view(len(masks_by_row), mask_bytes, 1)
        bits = (packed >> torch.arange(8, dtype=torch.uint8, device=self._device)) & 1
        forbidden = bits.flatten(1)[:, :vocab_size] == 0
        rows = self._indexes(list(masks_by_row))
        logits[rows] = logits[rows].masked_fill_(forbidden, -torch.inf)

    def _indexes(self, values: list[int]) -> Tensor:
        return upload(np.array(values, np.int64), self._device)


def _add_row(piece: _Piece, row: Row) -> None:
    seq = row.seq
    piece.filtered |= seq.filtered
    if row.mask is not None or seq.penalized or seq.biased:
        piece.steered.append(row)
    if seq.logprobs is not None:
        reported = piece.processed if seq.reports_processed else piece.raw
        reported.append(row)


def _length(row: Row) -> int:
    """Counts the tokens before the row's own. The last of them may be drafts, which lie in its slot."""
    return len(row.seq.tokens) + row.ahead


def _reports_logits(row: Row) -> bool:
    return row.seq.reports_logits


def _chosen(tokens: Tensor, rows: Tensor) -> Tensor:
    return tokens[rows].clamp_(min=0)  # A row without a token must still give a valid index.


def _fetch_logprobs(rows: list[Row], logits: Tensor, tokens: Tensor) -> list[PendingLogprobs]:
    """Starts copying the tokens' logprobs to the host, or their logits where a row asks. It may overwrite `logits`."""
    pending = []
    start = 0
    for reports_logits, neighbours in groupby(rows, key=_reports_logits):
        wanted = [(each.row, each.seq.logprobs or 0) for each in neighbours]
        end = start + len(wanted)
        pending.append(_fetch_alike(wanted, logits[start:end], tokens[start:end], as_logits=reports_logits))
        start = end
    return pending


def _fetch_alike(rows: list[tuple[int, int]], logits: Tensor, tokens: Tensor, *, as_logits: bool) -> PendingLogprobs:
    """Starts the copies for rows of one kind. A row with a bad logit gets NaN, which the scheduler looks for."""
    scores = logits.float() if as_logits else logits.log_softmax(1, torch.float32)
    most_wanted = max(wanted for _, wanted in rows)
    best = scores.topk(min(most_wanted, scores.shape[1]))
    own = scores.gather(1, tokens.long()[:, None])
    values = torch.cat([own, best.values], 1).clamp_(min=LOWEST_LOGPROB)
    if as_logits:  # No softmax has spread a bad logit over its row.
        values.masked_fill_(~scores.amax(1, keepdim=True).isfinite(), torch.nan)
    # Comparing in place takes no memory, and float32 counts exactly up to 2**24.
    ranks = scores.ge_(own).sum(1).int()
    return PendingLogprobs(
        rows=rows,
        values=download(values),
        alternatives=download(best.indices),
        ranks=download(ranks),
    )
