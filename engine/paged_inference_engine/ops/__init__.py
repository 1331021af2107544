"""The tensor operations, twice: `kernels` in Triton for GPUs, and `reference` in PyTorch for CPUs and as the oracle.

Both modules export the same names with the same signatures. `reference` says what each one means.
"""

from importlib import import_module
from types import ModuleType

Ops = ModuleType


def ops_for(device_type: str) -> Ops:
    return import_module(".kernels" if device_type == "cuda" else ".reference", __name__)
