"""Streams completions from an OpenAI-compatible server, and times them as a client sees them."""

import asyncio
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from paged_inference_engine import SetupError

from ..client import CallFailed, Client, Refused
from .workloads import Workload

SILENCE_SECONDS = 600


@dataclass(slots=True)
class _Stream:
    sent_at: float
    arrivals: list[float] = field(default_factory=list)  # when each chunk with a choice in it arrived
    prompt_tokens: int = 0
    tokens: int = 0  # from `usage`, since a chunk may carry several


async def drive(
    url: str,
    model: str | None,
    api_key: str | None,
    workload: Workload,
    token_ids: int,
    concurrency: int | None,
    rate: float | None,
    progress: Callable[[str, float], None],
) -> dict[str, Any]:
    """Sends the whole workload, and returns a report of its throughput and latencies."""
    prompts = workload.prompts(time.time_ns(), token_ids)
    open_requests = asyncio.Semaphore(concurrency or len(workload.sizes))
    due = due_times(workload, rate)
    rng = random.Random(0)
    streams: list[_Stream] = []
    errors: list[str] = []
    late: list[int] = []  # the turns that were due before the previous reply had ended

    async def run_chat(turns: range) -> None:
        """Other tokens stand in for each reply, as when a template drops the thoughts, so the server prefills it."""
        history: list[int] = []
        for turn in turns:
            prompt = prompts[turn]
            _, reply_length = workload.sizes[turn]
            wait = start + due[turn] - time.perf_counter()
            if rate and history and wait < 0:
                late.append(turn)
            await asyncio.sleep(wait)
            await run_request(history + prompt, reply_length)
            history += prompt + rng.choices(prompt, k=reply_length)

    async def run_request(prompt: list[int], reply_length: int) -> None:
        body = {
            "model": model,
            "prompt": prompt,
            "max_tokens": reply_length,
            "temperature": workload.temperature,
            "ignore_eos": True,
        }
        arrived_at = time.perf_counter()
        async with open_requests:
            # At a set rate, the wait for a free place counts as latency.
            sent_at = arrived_at if rate else time.perf_counter()
            try:
                streams.append(await _time_stream(client, body, sent_at))
            except Refused as error:
                errors.append(f"{error.status} {error}")
            except CallFailed as error:
                errors.append(str(error))
        progress("requests", (len(streams) + len(errors)) / len(prompts))

    async with Client(url, api_key=api_key, silence_seconds=SILENCE_SECONDS) as client:
        try:
            served = await client.first_model()
        except CallFailed as error:
            raise SetupError(f"cannot list the models at {client.url}: {error}") from error
        model = model or served["id"]
        requests = range(len(prompts))
        chats = [requests[first : first + workload.turns] for first in requests[:: workload.turns]]
        start = time.perf_counter()
        await asyncio.gather(*(run_chat(turns) for turns in chats))
        seconds = time.perf_counter() - start
    if not streams:
        raise SetupError(f"every request failed; the first with: {errors[0]}")
    report = {"model": model, "requests": len(streams), "failed": len(errors)}
    if workload.turns > 1:
        report["late_turns"] = len(late)
    return report | _summarize(streams, seconds)


def due_times(workload: Workload, rate: float | None) -> list[float]:
    """Returns when each request is due, in seconds from the start. The times are the same for every server.

    Chats take their turns in rounds, so that a reply has mostly ended before the next turn is due. If not, it is late.
    """
    due = [0.0] * len(workload.sizes)
    if not rate:
        return due
    rng = random.Random(0)
    now = 0.0
    for request in sorted(range(len(due)), key=lambda request: request % workload.turns):
        due[request] = now
        now += rng.expovariate(rate)
    return due


async def _time_stream(client: Client, body: dict[str, Any], sent_at: float) -> _Stream:
    stream = _Stream(sent_at)
    async for chunk in client.stream("/v1/completions", body):
        if chunk.get("choices"):
            stream.arrivals.append(time.perf_counter())
        if usage := chunk.get("usage"):
            stream.tokens = usage["completion_tokens"]
            stream.prompt_tokens = usage.get("prompt_tokens", 0)
    if not (stream.tokens and stream.arrivals):
        raise CallFailed("the stream ended without text or usage")
    return stream


def _summarize(streams: list[_Stream], seconds: float) -> dict[str, Any]:
    output_tokens = sum(stream.tokens for stream in streams)
    first_token_waits = [stream.arrivals[0] - stream.sent_at for stream in streams]
    mean_token_gaps = [
        (stream.arrivals[-1] - stream.arrivals[0]) / (stream.tokens - 1) for stream in streams if stream.tokens > 1
    ]
    chunk_gaps = [later - earlier for stream in streams for earlier, later in pairwise(stream.arrivals)]
    return {
        "prompt_tokens": sum(stream.prompt_tokens for stream in streams),
        "output_tokens": output_tokens,
        "output_tokens_per_second": round(output_tokens / seconds, 1),
        "requests_per_second": round(len(streams) / seconds, 2),
        "to_first_token_ms": _percentiles(first_token_waits),
        "between_tokens_ms": _percentiles(mean_token_gaps),
        "between_events_ms": _percentiles(chunk_gaps),  # these show the stalls that a mean hides
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    cuts = statistics.quantiles(seconds * 2, n=100, method="inclusive")  # doubled, since it refuses a single value
    return {"p50": round(1000 * cuts[49], 2), "p99": round(1000 * cuts[98], 2)}
