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
from .registry import Registry

WORKER_GAUGES = {  # by field of `Stats`
    "free_blocks": ("paged_free_blocks", "KV blocks that no request holds."),
    "total_blocks": ("paged_total_blocks", "KV blocks in the pool."),
    "waiting": ("paged_waiting_requests", "Requests in the worker's queue."),
    "running": ("paged_running_requests", "Requests in the worker's batch."),
    "host_used_bytes": ("paged_host_used_bytes", "Bytes of the worker's host memory that hold KV."),
    "host_total_bytes": ("paged_host_total_bytes", "Bytes of KV that the worker's host memory can hold."),
}


class Scrape:
    """One reading of the metrics. `model_names` has the name that this client sees, for each model's own."""

    def __init__(
        self,
        registry: Registry,
        models: list[Metrics],
        *,
        model_names: dict[str, str],
        shows_addresses: bool,
        shows_tenant: Callable[[str], bool],
    ) -> None:
        self._registry = registry
        self._model_names = model_names
        self._shows_addresses = shows_addresses
        self._shows_tenant = shows_tenant
        self._workers = {metrics: metrics.workers() for metrics in models}
        all_workers = [worker for workers in self._workers.values() for worker in workers]
        if shows_addresses:
            self._worker_labels = {worker.address: worker.address for worker in all_workers}
        else:
            self._worker_labels = _pseudonyms(all_workers)

    def text(self) -> bytes:
        return generate_latest(self)

    def summary(self) -> dict[str, Any]:
        samples = [sample for family in self.collect() for sample in family.samples]

        def total(name: str, **labels: str) -> int:
            matching = (each for each in samples if each.name == name and labels.items() <= each.labels.items())
            return int(sum(each.value for each in matching))

        def describe(metrics: Metrics, worker: WorkerState) -> dict[str, Any]:
            label = self._worker_labels[worker.address]
            return {
                **{name: self._model_names[model] for name, model in metrics.labels.items()},
                "endpoint": label,
                "state": worker.state,
                "reason": worker.reason if self._shows_addresses else None,
                "pid": worker.pid,
                "standby_pid": worker.standby_pid,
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
            "takeovers": total("paged_takeovers_total"),
            "workers": [describe(metrics, worker) for metrics, workers in self._workers.items() for worker in workers],
        }

    def collect(self) -> Iterator[Metric]:
        """prometheus-client calls this, as it would on a registry."""
        gauges: list[Metric] = []
        for metrics, workers in self._workers.items():
            metrics.flush()
            gauges += _worker_gauges(metrics, workers)
        for family in _joined([*self._registry.families(), *gauges]):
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
        if shown.get("model_name"):
            shown["model_name"] = self._model_names[shown["model_name"]]
        if "tenant" in shown and not self._shows_tenant(shown["tenant"]):
            shown["tenant"] = ""
        if "worker" in shown:
            if shown["worker"] not in self._worker_labels:
                return None
            shown["worker"] = self._worker_labels[shown["worker"]]
        return shown


def _worker_gauges(metrics: Metrics, workers: list[WorkerState]) -> Iterator[Metric]:
    def by_worker(name: str, help: str, values: list[int]) -> Metric:
        gauge = GaugeMetricFamily(name, help, labels=[*metrics.labels, "worker"])
        for worker, value in zip(workers, values, strict=True):
            gauge.add_metric([*metrics.labels.values(), worker.address], value)
        return gauge

    ready = [worker for worker in workers if worker.state == "ready"]
    block_size = ready[0].block_size if ready else 0
    yield from metrics.vllm.cache([worker.stats for worker in ready], block_size)
    count = GaugeMetricFamily("paged_ready_workers", "Workers that are ready.", labels=list(metrics.labels))
    count.add_metric(list(metrics.labels.values()), len(ready))
    yield count
    readiness = [int(worker.state == "ready") for worker in workers]
    yield by_worker("paged_worker_ready", "1 while the worker is ready.", readiness)
    standbys = [int(worker.standby_pid is not None) for worker in workers]
    yield by_worker("paged_standby_ready", "1 while a standby is ready to take over from the worker.", standbys)
    for field, (name, help) in WORKER_GAUGES.items():
        yield by_worker(name, help, [getattr(worker.stats, field) for worker in workers])


def _joined(families: list[Metric]) -> list[Metric]:
    """Joins the families that different models have under one name, since Prometheus' text may have each only once."""
    by_name: dict[str, Metric] = {}
    for family in families:
        if first := by_name.get(family.name):
            first.samples += family.samples
        else:
            by_name[family.name] = family
    return list(by_name.values())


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
