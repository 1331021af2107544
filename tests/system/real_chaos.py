"""Kills every kind of process under real engines that have standbys and host memory, and checks every token.

The seed fixes the requests and the faults, but not their timing.
"""

import os
import random
import signal
import string
from collections import Counter

import httpx
import psutil

from tests.servers import wait_until
from tests.system.keeping import is_alive, with_standbys
from tests.system.streams import Stream

TOKENS = 60


class Reply(Stream):
    """A frontend that is killed loses its requests, so its clients must ask again."""

    is_cut = False

    def _read(self, url, key):
        try:
            super()._read(url, key)
        except httpx.TransportError:
            self.is_cut = True

    @property
    def token_ids(self):
        return [token for piece in self.ended().pieces() for token in piece.get("token_ids", ())]


def conversations(rng, names, count):
    """Their prompts share a stem, and each of the names has some."""
    stem = "".join(rng.choices(string.ascii_letters, k=50))
    return [
        {
            "model": names[index % len(names)],
            "prompt": stem + "".join(rng.choices(string.ascii_letters, k=rng.randrange(1, 120))),
            "temperature": rng.choice([0, 1]),
            "seed": index,
            "max_tokens": TOKENS,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        for index in range(count)
    ]


def strike(server, worker, fault):
    """Returns once the victims are gone."""
    (frontend,) = [child for child in server.process.children() if "frontend" in child.cmdline()]
    victims = {
        "worker": [worker["pid"]],
        "standby": [worker["standby_pid"]],
        "drain": [worker["pid"]],
        "worker and standby": [worker["standby_pid"], worker["pid"]],
        "keeper": [psutil.Process(worker["pid"]).ppid()],
        "frontend": [frontend.pid],
    }[fault]
    for pid in victims:
        os.kill(pid, signal.SIGTERM if fault == "drain" else signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, victims)))


def run_chaos(server, *, seed, names, workers, faults, count=4):
    """Strikes once for each of the faults, in a random order. Returns what the server counted meanwhile."""
    rng = random.Random(seed)
    bodies = conversations(rng, names, count)
    # Each runs alone and has a salt of its own, so nothing that it reads comes from any cache.
    wanted = [Reply(server, **body, cache_salt=f"calm {index}").token_ids for index, body in enumerate(bodies)]
    assert all(len(tokens) == TOKENS for tokens in wanted)

    counted = Counter()
    for round, fault in enumerate(rng.sample(faults, len(faults))):
        worker = rng.choice(with_standbys(server, workers))
        before = _counters(server)
        salted = [body | {"cache_salt": f"chaos {round // 2}"} for body in bodies]  # Every other round starts cold.
        replies = [Reply(server, **body) for body in salted]
        events = rng.randrange(1, 12)
        wait_until(lambda replies=replies, events=events: sum(len(reply.events) for reply in replies) >= events)
        strike(server, worker, fault)
        for reply, body, tokens in zip(replies, salted, wanted, strict=True):
            if reply.ended().is_cut and fault == "frontend":
                reply = Reply(server.wait_ready(workers), **body)
            assert reply.token_ids == tokens, f"seed {seed}, after killing the {fault}: {reply.lines[-2:]}"
        server.wait_ready(workers).wait_idle()
        counted += _counters(server) - before
    return counted


def _counters(server):
    names = "resumes", "takeovers", "host_hit_tokens", "preemptions"
    return Counter({name: sum(server.series(f"paged_{name}_total")) for name in names})
