"""Each tuned operation against the oracle. The kernels run in Triton's interpreter, or on the GPU with --gpu."""

from importlib import import_module

import pytest
import torch

from paged_inference_engine.ops import cpu


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[pytest.param("kernels", marks=pytest.mark.slow), "cpu"])
def tuned(request, device):
    """A set of operations, and the device that it runs on."""
    return (import_module("paged_inference_engine.ops.cuda"), device) if request.param == "kernels" else (cpu, "cpu")
