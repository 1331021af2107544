"""Keeps the series that vLLM's dashboard, KEDA and the Gateway API inference extension read, under vLLM's names.

A frontend poses as a vLLM server with one engine for each model.
It counts only its own requests, so frontends can be summed.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, get_args

from prometheus_client import Counter, Gauge, Metric
from prometheus_client.core import GaugeMetricFamily

from paged_inference_engine.api import Stats

from .histograms import Histogram
from .registry import Registry

FinishedReason = Literal["stop", "length", "abort", "error"]

PHASE_SECONDS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
GAP_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
ENGINE_COUNTERS = {  # by field of `Stats`
    "preemptions": ("num_preemptions", "Requests set back to the queue for lack of KV blocks."),
    "prefix_query_tokens": ("prefix_cache_queries", "Prompt tokens looked up in the prefix cache."),
    "prefix_hit_tokens": ("prefix_cache_hits", "Prompt tokens found in the prefix cache."),
    "drafted_spans": ("spec_decode_num_drafts", "Times that a request's drafts were checked."),
    "drafted_tokens": ("spec_decode_num_draft_tokens", "Tokens drafted by speculation."),
    "accepted_tokens": ("spec_decode_num_accepted_tokens", "Drafted tokens that were kept."),
}


class VllmMetrics:
    def __init__(self, model_name: str, registry: Registry) -> None:
        labels = {"model_name": model_name, "engine": "0"}
        self._labels = labels
        self._model_labels = registry.labels_of(model_name)

        def counter(name: str, help: str) -> Counter:
            return registry.counter(f"vllm:{name}", help, labels).labels(**labels)

        def gauge(name: str, help: str) -> Gauge:
            return registry.gauge(f"vllm:{name}", help, labels)

        def histogram(name: str, help: str, bounds: Sequence[float]) -> Histogram:
            return registry.histograms.add(f"vllm:{name}", help, bounds, **labels)

        self.running = gauge("num_requests_running", "Choices that a worker has started.")
        self.waiting = gauge("num_requests_waiting", "Choices that wait for a worker, or at one.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of choices that have started.")
        self.generated_tokens = counter("generation_tokens", "Tokens generated.")
        self._engine = {field: counter(name, help) for field, (name, help) in ENGINE_COUNTERS.items()}
        self._accepted = registry.counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "Drafts that were kept, by position.", [*labels, "position"]
        )
        ended = registry.counter("vllm:request_success", "Choices, by how they ended.", [*labels, "finished_reason"])
        self._ended = {reason: ended.labels(**labels, finished_reason=reason) for reason in get_args(FinishedReason)}
        self._prompt = histogram("request_prompt_tokens", "Tokens in a choice's prompt.", TOKENS)
        self._reply = histogram("request_generation_tokens", "Tokens in a choice's reply.", TOKENS)
        self._longest = histogram("request_max_num_generation_tokens", "Tokens in a request's longest reply.", TOKENS)
        self.first_token = histogram("time_to_first_token_seconds", "Until the first token.", FIRST_TOKEN_SECONDS)
        self.gaps = histogram("inter_token_latency_seconds", "Gaps in a reply.", GAP_SECONDS)
        self._mean_gap = histogram("request_time_per_output_token_seconds", "A request's mean gap.", GAP_SECONDS)
        self._whole = histogram("e2e_request_latency_seconds", "From arrival until the last token.", PHASE_SECONDS)
        self._queue = histogram("request_queue_time_seconds", "Until a worker starts on a request.", PHASE_SECONDS)
        self._prefill = histogram("request_prefill_time_seconds", "From then until its first token.", PHASE_SECONDS)
        self._decode = histogram("request_decode_time_seconds", "From its first token to its last.", PHASE_SECONDS)

    def count_engine(self, stats: Stats) -> None:
        for field, counter in self._engine.items():
            if gained := getattr(stats, field):
                counter.inc(gained)
        for position, accepted in enumerate(stats.accepted_by_position):
            if accepted:
                self._accepted.labels(**self._labels, position=position).inc(accepted)

    def count_choice(self, reason: FinishedReason, prompt_tokens: int, completion_tokens: int) -> None:
        self._ended[reason].inc()
        self._prompt.observe(prompt_tokens)
        self._reply.observe(completion_tokens)

    def time_request(self, *, queue: float, prefill: float, decode: float, longest_reply: int) -> None:
        """Records the phases of a request that has completed, in seconds."""
        self._queue.observe(queue)
        self._prefill.observe(prefill)
        self._decode.observe(decode)
        self._whole.observe(queue + prefill + decode)
        self._longest.observe(longest_reply)
        if longest_reply > 1:
            self._mean_gap.observe(decode / (longest_reply - 1))

    def cache(self, workers: list[Stats], block_size: int) -> Iterator[Metric]:
        """Reports the KV pools of the ready workers as if they were one."""
        free = sum(stats.free_blocks for stats in workers)
        total = sum(stats.total_blocks for stats in workers)
        usage = GaugeMetricFamily("vllm:kv_cache_usage_perc", "Blocks in use, 0 to 1.", labels=list(self._labels))
        usage.add_metric(list(self._labels.values()), 1 - free / total if total else 0)
        yield usage
        if total:
            sizes = {"block_size": str(block_size), "num_gpu_blocks": str(total), "engine": "0", **self._model_labels}
            info = GaugeMetricFamily("vllm:cache_config_info", "The size of the KV pools.", labels=list(sizes))
            info.add_metric(list(sizes.values()), 1)
            yield info
