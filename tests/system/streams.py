"""A streamed request that runs in the background while a test does things to the server."""

import json
import socket
import threading

from tests.fake_engine.fake_engine import expected_text
from tests.servers import HTTP, bearer, wait_until


class Stream:
    def __init__(self, server, path="/v1/completions", key=None, **body):
        self.body = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}} | body
        self.lines, self.response, self._wanted = [], None, True
        self._thread = threading.Thread(target=self._read, args=(server.url + path, key), daemon=True)
        self._thread.start()

    def _read(self, url, key):
        with HTTP.stream("POST", url, json=self.body, headers=bearer(key)) as self.response:
            for line in self.response.iter_lines():
                self.lines.append(line)
                if not self._wanted:
                    return

    def hang_up(self):
        self._wanted = False
        return self.ended()

    @property
    def events(self):
        return [json.loads(line[6:]) for line in self.lines if line.startswith("data: {")]

    def pieces(self, index=0):
        return [choice for event in self.events for choice in event.get("choices", ()) if choice["index"] == index]

    def text(self, index=0):
        return "".join(piece.get("text") or piece.get("delta", {}).get("content") or "" for piece in self.pieces(index))

    def wait_for_more(self, events):
        def count():
            return sum(line.startswith("data: {") for line in self.lines)

        wanted = count() + events
        wait_until(lambda: count() >= wanted)

    def started(self):
        """Once it has some text."""
        wait_until(lambda: self.text() or not self._thread.is_alive())
        assert self.text(), self.lines
        return self

    def ended(self):
        self._thread.join(90)
        assert not self._thread.is_alive()
        return self

    @property
    def usage(self):
        return self.ended().events[-1]["usage"]

    @property
    def error(self):
        return self.ended().events[-1]["error"]["message"]

    def check(self):
        """That it ended with just what the fake engine gives when nothing disturbs it."""
        prompt, length = self.body["prompt"], self.body["max_tokens"]
        assert self.ended().text() == expected_text(prompt, length), self.lines[-3:]
        assert (self.usage["prompt_tokens"], self.usage["completion_tokens"]) == (len(prompt), length)


def raw_request(server, key=None, **body):
    """The socket of a request whose reply nobody reads."""
    client, data = socket.socket(), json.dumps(body).encode()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", server.port))
    headers = {"Host": "localhost", "Content-Length": len(data), **bearer(key)}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    client.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n".encode() + data)
    return client


def start_streams(server, count, max_tokens=200):
    streams = [Stream(server, prompt=f"prompt {i}", max_tokens=max_tokens) for i in range(count)]
    return [stream.started() for stream in streams]


def check_all(streams):
    for stream in streams:
        stream.check()


def busiest(server):
    """The pid of the worker with the most requests."""
    worker = max(server.ready_workers(), key=lambda worker: worker["running"])
    assert worker["running"]
    return worker["pid"]
