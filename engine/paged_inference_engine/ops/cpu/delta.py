"""Runs the gated delta rule by matrix products. Plain decodes go together, and longer spans in tiles of tokens."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import CONV_HISTORY, INPUT_ROWS, Batch, Delta, States
from .linear import normalize
from .states import Spans, alike_spans, places_of

TILE = 64  # A tile has so many tokens.


class _Tokens(NamedTuple):
    """Each of these tensors is [span, head, token, dim or 1]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    strengths: Tensor
    log_decays: Tensor

    def part(self, start: int, stop: int) -> "_Tokens":
        return _Tokens(*(each[:, :, start:stop] for each in self))


def delta_rule(projected: Tensor, net: Delta, states: States, batch: Batch) -> Tensor:
    heads = net.heads
    dim = net.dim
    sizes = [(2 * net.key_heads + heads) * dim, heads * dim, 2 * heads]
    qkv, output_gates, gates = projected.float()[:, : sum(sizes)].split(sizes, 1)
    gates = F.pad(gates.unflatten(1, (2, heads)).mT, (0, dim - 2))
    inputs = torch.cat([_by_head(qkv, net), gates[:, :, None]], 2)  # [row, head, INPUT_ROWS, dim]
    outputs = inputs.new_zeros(len(projected), heads, dim)
    for group in alike_spans(batch, states.interval):
        by_span = inputs[group.rows].unflatten(0, (len(group.slots), -1)).transpose(1, 2)
        pages = batch.state_pages[group.slots].long()
        outputs[group.rows] = _run(group, by_span, net, states, pages).transpose(1, 2).flatten(0, 1)
    return normalize(outputs, net.norm).flatten(1).mul_(F.silu(output_gates))


def _run(group: Spans, inputs: Tensor, net: Delta, states: States, pages: Tensor) -> Tensor:
    """Advances the spans' states. `inputs` is [span, head, row, INPUT_ROWS, dim], and the result lacks INPUT_ROWS."""
    dim = net.dim
    stored = states.values.view(-1, net.dim)
    count = group.pending + inputs.shape[2]

    def places_of_inputs(start: int, stop: int) -> Tensor:
        """Locates the kept inputs of some tokens, which are counted from the first that the state lacks."""
        entries = (group.known[:, None] + torch.arange(start, stop)) % states.recent
        by_head = torch.arange(net.heads)[:, None] * states.recent + entries[:, None]
        rows = states.inputs_at + by_head[..., None] * INPUT_ROWS + torch.arange(INPUT_ROWS)
        return places_of(states, pages, rows.flatten(1))

    state_places = places_of(states, pages, states.states_at + torch.arange(net.heads * dim).expand(len(pages), -1))
    state = stored.index_select(0, state_places).view(len(pages), net.heads, dim, dim)
    earlier = stored.index_select(0, places_of_inputs(-CONV_HISTORY, group.pending))
    earlier = earlier.view(len(pages), net.heads, -1, INPUT_ROWS, dim)
    for span, known in enumerate(group.known.tolist()):
        if known < CONV_HISTORY:
            earlier[span, :, : CONV_HISTORY - known] = 0
        if known == 0:
            state[span] = 0
    tokens = _tokens(torch.cat([earlier, inputs], 2), net)

    results = [
        _advance(state, tokens.part(start, min(start + TILE, group.kept))) for start in range(0, group.kept, TILE)
    ]
    stored.index_copy_(0, state_places, state.view(-1, dim))
    if group.kept < count:
        results.append(_advance(state, tokens.part(group.kept, count)))
    first_saved = max(group.pending, group.kept - CONV_HISTORY)
    saved = inputs[:, :, first_saved - group.pending :]
    stored.index_copy_(0, places_of_inputs(first_saved, count), saved.reshape(-1, dim))
    return torch.cat(results, 2)[:, :, group.pending :]


def _tokens(inputs: Tensor, net: Delta) -> _Tokens:
    """The first CONV_HISTORY of `inputs` are there only for the convolution."""
    count = inputs.shape[2] - CONV_HISTORY
    taps = _by_head(net.conv, net)[:, :, None]
    convolved = inputs[:, :, :count, :3] * taps[0]
    for tap in range(1, len(taps)):
        convolved.addcmul_(inputs[:, :, tap : tap + count, :3], taps[tap])
    both, values = F.silu(convolved, inplace=True).split([2, 1], 3)
    queries, keys = (both * both.square().sum(4, keepdim=True).add_(1e-6).rsqrt_()).unbind(3)
    strengths, decays = inputs[:, :, CONV_HISTORY:, 3, :2].split(1, 3)
    log_decays = F.softplus(decays + net.decay_biases[:, None, None]) * -net.decay_rates[:, None, None]
    return _Tokens(queries * net.dim**-0.5, keys, values[:, :, :, 0], strengths.sigmoid(), log_decays)


def _advance(state: Tensor, tokens: _Tokens) -> Tensor:
    """Takes one tile into `state`, and returns what its queries read.

    Each token's correction depends on those of the tokens before it, which is a triangular system.
    """
    queries, keys, values, strengths, log_decays = tokens
    since_start = log_decays.cumsum(2)
    between = (
        (since_start - since_start.mT).clamp_(max=0).exp_().tril_()
    )  # This is the decay from one token to a later one.
    from_state = torch.cat([keys, queries], 2) @ state
    expected, outputs = (each * since_start.exp() for each in from_state.chunk(2, 2))
    corrections = (values - expected) * strengths
    if keys.shape[2] > 1:
        overlaps = (keys @ keys.mT) * between * strengths
        corrections = torch.linalg.solve_triangular(overlaps, corrections, upper=False, unitriangular=True)
    state *= since_start[:, :, -1:].exp()
    state.flatten(0, 1).baddbmm_((keys.mT * between[:, :, -1:]).flatten(0, 1), corrections.flatten(0, 1))
    return outputs + ((queries @ keys.mT) * between) @ corrections


def _by_head(channels: Tensor, net: Delta) -> Tensor:
    """Rearranges [n, channels of Q K V] as [n, head, Q K or V, dim]."""
    key_head = torch.arange(net.heads) // (net.heads // net.key_heads)
    order = torch.stack([key_head, net.key_heads + key_head, 2 * net.key_heads + torch.arange(net.heads)], 1)
    return channels.unflatten(1, (-1, net.dim))[:, order]
