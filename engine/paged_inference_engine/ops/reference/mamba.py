"""Defines Mamba-2's selective scan as a plain recurrence, a token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import CONV_HISTORY, Batch, Mamba, States
from .states import places_of, spans_of


def selective_scan(projected: Tensor, net: Mamba, states: States, batch: Batch) -> Tensor:
    output_gates = projected[:, : net.width].float()
    given = projected[:, net.width : net.width + net.kept_width].float()
    given = F.pad(given, (0, net.kept_rows * net.state_size - net.kept_width))
    results = torch.zeros(len(projected), net.width)
    for slot, rows, known, kept in spans_of(batch, states.interval):
        pages = batch.state_pages[slot]
        state_places = places_of(states, pages, states.states_at, net.heads, net.head_dim)
        input_places = places_of(states, pages, states.inputs_at, states.recent, net.kept_rows)
        recent = states.values[input_places].flatten(1)
        inputs = {at: recent[at % states.recent].clone() for at in range(max(0, known - CONV_HISTORY), min(rows))}
        inputs |= {at: given[row] for at, row in rows.items()}
        state = states.values[state_places] if known else torch.zeros(net.heads, net.head_dim, net.state_size)
        for at in range(known, max(rows) + 1):
            window = [inputs.get(each, torch.zeros_like(inputs[at])) for each in range(at - CONV_HISTORY, at + 1)]
            state, output = _advance(state, torch.stack(window), net)
            if at + 1 == kept:
                states.values[state_places] = state
            if at in rows:
                results[rows[at]] = _gated_norm(output, output_gates[rows[at]], net)
            if at in rows and at >= kept - CONV_HISTORY:
                recent[at % states.recent] = inputs[at]
        states.values[input_places] = recent.unflatten(1, (net.kept_rows, net.state_size))
    return results


def _advance(state: Tensor, window: Tensor, net: Mamba) -> tuple[Tensor, Tensor]:
    """Takes one token into the state. `window` has the inputs of the tokens just before it, and then its own."""
    convolved = F.silu((window[:, : net.conv_width] * net.conv).sum(0) + net.conv_bias)
    x = convolved[: net.width].view(net.heads, net.head_dim)
    group_of_head = torch.arange(net.heads) // (net.heads // net.groups)
    b, c = convolved[net.width :].view(2, net.groups, net.state_size)[:, group_of_head]
    step = F.softplus(window[-1, net.conv_width : net.kept_width] + net.step_biases)
    decay = (-net.decay_rates * step).exp()
    state = decay[:, None, None] * state + torch.einsum("h,hx,hs->hxs", step, x, b)
    return state, torch.einsum("hxs,hs->hx", state, c) + net.skip_gains[:, None] * x


def _gated_norm(output: Tensor, output_gates: Tensor, net: Mamba) -> Tensor:
    by_group = (output.flatten() * F.silu(output_gates)).view(net.groups, -1)
    return F.rms_norm(by_group, by_group.shape[1:], eps=net.norm.eps).flatten() * net.norm.gain.float()
