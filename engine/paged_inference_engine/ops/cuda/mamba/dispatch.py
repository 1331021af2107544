"""Chooses and launches Mamba-2's kernels for a batch. Their tiles are the fastest that were found on an H200."""

from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ...records import CONV_HISTORY, Batch, Mamba, States
from ..launch import constant, launch
from ..states import Rows, state_cache
from .decode import Prepared, mamba_prepare, mamba_step
from .finish import mamba_finish
from .inputs import Net
from .prefill import mamba_convolve, mamba_scan

PREPARED_COLUMNS = 512  # Each program of `mamba_prepare` takes this many.
CONVOLVED_ROWS = 16  # Each program of the chunks' convolution takes this many rows,
CONVOLVED_COLUMNS = 128  # and up to this many columns.
SCANS = 16  # This many chunks are scanned at once.
STEPPED_VALUES = 2048  # A program of the step holds up to this much of a head's state in its registers,
SCANNED_VALUES = 4096  # and one of the scan this much, unless it has a tiling of its own.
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
        _scan_decodes(projected, scanned, net, states, batch)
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


def _scan_decodes(projected: Tensor, scanned: Tensor, net: Mamba, states: States, batch: Batch) -> None:
    decodes = len(batch.decodes)
    slots = len(batch.state_lengths)
    most_missed = states.recent - CONV_HISTORY
    width = net.kept_rows * net.state_size
    prepared = Prepared(
        tokens=scanned.new_empty(slots * most_missed + decodes, width),
        SLOTS=constant(slots),
        MOST_MISSED=constant(most_missed),
    )
    common = {
        "prepared": prepared,
        "slots": batch.decodes,
        "positions": batch.positions,
        "state_lengths": batch.state_lengths,
        "cache": state_cache(states, batch),
        "net": _net(net, projected),
    }
    launch(
        mamba_prepare, grid=(cdiv(width, PREPARED_COLUMNS), decodes, 1 + most_missed), num_warps=4,
        projected=projected, inputs_at=states.inputs_at, COLUMNS=PREPARED_COLUMNS, **common,
    )  # fmt: skip
    tiling = _step_tiling(net)
    launch(
        mamba_step, grid=(net.width // tiling.channels, decodes), num_warps=tiling.warps,
        scanned=scanned, rows=decodes, states_at=states.states_at, CHANNELS=tiling.channels, **common,
    )  # fmt: skip


def _step_tiling(net: Mamba) -> Tiling:
    """With more than one warp, Triton would keep the state in two layouts, and sum it through shared memory."""
    return Tiling(channels=gcd(net.head_dim, STEPPED_VALUES // net.state_size), warps=1)


def _scan_tiling(net: Mamba, itemsize: int) -> Tiling:
    """The fastest instructions take 64 channels for four warps. Other sizes need eight, or they spill registers."""
    if itemsize == 2 and net.state_size <= 128 and net.head_dim % 64 == 0:
        return Tiling(channels=64, warps=4, rows=32, stages=3)
    rows = 32 if itemsize == 2 and net.state_size <= 128 else 16
    return Tiling(channels=gcd(net.head_dim, SCANNED_VALUES // net.state_size), warps=8, rows=rows, stages=2)


def _net(net: Mamba, projected: Tensor) -> Net:
    return Net(
        conv=net.conv,
        conv_bias=net.conv_bias,
        decay_rates=net.decay_rates,
        step_biases=net.step_biases,
        skip_gains=net.skip_gains,
        gain=net.norm.gain,
        eps=net.norm.eps,
        HEADS=constant(net.heads),
        HEAD_DIM=constant(net.head_dim),
        GROUPS=constant(net.groups),
        STATE_SIZE=constant(net.state_size),
        WIDTH=constant(net.width),
        CONV_WIDTH=constant(net.conv_width),
        KEPT_ROWS=constant(net.kept_rows),
        PROJECTED=constant(projected.shape[1]),
    )
