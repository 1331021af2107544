"""The parts of a GPU's copying, of which most need no GPU."""

import mmap
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from paged_inference_engine.machine import huge_pages
from paged_inference_engine.machine.pinned import Pinned
from paged_inference_engine.run import page_copies
from paged_inference_engine.run.pinning import Pinning
from paged_inference_engine.schedule.plan import HostPage, Transfer


@pytest.mark.parametrize("is_save", [True, False])
def test_copying_in_batches_equals_copying_page_by_page(device, monkeypatch, is_save):
    monkeypatch.setattr(page_copies, "BATCH_BYTES", 200)  # This holds two pages of the first array.
    random = np.random.default_rng(0)
    arrays = [torch.from_numpy(random.integers(2**60, size=shape)) for shape in [(3, 9, 4), (2, 9, 1)]]
    shares = [random.integers(256, size=(6, 128), dtype=np.uint8) for _ in range(2)]
    host_pages = [HostPage(segment=place % 2, place=place, stamp=0) for place in (5, 0, 3, 2, 4)]
    transfer = Transfer(number=1, is_save=is_save, pages=[8, 1, 4, 0, 6], host_pages=host_pages)

    our_arrays = [array.to(device, copy=True) for array in arrays]
    our_shares = [share.copy() for share in shares]
    staging = page_copies.Staging(our_arrays)
    staging.rehearse()
    staging.copy(transfer, our_arrays, our_shares)
    by_page = page_copies.CpuCopier(arrays, shares)
    by_page.start(transfer, None)
    assert int(staging.checksum) == by_page.restored_checksum
    assert bool(by_page.restored_checksum) != is_save
    assert [array.tolist() for array in our_arrays] == [array.tolist() for array in arrays]
    assert np.array_equal(our_shares, shares)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_memory_is_unpinned_before_it_is_unmapped_even_if_nobody_closes_it(monkeypatch):
    pinned = set()

    def unregister(address):
        assert "pin-test" in Path("/proc/self/maps").read_text()
        pinned.remove(address)

    runtime = SimpleNamespace(cudaHostRegister=lambda at, *_: pinned.add(at) or 0, cudaHostUnregister=unregister)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    with os.fdopen(os.memfd_create("pin-test"), "r+b") as file:
        file.truncate(8192)
        share = np.frombuffer(huge_pages.map_aligned(file.fileno(), 8192), np.uint8).reshape(2, -1)
    pinning = Pinning(share, torch.device("cuda"))
    pinning._thread.join()
    assert pinned == {share.ctypes.data}
    del share, pinning
    assert not pinned


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_huge_pages_keep_what_was_written_and_the_mapping_ends_with_its_last_view():
    size = 2 * huge_pages.HUGE_PAGE + 5000
    with os.fdopen(os.memfd_create("huge-test"), "r+b") as file:
        file.truncate(size)
        memory = np.frombuffer(huge_pages.map_aligned(file.fileno(), size), np.uint8)
        assert memory.ctypes.data % huge_pages.HUGE_PAGE == 0
        memory[[5000, -1]] = 7
        huge_pages.populate(memory.ctypes.data + 4096, size - 4096)
        huge_pages.forget_page_tables(memory.ctypes.data, size)
        assert np.flatnonzero(memory).tolist() == [5000, size - 1]
        assert file.read() == memory.tobytes()
    assert "huge-test" in Path("/proc/self/maps").read_text()
    del memory
    assert "huge-test" not in Path("/proc/self/maps").read_text()


def test_memory_that_was_pinned_and_dropped_does_not_stand_in_for_what_is_mapped_there_next(gpu_only):
    addresses = set()
    for value in range(1, 5):
        memory = np.frombuffer(mmap.mmap(-1, 2**23), np.uint8)
        memory[:] = value
        addresses.add(memory.ctypes.data)
        assert torch.from_numpy(memory).cuda().unique().tolist() == [value]
        assert Pinned(memory).status == 0
        del memory
    assert len(addresses) < 4
