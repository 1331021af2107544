"""A streaming client light enough to hold a thousand streams beside the server, on two cores."""

import asyncio
import json
import time
from dataclasses import dataclass, field


@dataclass
class Reply:
    texts: dict[int, str] = field(default_factory=dict)  # by choice
    usage: dict | None = None
    error: str | None = "the stream was cut short"
    last_at: float = 0.0  # when its latest token came
    longest_pause: float = 0.0


async def complete(port, reply, **body):
    """Streams /v1/completions into `reply`. The server ends each chunk with its event, so lines are enough."""
    data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(data)}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"{head}\r\n\r\n".encode() + data)
        if b" 200 " not in (status := await reader.readline()):
            reply.error = (status + await reader.read()).decode()
        async for line in reader:
            if line.startswith(b"data: [DONE]"):
                reply.error = None
            elif line.startswith(b"data: "):
                event = json.loads(line[6:])
                if "error" in event:
                    reply.error = event["error"]["message"]
                    break
                for choice in event["choices"]:
                    reply.texts[choice["index"]] = reply.texts.get(choice["index"], "") + choice["text"]
                now = time.monotonic()
                reply.longest_pause = max(reply.longest_pause, now - (reply.last_at or now))
                reply.last_at, reply.usage = now, event.get("usage")
    finally:
        writer.close()
    return reply
