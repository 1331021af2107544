"""The operations in Triton. In a kernel, a name in capitals is fixed when it is compiled."""

from .attention.dispatch import attend, store_kv
from .attention.patches import attend_to_patches, rotate_patches
from .attention.tilings import tile_rows
from .delta.dispatch import delta_rule
from .experts.dispatch import moe
from .latent.dispatch import attend_to_latents
from .mamba.dispatch import selective_scan
from .matmul.dispatch import linear, mlp
from .matmul.lora import adapted
from .matmul.weight import prepare
from .pointwise import add_branches, add_normed, normalize
from .rescore import rescore
from .sample import pick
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
