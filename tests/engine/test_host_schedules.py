"""The real scheduler with host memory, over the fake device."""

import dataclasses
import random
from collections import Counter

import pytest

from paged_inference_engine import Request, Sampling
from paged_inference_engine.schedule import host_tier
from tests.engine.fake_device import BLOCK, plain_loop
from tests.engine.fake_host import FORMAT, FakeSegment, hosted_engine
from tests.engine.test_scheduler import finish, simulate

PROMPT = [1] * (4 * BLOCK + 9)
MIXES = {
    "all": {},
    "window": {"keeps_all": False, "window": (20, 2)},
    "state": {"keeps_all": False, "state_pages": 2},
    "all window state": {"window": (20, 2), "state_pages": 2},
}


def engine_on(*segments, **settings):
    return hosted_engine(random.Random(0), *segments, **{"blocks": 40} | settings)


def cached(engine, prompt=PROMPT, **sampling):
    (update,) = finish(engine, [prompt], **sampling)
    assert prompt + update.tokens == plain_loop(prompt, Sampling(max_tokens=1, ignore_eos=True), 2048)[0]
    return update.cached


def filled(**settings):
    """Returns a segment in which an engine, which is gone, has left the prompt."""
    segment = FakeSegment(40)
    assert cached(engine_on(segment, **settings)) == 0
    return segment


