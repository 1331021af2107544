"""Decides what each step computes.

Step N+1 is planned before step N's tokens are known, so `plan` uses only lengths, and `commit` ignores the spans of
sequences released since. Plans run in order on the device, which makes a released slot or page reusable at once.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from operator import attrgetter
from typing import cast

from ..api import Adapter, Fault, Finish, Info, Lookahead, Request, RequestError, Stats, Update
from ..machine.settled import Settled
from ..spec.pooling import PoolingRule
from ..spec.tokens import NONE_ALLOWED, NOT_FINITE, REJECTED
from .adapters import AdapterPlaces
from .checks import check_request
from .drafting import DraftCounters, DraftPolicy
from .host_pool import HostPool
from .host_tier import HostTier
from .masks import add_draft_masks
from .memory import Memory
from .mrope import RopeShifts
from .overflow import depends_on, overflowed_chunks
from .pacing import aligned_end, paced_rows
from .plan import Masks, Move, Plan, Span, StepResult
from .sequence import Sequence
from .sharing import arrange
from .tiles import Tiles, TowerCost


class Scheduler:
    def __init__(
        self,
        config: Settled,
        info: Info,
        *,
        rule: PoolingRule | None,
        finds_shared: bool,
        paces: bool,
        drafting: DraftPolicy | None = None,
        tower_cost: TowerCost | None = None,
        adapters: Mapping[str, Adapter] | None = None,
    ) -> None:
        self._config = config
        self._info = info
        self._context = info.limits.context
        self._rule = rule
        self._finds_shared = finds_shared
        self._paces = paces
        self.drafting = drafting or DraftPolicy()
        self._draft_counters = DraftCounters(config.speculative_tokens)
        self._tower_cost = tower_cost
        self._named_adapters = adapters or {}
        self._adapter_places = AdapterPlaces(info.max_loras)
        self._arrivals = 0
        self._memory = Memory(info.limits, caching=config.enable_prefix_caching)
        self.host: HostTier | None = None
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        self._by_id: dict[str, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # The oldest comes first.
        self._updates: list[Update] = []
        self._preemptions = self._queried = self._hits = 0

    @property
    def busy(self) -> bool:
        return bool(self._by_id or self._updates or (self.host and self.host.busy))

    def use_host_memory(self, pool: HostPool) -> None:
        self.host = HostTier(pool, self._memory, self._info.limits)

    def stats(self) -> Stats:
        stats = Stats(
            free_blocks=self._memory.pool.free,
            total_blocks=self._memory.pool.total,
            waiting=len(self._waiting),
            running=len(self._running),
            lacks_adapter_place=bool(self._waiting) and not self._adapter_places.has_room(self._waiting[0]),
            preemptions=self._preemptions,
            prefix_query_tokens=self._queried,
            prefix_hit_tokens=self._hits,
            drafted_tokens=self._draft_counters.drafted,
            accepted_tokens=sum(self._draft_counters.accepted_by_position),
            drafted_spans=self._draft_counters.spans,
            accepted_by_position=tuple(self._draft_counters.accepted_by_position),
        )
        return self.host.added_to(stats) if self.host else stats

    def add(self, request: Request) -> None:
        check_request(request, self._info)
        if request.id in self._by_id:
            raise RequestError(f"a request with id {request.id!r} is already open", "id")
        adapter = self._named_adapters[request.adapter] if isinstance(request.adapter, str) else request.adapter
        if request.images and adapter and not adapter.reads_images:
            problem = f"the adapter {adapter.name!r} changes more of the vision tower than its linear layers"
            raise RequestError(f"{problem}, so it takes no images: merge it into its model", "images")
        self._arrivals += 1
        seq = Sequence(request, self._info, self._rule, adapter=adapter, arrival=self._arrivals)
        if request.images and self._tower_cost and self._tower_cost.tower.mrope_axes:
            seq.rope_shifts = RopeShifts(request, self._tower_cost.tower)
        self._by_id[request.id] = seq
        self._waiting.append(seq)

    def abort(self, request_id: str) -> None:
        if seq := self._by_id.get(request_id):
            self._close(seq)
        self._updates = [update for update in self._updates if update.id != request_id]

    def reorder(self, request_ids: Iterable[str]) -> None:
        places = {id: place for place, id in enumerate(request_ids)}
        self._waiting = deque(sorted(self._waiting, key=lambda seq: places.get(seq.request.id, -1)))

    def plan(self) -> Plan:
        plan = Plan()
        budget = self._config.max_num_batched_tokens
        if self.host:
            self.host.plan_saves(plan)
        self._memory.begin(self._running, plan)
        plan.drafts = self._draft_count()
        rows_for_each = self._rows_for_each_decode(budget)
        for seq in self._running:  # Preemption shortens this list from its unplanned end.
            if not budget:
                break
            if seq.planned < seq.loaded:
                budget -= self._plan_chunk(plan, seq, budget)
            elif seq.planned + 1 < seq.limit:
                budget -= self._plan_decode(plan, seq, most_rows=min(rows_for_each, budget))
        while budget and self._waiting and plan.admits and self._admit(plan, budget):
            budget -= self._plan_chunk(plan, self._running[-1], budget)
        plan.decodes.sort(key=attrgetter("start"), reverse=True)  # Attention balances best with the long ones first.
        if self._finds_shared and len(plan.decodes) > 1:
            plan.decodes, plan.shared = arrange(plan.decodes, self._config.block_size)
        return plan

    def plan_clearing(self) -> Plan:
        """Plans to clear the pages that states have left unfit for KV. Only this scheduler knows which they are."""
        pool = self._memory.pool
        spoiled = pool.take_spoiled(range(pool.total))
        return Plan(moves=[Move(source=None, target=spoiled)] if spoiled else [])

    def masks(self, plan: Plan, read_drafts: Callable[[], dict[int, list[int]]]) -> Masks:
        """Returns the tokens that constraints allow. The step before must be committed.

        `read_drafts` waits for the plan's drafts, and is called only if a constraint must check some.
        """
        masks: Masks = {}
        with_drafts: dict[int, Lookahead] = {}
        for span in plan.spans:
            constraint = span.seq.request.constraint
            if constraint and span.samples and span.live:
                try:
                    masks[span.slot] = [constraint.mask()]
                except RequestError as error:
                    self._fail(span.seq, str(error), "request")
                    continue
                if span.samples > 1:
                    with_drafts[span.slot] = cast(Lookahead, constraint)
        if with_drafts:
            add_draft_masks(masks, with_drafts, read_drafts())
        return masks

    def commit(self, plan: Plan, result: StepResult) -> list[Update]:
        """Takes in a finished step. Returns its updates, after any others that have arisen since the last call."""
        if result.overflowed:
            self._fail_overflowed(plan, result.overflowed)
        if self.host:
            self.host.commit(result.transferred)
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
        updates = self._updates
        self._updates = []
        return updates

    def _admit(self, plan: Plan, budget: int) -> bool:
        """Starts the next waiting sequence, be it new, preempted or resumed, if all its tokens and one more fit."""
        seq = self._next_to_start()
        while seq and self.host and self.host.plan_restore(seq, _reusable(seq), plan):
            seq = self._next_to_start()
        if seq is None:
            return False
        length = len(seq.tokens)
        if self._rule and self._rule.at_once and length > budget:
            return False
        reused = self._memory.admit(seq, self._free_slots[-1], _reusable(seq), plan)
        if reused is None:
            return False
        self._waiting.remove(seq)
        self._running.append(seq)
        self._free_slots.pop()
        self._adapter_places.take(seq, plan, last_arrival=self._arrivals)
        seq.loaded = length
        seq.planned = reused
        if self._tower_cost and seq.request.images:
            seq.image_tiles = Tiles(
                seq.request, self._tower_cost, cached=reused, slot=seq.slot, adapter=seq.adapter_place
            )
        plan.loads.append(seq)
        if self.host:
            self.host.note_start(seq, reused)
        if not seq.announced:
            seq.announced = True
            self._queried += length
            self._hits += reused
            self._updates.append(Update(seq.request.id, seq.score_from, [], cached=min(reused, seq.prompt_len)))
        return True

    def _next_to_start(self) -> Sequence | None:
        """Returns the first waiting sequence or, while its adapter finds no place, one of those close behind it.

        Those whose pages are on their way from host memory are passed over, but a slot is kept for each.
        """
        restoring = self.host.restoring if self.host else {}
        if len(self._free_slots) <= len(restoring):
            return None
        line = (seq for seq in self._waiting if seq not in restoring)
        first = next(line, None)
        if first is None or self._adapter_places.has_room(first):
            return first
        behind = islice(line, self._config.max_num_seqs)
        return next(filter(self._adapter_places.may_overtake, behind), None)

    def _plan_chunk(self, plan: Plan, seq: Sequence, budget: int) -> int:
        """Plans the next piece of a prefill. Returns the rows that it takes, with those that the tower is charged."""
        start = seq.planned
        tiles = seq.image_tiles
        if not self._make_room(plan, seq, start + 1):
            return 0
        allowance = min(budget, self._paced_rows(plan, seq))
        rows = tiles.affordable_rows(start, allowance) if tiles else allowance
        if not rows:  # Pacing has left it for the next step, or its next tile costs more than this step has left.
            plan.admits = False
            return min(budget, tiles.prepare(allowance, plan.image_tiles)) if tiles and allowance else 0
        wanted = aligned_end(start, min(start + rows, seq.loaded), seq.loaded)
        end = self._memory.reach(seq, wanted, plan)
        if tiles and (end := tiles.chunk_end(start, end)) == start:  # It waits until a whole image's pages are free.
            plan.admits = False
            return 0
        token_follows = end == seq.loaded and end < seq.limit
        span = _next_span(seq, rows=end - start, samples=1 if token_follows else 0)
        span.scored = range(max(start + 1, seq.score_from), min(end + 1, len(seq.request.tokens)))
        span.pooled = range(max(start, seq.pooled.start), min(end, seq.pooled.stop))
        plan.chunks.append(span)
        seq.planned = end
        self._memory.confirm(seq, end)  # A sequence that is admitted in this very step can already share them.
        if end == wanted < seq.loaded:  # A request that started in the rows that are left would miss its later blocks.
            plan.admits = False
        tower_rows = tiles.read(start, end, plan.image_tiles) if tiles else 0
        if tiles:  # Some are still left, and the device keeps an unfinished tile for only one sequence.
            plan.admits = False
        return end - start + tower_rows

    def _paced_rows(self, plan: Plan, seq: Sequence) -> int:
        """Returns the most rows that a prompt may take in this step, where its tiles count as rows too."""
        left = seq.loaded - seq.planned
        if seq.image_tiles:
            left += seq.image_tiles.cost
        if not self._paces:
            return left
        rows = paced_rows(left, streams=len(plan.decodes), waiting=len(self._waiting), follows=bool(plan.chunks))
        return max(rows, seq.image_tiles.least_rows(seq.planned)) if rows and seq.image_tiles else rows

    def _draft_count(self) -> int:
        policy = self.drafting
        if not policy.costs:
            return max(policy.counts, default=0)
        decoding = [seq for seq in self._running if seq.planned >= seq.loaded]
        rates = [seq.draft_history.rate(len(seq.tokens)) if seq.may_draft else 0.0 for seq in decoding]
        return policy.best_count(rates) if rates else 0

    def _rows_for_each_decode(self, budget: int) -> int:
        """Limits drafts to a share of the step. They leave room for an image whose rows must all be in one step."""
        if not self._running:
            return budget
        youngest = self._running[-1]  # No other can have tiles left.
        if youngest.image_tiles:
            budget -= youngest.image_tiles.least_rows(youngest.planned)
        return budget // len(self._running)

    def _plan_decode(self, plan: Plan, seq: Sequence, *, most_rows: int) -> int:
        """Plans one row for the newest token, and one for each draft that it checks. Returns the rows that it takes."""
        rows = 1
        reach = seq.planned + 1
        if plan.drafts and self._gets_drafts(seq, plan.drafts):
            rows = max(1, min(1 + plan.drafts, most_rows, seq.limit - seq.planned - 1))
        if rows > 1:  # The drafter keeps KV for all its drafts, be they checked or not.
            reach += plan.drafts
        if reach > seq.room and not self._make_room(plan, seq, reach):
            return 0
        plan.decodes.append(_next_span(seq, rows=rows, samples=rows))
        seq.planned += rows
        return rows

    def _gets_drafts(self, seq: Sequence, count: int) -> bool:
        if not seq.may_draft or seq.planned + count >= self._context:
            return False
        return not self.drafting.pauses or seq.draft_history.take_turn(len(seq.tokens))

    def _make_room(self, plan: Plan, seq: Sequence, end: int) -> bool:
        """Preempts the youngest sequences until `seq` can reach `end`. Returns False if `seq` itself had to yield."""
        while self._memory.reach(seq, end, plan) < end:
            youngest = self._running[-1]
            self._release(youngest)
            self._waiting.appendleft(youngest)
            self._preemptions += 1
            plan.admits = False
            if youngest is seq:
                return False
        return True

    def _commit_scores(self, span: Span, result: StepResult, row: int) -> None:
        """Reports a chunk's logprobs or pooled values, and ends a request that wants no token after its prompt."""
        seq = span.seq
        done = span.start + span.rows == seq.loaded and not span.samples
        if not (span.scored or done):
            return
        logprobs = [result.logprobs[row + offset] for offset in range(len(span.scored))]
        pooled = result.pooled[span.slot] if done and seq.request.pooling else None
        # A sum is finite only if every term is, and is much quicker than a look at each.
        if not math.isfinite(sum(logprob.value for logprob in logprobs) + sum(pooled or ())):
            return self._fail_without_token(seq, NOT_FINITE)
        tokens = seq.tokens[span.scored.start : span.scored.stop]
        finish: Finish | None = "length" if done else None
        self._updates.append(Update(seq.request.id, seq.score_from, tokens, logprobs, finish, pooled=pooled))
        seq.score_from += len(span.scored)
        if done:
            self._close(seq)

    def _commit_tokens(self, span: Span, result: StepResult, row: int) -> None:
        seq = span.seq
        constraint = seq.request.constraint
        index = len(seq.tokens)
        finish: Finish | None = None
        no_token = REJECTED
        for token in result.tokens[row : row + span.samples]:
            if finish:
                break
            if token < 0:
                no_token = token
                break
            # A mask may have hidden a bad logit from the draw, but not from the logprobs.
            if seq.logprobs is not None and math.isnan(result.logprobs[row + len(seq.tokens) - index].value):
                no_token = NOT_FINITE
                break
            try:
                complete = constraint is not None and constraint.advance(token)
            except RequestError as error:
                return self._fail(seq, str(error), "request")
            seq.tokens.append(token)
            if complete or token in seq.stop_ids:
                finish = "stop"
            elif len(seq.tokens) >= seq.limit:
                finish = "length"

        tokens = seq.tokens[index:]
        if tokens:
            logprobs = None if seq.logprobs is None else [result.logprobs[row + n] for n in range(len(tokens))]
            self._updates.append(Update(seq.request.id, index, tokens, logprobs, finish))
        if no_token != REJECTED:
            return self._fail_without_token(seq, no_token)
        if span.samples > 1:
            self._settle_drafts(seq, drafted=span.samples - 1, accepted=len(tokens) - 1)
        self._memory.confirm(seq, len(seq.tokens) - 1)  # The newest token has no KV yet.
        if finish:
            self._close(seq)

    def _settle_drafts(self, seq: Sequence, *, drafted: int, accepted: int) -> None:
        seq.planned -= drafted - accepted
        seq.draft_history.record(len(seq.tokens), drafted=drafted, accepted=accepted)
        self._draft_counters.add(drafted=drafted, accepted=accepted)

    def _release(self, seq: Sequence) -> None:
        """Stops a sequence from running. Finishing, aborting and preempting all come here."""
        self._running.remove(seq)
        self._memory.release(seq)
        self._adapter_places.release(seq)
        self._free_slots.append(seq.slot)
        seq.slot = -1
        seq.epoch += 1

    def _close(self, seq: Sequence) -> None:
        del self._by_id[seq.request.id]
        if self.host:
            self.host.forget(seq)
        if seq.slot < 0:
            self._waiting.remove(seq)
        else:
            self._release(seq)

    def _fail(self, seq: Sequence, error: str, fault: Fault) -> None:
        is_scoring = seq.score_from < len(seq.request.tokens)
        index = seq.score_from if is_scoring else len(seq.tokens)
        self._updates.append(Update(seq.request.id, index, [], finish="error", error=error, fault=fault))
        self._close(seq)

    def _fail_overflowed(self, plan: Plan, overflowed: list[int]) -> None:
        """Ends the requests in whose prefill a row was not finite, and those that share that row's KV.

        The chunk was published when it was planned, and its sequence may have been aborted since. Whatever has been
        cached on top of it is wrong, in any store, so the whole prefix cache is dropped.
        """
        for span, position in overflowed_chunks(plan, overflowed):
            self._memory.pool.forget_all()
            if self.host:
                self.host.clear()
            for seq in list(self._running):
                if depends_on(seq, span, position, self._config.block_size):
                    self._fail_without_token(seq, NOT_FINITE)

    def _fail_without_token(self, seq: Sequence, reason: int) -> None:
        """Ends a request for one of the reasons in `spec.tokens`."""
        if reason == NONE_ALLOWED and seq.request.constraint:
            return self._fail(seq, "the request's constraint allows no token that the model can give", "request")
        remedy = "try --dtype bfloat16" if self._info.dtype == "float16" else "its weights may be damaged"
        self._fail(seq, f"the model computed NaN or an infinity in {self._info.dtype}; {remedy}", "model")


def _reusable(seq: Sequence) -> int:
    """Returns how many leading positions may come from the cache, which has neither logits nor hidden states."""
    if seq.pooled:
        return seq.pooled.start
    is_scoring = seq.score_from < len(seq.request.tokens)
    first_reported = seq.score_from if is_scoring else len(seq.tokens)
    return first_reported - 1  # A token's logits are in the row before it.


def _next_span(seq: Sequence, *, rows: int, samples: int) -> Span:
    return Span(
        seq=seq,
        epoch=seq.epoch,
        slot=seq.slot,
        adapter=seq.adapter_place,
        start=seq.planned,
        rows=rows,
        samples=samples,
    )
