"""Decides what each step computes.

Step N+1 is planned before step N's tokens are known, so `plan` uses only lengths, and `commit` ignores the spans of
sequences released since. Plans run in order on the device, which makes a released slot or block reusable at once.
"""

from collections import deque
from collections.abc import Iterable
from operator import attrgetter

from ..api import Finish, Info, Request, RequestError, Stats, Update
from ..machine.settled import Settled
from ..spec.pooling import PoolingRule
from .checks import check_request
from .memory import Memory
from .pacing import aligned_end, paced_rows
from .plan import Plan, Span, StepResult
from .sequence import Sequence
from .sharing import arrange

DRAFT_ROWS = 64  # drafts stop where decodes would pass this many rows: beyond it, extra rows are no longer nearly free
LONGEST_DRAFT_PAUSE = 24  # a drafting step costs up to 1.5 plain ones, so futile tries cost about 2%


class Scheduler:
    def __init__(
        self, config: Settled, info: Info, *, rule: PoolingRule | None, finds_shared: bool, paces: bool
    ) -> None:
        self._config, self._info, self._rule = config, info, rule
        self._finds_shared, self._paces = finds_shared, paces
        self._memory = Memory(config, info.limits)
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        self._by_id: dict[str, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first
        self._updates: list[Update] = []
        self._preemptions = self._queried = self._hits = self._drafted = self._accepted = 0

    @property
    def busy(self) -> bool:
        return bool(self._by_id or self._updates)

    def stats(self) -> Stats:
        return Stats(
            free_blocks=self._memory.pool.free,
            total_blocks=self._memory.pool.total,
            waiting=len(self._waiting),
            running=len(self._running),
            preemptions=self._preemptions,
            prefix_query_tokens=self._queried,
            prefix_hit_tokens=self._hits,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
        )

    def add(self, request: Request) -> None:
        check_request(request, self._info)
        if request.id in self._by_id:
            raise RequestError(f"a request with id {request.id!r} is already open", "id")
        seq = self._by_id[request.id] = Sequence(request, self._info, self._rule)
        self._waiting.append(seq)

    def abort(self, request_id: str) -> None:
        if seq := self._by_id.get(request_id):
            self._close(seq)
        self._updates = [update for update in self._updates if update.id != request_id]

    def reorder(self, request_ids: Iterable[str]) -> None:
        places = {id: place for place, id in enumerate(request_ids)}
        self._waiting = deque(sorted(self._waiting, key=lambda seq: places.get(seq.request.id, -1)))

    def plan(self) -> Plan:
        plan, budget = Plan(), self._config.max_num_batched_tokens
        self._memory.begin(self._running, plan)
        drafts = min(self._config.speculative_tokens, min(DRAFT_ROWS, budget) // max(1, len(self._running)) - 1)
        for seq in self._running:  # preemption shortens this list from its unplanned end
            if not budget:
                break
            if seq.planned < seq.loaded:
                budget -= self._plan_chunk(plan, seq, budget)
            elif seq.planned + 1 < seq.limit:
                budget -= self._plan_decode(plan, seq, min(drafts, budget - 1))
        while budget and self._waiting and plan.admits and self._admit(plan, budget):
            budget -= self._plan_chunk(plan, self._running[-1], budget)
        plan.decodes.sort(key=attrgetter("start"), reverse=True)  # attention balances best with the long ones first
        if self._finds_shared and len(plan.decodes) > 1:
            plan.decodes, plan.shared = arrange(plan.decodes, self._config.block_size)
        return plan

    def masks(self, plan: Plan) -> dict[int, bytes]:
        """The allowed tokens of each constrained slot. Call it after the previous step's `commit`."""
        masks = {}
        for span in plan.spans:
            if (constraint := span.seq.request.constraint) and span.samples and span.live:
                try:
                    masks[span.slot] = constraint.mask()
                except RequestError as error:
                    self._fail(span.seq, error)
        return masks

    def commit(self, plan: Plan, result: StepResult) -> list[Update]:
        """Take in a finished step. Also returns the updates that arose since the last call."""
        row = len(result.tokens)
        for span in plan.chunks:
            if span.live:
                self._commit_scores(span, result, row)
            row += len(span.scored)
        row = 0
        for span in plan.spans:
            if span.samples and span.live:
                self._commit_tokens(span, result, row)
            row += span.samples
        updates, self._updates = self._updates, []
        return updates

    def _admit(self, plan: Plan, budget: int) -> bool:
        """Start the first waiting sequence, be it new, preempted or resumed, if all of its tokens and one more fit."""
        seq = self._waiting[0]
        length = len(seq.tokens)
        if not self._free_slots or (self._rule and self._rule.at_once and length > budget):
            return False
        # A cached position has no logits, so the row before the first sampled or scored token must be computed.
        reusable = (seq.score_from if seq.score_from < len(seq.request.tokens) else length) - 1
        if seq.pooled:  # nor has it a hidden state
            reusable = seq.pooled.start
        reused = self._memory.admit(seq, self._free_slots[-1], reusable, plan)
        if reused is None:
            return False
        self._running.append(self._waiting.popleft())
        self._free_slots.pop()
        seq.loaded, seq.planned = length, reused
        plan.loads.append(seq)
        if not seq.announced:
            seq.announced = True
            self._queried += length
            self._hits += seq.planned
            self._updates.append(Update(seq.request.id, seq.score_from, [], cached=min(seq.planned, seq.prompt_len)))
        return True

    def _plan_chunk(self, plan: Plan, seq: Sequence, budget: int) -> int:
        if not self._make_room(plan, seq, 1):
            return 0
        start, wanted = seq.planned, self._chunk_end(plan, seq, budget)
        if wanted == start:  # its turn is the next step
            plan.admits = False
            return 0
        end = self._memory.reach(seq, min([wanted, *seq.cuts]), plan)
        scored = range(max(start + 1, seq.score_from), min(end + 1, len(seq.request.tokens)))
        samples = 1 if end == seq.loaded and end < seq.limit else 0  # after the last chunk, if a token may follow
        span = _span(seq, rows=end - start, samples=samples)
        span.scored, span.pooled = scored, range(max(start, seq.pooled.start), min(end, seq.pooled.stop))
        plan.chunks.append(span)
        seq.planned = end
        self._memory.confirm(seq, end)  # already, so that a sequence admitted in this very step can share them
        if end == wanted < seq.loaded:  # a request that started in the rows it left would miss its later blocks
            plan.admits = False
        return end - start

    def _chunk_end(self, plan: Plan, seq: Sequence, budget: int) -> int:
        rows = seq.loaded - seq.planned
        if self._paces:
            rows = paced_rows(rows, streams=len(plan.decodes), waiting=len(self._waiting), follows=bool(plan.chunks))
        return aligned_end(seq.planned, seq.planned + min(rows, budget), seq.loaded)

    def _plan_decode(self, plan: Plan, seq: Sequence, drafts: int) -> int:
        rows = 1
        if drafts > 0 and len(seq.tokens) >= seq.draft_at and not seq.steered:
            rows = min(1 + drafts, seq.limit - seq.planned - 1)
            seq.draft_at = len(seq.tokens) + seq.draft_pause
        if not self._make_room(plan, seq, rows):
            return 0
        plan.decodes.append(_span(seq, rows=rows, samples=rows))
        seq.planned += rows
        return rows

    def _make_room(self, plan: Plan, seq: Sequence, rows: int) -> bool:
        """By preempting the youngest, if need be. False if that was `seq` itself."""
        while not self._memory.extend(seq, rows, plan):
            youngest = self._running[-1]
            self._release(youngest)
            self._waiting.appendleft(youngest)
            self._preemptions += 1
            plan.admits = False
            if youngest is seq:
                return False
        return True

    def _commit_scores(self, span: Span, result: StepResult, row: int) -> None:
        seq, scored = span.seq, span.scored
        done = span.start + span.rows == seq.loaded and not span.samples
        if scored or done:
            tokens = seq.tokens[scored.start : scored.stop]
            logprobs = [result.logprobs[row + offset] for offset in range(len(scored))]
            finish: Finish | None = "length" if done else None
            pooled = result.pooled[span.slot] if done and seq.request.pooling else None
            self._updates.append(Update(seq.request.id, seq.score_from, tokens, logprobs, finish, pooled=pooled))
            seq.score_from += len(scored)
        if done:
            self._close(seq)

    def _commit_tokens(self, span: Span, result: StepResult, row: int) -> None:
        seq, constraint = span.seq, span.seq.request.constraint
        index = len(seq.tokens)
        finish: Finish | None = None
        for token in result.tokens[row : row + span.samples]:
            if token < 0 or finish:
                break
            try:
                complete = constraint is not None and constraint.advance(token)
            except RequestError as error:
                return self._fail(seq, error)
            seq.tokens.append(token)
            if complete or token in seq.stop_ids:
                finish = "stop"
            elif len(seq.tokens) >= seq.limit:
                finish = "length"
        tokens = seq.tokens[index:]
        logprobs = None if seq.logprobs is None else [result.logprobs[row + n] for n in range(len(tokens))]
        self._updates.append(Update(seq.request.id, index, tokens, logprobs, finish))
        if span.samples > 1:
            self._settle_drafts(seq, span.samples - 1, len(tokens) - 1)
        self._memory.confirm(seq, len(seq.tokens) - 1)  # the newest token has no KV yet
        if finish:
            self._close(seq)

    def _settle_drafts(self, seq: Sequence, drafted: int, accepted: int) -> None:
        seq.planned -= drafted - accepted
        self._drafted += drafted
        self._accepted += accepted
        if accepted:
            seq.draft_at = seq.draft_pause = 0
        else:
            seq.draft_pause = min(2 * seq.draft_pause + 2, LONGEST_DRAFT_PAUSE)

    def _release(self, seq: Sequence) -> None:
        """The one way to stop running: finish, abort and preemption all come here."""
        self._running.remove(seq)
        self._memory.release(seq)
        self._free_slots.append(seq.slot)
        seq.slot = -1
        seq.epoch += 1

    def _close(self, seq: Sequence) -> None:
        del self._by_id[seq.request.id]
        if seq.slot < 0:
            self._waiting.remove(seq)
        else:
            self._release(seq)

    def _fail(self, seq: Sequence, error: RequestError) -> None:
        self._updates.append(
            Update(seq.request.id, len(seq.tokens), [], finish="error", error=str(error), fault="request")
        )
        self._close(seq)


def _span(seq: Sequence, *, rows: int, samples: int) -> Span:
    """Its next positions."""
    return Span(
        seq=seq, epoch=seq.epoch, slot=seq.slot, adapter=seq.adapter, start=seq.planned, rows=rows, samples=samples
    )
