"""With no link secret, a worker and a frontend deal only with their own user.

The other user is a relay that runs as `nobody`, so each side sees a connection of that user's. Only root can start it.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import zmq

from paged.probe import ask
from paged_common.link import same_user
from paged_common.link.same_user import OTHER_USER
from paged_inference_engine import SetupError
from tests.proxy import Proxy
from tests.servers import Paged, Server, free_endpoint, free_port

NOBODY = 65534
RELAY = f"""
import asyncio, encodings.idna, os, sys
from concurrent.futures import ThreadPoolExecutor  # The other user may be unable to read Python's files.
from functools import partial

async def copy(reader, writer):
    while data := await reader.read(2**16):
        writer.write(data)
    writer.close()

def call(tcp, ipc, endpoint):
    kind, _, place = endpoint.partition("://")
    return ipc(place) if kind == "ipc" else tcp(*place.split(":"))

async def relay(reader, writer):
    far_reader, far_writer = await call(asyncio.open_connection, asyncio.open_unix_connection, sys.argv[2])
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

async def main():
    os.setuid({NOBODY})
    server = await call(partial(asyncio.start_server, relay), partial(asyncio.start_unix_server, relay), sys.argv[1])
    print("listening", flush=True)
    await server.serve_forever()

asyncio.run(main())
"""


@contextmanager
def relay_of_another_user(near, far):
    command = [sys.executable, "-c", RELAY, near, far]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as relay:
        try:
            assert relay.stdout.readline() == b"listening\n"
            yield
        finally:
            relay.kill()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_each_side_refuses_another_user(model, transport):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o777)
        ours, theirs = (free_endpoint() if transport == "tcp" else f"ipc://{folder}/{name}" for name in "ab")
        worker = stack.enter_context(Paged("worker", model, "--bind", ours, fake=True))
        server = stack.enter_context(Server("frontend", model, "--workers", theirs))
        worker.wait_for_log("is warm")
        if transport == "ipc":
            (folder / "a").chmod(0o777)  # A lax umask would leave it so.
        stack.enter_context(relay_of_another_user(theirs, ours))
        worker.wait_for_log(f"Refused a connection: {OTHER_USER}")
        server.wait_for_log(f"Cannot use worker {theirs}: {OTHER_USER}")
        assert ask(ours, None).pid == worker.process.pid
        with pytest.raises(SetupError, match="must run as the same user"):
            ask(theirs, None)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_a_frontend_refuses_another_users_worker_although_it_is_welcomed(model):
    """A second relay, of our own user, makes the worker answer as one that checks nothing would."""
    endpoint, theirs = free_endpoint(), free_endpoint()
    with (
        Paged("worker", model, "--bind", endpoint, fake=True),
        Proxy(endpoint) as ours,
        relay_of_another_user(theirs, ours.endpoint),
        Server("frontend", model, "--workers", theirs) as server,
    ):
        ours.seen = bytearray()
        server.wait_for_log(f"Cannot use worker {theirs}: {OTHER_USER}")
        assert server.post("/generate", prompt="in confidence").status_code == 503
        assert b"Welcome" in ours.seen and b"Submit" not in ours.seen


@pytest.mark.parametrize("platform", [sys.platform, "darwin"])
@pytest.mark.parametrize(("family", "host"), [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")])
def test_a_connection_is_ours_only_while_we_hold_its_other_end(monkeypatch, platform, family, host):
    """Linux lists a closed socket as root's, whoever had it."""
    try:
        listener = socket.create_server((host, free_port()), family=family)
    except OSError:
        pytest.skip(f"this machine has no {host}")
    with listener, socket.create_connection(listener.getsockname()[:2]) as near, listener.accept()[0] as far:
        frame = {zmq.SRCFD: far.fileno()}
        monkeypatch.setattr(sys, "platform", platform)
        assert same_user.is_from_same_user(frame)
        near.close()
        assert not same_user.is_from_same_user(frame)
