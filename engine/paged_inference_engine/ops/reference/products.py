"""Defines the matrix products, both dense and by a mixture of experts (MoE)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.activation import CLAMP, CLAMPED_SLOPE, Activation
from ..records import LEAST_TOTAL_SHARE, Branch, Code, Experts, Linear, Norm, SigmoidRouting
from ..weight import Weight


def prepare(weight: Weight, code: Code) -> Tensor:
    if code != "float":
        raise ValueError(f"the oracle has no {code}: give it the values that the codes stand for")
    return weight.dequantize()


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


def mlp(
    x: Tensor,
    up: Linear[Tensor],
    down: Linear[Tensor],
    *,
    norm: Norm | None,
    activation: Activation,
    add_to: Tensor | None,
) -> Tensor:
    return linear(linear(x, up, norm=norm, activation=activation), down, add_to=add_to)


def adapted(
    x: Tensor, layer: Linear[Tensor], adapters: Tensor, *, activation: Activation | None, add_to: Tensor | None
) -> Tensor:
    y = linear(x, layer, add_to=add_to)
    low_rank = layer.low_rank
    assert low_rank
    for row, adapter in enumerate(adapters.tolist()):
        if adapter >= 0:
            narrow = low_rank.down[:, adapter].float() @ x[row].float()  # [matrix, rank]
            y[row] += (low_rank.up[:, adapter] * narrow[low_rank.matrices]).sum(1)
    return _activate(y, activation)


def moe(
    x: Tensor,
    experts: Experts[Tensor],
    *,
    norm: Norm,
    slots: Tensor | None,
    add_to: Tensor | None,
    latent: Tensor | None = None,
) -> Tensor:
    def bias(stack: Tensor | None, expert: int) -> Tensor | None:
        return None if stack is None else stack[expert]

    routed = normalize(x, experts.router_norm or norm)
    x = normalize(x, norm) if latent is None else latent.float()
    y = torch.zeros_like(x)
    for row in range(len(x)):
        if slots is None or slots[row] >= 0:
            scores = linear(routed[row], Linear(experts.router, experts.router_bias))
            rivals = scores[: len(scores) - experts.shared]
            if experts.sigmoid:
                chosen = _chosen_by_sigmoid(rivals, experts.sigmoid, experts.chosen)
                shares = rivals[chosen].sigmoid()
            else:
                shares, chosen = rivals.softmax(0).topk(experts.chosen)
            if experts.renormalize:
                shares = shares / (shares.sum() + LEAST_TOTAL_SHARE)
            if experts.sigmoid:
                shares = shares * experts.sigmoid.scale
            if experts.share_scales is not None:
                shares = shares * experts.share_scales[chosen]
            shared_share = torch.ones_like(scores[-1]) if experts.sigmoid else scores[-1].sigmoid()
            always = [(shared_share, number) for number in range(len(rivals), len(scores))]
            for share, number in [*zip(shares, chosen.tolist(), strict=True), *always]:
                if number not in experts.held:
                    continue
                expert = experts.held.index(number)
                up = Linear(experts.up[expert], bias(experts.up_bias, expert))
                down = Linear(experts.down[expert], bias(experts.down_bias, expert))
                y[row] += experts.scale * share * linear(linear(x[row], up, activation=experts.activation), down)
    return y if add_to is None else y + add_to


def _chosen_by_sigmoid(logits: Tensor, routing: SigmoidRouting, count: int) -> Tensor:
    by_group = (logits.sigmoid() + routing.bias).view(routing.groups, -1)
    worst_first = by_group.sort(descending=True).values[:, :2].sum(1).argsort()
    by_group[worst_first[: routing.groups - routing.chosen_groups]] = -torch.inf
    return by_group.flatten().topk(count).indices


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    x = x.float()
    if norm is None:
        return x
    if norm.bias is None:
        return F.rms_norm(x, norm.gain.shape, norm.gain.float(), norm.eps)
    return F.layer_norm(x, norm.gain.shape, norm.gain.float(), norm.bias.float(), norm.eps)


def add_normed(x: Tensor, y: Tensor, norm: Norm, scale: float) -> Tensor:
    return (x + normalize(y, norm)) * scale


def add_branches(x: Tensor, first: Branch, second: Branch, norm: Norm, scale: float) -> Tensor:
    return add_normed(x, normalize(first.values, first.norm) + normalize(second.values, second.norm), norm, scale)


def _activate(y: Tensor, activation: Activation | None) -> Tensor:
    if activation in ("gelu", "exact_gelu"):
        return F.gelu(y, approximate="tanh" if activation == "gelu" else "none")
    if activation == "relu2":
        return F.relu(y).square()
    if activation is None:
        return y
    gate, up = y.chunk(2, -1)
    if activation == "clamped_swiglu":
        gate = gate.clamp(max=CLAMP)
        return gate * (gate * CLAMPED_SLOPE).sigmoid() * (up.clamp(-CLAMP, CLAMP) + 1)
    return (F.silu(gate) if activation == "swiglu" else F.gelu(gate, approximate="tanh")) * up
