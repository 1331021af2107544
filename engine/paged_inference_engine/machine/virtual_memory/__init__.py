"""Keeps addresses apart from the memory behind them, which can then be shared, protected or given back.

CUDA graphs hold addresses, so they stay valid through all of that. A CPU has the same calls, which lets the tests of
all that is built on them run without a GPU.
"""

from .driver import DriverError
from .region import SCRATCH_BYTES, Region, round_up

__all__ = ["SCRATCH_BYTES", "DriverError", "Region", "round_up"]
