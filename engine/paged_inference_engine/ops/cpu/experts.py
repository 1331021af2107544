"""A mixture of experts (MoE) sorts the rows by expert, and multiplies by each chosen expert's weights once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import LEAST_TOTAL_SHARE, Experts, Norm, SigmoidRouting
from .linear import activate, normalize
from .packing import Products


def moe(
    x: Tensor,
    experts: Experts[Products],
    *,
    norm: Norm,
    slots: Tensor | None,
    add_to: Tensor | None,
    latent: Tensor | None = None,
) -> Tensor:
    """Ignores `slots`, since only a CUDA graph pads a step."""
    normed = normalize(x, norm)
    routed = normalize(x, experts.router_norm) if experts.router_norm else normed
    shares, chosen = _choose(F.linear(routed, experts.router, experts.router_bias), experts)
    expert_of_pair, pairs = chosen.flatten().sort(stable=True)  # A pair is a row and one of its experts.
    given = normed if latent is None else latent.float()
    y = torch.zeros_like(given) if add_to is None else add_to.float()
    if owned := experts.owned:
        is_owned = (expert_of_pair >= owned.start) & (expert_of_pair < owned.stop)
        expert_of_pair = expert_of_pair[is_owned] - owned.start
        pairs = pairs[is_owned]
        if not len(pairs):
            return y
    used, counts = (each.tolist() for each in expert_of_pair.unique_consecutive(return_counts=True))

    def multiply(inputs: Tensor, products: Products, biases: Tensor | None) -> Tensor:
        outputs = torch.cat([products[expert](rows) for expert, rows in zip(used, inputs.split(counts), strict=True)])
        return outputs if biases is None else outputs.add_(biases[expert_of_pair])

    rows = pairs // chosen.shape[1]
    wide = activate(multiply(given[rows], experts.up, experts.up_bias), experts.activation)
    results = multiply(wide, experts.down, experts.down_bias) * shares.view(-1, 1)[pairs]
    return y.index_add_(0, rows, results, alpha=experts.scale)


def _choose(scores: Tensor, experts: Experts[Products]) -> tuple[Tensor, Tensor]:
    """Returns each row's shares, and the experts that they are for. Shared experts come last."""
    rivals = scores[:, : scores.shape[1] - experts.shared]
    if experts.sigmoid:
        shares, chosen = _choose_by_sigmoid(rivals, experts.sigmoid, experts)
    else:
        shares, chosen = rivals.softmax(1).topk(experts.chosen)
        if experts.renormalize:
            shares /= shares.sum(1, keepdim=True)
    if experts.share_scales is not None:
        shares *= experts.share_scales[chosen]
    if experts.shared:
        shared_share = shares.new_ones(len(shares), experts.shared) if experts.sigmoid else scores[:, -1:].sigmoid()
        shares = torch.cat([shares, shared_share], 1)
        always = torch.arange(rivals.shape[1], scores.shape[1])
        chosen = torch.cat([chosen, always.expand(len(chosen), -1)], 1)
    return shares, chosen


def _choose_by_sigmoid(logits: Tensor, routing: SigmoidRouting, experts: Experts[Products]) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid()
    biased = scores + routing.bias
    if routing.chosen_groups < routing.groups:
        by_group = biased.view(len(biased), routing.groups, -1)
        group_scores = by_group.topk(2).values.sum(2)
        losers = group_scores.topk(routing.groups - routing.chosen_groups, largest=False).indices
        by_group[torch.arange(len(biased))[:, None], losers] = -torch.inf
    chosen = biased.topk(experts.chosen).indices
    shares = scores.gather(1, chosen)
    if experts.renormalize:
        shares /= shares.sum(1, keepdim=True) + LEAST_TOTAL_SHARE
    return shares * routing.scale, chosen
