"""The oracle for a vision tower's attention."""

import torch
from torch import Tensor


def rotate_patches(qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
    sections, pairs = cos.shape[1:]
    halves = qkv[:, :, :2].unflatten(4, (sections, 2, pairs))
    first, second = halves.float().unbind(5)
    cos = cos[:, None, None]
    sin = sin[:, None, None]
    halves.copy_(torch.stack([first * cos - second * sin, second * cos + first * sin], 5))


def attend_to_patches(qkv: Tensor, patches: range, scale: float) -> Tensor:
    queries, keys, values = qkv.float().unbind(2)
    scores = torch.einsum("gqhd,gkhd->ghqk", queries[:, patches.start : patches.stop], keys) * scale
    return torch.einsum("ghqk,gkhd->gqhd", scores.softmax(3), values).to(qkv.dtype)
