"""Counts what /metrics reports about one model."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, get_args

from prometheus_client import Counter

from paged_inference_engine.api import Stats

from .histograms import Histogram
from .registry import Outcome, Registry, series_of
from .vllm_metrics import VllmMetrics

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
ENGINE_COUNTERS = {  # by field of `Stats`
    "preemptions": "Requests set back to the queue for lack of KV blocks.",
    "prefix_query_tokens": "Prompt tokens looked up in the prefix cache.",
    "prefix_hit_tokens": "Prompt tokens found in the prefix cache.",
    "drafted_spans": "Times that a request's drafts were checked.",
    "drafted_tokens": "Tokens drafted by speculation.",
    "accepted_tokens": "Drafted tokens that were kept.",
    "host_hit_tokens": "Prompt tokens found in the prefix cache only because host memory had them.",
    "host_saved_bytes": "Bytes of KV written to host memory.",
    "host_restored_bytes": "Bytes of KV read back from host memory.",
}


class WorkerState(NamedTuple):
    address: str
    state: str
    pid: int | None  # while it is ready
    stats: Stats
    block_size: int  # 0 unless it is ready
    boot: str = ""  # the random id of its last boot, if it has ever answered
    reason: str | None = None  # why it is not ready
    standby_pid: int | None = None  # while a standby is ready behind it


class Metrics:
    def __init__(self, registry: Registry, model_name: str, workers: Callable[[], list[WorkerState]]) -> None:
        self.model_name = model_name
        self.labels = registry.labels_of(model_name)  # Each of our own series has these.
        self.workers = workers
        self.vllm = VllmMetrics(model_name, registry)
        self._registry = registry

        def counter(name: str, help: str, *more_labels: str) -> Counter:
            return registry.counter(f"paged_{name}", help, [*self.labels, *more_labels])

        def seconds(name: str, help: str) -> Histogram:
            return registry.histograms.add(f"paged_{name}_seconds", help, SECONDS, **self.labels)

        self._requests = {outcome: registry.requests(model_name, outcome) for outcome in get_args(Outcome)}
        self._engine = {name: counter(name, help, "worker") for name, help in ENGINE_COUNTERS.items()}
        self._accepted = counter("accepted_drafts", "Drafts that were kept, by their position from 0.", "position")
        by_tenant = ["tenant"] if registry.has_tenants else []
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that have started.", *by_tenant)
        self._generated_tokens = counter("generated_tokens", "Tokens generated.", *by_tenant)
        self._count_tokens(self._prompt_tokens, tenant="", tokens=0)
        self._count_tokens(self._generated_tokens, tenant="", tokens=0)
        resumes = counter("resumes", "Times that a request had to be sent to a worker again.")
        self.resumes = series_of(resumes, self.labels)
        yields = counter("yields", "Times that a choice gave its slot to a request whose turn it was.")
        self.yields = series_of(yields, self.labels)
        takeovers = counter("takeovers", "Times that a standby took over from a worker.")
        self.takeovers = series_of(takeovers, self.labels)
        self._parked = registry.gauge("paged_parked_requests", "Requests that no worker has yet.", self.labels)
        self.queue_time = seconds("queue_time", "From arrival until a worker starts on the request.")
        self._time_to_first_token = seconds("time_to_first_token", "From arrival until the first token.")
        self._time_between_tokens = seconds("time_between_tokens", "Gaps in a reply, pauses to resume included.")
        self._tallied_tokens: defaultdict[str, int] = defaultdict(int)  # by tenant
        self._tallied_gaps: defaultdict[float, int] = defaultdict(int)

    def count_request(self, outcome: Outcome) -> None:
        self._requests[outcome].inc()
        self._flush_tally()
        for histogram in self.queue_time, self._time_to_first_token, self._time_between_tokens:
            histogram.flush()  # so that any process reports a reply as soon as it has ended

    def count_prompt(self, tenant: str, tokens: int) -> None:
        self._count_tokens(self._prompt_tokens, tenant, tokens)
        self.vllm.prompt_tokens.inc(tokens)

    def time_first_token(self, seconds: float) -> None:
        self._time_to_first_token.observe(seconds)
        self.vllm.first_token.observe(seconds)

    def set_load(self, *, parked: int, waiting_at_workers: int, running: int) -> None:
        """Sets the gauges of this process's own choices."""
        self._parked.set(parked)
        self.vllm.waiting.set(parked + waiting_at_workers)
        self.vllm.running.set(running)

    def count_engine(self, worker: str, stats: Stats | None) -> None:
        """Adds what a worker has reported. With no stats, it starts that worker's series at zero."""
        if stats is None:
            for counter in self._engine.values():
                counter.labels(*self.labels.values(), worker).inc(0)
            return
        for field, counter in self._engine.items():
            gained = getattr(stats, field)
            if gained > 0:
                counter.labels(*self.labels.values(), worker).inc(gained)
        for position, accepted in enumerate(stats.accepted_by_position):
            if accepted:
                self._accepted.labels(*self.labels.values(), position).inc(accepted)
        self.vllm.count_engine(stats)

    def forget(self, worker: str) -> None:
        """Removes a worker's series. Shared counters cannot be removed, so a scrape leaves those out."""
        if self._registry.is_shared:
            return
        for counter in self._engine.values():
            with suppress(KeyError):
                counter.remove(*self.labels.values(), worker)

    def tally(self, tenant: str, tokens: int, gap: float | None) -> None:
        """Runs for every token, so it only keeps count until `flush`. All the gaps of one step are the same number."""
        self._tallied_tokens[tenant] += tokens
        if gap is not None:
            self._tallied_gaps[gap / tokens if tokens > 1 else gap] += tokens

    def flush(self) -> None:
        """Writes what has gathered. The pool calls it twice a second, for the scrapes that other processes answer."""
        self._flush_tally()
        self._registry.flush()

    def _count_tokens(self, counter: Counter, tenant: str, tokens: int) -> None:
        labels = self.labels | {"tenant": tenant} if self._registry.has_tenants else self.labels
        series_of(counter, labels).inc(tokens)

    def _flush_tally(self) -> None:
        for tenant, tokens in self._tallied_tokens.items():
            self._count_tokens(self._generated_tokens, tenant, tokens)
            self.vllm.generated_tokens.inc(tokens)
        for gap, times in self._tallied_gaps.items():
            self._time_between_tokens.observe(gap, times)
            self.vllm.gaps.observe(gap, times)
        self._tallied_tokens.clear()
        self._tallied_gaps.clear()
