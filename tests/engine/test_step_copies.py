"""A step's arrays arrive whole, whichever way they travel. On a GPU, that is by a kernel or by a copy engine."""

import numpy as np
import pytest
import torch

from paged_inference_engine.run.step_copies import LARGEST_BYTES, RELEASED_TOGETHER, download, upload


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32, np.float16, np.uint8])
@pytest.mark.parametrize("shape", [(0,), (1,), (3, 1025), (LARGEST_BYTES + 1,)])
def test_an_array_comes_back_as_it_went(device, dtype, shape):
    array = np.random.default_rng(0).integers(200, size=shape).astype(dtype).T
    on_device = upload(array, torch.device(device))
    back = download(on_device)
    assert np.array_equal(on_device.cpu(), array)  # On a GPU, this waits for the download too.
    assert np.array_equal(back, array) and back.numpy().dtype == dtype


def test_pinned_memory_is_not_reused_before_the_gpu_has_read_it(gpu_only):
    device = torch.device("cuda")
    upload(np.zeros(100, np.int32), device)  # Compiling the kernel must not give the GPU time to catch up.
    torch.cuda._sleep(10**9)
    uploaded = [upload(np.full(100, value, np.int32), device) for value in range(5 * RELEASED_TOGETHER)]
    assert [int(each.unique()) for each in uploaded] == list(range(len(uploaded)))
