"""The oracle follows each operation's definition, in float32, a row at a time. Keep it obvious, and never tune it."""

from .attention import attend, store_kv, tile_rows
from .delta import delta_rule
from .latent_attention import attend_to_latents
from .mamba import selective_scan
from .patches import attend_to_patches, rotate_patches
from .products import adapted, add_branches, add_normed, linear, mlp, moe, normalize, prepare
from .sampling import pick, rescore
from .tokens import append, locate, propose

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
