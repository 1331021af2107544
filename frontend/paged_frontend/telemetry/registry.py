"""Holds the counters of one frontend process, for all of its models. They live here, so they outlast any worker.

Frontend processes that share a port add up their counters through PROMETHEUS_MULTIPROC_DIR, which the supervisor
sets. So do their queues. The workers' gauges need no sharing: every process hears from every worker.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Literal, TypeVar, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, disable_created_metrics
from prometheus_client.multiprocess import MultiProcessCollector

from paged_common.settings.logs import dropped_lines

from .histograms import PARTS, Histograms

M = TypeVar("M", Counter, Gauge)

Outcome = Literal["completed", "cancelled", "invalid", "rejected", "unavailable", "failed"]
RefusalReason = Literal[
    # The client may not come in.
    "wrong_key",
    "not_admin",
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


class Registry:
    def __init__(self, *, has_several_models: bool = False, has_tenants: bool = False) -> None:
        disable_created_metrics()
        self.has_several_models = has_several_models
        self.has_tenants = has_tenants
        self.is_shared = "PROMETHEUS_MULTIPROC_DIR" in os.environ
        self._collected = CollectorRegistry()
        if self.is_shared:
            MultiProcessCollector(self._collected)
        self._home = None if self.is_shared else self._collected  # Shared metrics are collected from their files.
        self._counters: dict[str, Counter] = {}
        self._gauges: dict[str, Gauge] = {}
        self.histograms = Histograms(self._home)

        refusals = self.counter("paged_refusals", "Error replies and dropped connections, by their reason.", ["reason"])
        self._refusals = {reason: refusals.labels(reason) for reason in get_args(RefusalReason)}
        self._dropped_lines = self.counter(
            "paged_dropped_log_lines", "Log lines that frontends dropped while stderr was full.", []
        )
        self._dropped_lines_counted = 0

    def labels_of(self, model_name: str) -> dict[str, str]:
        """Returns the labels that tell one model's series from another's. A server with one model needs none."""
        return {"model_name": model_name} if self.has_several_models else {}

    def counter(self, name: str, help: str, label_names: Iterable[str]) -> Counter:
        """Returns the counter with this name, which the first model to ask creates. Its series end in `_total`."""
        if name not in self._counters:
            self._counters[name] = Counter(name, help, list(label_names), registry=self._home)
        return self._counters[name]

    def gauge(self, name: str, help: str, labels: dict[str, str]) -> Gauge:
        """Returns one series of a gauge, whose value is the sum over the living processes."""
        if name not in self._gauges:
            self._gauges[name] = Gauge(name, help, list(labels), registry=self._home, multiprocess_mode="livesum")
        return series_of(self._gauges[name], labels)

    def requests(self, model_name: str, outcome: Outcome) -> Counter:
        """Returns the series that counts these requests. The name is empty for one that came to no model."""
        labels = self.labels_of(model_name) | {"outcome": outcome}
        return self.counter("paged_requests", "Requests for the model, by how they ended.", labels).labels(**labels)

    def count_refusal(self, reason: RefusalReason) -> None:
        self._refusals[reason].inc()

    def flush(self) -> None:
        self.histograms.flush()
        dropped = dropped_lines()
        self._dropped_lines.inc(dropped - self._dropped_lines_counted)
        self._dropped_lines_counted = dropped

    def families(self) -> Iterator[Metric]:
        """Yields all that has been counted, by this process and by those that share its port."""
        self.flush()
        for family in self._collected.collect():
            if family.name == PARTS:
                yield from self.histograms.families(family)
            else:
                yield family


def series_of(metric: M, labels: dict[str, str]) -> M:
    """Returns the series with these labels. A metric that has no labels is its own only series."""
    return metric.labels(**labels) if labels else metric
