"""The operations in Triton. In a kernel, a name in capitals is fixed when it is compiled."""

from .adapters import adapted
from .attention import attend
from .attention_tilings import tile_rows
from .delta import recall
from .experts import mix
from .linear import linear
from .pointwise import add_branches, add_normed, normalize
from .sample import pick
from .tokens import append, locate, propose
from .weight import prepare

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
