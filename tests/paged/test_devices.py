"""How `--dp` divides a machine."""

import pynvml
import pytest

from paged.devices import share_devices
from paged_common.settings import ServeSettings
from paged_inference_engine import SetupError


def shares(**flags):
    return share_devices(ServeSettings(**flags))


def test_each_worker_gets_gpus_of_its_own(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    two_of_two = {"data_parallel_size": 2, "tensor_parallel_size": 2}
    assert shares(**two_of_two) == [{"CUDA_VISIBLE_DEVICES": "0,1"}, {"CUDA_VISIBLE_DEVICES": "2,3"}]
    assert "CUDA_VISIBLE_DEVICES" not in shares(data_parallel_size=2, device="cpu")[0]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 1")
    assert shares(data_parallel_size=2) == [{"CUDA_VISIBLE_DEVICES": "3"}, {"CUDA_VISIBLE_DEVICES": "1"}]
    with pytest.raises(SetupError, match="needs 4 GPUs, and 2 can be seen"):
        shares(**two_of_two)


def test_with_no_gpu_the_workers_divide_the_threads(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # The real library is asked, whether or not it finds a driver.
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert shares(data_parallel_size=3) == [{"OMP_NUM_THREADS": "2"}] * 3
