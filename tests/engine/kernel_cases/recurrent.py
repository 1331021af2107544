"""These are the arguments of the layers that keep a state: the delta net and Mamba-2."""

import dataclasses

import torch

from paged_inference_engine.ops import records
from paged_inference_engine.ops.records import Delta, DraftSpans, Mamba, States
from paged_inference_engine.ops.reference.states import places_of
from tests.engine.kernel_cases.batches import batch_of
from tests.engine.kernel_cases.tensors import ints, norm


def delta_case(dtype, key_heads, heads, dim, decodes=(), chunks=(), drafts=0, interval=1, slab_rows=20):
    """`decodes` are (positions in the state, position, rows). Other layers' rows lie before and between this one's."""
    net = Delta(
        key_heads=key_heads,
        heads=heads,
        dim=dim,
        conv=torch.randn(4, (2 * key_heads + heads) * dim) / 2,
        decay_rates=torch.logspace(-2.5, 1, heads),
        decay_biases=torch.randn(heads),
        norm=norm(dim, dtype),
    )
    recent, slabs, inputs_at = records.CONV_HISTORY + interval - 1 + drafts, 3, (1 + heads) * dim + 7
    pages = (inputs_at + heads * recent * records.INPUT_ROWS) // (slabs * slab_rows) + 1
    batch = batch_of([span[1:] for span in decodes], chunks, pages, 16, [span[0] for span in decodes])
    if drafts:
        ahead = ints([*(row for _, _, rows in decodes for row in range(rows)), 0])
        batch = dataclasses.replace(batch, draft_spans=DraftSpans(ahead=ahead, longest=1 + drafts))
    values = torch.randn(slabs, batch.state_pages.numel(), slab_rows, dim) / 4
    width = -(-(2 * (key_heads + heads) * dim + 2 * heads) // 16) * 16
    projected = torch.randn(len(batch.slots), width).to(dtype)
    projected[-1] = torch.nan
    states = States(values=values, states_at=dim, inputs_at=inputs_at, recent=recent, interval=interval)
    for own_pages in batch.state_pages:  # heads that share Q and K have seen the same ones
        places = places_of(states, own_pages, inputs_at, key_heads, heads // key_heads, recent, records.INPUT_ROWS)
        kept = values[places]
        kept[:, 1:, :, :2] = kept[:, :1, :, :2].clone()
        values[places] = kept
    return projected, net, states, batch


def mamba_case(dtype, groups, heads, head_dim, state_size, decodes=(), chunks=(), drafts=0, interval=1, slab_rows=20):
    """The spans and the memory are as in `delta_case`. Steps range from a thousandth to several."""
    width = heads * head_dim
    conv_width = width + 2 * groups * state_size
    net = Mamba(
        heads=heads,
        head_dim=head_dim,
        groups=groups,
        state_size=state_size,
        conv=torch.randn(4, conv_width) / 2,
        conv_bias=torch.randn(conv_width) / 2,
        decay_rates=torch.logspace(-2, 0.5, heads),
        step_biases=torch.linspace(0, -5, heads)[torch.randperm(heads)],
        skip_gains=torch.randn(heads),
        norm=norm(width, torch.float32),
    )
    recent = records.CONV_HISTORY + interval - 1 + drafts
    slabs = 3
    states_at = 5
    inputs_at = states_at + width + 7
    pages = (inputs_at + recent * net.kept_rows) // (slabs * slab_rows) + 1
    batch = batch_of([span[1:] for span in decodes], chunks, pages, 16, [span[0] for span in decodes])
    values = torch.randn(slabs, batch.state_pages.numel(), slab_rows, state_size) / 4
    projected = torch.randn(len(batch.slots), -(-(width + net.kept_width) // 16) * 16).to(dtype)
    projected[-1] = torch.nan
    states = States(values=values, states_at=states_at, inputs_at=inputs_at, recent=recent, interval=interval)
    return projected, net, states, batch
