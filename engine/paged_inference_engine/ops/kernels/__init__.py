"""The operations in Triton. `reference` has a twin of each, which says what it means."""

from .attention import attend, tile_rows
from .linear import linear, prepare
from .sample import pick
from .tokens import append, locate, propose

__all__ = ["append", "attend", "linear", "locate", "pick", "prepare", "propose", "tile_rows"]
