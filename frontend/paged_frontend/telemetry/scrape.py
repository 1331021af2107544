"""Writes the metrics for /metrics, as Prometheus text or as a JSON summary.

That route needs no key. A client without one gets the same series under other labels, which name no path or address.
The tokens of the tenants that a client may not see are added up in one series, whose `tenant` is empty.
"""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.samples import Sample

from .metrics import Metrics, WorkerState

WORKER_GAUGES = {  # by field of `Stats`
    "free_blocks": ("paged_free_blocks", "KV blocks that no request holds."),
    "total_blocks": ("paged_total_blocks", "KV blocks in the pool."),
    "waiting": ("paged_waiting_requests", "Requests in the worker's queue."),
    "running": ("paged_running_requests", "Requests in the worker's batch."),
}


class Scrape:
    """One reading of the metrics. `model_name` is the label that vLLM's series get."""

    def __init__(
        self, metrics: Metrics, *, model_name: str, shows_addresses: bool, shows_tenant: Callable[[str], bool]
    ) -> None:
        self._metrics = metrics
        self._model_name = model_name
        self._shows_addresses = shows_addresses
        self._shows_tenant = shows_tenant
        self._workers = metrics.workers()
        if shows_addresses:
            self._worker_labels = {worker.address: worker.address for worker in self._workers}
        else:
            self._worker_labels = _pseudonyms(self._workers)

    def text(self) -> bytes:
        return generate_latest(self)

    def summary(self) -> dict[str, Any]:
        samples = [sample for family in self.collect() for sample in family.samples]

        def total(name: str, **labels: str) -> int:
            matching = (each for each in samples if each.name == name and labels.items() <= each.labels.items())
            return int(sum(each.value for each in matching))

        def describe(worker: WorkerState) -> dict[str, Any]:
            label = self._worker_labels[worker.address]
            return {
                "endpoint": label,
                "state": worker.state,
                "reason": worker.reason if self._shows_addresses else None,
                "pid": worker.pid,
                **{field: getattr(worker.stats, field) for field in WORKER_GAUGES},
                "preemptions": total("paged_preemptions_total", worker=label),
            }

        return {
            **{field: total(name) for field, (name, _) in WORKER_GAUGES.items()},
            "waiting": total("paged_waiting_requests") + total("paged_parked_requests"),
            "requests_served": total("paged_requests_total", outcome="completed"),
            "preemptions": total("paged_preemptions_total"),
            "generated_tokens": total("paged_generated_tokens_total"),
            "resumes": total("paged_resumes_total"),
            "workers": [describe(worker) for worker in self._workers],
        }

    def collect(self) -> Iterator[Metric]:
        """prometheus-client calls this, as it would on a registry."""
        for family in *self._metrics.families(), *self._worker_gauges():
            samples = []
            for sample in family.samples:
                labels = self._shown(sample.labels)
                if labels is not None:
                    samples.append(sample._replace(labels=labels))
            family.samples = _added_up(samples)
            yield family

    def _shown(self, labels: dict[str, str]) -> dict[str, str] | None:
        """Returns the labels as this client may see them, or None if they name a worker that is forgotten."""
        shown = dict(labels)
        if "model_name" in shown:
            shown["model_name"] = self._model_name
        if "tenant" in shown and not self._shows_tenant(shown["tenant"]):
            shown["tenant"] = ""
        if "worker" in shown:
            if shown["worker"] not in self._worker_labels:
                return None
            shown["worker"] = self._worker_labels[shown["worker"]]
        return shown

    def _worker_gauges(self) -> Iterator[Metric]:
        ready = [worker for worker in self._workers if worker.state == "ready"]
        block_size = ready[0].block_size if ready else 0
        yield from self._metrics.vllm.cache([worker.stats for worker in ready], block_size)
        yield GaugeMetricFamily("paged_ready_workers", "Workers that are ready.", len(ready))
        readiness = GaugeMetricFamily("paged_worker_ready", "1 while the worker is ready.", labels=["worker"])
        for worker in self._workers:
            readiness.add_metric([worker.address], worker.state == "ready")
        yield readiness
        for field, (name, help) in WORKER_GAUGES.items():
            gauge = GaugeMetricFamily(name, help, labels=["worker"])
            for worker in self._workers:
                gauge.add_metric([worker.address], getattr(worker.stats, field))
            yield gauge


def _added_up(samples: list[Sample]) -> list[Sample]:
    """Joins the samples that have come to have the same name and labels."""
    totals: dict[tuple[str, frozenset[tuple[str, str]]], Sample] = {}
    for sample in samples:
        series = sample.name, frozenset(sample.labels.items())
        earlier = totals.get(series)
        totals[series] = sample._replace(value=earlier.value + sample.value) if earlier else sample
    return list(totals.values())


def _pseudonyms(workers: list[WorkerState]) -> dict[str, str]:
    """Names each address by its worker's boot id. Frontends agree on that, so a query can count each worker once.

    A hash of the address would not do, since there are few enough addresses to try them all.
    """
    names: dict[str, str] = {}
    for worker in workers:
        name = f"worker-{worker.boot[:8] or 'unknown'}"
        if name in names.values():  # several have yet to answer, or one has two addresses
            name = f"{name}-{len(names)}"
        names[worker.address] = name
    return names
