"""Norms all heads of Q together, and all heads of K. Each rank has only some heads, so the ranks sum their squares."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..machine.group import Group
from ..spec.model import AttentionSpec
from ..weights.reader import Reader


@dataclass(frozen=True, slots=True, kw_only=True)
class WholeQkNorm:
    q_gain: Tensor  # float32, for this rank's channels
    k_gain: Tensor
    eps: float

    def apply(self, qkv: Tensor, group: Group) -> None:
        """Changes `qkv` in place."""
        q_size = len(self.q_gain)
        q = qkv[:, :q_size]
        k = qkv[:, q_size : q_size + len(self.k_gain)]
        own_means = torch.stack([each.float().square().mean(1) for each in (q, k)], 1)
        # Every KV head has the same number of copies, so the mean over the ranks is right for K too.
        factors = (group.sum(own_means) / group.size + self.eps).rsqrt()
        q.mul_(factors[:, :1] * self.q_gain)
        k.mul_(factors[:, 1:] * self.k_gain)


def load_whole_qk_norm(spec: AttentionSpec, reader: Reader[Any]) -> WholeQkNorm | None:
    if not (spec.whole_q_norm and spec.whole_k_norm):
        return None
    q, k, _ = spec.qkv.pieces
    return WholeQkNorm(
        q_gain=reader.exact(f"{spec.whole_q_norm.name}.weight", (q.count,), (reader.share_of(q),)),
        k_gain=reader.exact(f"{spec.whole_k_norm.name}.weight", (k.count,), (reader.share_of(k),)),
        eps=spec.whole_q_norm.eps,
    )
