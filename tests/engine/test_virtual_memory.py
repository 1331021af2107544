"""Regions of virtual memory. With --gpu, these make CUDA's calls."""

import os
import sys

import pytest
import torch

from paged_inference_engine.machine.virtual_memory import SCRATCH_BYTES, Region

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def region(device):
    return lambda size=1000: Region(size, torch.device(device))


def test_exported_memory_outlives_its_maker_and_is_shared(region):
    maker = region()
    maker.allocate()
    maker.as_tensor().fill_(7)
    descriptor = maker.export()
    del maker

    reader = region()
    reader.attach(descriptor, writable=False)
    writer = region()
    writer.attach(descriptor, writable=True)
    os.close(descriptor)
    assert reader.as_tensor()[:2].tolist() == [7, 7]
    writer.as_tensor()[1] = 8
    assert reader.as_tensor()[:2].tolist() == [7, 8]


def test_a_tensor_stays_valid_while_the_memory_behind_it_changes(region):
    changing = region(2 * SCRATCH_BYTES)
    changing.allocate_scratch()
    tensor = changing.as_tensor()
    tensor[5] = 9
    assert tensor[SCRATCH_BYTES + 5] == 9

    changing.unmap()
    assert not changing.is_mapped
    changing.allocate()
    del changing
    tensor[5] = 1
    tensor[SCRATCH_BYTES + 5] = 2
    assert tensor[5] == 1


def test_nothing_is_left_once_a_region_and_its_tensors_are_gone(region):
    def use():
        used = region()
        used.allocate()
        used.as_tensor().zero_()

    use()  # CUDA opens files of its own at first.
    descriptors = os.listdir("/proc/self/fd")  # noqa: PTH208
    use()
    assert os.listdir("/proc/self/fd") == descriptors  # noqa: PTH208
