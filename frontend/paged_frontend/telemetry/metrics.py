"""What /metrics reports. Counters live in the frontend, so they outlast any worker.

Frontend processes that share a port add up their counters through PROMETHEUS_MULTIPROC_DIR, which the supervisor
sets. So do their queues. The workers' gauges need no sharing: every process hears from every worker.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

from paged_inference_engine.api import Stats

from .histograms import PARTS, Histogram, Histograms
from .vllm_metrics import VllmMetrics

Outcome = Literal["completed", "cancelled", "invalid", "rejected", "unavailable", "failed"]

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
ENGINE_GAUGES = {  # by field of `Stats`
    "free_blocks": ("paged_free_blocks", "KV blocks that no request holds."),
    "total_blocks": ("paged_total_blocks", "KV blocks in the pool."),
    "waiting": ("paged_waiting_requests", "Requests in the worker's queue."),
    "running": ("paged_running_requests", "Requests in the worker's batch."),
}
ENGINE_COUNTERS = {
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


class Metrics:
    def __init__(self, workers: Callable[[], list[WorkerState]], model_name: str) -> None:
        disable_created_metrics()
        self._workers = workers
        self._registry = CollectorRegistry()
        self._shared = "PROMETHEUS_MULTIPROC_DIR" in os.environ
        if self._shared:
            MultiProcessCollector(self._registry)
        registry = None if self._shared else self._registry
        self._histograms = Histograms(registry)
        self.vllm = VllmMetrics(model_name, registry, self._histograms)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"paged_{name}_total", help, labels, registry=registry)

        def seconds(name: str, help: str) -> Histogram:
            return self._histograms.add(f"paged_{name}_seconds", help, SECONDS)

        requests = counter("requests", "Requests for the model, by how they ended.", "outcome")
        self._requests = {outcome: requests.labels(outcome) for outcome in get_args(Outcome)}
        self._engine = {name: counter(name, help, "worker") for name, help in ENGINE_COUNTERS.items()}
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that have started.")
        self._generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.resumes = counter("resumes", "Times that a request had to be sent to a worker again.")
        self.yields = counter("yields", "Times that a choice gave its slot to a request whose turn it was.")
        self._parked = Gauge(
            "paged_parked_requests", "Requests that no worker has yet.", registry=registry, multiprocess_mode="livesum"
        )
        self.queue_time = seconds("queue_time", "From arrival until a worker starts on the request.")
        self._time_to_first_token = seconds("time_to_first_token", "From arrival until the first token.")
        self._time_between_tokens = seconds("time_between_tokens", "Gaps in a reply, pauses to resume included.")
        self._tokens = 0
        self._gaps: defaultdict[float, int] = defaultdict(int)

    def count_request(self, outcome: Outcome) -> None:
        self._requests[outcome].inc()
        self._flush_tally()
        for histogram in self.queue_time, self._time_to_first_token, self._time_between_tokens:
            histogram.flush()  # so that any process reports a reply as soon as it has ended

    def count_prompt(self, tokens: int) -> None:
        self._prompt_tokens.inc(tokens)
        self.vllm.prompt_tokens.inc(tokens)

    def time_first_token(self, seconds: float) -> None:
        self._time_to_first_token.observe(seconds)
        self.vllm.first_token.observe(seconds)

    def set_load(self, *, parked: int, waiting_at_workers: int, running: int) -> None:
        """This process's own choices."""
        self._parked.set(parked)
        self.vllm.waiting.set(parked + waiting_at_workers)
        self.vllm.running.set(running)

    def count_engine(self, worker: str, stats: Stats | None) -> None:
        """With no stats, start the worker's series at zero."""
        for name, counter in self._engine.items():
            if (gained := getattr(stats, name, 0)) > 0 or stats is None:
                counter.labels(worker).inc(gained)
        if stats:
            self.vllm.count_engine(stats)

    def forget(self, worker: str) -> None:
        """Shared counters cannot be removed, so `collect` leaves them out."""
        for counter in () if self._shared else self._engine.values():
            with suppress(KeyError):
                counter.remove(worker)

    def tally(self, tokens: int, gap: float | None) -> None:
        """Runs for every token, so it only keeps count until `flush`. All the gaps of one step are the same number."""
        self._tokens += tokens
        if gap is not None:
            self._gaps[gap / tokens if tokens > 1 else gap] += tokens

    def flush(self) -> None:
        """Before a scrape, and twice a second for the scrapes that other processes answer."""
        self._flush_tally()
        self._histograms.flush()

    def _flush_tally(self) -> None:
        self._generated_tokens.inc(self._tokens)
        self.vllm.generated_tokens.inc(self._tokens)
        for gap, times in self._gaps.items():
            self._time_between_tokens.observe(gap, times)
            self.vllm.gaps.observe(gap, times)
        self._tokens = 0
        self._gaps.clear()

    def collect(self) -> Iterator[Metric]:
        workers = self._workers()
        known = {None, *(worker.address for worker in workers)}
        for metric in self._registry.collect():
            metric.samples = [sample for sample in metric.samples if sample.labels.get("worker") in known]
            yield from self._histograms.families(metric) if metric.name == PARTS else [metric]
        usable = [worker for worker in workers if worker.state == "ready"]
        yield from self.vllm.cache([worker.stats for worker in usable], usable[0].block_size if usable else 0)
        yield GaugeMetricFamily("paged_ready_workers", "Workers that are ready.", len(usable))
        ready = GaugeMetricFamily("paged_worker_ready", "1 while the worker is ready.", labels=["worker"])
        for worker in workers:
            ready.add_metric([worker.address], worker.state == "ready")
        yield ready
        for field, (name, help) in ENGINE_GAUGES.items():
            gauge = GaugeMetricFamily(name, help, labels=["worker"])
            for worker in workers:
                gauge.add_metric([worker.address], getattr(worker.stats, field))
            yield gauge

    def text(self) -> bytes:
        self.flush()
        return generate_latest(self)

    def json(self) -> dict[str, Any]:
        self.flush()
        samples = [sample for metric in self.collect() for sample in metric.samples]

        def total(name: str, **labels: str) -> int:
            return int(sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items()))

        return {
            **{field: total(name) for field, (name, _) in ENGINE_GAUGES.items()},
            "waiting": total("paged_waiting_requests") + total("paged_parked_requests"),
            "requests_served": total("paged_requests_total", outcome="completed"),
            **{name: total(f"paged_{name}_total") for name in ("preemptions", "generated_tokens", "resumes")},
            "workers": [
                {
                    "endpoint": worker.address,
                    "state": worker.state,
                    "pid": worker.pid,
                    **{field: getattr(worker.stats, field) for field in ENGINE_GAUGES},
                    "preemptions": total("paged_preemptions_total", worker=worker.address),
                }
                for worker in self._workers()
            ],
        }
