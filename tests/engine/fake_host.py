"""Host memory for the fake device. The segments and their labels are real, and the pages are the fake's.

A copy goes half a page at a time, at random moments between the parts of later steps. So a page that is labelled too
early, read while it is overwritten, or handed out during its copy changes the output.
"""

import mmap
from collections import deque
from dataclasses import replace

from paged_inference_engine import Engine
from paged_inference_engine.schedule.host_pool import HostPool
from paged_inference_engine.schedule.segment import PageFormat, Segment
from tests.engine.fake_device import BLOCK, FakeRunner

FORMAT = PageFormat(key=b"k" * 32, page_bytes=1024, ranks=1)
HALVES = range(BLOCK // 2), range(BLOCK // 2, BLOCK)


class FakeSegment:
    """It outlives engines, as a supervisor's does."""

    def __init__(self, pages):
        sizes = range(0, 2**30, 64)
        self.memory = mmap.mmap(-1, next(size for size in sizes[pages * 64 :] if FORMAT.capacity(size) == pages))
        self.halves = {}  # By place and half.


class HostedRunner(FakeRunner):
    """`pace` is the chance that a copy gets on by half a page, and then again."""

    def __init__(self, rng, pace=1.0, format=FORMAT, **settings):
        super().__init__(rng, **settings)
        self.adapters = {name: replace(adapter, identity=name) for name, adapter in self.adapters.items()}
        self.pace = pace
        self.format = format
        self.copies = deque()
        self.transferred = 0

    def use_host_memory(self, segments):
        self.segments = segments
        return HostPool([Segment(segment.memory, self.format) for segment in segments])

    def forward(self, plan):
        self.get_on()
        super().forward(replace(plan, decodes=[], chunks=[], uploads=[], loads=[], table_writes=[]))
        for transfer in plan.transfers:
            pairs = zip(transfer.pages, transfer.host_pages, strict=True)
            self.copies += [(transfer, page, host_page, half) for page, host_page in pairs for half in HALVES]
        self.get_on()
        super().forward(replace(plan, moves=[]))

    def wait(self):
        self.get_on()
        return replace(super().wait(), transferred=self.transferred)

    def get_on(self):
        while self.copies and self.rng.random() < self.pace:
            self.copy_half()

    def copy_half(self):
        transfer, page, host_page, half = self.copies.popleft()
        halves = self.segments[host_page.segment].halves
        if transfer.is_save:
            assert host_page.segment == 0
            halves[host_page.place, half] = self.read_half(page, half)
        else:
            self.write_half(page, half, *halves[host_page.place, half])
        if not self.copies or self.copies[0][0] is not transfer:
            self.transferred = transfer.number

    def read_half(self, page, half):
        return [self.kv.get((page, offset)) for offset in half], self.states.get(page)

    def write_half(self, page, half, kv, state):
        self.kv |= {(page, offset): content for offset, content in zip(half, kv, strict=True)}
        is_torn = half.start and self.states.get(page) != state
        self.states.pop(page, None)
        if state or is_torn:
            self.states[page] = "torn" if is_torn else state


def hosted_engine(rng, *segments, **settings):
    """It writes the first of the segments."""
    engine = Engine(HostedRunner(rng, **settings))
    engine.use_host_memory(segments)
    return engine