class Siblings:
    """Gives `simulate` its engines. Two take turns to serve, and the one that waits keeps overwriting its segment."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.segments = [FakeSegment(self.rng.choice([1, 5, 16, 60, 200, 200])) for _ in range(2)]
        self.pace = self.rng.choice([0.6, 0.9, 0.98])
        self.totals = Counter()

    def __call__(self, rng, **settings):
        self.segments.reverse()
        self.serving = hosted_engine(rng, *self.segments, pace=self.pace, **settings)
        self.other = hosted_engine(rng, *self.segments[::-1], pace=self.pace, **settings)
        return self

    def step(self):
        if not self.other.busy and self.rng.random() < 0.1:
            length = min(40, self.other.info.limits.context - 1)
            self.other.add(Request("other", self.rng.choices(range(9), k=length), Sampling(max_tokens=1)))
        self.other.step()
        if self.rng.random() < 0.003:
            self.serving.reset_host_memory(self.rng.randrange(2**40))
        hits = self.serving.stats().host_hit_tokens
        updates = self.serving.step()
        self.totals["host_hit_tokens"] += self.serving.stats().host_hit_tokens - hits
        return updates

    def __getattr__(self, name):
        return getattr(self.serving, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stores", ["all", "window", "state", "all window", "all state", "window state", "all window state"]
)
def test_random_schedules_with_host_memory_equal_a_plain_loop(monkeypatch, stores):
    """Workers die in the middle of copies, and siblings overwrite what is being read."""
    monkeypatch.setattr(host_tier, "SAVED_BYTES_PER_STEP", 5 * FORMAT.page_bytes)
    totals = Counter()
    for seed in range(30):
        siblings = Siblings(seed)
        try:
            simulate(seed, stores.split(), new_engine=siblings, death_rate=0.03)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        totals += siblings.totals
    assert totals["host_hit_tokens"] > 100


@pytest.mark.parametrize("stores", MIXES)
def test_a_replacement_and_a_sibling_find_every_kind_of_page(stores):
    segment = filled(**MIXES[stores])
    sibling = engine_on(FakeSegment(40), segment, **MIXES[stores])
    for engine in sibling, engine_on(segment, **MIXES[stores]):
        assert cached(engine) == engine.stats().host_hit_tokens == 4 * BLOCK
        assert engine._runner.rows == 9


def test_a_history_that_the_device_has_evicted_comes_back():
    engine = engine_on(FakeSegment(40), blocks=6)
    assert [cached(engine, [token] * 70) for token in (1, 2, 3, 1, 2)] == [0, 0, 0, 64, 64]
    stats = engine.stats()
    assert stats.host_used_bytes == stats.host_saved_bytes == 12 * FORMAT.page_bytes
    assert stats.host_restored_bytes == 8 * FORMAT.page_bytes


def test_a_reply_is_saved_while_it_is_written():
    segment = FakeSegment(40)
    engine = engine_on(segment)
    engine.add(Request("long", [1], Sampling(max_tokens=500, ignore_eos=True)))
    tokens = [1] + [token for _ in range(70) for update in engine.step() for token in update.tokens]
    assert cached(engine_on(segment), tokens) == 64


def test_the_end_of_a_prefix_is_overwritten_before_its_start():
    segment = FakeSegment(6)
    engine = engine_on(segment)
    finish(engine, [PROMPT], max_tokens=5)
    finish(engine, [[2] * 70])
    assert cached(engine_on(segment)) == 2 * BLOCK


def test_nobody_waits_for_a_restore_but_its_own_request_which_keeps_a_slot():
    engine = engine_on(filled(), pace=0, seqs=2)
    engine.add(Request("restores", PROMPT, Sampling(max_tokens=1)))
    for name in "passes", "has no slot":
        engine.add(Request(name, [2], Sampling(max_tokens=50, ignore_eos=True)))
    assert [update.id for _ in range(10) for update in engine.step() if update.tokens] == ["passes"] * 9
    assert engine.stats().restoring == 1
    engine._runner.pace = 1
    assert engine.run_until_done()["restores"].cached == 4 * BLOCK


def test_choices_share_one_restore():
    engine = engine_on(filled(), pace=0.5)
    assert [update.cached for update in finish(engine, [PROMPT] * 3)] == [4 * BLOCK] * 3
    assert engine.stats().host_restored_bytes == 4 * FORMAT.page_bytes


def test_a_page_that_its_writer_overwrites_during_a_restore_is_not_used():
    segment = FakeSegment(4)
    writer = engine_on(segment)
    cached(writer)
    reader = engine_on(FakeSegment(4), segment, pace=0)
    reader.add(Request("reads", PROMPT, Sampling(max_tokens=1)))
    reader.step()
    cached(writer, [2] * 70)
    reader._runner.pace = 1
    assert reader.run_until_done()["reads"].cached == 0


@pytest.mark.parametrize("halves_written", [1, 8])
def test_a_writer_that_is_killed_in_a_save_leaves_neither_the_old_pages_nor_the_new(halves_written):
    segment = FakeSegment(4)
    cached(engine_on(segment))
    killed = engine_on(segment, pace=0)
    killed.add(Request("overwrites", [2] * 70, Sampling(max_tokens=1)))
    while not killed._runner.copies:
        killed.step()
    for _ in range(halves_written):
        killed._runner.copy_half()
    reader = engine_on(FakeSegment(4), segment)
    assert cached(reader) == cached(reader, [2] * 70) == 0


def test_pages_with_another_key_are_not_used_and_are_dropped_by_their_next_writer():
    segment = filled()
    other = FORMAT._replace(key=b"o" * 32)
    assert cached(engine_on(FakeSegment(40), segment, format=other)) == 0
    assert engine_on(segment, format=other).stats().host_used_bytes == 0
    assert cached(engine_on(segment)) == 0


def test_salts_adapters_and_requests_that_bypass_the_cache_get_nothing_of_anothers():
    engine = engine_on(filled())
    assert cached(engine, cache_salt="other") == cached(engine, use_prefix_cache=False) == 0
    engine.add(Request("adapted", PROMPT, Sampling(max_tokens=1), adapter="a"))
    assert engine.run_until_done()["adapted"].cached == 0


def test_a_reset_empties_the_segment_once_however_many_engines_hear_of_it():
    segment = filled()
    engine = engine_on(segment)
    engine.reset_host_memory(7)
    assert cached(engine) == 0
    replacement = engine_on(segment)
    replacement.reset_host_memory(7)
    assert cached(replacement) == 4 * BLOCK


def test_an_overflow_empties_the_segment_and_its_own_pages_never_reach_it():
    segment = filled()
    engine = engine_on(segment)
    engine.add(Request("overflows", [2] * 40, Sampling(max_tokens=1)))
    engine.step()
    engine._runner.result = dataclasses.replace(engine._runner.result, overflowed=[3])
    assert engine.run_until_done()["overflows"].finish == "error"
    assert engine_on(segment).stats().host_used_bytes == 0
