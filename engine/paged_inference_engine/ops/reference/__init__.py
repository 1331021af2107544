"""The oracle: each operation as its definition, in float32, a row at a time. Keep it obvious, and never tune it."""

from .attention import attend, tile_rows
from .delta import recall
from .products import adapted, add_branches, add_normed, linear, mix, normalize, prepare
from .sampling import pick
from .tokens import append, locate, propose

__all__ = [
    "adapted",
    "add_branches",
    "add_normed",
    "append",
    "attend",
    "linear",
    "locate",
    "mix",
    "normalize",
    "pick",
    "prepare",
    "propose",
    "recall",
    "tile_rows",
]
