"""A worker's loop around the real scheduler, on a fake device: who starts, and who yields."""

import random
from collections import Counter, deque
from itertools import count
from pathlib import Path

import pytest

from paged_common.link.messages import Accepted, Proceed, Returned, Submit, Switches
from paged_common.sources.model_files import Variant
from paged_inference_engine import Engine, Sampling
from paged_worker import server
from paged_worker.adapters import AdapterLibrary
from paged_worker.keeping import NoKeeper
from paged_worker.port import Peer
from paged_worker.preparing import Preparer
from paged_worker.server import Server
from paged_worker.upkeep import Upkeep
from paged_worker.versions import Holding, Version, Versions
from paged_worker.weight_files import WeightFiles
from tests.engine.fake_device import FakeRunner, plain_loop
from tests.engine.test_host_schedules import PROMPT, engine_on, filled


class Room:
    """Stands in for the port and the watchdog, and for a frontend that sends again whatever is returned."""

    def __init__(self, engine=None, **sizes):
        self.inbox, self.peer = deque(), Peer(b"", 0.0, 2)
        self.engine = engine or Engine(FakeRunner(**sizes))
        self.open, self.outputs, self.started, self.yielded = {}, {}, [], []
        adapters = AdapterLibrary(self.engine.read_adapter, "model")
        self.switches = Switches()
        weights = Version(digest="digest", files=WeightFiles(Path(), {}))
        versions = Versions(self.engine, Holding(first=weights, present=weights), Variant())
        upkeep = Upkeep(self.engine, self, versions, NoKeeper(), watchdog=self)
        self._server = Server(self.engine, self, Preparer(Path(), self.engine.info), adapters, upkeep)
        self._ids, self._steps = count(), 0

    def submit(self, group, choices=1, prompt=(1, 2), tokens=1000, **terms):
        for index in range(choices):
            self.outputs[group, index] = []
            self._send((group, index), list(prompt), Sampling(max_tokens=tokens, ignore_eos=True), terms)

    def run(self, steps):
        self._steps = steps
        self._server.run(watchdog=self)

    def running(self):
        return Counter(self.open[id][0][0] for id in self.started if id in self.open)

    def _send(self, name, prompt, sampling, terms):
        id = f"{name[0]} {name[1]} {next(self._ids)}"
        self.open[id] = name, prompt, sampling, terms
        submit = Submit(id, prompt + self.outputs[name], len(prompt), sampling, group=name[0], **terms)
        self.inbox.append((self.peer, submit))

    @property
    def drained(self):
        return not self._steps

    def feed(self):
        self._steps -= 1

    def pump(self, wait_seconds):
        pass

    def send(self, peer, message):
        if isinstance(message, Accepted):
            self.inbox.append((peer, Proceed(message.id)))
            return
        assert isinstance(message, Returned) and message.yielded
        for id in message.ids:
            name, prompt, sampling, terms = self.open.pop(id)
            self.yielded.append(name)
            self._send(name, prompt, sampling, terms | {"interrupted": False})

    def publish(self, stats):
        for update in self.peer.updates:
            self.outputs[self.open[update.id][0]] += update.tokens
            if not update.tokens:
                self.started.append(update.id)
            if update.finish:
                del self.open[update.id]
        self.peer.updates = []


def test_interrupted_streams_start_first_then_by_priority_then_in_turns():
    room = Room(seqs=1, blocks=100)
    room.submit("late", priority=1, tokens=2)
    room.submit("batch", choices=3, tokens=2)
    room.submit("chat", tokens=2)
    room.submit("urgent", priority=-1, tokens=2)
    room.submit("resumed", priority=5, interrupted=True, tokens=2)
    room.run(5)
    room.submit("more urgent", priority=-2, tokens=2)
    room.run(30)
    order = [id.rsplit(" ", 2)[0] for id in room.started]
    assert order == ["resumed", "urgent", "more urgent", "batch", "chat", "batch", "batch", "late"]


@pytest.mark.parametrize("sizes", [{"seqs": 20, "blocks": 1000}, {"seqs": 64, "blocks": 25}])
def test_a_batch_gives_its_youngest_slots_or_blocks_to_a_chat(sizes):
    room = Room(**sizes, budget=1000)
    room.submit("batch", choices=30, prompt=[1] * 17, tokens=14)
    room.run(3)
    holds = room.running()["batch"]
    room.submit("chat", prompt=[2] * 20, tokens=2)
    room.run(8)
    assert len(room.outputs["chat", 0]) == 2
    assert room.yielded and room.yielded == [("batch", holds - 1 - i) for i in range(len(room.yielded))]


@pytest.mark.parametrize("budget", [7, 16, 200])
def test_nobody_yields_to_a_choice_that_only_waits_for_a_snapshot(budget):
    room = Room(seqs=64, blocks=1000, budget=budget, state_pages=3)
    for name in "abc":
        room.submit(name, choices=20, prompt=[1] * 40 + [ord(name) % 10] * 20, tokens=10)
        room.run(12)
    room.run(1000)
    assert not room.open and not room.yielded


def test_batches_come_to_equal_shares_and_each_yields_to_a_chat():
    room = Room(seqs=40, blocks=1000, budget=1000)
    for name in "abcd":
        room.submit(name, choices=40)
        room.run(3)
    assert room.running() == dict.fromkeys("abcd", 10)
    room.submit("chat")
    room.run(1)
    assert room.running()["chat"] == 1


