"""A client light enough to hold a thousand streams beside the server, on two cores."""

import asyncio
import json
import resource
import time
from dataclasses import dataclass, field


@dataclass
class Reply:
    texts: dict[int, str] = field(default_factory=dict)  # by choice
    usage: dict | None = None
    fingerprint: str | None = None
    error: str | None = "the reply was cut short"
    last_at: float = 0.0  # when its latest token came
    longest_pause: float = 0.0

    def take(self, event):
        for choice in event["choices"]:
            self.texts[choice["index"]] = self.texts.get(choice["index"], "") + choice["text"]
        now = time.monotonic()
        self.longest_pause = max(self.longest_pause, now - (self.last_at or now))
        self.last_at, self.usage, self.fingerprint = now, event.get("usage"), event.get("system_fingerprint")


def allow_connections():
    """For this process and those that it starts."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))


async def complete(port, reply, stream=True, key=None, **body):
    """Reads /v1/completions into `reply`."""
    data = json.dumps(body | {"stream": stream, "stream_options": {"include_usage": True}}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(data)}"
    if key:
        head += f"\r\nAuthorization: Bearer {key}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"{head}\r\n\r\n".encode() + data)
        if b" 200 " not in (status := await reader.readline()):
            reply.error = (status + await reader.read()).decode()
        elif stream:
            await _read_events(reader, reply)
        else:
            reply.take(json.loads(await _read_body(reader)))
            reply.error = None
    finally:
        writer.close()
    return reply


async def _read_events(reader, reply):
    """The server ends each chunk with its event, so lines are enough."""
    async for line in reader:
        if line.startswith(b"data: [DONE]"):
            reply.error = None
        elif line.startswith(b"data: "):
            event = json.loads(line[6:])
            if "error" in event:
                reply.error = event["error"]["message"]
                return
            reply.take(event)


async def _read_body(reader):
    if b"chunked" not in await reader.readuntil(b"\r\n\r\n"):
        return await reader.read()
    body = b""
    while size := int(await reader.readline(), 16):
        body += (await reader.readexactly(size + 2))[:-2]
    return body
