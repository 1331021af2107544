"""Defines the gated delta rule, a token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import CONV_HISTORY, INPUT_ROWS, Batch, Delta, States
from .products import normalize
from .states import places_of, spans_of


def delta_rule(projected: Tensor, net: Delta, states: States, batch: Batch) -> Tensor:
    projected = projected.float()
    dim = net.dim
    results = torch.zeros(len(projected), net.heads, dim)
    for slot, rows, known, kept in spans_of(batch, states.interval):
        first = min(rows)
        state_places = places_of(states, batch.state_pages[slot], states.states_at, net.heads, dim)
        input_places = places_of(
            states, batch.state_pages[slot], states.inputs_at, net.heads, states.recent, INPUT_ROWS
        )
        recent = states.values[input_places]
        inputs = {at: recent[:, at % states.recent].clone() for at in range(max(0, known - CONV_HISTORY), first)}
        inputs |= {at: _inputs(projected[row], net) for at, row in rows.items()}
        state = states.values[state_places] if known else torch.zeros(net.heads, dim, dim)
        for at in range(known, max(rows) + 1):
            window = [inputs.get(each, torch.zeros_like(inputs[at])) for each in range(at - CONV_HISTORY, at + 1)]
            state, output = _advance(state, window, net)
            if at + 1 == kept:
                states.values[state_places] = state
            if at in rows:
                results[rows[at]] = normalize(output, net.norm) * F.silu(_output_gates(projected[rows[at]], net))
            if at in rows and at >= kept - CONV_HISTORY:
                recent[:, at % states.recent] = inputs[at]
        states.values[input_places] = recent
    return results.flatten(1)


def _advance(state: Tensor, window: list[Tensor], net: Delta) -> tuple[Tensor, Tensor]:
    """Takes one token into the state. `window` has the inputs of the tokens just before it, and then its own."""
    convolved = sum(_by_head(taps, net) * inputs[:, :3] for taps, inputs in zip(net.conv, window, strict=True))
    query, key, value = F.silu(torch.as_tensor(convolved)).unbind(1)
    query, key = (each * (each.square().sum(1, keepdim=True) + 1e-6).rsqrt() for each in (query, key))
    strength = window[-1][:, 3, 0].sigmoid()
    decay = (-net.decay_rates * F.softplus(window[-1][:, 3, 1] + net.decay_biases)).exp()
    state = state * decay[:, None, None]
    correction = strength[:, None] * (value - torch.einsum("hkv,hk->hv", state, key))
    state = state + torch.einsum("hk,hv->hkv", key, correction)
    return state, torch.einsum("hkv,hk->hv", state, query) / net.dim**0.5


def _by_head(channels: Tensor, net: Delta) -> Tensor:
    """Rearranges the leading channels of a row as [head, Q K or V, dim]."""
    heads = channels[: (2 * net.key_heads + net.heads) * net.dim].view(-1, net.dim)
    queries, keys, values = heads.split([net.key_heads, net.key_heads, net.heads])
    key_head = torch.arange(net.heads) // (net.heads // net.key_heads)
    return torch.stack([queries[key_head], keys[key_head], values], 1)


def _output_gates(row: Tensor, net: Delta) -> Tensor:
    return row[(2 * net.key_heads + net.heads) * net.dim :][: net.heads * net.dim].view(net.heads, net.dim)


def _inputs(row: Tensor, net: Delta) -> Tensor:
    """Returns what is kept of one token, as [head, INPUT_ROWS, dim]."""
    strengths_and_decays = row[2 * (net.key_heads + net.heads) * net.dim :][: 2 * net.heads].view(2, net.heads).T
    return torch.cat([_by_head(row, net), F.pad(strengths_and_decays, (0, net.dim - 2))[:, None]], 1)
