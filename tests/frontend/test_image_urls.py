"""Images by URL. Every URL here leads to the test's own server on loopback, or to its own folder."""

import asyncio
import base64
import gc
import os
import threading
import tracemalloc
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest

from paged_common.images.header import BadImage
from paged_frontend.chat.images import ImageSource
from paged_frontend.generations.generation import Unavailable
from paged_frontend.images import fetching
from paged_frontend.images.fetching import Fetcher, is_public
from paged_frontend.images.locations import locate
from paged_inference_engine import SetupError

FILE = b"the file"


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        moves = {
            "/moved": "/file",
            "/loop": "/loop",
            "/renamed": f"http://localhost:{self.server.server_port}/file",
            "/local": f"file://{__file__}",
        }
        self.send_response(302 if self.path in moves else 404 if self.path.startswith("/missing") else 200)
        if self.path in moves:
            self.send_header("Location", moves[self.path])
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(FILE * 1000 if self.path == "/large" else FILE)
        if self.path == "/slow":
            self.server.done.wait(30)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.paths, server.done = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


def fetch(*urls, domains=(), folder=None):
    files = asyncio.run(Fetcher(domains, folder).fetch({f"input.{n}": url for n, url in enumerate(urls)}))
    return list(files.values())


def refusal(*urls, **allowed):
    with pytest.raises(BadImage, match=r"Could not process image at input\.\d") as refused:
        fetch(*urls, **allowed)
    return str(refused.value)


def test_nothing_is_fetched_by_default(host):
    assert "127.0.0.1 is not in --allowed-media-domains" in refusal(f"{host.url}/file")
    assert "--allowed-local-media-path" in refusal(f"file://{__file__}")
    assert "must start with" in refusal(__file__, domains=["*"])
    assert not host.paths


def test_a_listed_host_is_fetched_from_through_its_redirects(host):
    assert fetch(f"{host.url}/file", f"{host.url}/moved", domains=["127.0.0.1"]) == [FILE, FILE]
    assert fetch(f"{host.url}/renamed", domains=["127.0.0.1", "LocalHost."]) == [FILE]


def test_each_redirect_is_checked(host, tmp_path):
    assert "localhost is not in --allowed" in refusal(f"{host.url}/renamed", domains=["127.0.0.1"])
    assert "must start with" in refusal(f"{host.url}/local", domains=["127.0.0.1"], folder=tmp_path)
    assert "/file" not in host.paths
    assert "more than 5 times" in refusal(f"{host.url}/loop", domains=["127.0.0.1"])


def test_a_wildcard_allows_no_private_address(host):
    for name in "127.0.0.1", "localhost", "127.1", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]":
        assert "has a private address" in refusal(f"http://{name}:{host.server_port}/file", domains=["*"]), name
    assert "is not in --allowed" in refusal(f"http://localhost:{host.server_port}/file", domains=["*.host"])
    assert not host.paths


def test_an_address_inside_another_is_judged_by_itself():
    """Nothing here connects to anything."""
    private = "10.1.2.3", "100.64.0.1", "224.0.0.1", "::1", "fd00::1", "::ffff:10.1.2.3", "64:ff9b::10.1.2.3"
    assert not any(map(is_public, (*private, "2002:a01:203::", "fec0::1")))
    assert all(map(is_public, ("11.1.2.3", "::ffff:11.1.2.3", "64:ff9b::11.1.2.3", "2a00::1")))


def test_size_and_time_are_bounded_and_errors_keep_the_url_to_themselves(host, monkeypatch):
    allowed = {"domains": ["127.0.0.1"]}
    message = refusal(f"{host.url}/missing?token=sesame", **allowed)
    assert "status 404" in message and "sesame" not in message
    monkeypatch.setattr(fetching, "MAX_FETCHED_BYTES", 1500 * len(FILE))
    assert fetch(f"{host.url}/large", **allowed) == [FILE * 1000]
    assert "MiB in all" in refusal(f"{host.url}/large", f"{host.url}/large", **allowed)
    monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.1)
    assert "not fetched within" in refusal(f"{host.url}/slow", **allowed)


def test_all_requests_together_fetch_a_bounded_size_and_one_that_leaves_gives_its_part_back(host, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_BYTES_UNDER_WAY", len(FILE))
    fetcher = Fetcher(["127.0.0.1"], None)

    async def fetch_one(path):
        return await fetcher.fetch({"input.0": host.url + path})

    async def scenario():
        slow = [asyncio.create_task(fetch_one("/slow")) for _ in range(2)]
        [refused], [waiting] = await asyncio.wait(slow, return_when=asyncio.FIRST_COMPLETED)
        assert isinstance(refused.exception(), Unavailable) and refused.exception().status == 429
        waiting.cancel()
        await asyncio.wait([waiting])
        assert [await fetch_one("/file") for _ in range(2)] == [{"input.0": FILE}] * 2

    asyncio.run(scenario())


@pytest.fixture
def traced_memory():
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


def test_a_long_url_is_refused_and_leaves_nothing_in_memory(traced_memory):
    """A drawing may be written out in a data: URL, and base64 may come without its prefix."""
    for n in range(10):
        assert "must start with data:image/TYPE;base64," in refusal(f"data:image/svg+xml,{n}" + "<g/>" * 250_000)
    gc.collect()  # An error and its traceback refer to each other.
    held, _ = traced_memory()
    assert held < 5_000_000


def test_escaped_base64_takes_little_memory(traced_memory):
    file = b"\xfb\xff\xfe" * 100_000 + b"a"
    escaped = quote(base64.encodebytes(file), safe="")
    for text in escaped, escaped.replace("%2F", "%2f"):
        tracemalloc.reset_peak()
        assert locate(ImageSource("input.0", {"image_url": f"data:image/png;base64,{text}"})) == file
        _, peak = traced_memory()
        assert peak < 10 * len(text)


def test_only_files_inside_the_folder_are_read(tmp_path):
    folder = tmp_path / "media"
    folder.mkdir()
    (folder / "a phöto.png").write_bytes(FILE)
    (tmp_path / "media-secret").write_bytes(FILE)
    (folder / "link").symlink_to(tmp_path / "media-secret")
    os.mkfifo(folder / "pipe")
    assert fetch((folder / "a phöto.png").as_uri(), folder=folder) == [FILE]
    for name in "/../media-secret", "/%2E%2E/media-secret", "-secret", "/link", "/pipe", "/missing", "":
        assert "no such file in --allowed-local-media-path" in refusal(folder.as_uri() + name, folder=folder)


def test_bad_settings_stop_start_up(tmp_path):
    for domain in "https://example.com", "example.com:443":
        with pytest.raises(SetupError, match="no scheme or port"):
            Fetcher([domain], None)
    with pytest.raises(SetupError, match="must be a folder"):
        Fetcher([], tmp_path / "missing")
