"""Attention among the patches of a vision tower's tile. Torch's own kernel never holds all the scores."""

import torch.nn.functional as F
from torch import Tensor


def attend_to_patches(qkv: Tensor, patches: range, scale: float) -> Tensor:
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
    own_queries = queries[:, :, patches.start : patches.stop]
    return F.scaled_dot_product_attention(own_queries, keys, values, scale=scale).transpose(1, 2)
