"""The operations in PyTorch: the CPU path, and the oracle that the kernels are tested against."""

from .attention import attend, tile_rows
from .linear import linear, prepare
from .tokens import append, locate, pick, propose

__all__ = ["append", "attend", "linear", "locate", "pick", "prepare", "propose", "tile_rows"]
