"""Decides what the next step computes: who starts, who yields, and how many rows each sequence gets.

The step before has not been committed yet, so a plan goes by lengths and never by the values of sampled tokens.
"""

from itertools import islice
from operator import attrgetter

from ..api import Update
from ..machine.settled import Settled
from ..spec.pooling import PoolingRule
from .drafting import DraftPolicy
from .open_sequences import OpenSequences
from .pacing import aligned_end, paced_rows
from .plan import Plan, Span
from .sequence import Sequence
from .sharing import arrange
from .tiles import Tiles, TowerCost


class Planner:
    def __init__(
        self,
        sequences: OpenSequences,
        config: Settled,
        *,
        context: int,
        rule: PoolingRule | None,
        finds_shared: bool,
        paces: bool,
        drafting: DraftPolicy,
        tower_cost: TowerCost | None,
    ) -> None:
        self._sequences = sequences
        self._memory = sequences.memory
        self._config = config
        self._context = context
        self._rule = rule
        self._finds_shared = finds_shared
        self._paces = paces
        self._tower_cost = tower_cost
        self.drafting = drafting
        self.preemptions = 0
        self.prefix_query_tokens = 0
        self.prefix_hit_tokens = 0

    def plan(self) -> Plan:
        plan = Plan()
        budget = self._config.max_num_batched_tokens
        if host := self._sequences.host:
            host.plan_saves(plan)
        self._memory.begin(self._sequences.running, plan)
        plan.drafts = self._draft_count()
        rows_for_each = self._rows_for_each_decode(budget)
        for seq in self._sequences.running:  # Preemption shortens this list from its unplanned end.
            if not budget:
                break
            if seq.planned < seq.loaded:
                budget -= self._plan_chunk(plan, seq, budget)
            elif seq.planned + 1 < seq.limit:
                budget -= self._plan_decode(plan, seq, most_rows=min(rows_for_each, budget))
        while budget and self._sequences.waiting and plan.admits and self._admit(plan, budget):
            budget -= self._plan_chunk(plan, self._sequences.running[-1], budget)
        if plan.image_tiles:
            plan.slots_with_tiles = [seq.slot for seq in self._sequences.running if seq.image_tiles]
        plan.decodes.sort(key=attrgetter("start"), reverse=True)  # Attention balances best with the long ones first.
        if self._finds_shared and len(plan.decodes) > 1:
            plan.decodes, plan.shared = arrange(plan.decodes, self._config.block_size)
        return plan

    def _admit(self, plan: Plan, budget: int) -> bool:
        """Starts the next waiting sequence, be it new, preempted or resumed, if all its tokens and one more fit."""
        host = self._sequences.host
        seq = self._next_to_start()
        while seq and host and host.plan_restore(seq, _reusable(seq), plan):
            seq = self._next_to_start()
        if seq is None:
            return False
        length = len(seq.tokens)
        if self._rule and self._rule.at_once and length > budget:
            return False
        reused = self._sequences.start(seq, _reusable(seq), plan)
        if reused is None:
            return False
        seq.loaded = length
        seq.planned = reused
        if self._tower_cost and seq.request.images:
            seq.image_tiles = Tiles(
                seq.request, self._tower_cost, cached=reused, slot=seq.slot, adapter=seq.adapter_place
            )
        plan.loads.append(seq)
        if host:
            host.note_start(seq, reused)
        if not seq.announced:
            seq.announced = True
            self.prefix_query_tokens += length
            self.prefix_hit_tokens += reused
            cached = min(reused, seq.prompt_len)
            self._sequences.updates.append(Update(seq.request.id, seq.score_from, [], cached=cached))
        return True

    def _next_to_start(self) -> Sequence | None:
        """Returns the first waiting sequence or, while its adapter finds no place, one of those close behind it.

        Those whose pages are on their way from host memory are passed over, but a slot is kept for each.
        """
        host = self._sequences.host
        restoring = host.restoring if host else {}
        if len(self._sequences.free_slots) <= len(restoring):
            return None
        line = (seq for seq in self._sequences.waiting if seq not in restoring)
        first = next(line, None)
        if first is None or self._sequences.adapter_places.has_room(first):
            return first
        behind = islice(line, self._config.max_num_seqs)
        return next(filter(self._sequences.adapter_places.may_overtake, behind), None)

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
        if tiles and not tiles.are_nearly_read(start, end):  # The device has room for only one unfinished tile.
            plan.admits = False
        return end - start + tower_rows

    def _paced_rows(self, plan: Plan, seq: Sequence) -> int:
        """Returns the most rows that a prompt may take in this step, where its tiles count as rows too."""
        left = seq.loaded - seq.planned
        if seq.image_tiles:
            left += seq.image_tiles.cost
        if not self._paces:
            return left
        waiting = len(self._sequences.waiting)
        rows = paced_rows(left, streams=len(plan.decodes), waiting=waiting, follows=bool(plan.chunks))
        return max(rows, seq.image_tiles.least_rows(seq.planned)) if rows and seq.image_tiles else rows

    def _draft_count(self) -> int:
        policy = self.drafting
        if not policy.costs:
            return max(policy.counts, default=0)
        decoding = [seq for seq in self._sequences.running if seq.planned >= seq.loaded]
        rates = [seq.draft_history.rate(len(seq.tokens)) if seq.may_draft else 0.0 for seq in decoding]
        return policy.best_count(rates) if rates else 0

    def _rows_for_each_decode(self, budget: int) -> int:
        """Limits drafts to a share of the step. They leave room for an image whose rows must all be in one step."""
        if not self._sequences.running:
            return budget
        youngest = self._sequences.running[-1]  # No other can have such an image left.
        if youngest.image_tiles:
            budget -= youngest.image_tiles.least_rows(youngest.planned)
        return budget // len(self._sequences.running)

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
            youngest = self._sequences.running[-1]
            self._sequences.preempt(youngest)
            self.preemptions += 1
            plan.admits = False
            if youngest is seq:
                return False
        return True


def _reusable(seq: Sequence) -> int:
    """Returns how many leading positions may come from the cache, which has neither logits nor hidden states."""
    if seq.pooled:
        return seq.pooled.start
    return seq.next_reported - 1  # A token's logits are in the row before it.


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