def test_who_does_not_yield():
    room = Room(seqs=24, blocks=1000, budget=1000)
    room.submit("urgent batch", choices=14, priority=-1)
    room.submit("small", choices=8)
    room.submit("unwatched", streamed=False)
    room.submit("watched")
    room.run(3)
    room.submit("chat")
    room.run(10)
    assert not room.yielded and not room.running()["chat"]

    room.submit("resumed", choices=7, interrupted=True, priority=9)
    room.run(1)
    assert room.yielded == [*(("urgent batch", i) for i in range(13, 7, -1)), ("unwatched", 0)]


def test_tenants_come_to_equal_shares_whether_they_send_batches_or_single_requests():
    room = Room(seqs=40, blocks=1000, budget=1000)
    for index in range(60):
        room.submit(f"single {index}", tenant="a", streamed=index >= 20)
    room.run(3)
    room.submit("batch", choices=60, tenant="b")
    room.run(30)
    assert room.running()["batch"] == 20
    assert room.yielded == [(f"single {index}", 0) for index in range(19, -1, -1)]  # those that nobody watches


def test_a_tenant_keeps_a_small_share_and_its_more_urgent_requests():
    room = Room(seqs=32, blocks=1000, budget=1000)
    room.submit("urgent", choices=16, tenant="a", priority=-1)
    room.submit("small", choices=8, tenant="b")
    room.submit("small too", choices=8, tenant="c")
    room.run(3)
    room.submit("chat", tenant="d")
    room.run(10)
    assert not room.yielded and not room.running()["chat"]


@pytest.mark.parametrize("tenants", [[""], ["a", "b", "c"]])
@pytest.mark.parametrize("seed", range(30))
def test_any_crowd_is_served_whole_with_few_yields(seed, tenants):
    chance, wanted = random.Random(seed), {}
    room = Room(seqs=chance.choice([1, 4, 24]), blocks=chance.choice([5, 12, 200]), budget=chance.choice([7, 200]))
    for group in map(str, range(12)):
        prompt, tokens = chance.choices(range(3, 9), k=chance.randint(1, 40)), chance.randint(1, 30)
        terms = {"priority": chance.randint(0, 1), "streamed": chance.random() < 0.5}
        terms["tenant"] = tenants[int(group) % len(tenants)]
        terms["interrupted"] = terms["streamed"] and chance.random() < 0.3
        room.submit(group, chance.choice([1, 1, 3, 20]), prompt, tokens, **terms)
        wanted[group] = plain_loop(prompt, Sampling(max_tokens=tokens, ignore_eos=True), 80)[0][len(prompt) :]
        room.run(chance.randrange(6))
    for _ in range(500):
        if room.open:
            room.run(20)
    assert not room.open and all(output == wanted[group] for (group, _), output in room.outputs.items())
    assert len(room.yielded) <= len(room.outputs)  # or some would be taking a slot from each other


def test_a_step_with_many_logprobs_is_reported_in_parts(monkeypatch):
    class Recorded(Room):
        def flush(self, peer):
            reports.append(peer.updates)
            peer.updates, peer.logprobs = [], 0

        def publish(self, stats):
            self.flush(self.peer)

    monkeypatch.setattr(server, "LOGPROBS_PER_REPORT", 10)
    room, reports, prompt = Recorded(budget=1000), [], list(range(1, 27))
    for id in "ab":
        room.inbox.append((room.peer, Submit(id, prompt, 26, Sampling(max_tokens=0, logprobs=0), score_from=1)))
    room.run(3)
    assert max(sum(len(update.logprobs or ()) for update in updates) for updates in reports) == 10
    parts = [(each.index, each.tokens, each.finish) for updates in reports for each in updates if each.id == "b"]
    assert parts == [(1, [], None), (1, prompt[1:11], None), (11, prompt[11:21], None), (21, prompt[21:], "length")]


@pytest.mark.parametrize("waiter", ["large", "third"])
def test_a_choice_that_waits_for_its_adapters_place_makes_nobody_yield_and_keeps_nobody_out(waiter):
    room = Room(seqs=8, blocks=1000, places=1)
    room.submit("batch", choices=8, tenant="large", adapter="a")
    room.run(3)
    room.submit("other adapter", tenant=waiter, adapter="b")
    room.run(10)
    assert len(room.yielded) <= 1  # The engine had not yet seen that it must wait.
    room.submit("chat", tenant="small", tokens=2)
    room.run(6)
    assert len(room.outputs["chat", 0]) == 2 and not room.outputs["other adapter", 0]


def test_nobody_yields_to_a_choice_that_only_waits_for_host_memory():
    room = Room(engine_on(filled(), pace=0, seqs=16, blocks=100))
    room.submit("batch", choices=12)
    room.run(3)
    room.submit("chat", prompt=PROMPT)
    room.run(10)
    assert room.engine.stats().restoring == 1
    assert room.yielded == []


@pytest.mark.parametrize("solo", [False, True])
def test_a_suspect_reads_nothing_that_earlier_workers_left(solo):
    room = Room(engine_on(filled()))
    room.submit("chat", prompt=PROMPT, tokens=2, solo=solo)
    room.run(10)
    assert len(room.outputs["chat", 0]) == 2
    assert room.engine.stats().host_hit_tokens == (0 if solo else 64)
