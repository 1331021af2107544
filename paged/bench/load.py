"""Streams completions from an OpenAI-compatible server, and times them as a client sees them."""

import asyncio
import json
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from paged_inference_engine import SetupError

from .workloads import Workload


@dataclass(slots=True)
class _Stream:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of each event with a choice in it
    prompt_tokens: int = 0
    tokens: int = 0  # from `usage`, since an event may carry several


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
    base = url.rstrip("/").removesuffix("/v1") + "/v1"
    prompts, gate = workload.prompts(time.time_ns(), token_ids), asyncio.Semaphore(concurrency or len(workload.sizes))
    streams: list[_Stream] = []
    errors: list[str] = []
    late: list[int] = []  # turns that were due before the last reply had ended
    due, rng = due_times(workload, rate), random.Random(0)

    async def chat(turns: range) -> None:
        """Other tokens stand in for each reply, as when a template drops the thoughts. So a server reads it again."""
        history: list[int] = []
        for turn in turns:
            prompt, (_, length) = prompts[turn], workload.sizes[turn]
            wait = start + due[turn] - time.perf_counter()
            if rate and history and wait < 0:
                late.append(turn)
            await asyncio.sleep(wait)
            await one(history + prompt, length)
            history += prompt + rng.choices(prompt, k=length)

    async def one(prompt: list[int], length: int) -> None:
        body = {"model": model, "prompt": prompt, "max_tokens": length, "temperature": workload.temperature}
        arrived = time.perf_counter()
        async with gate:
            sent = arrived if rate else time.perf_counter()  # at a set rate, waiting for the gate is latency
            try:
                streams.append(await _stream(session, f"{base}/completions", body, sent))
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                errors.append(str(error) or type(error).__name__)
        progress("requests", (len(streams) + len(errors)) / len(prompts))

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=600),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        try:
            async with session.get(f"{base}/models", raise_for_status=True) as reply:
                model = model or (await reply.json())["data"][0]["id"]
        except (aiohttp.ClientError, LookupError) as error:
            raise SetupError(f"cannot list the models at {base}: {error}") from error
        requests, start = range(len(prompts)), time.perf_counter()
        await asyncio.gather(*(chat(requests[first : first + workload.turns]) for first in requests[:: workload.turns]))
        seconds = time.perf_counter() - start
    if not streams:
        raise SetupError(f"every request failed; the first with: {errors[0]}")
    report = {"model": model, "requests": len(streams), "failed": len(errors)}
    if workload.turns > 1:
        report["late_turns"] = len(late)
    return report | _summary(streams, seconds)


def due_times(workload: Workload, rate: float | None) -> list[float]:
    """Each request's seconds from the start, for any server.

    Chats take their turns in rounds, so that a reply has mostly ended before the next turn is due. If not, it is late.
    """
    due, now, rng = [0.0] * len(workload.sizes), 0.0, random.Random(0)
    for request in sorted(range(len(due)), key=lambda request: request % workload.turns):
        due[request] = now
        now += rng.expovariate(rate) if rate else 0
    return due


async def _stream(session: aiohttp.ClientSession, url: str, body: dict[str, Any], sent: float) -> _Stream:
    stream = _Stream(sent)
    body |= {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    async with session.post(url, json=body) as reply:
        if not reply.ok:
            raise ValueError(f"{reply.status} {await reply.text()}")
        async for line in reply.content:
            if line.startswith(b"data:") and b"[DONE]" not in line[:12]:
                event = json.loads(line[5:])
                if "error" in event:
                    raise ValueError(event["error"])
                if event.get("choices"):
                    stream.arrivals.append(time.perf_counter())
                if event.get("usage"):
                    stream.tokens = event["usage"]["completion_tokens"]
                    stream.prompt_tokens = event["usage"].get("prompt_tokens", 0)
    if not (stream.tokens and stream.arrivals):
        raise ValueError("the stream ended without text or usage")
    return stream


def _summary(streams: list[_Stream], seconds: float) -> dict[str, Any]:
    first = [stream.arrivals[0] - stream.sent for stream in streams]
    each = [(s.arrivals[-1] - s.arrivals[0]) / (s.tokens - 1) for s in streams if s.tokens > 1]
    gaps = [later - earlier for s in streams for earlier, later in zip(s.arrivals, s.arrivals[1:], strict=False)]
    return {
        "prompt_tokens": sum(stream.prompt_tokens for stream in streams),
        "output_tokens": sum(stream.tokens for stream in streams),
        "output_tokens_per_second": round(sum(stream.tokens for stream in streams) / seconds, 1),
        "requests_per_second": round(len(streams) / seconds, 2),
        "to_first_token_ms": _percentiles(first),
        "between_tokens_ms": _percentiles(each),  # each request's mean
        "between_events_ms": _percentiles(gaps),  # shows stalls
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    cuts = statistics.quantiles(seconds * 2, n=100, method="inclusive")  # doubled: it refuses a single value
    return {"p50": round(1000 * cuts[49], 2), "p99": round(1000 * cuts[98], 2)}
