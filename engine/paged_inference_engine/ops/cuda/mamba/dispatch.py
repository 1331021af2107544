"""Chooses and launches Mamba-2's kernels for a batch. Their tiles fit the registers, and have not been timed."""

from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr

from ...records import Batch, Mamba, States
from ..launch import launch
from ..states import Rows, state_cache
from .decode import mamba_step
from .finish import mamba_finish
from .inputs import Net
from .prefill import mamba_convolve, mamba_scan

CONVOLVED_ROWS = 16  # Each program of the convolution takes this many rows,
CONVOLVED_COLUMNS = 128  # and up to this many columns.
SCANS = 16  # This many chunks are scanned at once.
STATE_VALUES = 4096  # A program holds up to this much of a head's state in its registers.
NORMED_BY_WARP = 512  # Each warp of the last kernel takes this many channels.


class Tiling(NamedTuple):
    channels: int  # A program has this many channels of one head.
    warps: int
    rows: int = 1
    stages: int = 1


def selective_scan(projected: Tensor, net: Mamba, states: States, batch: Batch) -> Tensor:
    """Runs Mamba-2 on the batch's decodes and chunks, and updates their states. See `Ops.selective_scan`."""
    rows = len(projected)
    decodes = len(batch.decodes)
    kernel_net = _net(net, projected)
    cache = state_cache(states, batch)
    batch_rows = Rows(slots=batch.slots, positions=batch.positions, decode_slots=batch.decodes)
    scanned = projected.new_empty(rows, net.width, dtype=torch.float32)  # Before their norm, these may be huge.
    if decodes:
        tiling = _step_tiling(net)
        launch(
            mamba_step, grid=(net.width // tiling.channels, decodes), num_warps=tiling.warps,
            projected=projected, scanned=scanned, slots=batch.decodes, positions=batch.positions, rows=decodes,
            state_lengths=batch.state_lengths, states_at=states.states_at, inputs_at=states.inputs_at,
            cache=cache, net=kernel_net, CHANNELS=tiling.channels,
        )  # fmt: skip
    if chunks := len(batch.chunks):
        convolved = projected.new_empty(rows, net.conv_width)
        columns = gcd(net.conv_width, CONVOLVED_COLUMNS)
        launch(
            mamba_convolve, grid=(net.conv_width // columns, cdiv(rows, CONVOLVED_ROWS)), num_warps=4,
            projected=projected, convolved=convolved, batch=batch_rows, rows=rows, decodes=decodes,
            inputs_at=states.inputs_at, cache=cache, net=kernel_net, ROWS=CONVOLVED_ROWS, COLUMNS=columns,
        )  # fmt: skip
        tiling = _scan_tiling(net, projected.itemsize)
        launch(
            mamba_scan, grid=(net.width // tiling.channels, min(chunks, SCANS)),
            num_warps=tiling.warps, num_stages=tiling.stages,
            projected=projected, convolved=convolved, scanned=scanned, batch=batch_rows, chunks=batch.chunks,
            most_chunks=chunks, states_at=states.states_at, cache=cache, net=kernel_net,
            TILE=tiling.rows, CHANNELS=tiling.channels,
        )  # fmt: skip

    out = projected.new_empty(rows, net.width)
    padded = next_power_of_2(net.width // net.groups)
    launch(
        mamba_finish, grid=(rows, net.groups), num_warps=min(16, cdiv(padded, NORMED_BY_WARP)),
        projected=projected, scanned=scanned, out=out, batch=batch_rows, rows=rows, decodes=decodes,
        inputs_at=states.inputs_at, cache=cache, net=kernel_net, PADDED=padded,
    )  # fmt: skip
    return out


def _step_tiling(net: Mamba) -> Tiling:
    return Tiling(channels=gcd(net.head_dim, STATE_VALUES // net.state_size), warps=4)


def _scan_tiling(net: Mamba, itemsize: int) -> Tiling:
    """With more rows, or with fewer warps, the scan would spill registers."""
    rows = 32 if itemsize == 2 and net.state_size <= 128 else 16
    return Tiling(channels=gcd(net.head_dim, STATE_VALUES // net.state_size), warps=8, rows=rows, stages=2)


def _net(net: Mamba, projected: Tensor) -> Net:
    return Net(
        conv=net.conv,
        conv_bias=net.conv_bias,
        decay_rates=net.decay_rates,
        step_biases=net.step_biases,
        skip_gains=net.skip_gains,
        gain=net.norm.gain,
        eps=net.norm.eps,
        HEADS=constexpr(net.heads),
        HEAD_DIM=constexpr(net.head_dim),
        GROUPS=constexpr(net.groups),
        STATE_SIZE=constexpr(net.state_size),
        WIDTH=constexpr(net.width),
        CONV_WIDTH=constexpr(net.conv_width),
        KEPT_ROWS=constexpr(net.kept_rows),
        PROJECTED=constexpr(projected.shape[1]),
    )
