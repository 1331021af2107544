"""A weight as the kernels read it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..records import Code

FP8_MAX = 448.0


@dataclass(frozen=True, slots=True)
class Weight:
    codes: Tensor  # [outputs, inputs], or a stack of those
    row_scales: Tensor | None = None  # float32, for each row of fp8 codes


def prepare(weight: Tensor, code: Code) -> Weight:
    if code == "float":
        return Weight(weight)
    if code != "fp8":
        raise ValueError(f"the kernels have no {code} weights")
    scales = weight.abs().amax(-1).float().clamp(min=1e-10) / FP8_MAX
    return Weight((weight / scales[..., None]).to(torch.float8_e4m3fn), scales)
