"""These are the operations tuned for a CPU. Those on the slot table cost next to nothing, so they are the oracle's."""

from ..reference import append, locate, propose, rescore, rotate_patches
from .attention import attend, store_kv, tile_rows
from .delta import delta_rule
from .experts import moe
from .latent_attention import attend_to_latents
from .linear import adapted, add_branches, add_normed, linear, mlp, normalize
from .mamba import selective_scan
from .packing import prepare
from .patches import attend_to_patches
from .sampling import pick

__all__ = [
    "adapted",
    "add_branches",
    "add_normed",
    "append",
    "attend",
    "attend_to_latents",
    "attend_to_patches",
    "delta_rule",
    "linear",
    "locate",
    "mlp",
    "moe",
    "normalize",
    "pick",
    "prepare",
    "propose",
    "rescore",
    "rotate_patches",
    "selective_scan",
    "store_kv",
    "tile_rows",
]
