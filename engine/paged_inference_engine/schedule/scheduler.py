"""The engine schedules through this class, which joins the open sequences, the `Planner` and the `Committer`.

Step N+1 is planned before step N's tokens are known, so `plan` uses only lengths, and `commit` ignores the spans of
sequences released since. Plans run in order on the device, which makes a released slot or page reusable at once.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import cast

from ..api import Adapter, Info, Lookahead, Request, RequestError, Stats, Update
from ..machine.settled import Settled
from ..spec.pooling import PoolingRule
from .adapters import AdapterPlaces
from .checks import check_request
from .committer import Committer
from .drafting import DraftPolicy
from .host_pool import HostPool
from .host_tier import HostTier
from .masks import add_draft_masks
from .memory import Memory
from .mrope import RopeShifts
from .open_sequences import OpenSequences
from .plan import Masks, Move, Plan, StepResult
from .planner import Planner
from .sequence import Sequence
from .tiles import TowerCost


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
        self._info = info
        self._rule = rule
        self._tower_cost = tower_cost
        self._named_adapters = adapters or {}
        self._memory = Memory(info.limits, caching=config.enable_prefix_caching)
        self._sequences = OpenSequences(self._memory, slots=config.max_num_seqs, adapter_places=info.max_loras)
        self._planner = Planner(
            self._sequences,
            config,
            context=info.limits.context,
            rule=rule,
            finds_shared=finds_shared,
            paces=paces,
            drafting=drafting or DraftPolicy(),
            tower_cost=tower_cost,
        )
        self._committer = Committer(self._sequences, config, dtype=info.dtype)

    @property
    def busy(self) -> bool:
        return bool(self._sequences.by_id or self._sequences.updates or (self.host and self.host.busy))

    @property
    def host(self) -> HostTier | None:
        return self._sequences.host

    @property
    def drafting(self) -> DraftPolicy:
        return self._planner.drafting

    @drafting.setter
    def drafting(self, policy: DraftPolicy) -> None:
        self._planner.drafting = policy

    def use_host_memory(self, pool: HostPool) -> None:
        self._sequences.host = HostTier(pool, self._memory, self._info.limits)

    def forget_contents(self) -> None:
        """Takes the pages and the adapters' places to hold nothing of use. No sequence may be open."""
        self._memory.pool.forget_all()
        self._sequences.adapter_places = AdapterPlaces(self._info.max_loras)

    def stats(self) -> Stats:
        waiting = self._sequences.waiting
        drafts = self._committer.draft_counters
        stats = Stats(
            free_blocks=self._memory.pool.free,
            total_blocks=self._memory.pool.total,
            waiting=len(waiting),
            running=len(self._sequences.running),
            lacks_adapter_place=bool(waiting) and not self._sequences.adapter_places.has_room(waiting[0]),
            preemptions=self._planner.preemptions,
            prefix_query_tokens=self._planner.prefix_query_tokens,
            prefix_hit_tokens=self._planner.prefix_hit_tokens,
            drafted_tokens=drafts.drafted,
            accepted_tokens=sum(drafts.accepted_by_position),
            drafted_spans=drafts.spans,
            accepted_by_position=tuple(drafts.accepted_by_position),
        )
        return self.host.added_to(stats) if self.host else stats

    def add(self, request: Request) -> None:
        check_request(request, self._info)
        if request.id in self._sequences.by_id:
            raise RequestError(f"a request with id {request.id!r} is already open", "id")
        adapter = self._named_adapters[request.adapter] if isinstance(request.adapter, str) else request.adapter
        if request.images and adapter and not adapter.reads_images:
            problem = f"the adapter {adapter.name!r} changes more of the vision tower than its linear layers"
            raise RequestError(f"{problem}, so it takes no images: merge it into its model", "images")
        seq = Sequence(request, self._info, self._rule, adapter=adapter, arrival=self._sequences.arrivals + 1)
        if request.images and self._tower_cost and self._tower_cost.tower.mrope_axes:
            seq.rope_shifts = RopeShifts(request, self._tower_cost.tower)
        self._sequences.add(seq)

    def abort(self, request_id: str) -> None:
        self._sequences.abort(request_id)

    def reorder(self, request_ids: Iterable[str]) -> None:
        self._sequences.reorder(request_ids)

    def plan(self) -> Plan:
        return self._planner.plan()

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
                    self._sequences.fail(span.seq, str(error), "request")
                    continue
                if span.samples > 1:
                    with_drafts[span.slot] = cast(Lookahead, constraint)
        if with_drafts:
            add_draft_masks(masks, with_drafts, read_drafts())
        return masks

    def commit(self, plan: Plan, result: StepResult) -> list[Update]:
        """Takes in a finished step. Returns its updates, after any others that have arisen since the last call."""
        return self._committer.commit(plan, result)
