"""Counts what /metrics reports. Counters live in the frontend, so they outlast any worker.

Frontend processes that share a port add up their counters through PROMETHEUS_MULTIPROC_DIR, which the supervisor
sets. So do their queues. The workers' gauges need no sharing: every process hears from every worker.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, disable_created_metrics
from prometheus_client.multiprocess import MultiProcessCollector

from paged_common.settings.logs import dropped_lines
from paged_inference_engine.api import Stats

from .histograms import PARTS, Histogram, Histograms
from .vllm_metrics import VllmMetrics

Outcome = Literal["completed", "cancelled", "invalid", "rejected", "unavailable", "failed"]
RefusalReason = Literal[
    # The client may not come in.
    "wrong_key",
    "foreign_host",
    "cross_site",
    # The request is at fault.
    "bad_http",
    "headers_too_large",
    "unknown_path",
    "wrong_method",
    "unsupported_route",
    "body_too_large",
    "bad_body",
    "bad_field",
    "unknown_model",
    "prompt_too_long",
    # The server cannot serve it.
    "queue_full",
    "tenant_limit",
    "unavailable",
    "server_error",
    # The connection is closed with no reply.
    "tls_handshake",
    "slow_request",
    "reply_unread",
    "too_many_connections",
]

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
ENGINE_COUNTERS = {  # by field of `Stats`
    "preemptions": "Requests set back to the queue for lack of KV blocks.",
    "prefix_query_tokens": "Prompt tokens looked up in the prefix cache.",
    "prefix_hit_tokens": "Prompt tokens found in the prefix cache.",
    "drafted_tokens": "Tokens drafted by speculation.",
    "accepted_tokens": "Drafted tokens that were kept.",
}


class WorkerState(NamedTuple):
    address: str
    state: str
    pid: int | None  # while it is ready
    stats: Stats
    block_size: int  # 0 unless it is ready
    boot: str = ""  # the random id of its last boot, if it has ever answered
    reason: str | None = None  # why it is not ready


class Metrics:
    def __init__(self, workers: Callable[[], list[WorkerState]], model_name: str, has_tenants: bool = False) -> None:
        disable_created_metrics()
        self.workers = workers
        self._registry = CollectorRegistry()
        self._is_shared = "PROMETHEUS_MULTIPROC_DIR" in os.environ
        if self._is_shared:
            MultiProcessCollector(self._registry)
        registry = None if self._is_shared else self._registry
        self._histograms = Histograms(registry)
        self.vllm = VllmMetrics(model_name, registry, self._histograms)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"paged_{name}_total", help, labels, registry=registry)

        def seconds(name: str, help: str) -> Histogram:
            return self._histograms.add(f"paged_{name}_seconds", help, SECONDS)

        requests = counter("requests", "Requests for the model, by how they ended.", "outcome")
        self._requests = {outcome: requests.labels(outcome) for outcome in get_args(Outcome)}
        refusals = counter("refusals", "Error replies and dropped connections, by their reason.", "reason")
        self._refusals = {reason: refusals.labels(reason) for reason in get_args(RefusalReason)}
        self._engine = {name: counter(name, help, "worker") for name, help in ENGINE_COUNTERS.items()}
        self._has_tenants = has_tenants
        by_tenant = ["tenant"] if has_tenants else []
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that have started.", *by_tenant)
        self._generated_tokens = counter("generated_tokens", "Tokens generated.", *by_tenant)
        self._count_tokens(self._prompt_tokens, tenant="", tokens=0)
        self._count_tokens(self._generated_tokens, tenant="", tokens=0)
        self.resumes = counter("resumes", "Times that a request had to be sent to a worker again.")
        self.yields = counter("yields", "Times that a choice gave its slot to a request whose turn it was.")
        self._dropped_lines = counter("dropped_log_lines", "Log lines that frontends dropped while stderr was full.")
        self._dropped_lines_counted = 0
        self._parked = Gauge(
            "paged_parked_requests", "Requests that no worker has yet.", registry=registry, multiprocess_mode="livesum"
        )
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

    def count_refusal(self, reason: RefusalReason) -> None:
        self._refusals[reason].inc()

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
                counter.labels(worker).inc(0)
            return
        for field, counter in self._engine.items():
            gained = getattr(stats, field)
            if gained > 0:
                counter.labels(worker).inc(gained)
        self.vllm.count_engine(stats)

    def forget(self, worker: str) -> None:
        """Removes a worker's series. Shared counters cannot be removed, so a scrape leaves those out."""
        if self._is_shared:
            return
        for counter in self._engine.values():
            with suppress(KeyError):
                counter.remove(worker)

    def tally(self, tenant: str, tokens: int, gap: float | None) -> None:
        """Runs for every token, so it only keeps count until `flush`. All the gaps of one step are the same number."""
        self._tallied_tokens[tenant] += tokens
        if gap is not None:
            self._tallied_gaps[gap / tokens if tokens > 1 else gap] += tokens

    def flush(self) -> None:
        """Writes what has gathered. The pool calls it twice a second, for the scrapes that other processes answer."""
        self._flush_tally()
        self._histograms.flush()
        dropped = dropped_lines()
        self._dropped_lines.inc(dropped - self._dropped_lines_counted)
        self._dropped_lines_counted = dropped

    def families(self) -> Iterator[Metric]:
        """Yields all that has been counted, by this process and by those that share its port."""
        self.flush()
        for family in self._registry.collect():
            if family.name == PARTS:
                yield from self._histograms.families(family)
            else:
                yield family

    def _count_tokens(self, counter: Counter, tenant: str, tokens: int) -> None:
        series = counter.labels(tenant) if self._has_tenants else counter
        series.inc(tokens)

    def _flush_tally(self) -> None:
        for tenant, tokens in self._tallied_tokens.items():
            self._count_tokens(self._generated_tokens, tenant, tokens)
            self.vllm.generated_tokens.inc(tokens)
        for gap, times in self._tallied_gaps.items():
            self._time_between_tokens.observe(gap, times)
            self.vllm.gaps.observe(gap, times)
        self._tallied_tokens.clear()
        self._tallied_gaps.clear()
