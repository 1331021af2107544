"""Matrix products, dense and by experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import Activation, Code, Experts, Linear, Norm
from ..weight import Weight


def prepare(weight: Weight, code: Code) -> Tensor:
    if code != "float":
        raise ValueError(f"the oracle has no {code}: give it the values that the codes stand for")
    return weight.widen()


def linear(
    x: Tensor,
    layer: Linear[Tensor],
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    y = normalize(x, norm) @ torch.cat(layer.weights).float().T
    if layer.bias is not None:
        y = y + layer.bias
    y = _activate(y * layer.scale, activation)
    return y if add_to is None else y + add_to


def adapted(
    x: Tensor, layer: Linear[Tensor], adapters: Tensor, *, activation: Activation | None, add_to: Tensor | None
) -> Tensor:
    y, low_rank = linear(x, layer, add_to=add_to), layer.low_rank
    assert low_rank
    for row, adapter in enumerate(adapters.tolist()):
        if adapter >= 0:
            narrow = low_rank.down[:, adapter].float() @ x[row].float()  # [matrix, rank]
            y[row] += (low_rank.up[:, adapter] * narrow[low_rank.matrices]).sum(1)
    return _activate(y, activation)


def mix(x: Tensor, experts: Experts[Tensor], *, norm: Norm, slots: Tensor | None, add_to: Tensor | None) -> Tensor:
    x = normalize(x, norm)
    y = torch.zeros_like(x)
    for row in range(len(x)):
        if slots is None or slots[row] >= 0:
            scores = linear(x[row], Linear(experts.router))
            shares, chosen = (scores[:-1] if experts.shared else scores).softmax(0).topk(experts.chosen)
            if experts.renormalize:
                shares = shares / shares.sum()
            always = [(scores[-1].sigmoid(), -1)] if experts.shared else []
            for share, expert in [*zip(shares, chosen, strict=True), *always]:
                wide = linear(x[row], Linear(experts.up[expert]), activation="swiglu")
                y[row] += experts.scale * share * linear(wide, Linear(experts.down[expert]))
    return y if add_to is None else y + add_to


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    x = x.float()
    if norm is None:
        return x
    if norm.bias is None:
        return F.rms_norm(x, norm.gain.shape, norm.gain.float(), norm.eps)
    return F.layer_norm(x, norm.gain.shape, norm.gain.float(), norm.bias.float(), norm.eps)


def _activate(y: Tensor, activation: Activation | None) -> Tensor:
    if activation == "swiglu":
        gate, up = y.chunk(2, -1)
        return F.silu(gate) * up
    if activation:
        return F.gelu(y, approximate="tanh" if activation == "gelu" else "none")
    return y
