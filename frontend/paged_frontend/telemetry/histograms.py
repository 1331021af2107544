"""These histograms can take one value many times at once, which prometheus-client's cannot.

A step gives hundreds of streams the same gap. Each bucket is kept as a plain counter, so processes add them up as
they do any other, and a scrape turns the counters into histograms. Counters are slow to write, so values gather
until `flush`.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import itemgetter

from prometheus_client import CollectorRegistry, Counter, Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

PARTS = "paged_histogram_parts"  # the counters' name, which no scrape shows


class Histogram:
    def __init__(self, name: str, help: str, bounds: Sequence[float], labels: dict[str, str], parts: Counter) -> None:
        self._name = name
        self._help = help
        self._bounds = bounds
        self._labels = labels
        self._edges = [*map(floatToGoString, bounds), "+Inf"]
        self._model = labels.get("model_name", "")
        self._buckets = [parts.labels(name, self._model, edge) for edge in self._edges]
        self._sum = parts.labels(name, self._model, "sum")
        self._new_counts: defaultdict[int, int] = defaultdict(int)  # by bucket
        self._new_sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._new_counts[bisect_left(self._bounds, value)] += times
        self._new_sum += value * times

    def flush(self) -> None:
        for bucket, count in self._new_counts.items():
            self._buckets[bucket].inc(count)
        self._sum.inc(self._new_sum)
        self._new_counts.clear()
        self._new_sum = 0.0

    def family(self, totals: dict[tuple[str, str, str], float]) -> Metric:
        counts = accumulate(totals[self._name, self._model, edge] for edge in self._edges)
        family = HistogramMetricFamily(self._name, self._help, labels=list(self._labels))
        buckets = list(zip(self._edges, counts, strict=True))
        family.add_metric(list(self._labels.values()), buckets, totals[self._name, self._model, "sum"])
        return family


class Histograms:
    def __init__(self, registry: CollectorRegistry | None) -> None:
        self._parts = Counter(PARTS, "Buckets and sums.", ["histogram", "model", "part"], registry=registry)
        self._all: list[Histogram] = []

    def add(self, name: str, help: str, bounds: Sequence[float], **labels: str) -> Histogram:
        histogram = Histogram(name=name, help=help, bounds=bounds, labels=labels, parts=self._parts)
        self._all.append(histogram)
        return histogram

    def flush(self) -> None:
        for histogram in self._all:
            histogram.flush()

    def families(self, parts: Metric) -> Iterator[Metric]:
        """Builds every histogram from the counters of its parts, as a scrape collected them."""
        key_of = itemgetter("histogram", "model", "part")
        totals = {key_of(sample.labels): sample.value for sample in parts.samples}
        return (histogram.family(totals) for histogram in self._all)
