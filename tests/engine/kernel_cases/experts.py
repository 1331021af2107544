"""These are the arguments of a mixture of experts, with each kind of routing."""

import dataclasses

import torch
import torch.nn.functional as F

from paged_inference_engine.ops.records import Experts, SigmoidRouting


def experts_case(dtype, rows, count, chosen, hidden, width, renormalize=True, scale=1.0, shared=0):
    """The input and the experts. Each row leans towards its own choices, so that rounding never changes them."""
    router = torch.linalg.qr(torch.randn(hidden, count)).Q.T.contiguous()
    leanings = torch.stack([torch.randperm(count - shared) for _ in range(rows)]).float()
    leanings[::2, 0] = count  # a popular expert, which fills several tiles
    favoured = torch.zeros(rows, count).scatter_(1, leanings.topk(chosen).indices, 1.0)
    x = (favoured * 6 + torch.rand(rows, count)) @ router + torch.randn(rows, hidden) / 4
    up = torch.randn(count, 2 * width, hidden) / hidden**0.5
    down = torch.randn(count, hidden, width) / width**0.5
    weights = {"router": (router / 4).to(dtype), "up": up.to(dtype), "down": down.to(dtype)}
    return x.to(dtype), Experts(**weights, chosen=chosen, renormalize=renormalize, scale=scale, shared=shared)


def sigmoid_case(dtype, rows, count, chosen, hidden, width, groups=1, chosen_groups=1, **options):
    """The input and experts that route by sigmoids. The biases and the groups change most rows' choices.

    Rows are drawn many times over, and those are kept whose choices would survive more noise than rounding makes.
    """
    _, experts = experts_case(dtype, 1, count, chosen, hidden, width, **options)
    rivals = count - experts.shared
    bias = torch.randn(rivals) / 4
    sigmoid = SigmoidRouting(bias=bias, scale=2.5, groups=groups, chosen_groups=chosen_groups)
    experts = dataclasses.replace(experts, router=experts.router * 4, sigmoid=sigmoid)
    x = torch.randn(40 * rows + 200, hidden).to(dtype)
    scores = (F.rms_norm(x.float(), [hidden]) @ experts.router[:rivals].float().T).sigmoid() + bias
    by_group = scores.view(len(x), groups, -1)
    group_scores = by_group.topk(2).values.sum(2)
    ranked_groups = F.pad(group_scores, (0, 1), value=-9).topk(chosen_groups + 1).values
    by_group[group_scores <= ranked_groups[:, -1:]] = -9
    ranked = scores.topk(chosen + 1).values
    margins = torch.minimum(ranked[:, -2] - ranked[:, -1], ranked_groups[:, -2] - ranked_groups[:, -1])
    return x[margins.topk(rows).indices], experts


def held_by_a_rank(experts, owned):
    """The same routing, with only these experts in the stacks."""
    stacks = {name: getattr(experts, name) for name in ("up", "down", "up_bias", "down_bias")}
    own = {name: stack[owned.start : owned.stop].clone() for name, stack in stacks.items() if stack is not None}
    return dataclasses.replace(experts, owned=owned, **own)


def ungated(experts, latent=None):
    """The same experts with a squared ReLU in place of their gates, and perhaps in a space of `latent` values."""
    width = experts.down.shape[2]
    up = experts.up[:, :width, :latent].contiguous()
    return dataclasses.replace(experts, up=up, down=experts.down[:, :latent].contiguous(), activation="relu2")
