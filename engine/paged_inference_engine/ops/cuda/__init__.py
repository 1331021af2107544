"""The operations in Triton. In a kernel, a name in capitals is fixed when it is compiled."""

from .attention import attend, tile_rows
from .delta import recall
from .experts import mix
from .linear import linear
from .sample import pick
from .tokens import append, locate, propose
from .weight import prepare

__all__ = ["append", "attend", "linear", "locate", "mix", "pick", "prepare", "propose", "recall", "tile_rows"]
