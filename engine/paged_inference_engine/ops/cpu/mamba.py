"""Runs Mamba-2's selective scan by matrix products. Plain decodes go together, and longer spans in tiles of tokens."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import CONV_HISTORY, Batch, Mamba, States
from .states import Spans, alike_spans, places_of

TILE = 64  # A tile has so many tokens.


class _Tokens(NamedTuple):
    """Each of these tensors is [span, group, head of the group, token, channel]. Sizes of 1 broadcast."""

    x: Tensor
    b: Tensor
    c: Tensor
    steps: Tensor
    log_decays: Tensor

    def part(self, start: int, stop: int) -> "_Tokens":
        return _Tokens(*(each[..., start:stop, :] for each in self))


def selective_scan(projected: Tensor, net: Mamba, states: States, batch: Batch) -> Tensor:
    output_gates, inputs = projected.float()[:, : net.width + net.kept_width].split([net.width, net.kept_width], 1)
    inputs = F.pad(inputs, (0, net.kept_rows * net.state_size - net.kept_width))
    outputs = inputs.new_zeros(len(projected), net.width)
    for spans in alike_spans(batch, states.interval):
        by_span = inputs[spans.rows].unflatten(0, (len(spans.slots), -1))
        pages = batch.state_pages[spans.slots].long()
        outputs[spans.rows] = _run(spans, by_span, net, states, pages).flatten(0, 1)
    by_group = outputs.mul_(F.silu(output_gates)).unflatten(1, (net.groups, -1))
    factors = by_group.square().mean(2, keepdim=True).add_(net.norm.eps).rsqrt_()
    return by_group.mul_(factors).flatten(1).mul_(net.norm.gain)


def _run(spans: Spans, inputs: Tensor, net: Mamba, states: States, pages: Tensor) -> Tensor:
    """Advances the spans' states. Both `inputs` and the result are [span, row, channel]."""
    stored = states.values.view(-1, net.state_size)
    count = spans.pending + inputs.shape[1]

    def places_of_inputs(start: int, stop: int) -> Tensor:
        """Locates the kept inputs of some tokens, which are counted from the first that the state lacks."""
        entries = (spans.known[:, None] + torch.arange(start, stop)) % states.recent
        rows = states.inputs_at + entries[..., None] * net.kept_rows + torch.arange(net.kept_rows)
        return places_of(states, pages, rows.flatten(1))

    state_places = places_of(states, pages, states.states_at + torch.arange(net.width).expand(len(pages), -1))
    state = stored.index_select(0, state_places).view(len(pages), net.groups, -1, net.head_dim, net.state_size)
    earlier = stored.index_select(0, places_of_inputs(-CONV_HISTORY, spans.pending))
    earlier = earlier.view(len(pages), -1, inputs.shape[2])
    for span, known in enumerate(spans.known.tolist()):
        if known < CONV_HISTORY:
            earlier[span, : CONV_HISTORY - known] = 0
        if known == 0:
            state[span] = 0
    tokens = _tokens(torch.cat([earlier, inputs], 1), net)

    tiles = [tokens.part(start, min(start + TILE, spans.kept)) for start in range(0, spans.kept, TILE)]
    results = [_advance(state, tile) for tile in tiles]
    stored.index_copy_(0, state_places, state.view(-1, net.state_size))
    if spans.kept < count:
        results.append(_advance(state, tokens.part(spans.kept, count)))
    first_saved = max(spans.pending, spans.kept - CONV_HISTORY)
    saved = inputs[:, first_saved - spans.pending :]
    stored.index_copy_(0, places_of_inputs(first_saved, count), saved.reshape(-1, net.state_size))

    outputs = torch.cat(results, 3).addcmul_(tokens.x, net.skip_gains.view(net.groups, -1, 1, 1))
    return outputs.movedim(3, 1).flatten(2)[:, spans.pending :]


def _tokens(inputs: Tensor, net: Mamba) -> _Tokens:
    """The first CONV_HISTORY of `inputs` are there only for the convolution."""
    count = inputs.shape[1] - CONV_HISTORY
    convolved = net.conv_bias.repeat(len(inputs), count, 1)
    for index, taps in enumerate(net.conv):
        convolved.addcmul_(inputs[:, index : index + count, : net.conv_width], taps)
    group_channels = net.groups * net.state_size
    x, b, c = F.silu(convolved, inplace=True).split([net.width, group_channels, group_channels], 2)
    steps = F.softplus(inputs[:, CONV_HISTORY:, net.conv_width : net.kept_width] + net.step_biases)

    def by_head(values: Tensor, channels: int) -> Tensor:
        return values.unflatten(2, (net.groups, -1, channels)).movedim(1, 3)

    return _Tokens(
        x=by_head(x, net.head_dim),
        b=by_head(b, net.state_size),
        c=by_head(c, net.state_size),
        steps=by_head(steps, 1),
        log_decays=by_head(steps * -net.decay_rates, 1),
    )


def _advance(state: Tensor, tokens: _Tokens) -> Tensor:
    """Takes one tile into `state`, and returns what its C reads. Within a tile, that is attention with no softmax."""
    x, b, c, steps, log_decays = tokens
    written = x * steps
    since_start = log_decays.cumsum(3)
    between = (since_start - since_start.mT).clamp_(max=0).exp_().tril_()  # This is the decay to each later token.
    outputs = (c @ state.mT).mul_(since_start.exp())
    outputs += (c @ b.mT * between) @ written

    # The heads of a group share B, so they are written as one matrix.
    lasting = written.mT * between[..., -1:, :]
    state *= since_start[..., -1:, :].exp()
    state.flatten(2, 3).flatten(0, 1).baddbmm_(lasting.flatten(2, 3).flatten(0, 1), b.flatten(0, 2))
    return outputs
