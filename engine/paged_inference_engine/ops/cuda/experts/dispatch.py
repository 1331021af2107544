"""Chooses and launches the kernels for a mixture of experts. Buffers' sizes depend only on the number of rows."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ....spec.activation import halves
from ...records import Experts, Norm
from ...weight import Weight
from ..launch import architecture, constant, launch
from ..matmul.epilogue import Epilogue, finish, result_in
from ..matmul.kernels import describe_weight, multiply
from ..matmul.tilings import Tiling, suits_tma
from ..matmul.weight import Matrix, prepare
from ..pointwise import normalize, normalize_to_fp8
from . import tilings
from .products import Ahead, combine, grouped, one_choice_down, one_row_down, one_row_up
from .routing import Choices, Groups, Routing, group, route, score

COMBINED_COLUMNS = 512  # for each program of `combine`


def moe(
    x: Tensor,
    experts: Experts[Matrix],
    *,
    norm: Norm,
    slots: Tensor | None,
    add_to: Tensor | None,
    latent: Tensor | None = None,
) -> Tensor:
    y = torch.empty_like(x if latent is None else latent) if add_to is None else add_to
    router_is_in_words = experts.router[0].nbytes % 4 == 0
    if len(x) == 1 and router_is_in_words and experts.up.suits_gemv(x.dtype) and experts.down.suits_gemv(x.dtype):
        _moe_one_row(x, experts, norm=norm, latent=latent, result=result_in(y, add_to=add_to))
    else:
        _moe_batch(x, experts, norm=norm, latent=latent, slots=slots, result=result_in(y, add_to=add_to))
    return y


def _moe_one_row(x: Tensor, experts: Experts[Matrix], *, norm: Norm, latent: Tensor | None, result: Epilogue) -> None:
    count = len(experts.router)
    hidden = result.columns
    width = experts.up.outputs // halves(experts.activation)
    routing = _routing(experts)
    chosen = routing.CHOSEN.value
    logits = x.new_empty(1, count, dtype=torch.float32)
    router = prepare(Weight(experts.router), "float")
    scored = result_in(logits, bias=experts.router_bias)
    multiply(x, router, experts.router_norm or norm, scored, tilings.for_one_row_router(router))

    given, gain = (x, norm.gain) if latent is None else (latent, None)
    activated = x.new_empty(chosen, width)
    tiling = tilings.for_one_row_up(experts.up, chosen)
    programs = cdiv(experts.up.outputs, tiling.outputs)
    launch(
        one_row_up, grid=(programs, chosen), num_warps=tiling.warps,
        x=given, logits=logits, weight=experts.up, gain=gain, eps=norm.eps, inputs=hidden,
        ahead=_ahead(experts, chosen, programs),
        result=result_in(activated, bias=experts.up_bias, activation=experts.activation), routing=routing,
        OUTPUTS=tiling.outputs, DEPTH=tiling.depth, STAGES=tiling.stages,
    )  # fmt: skip
    tiling = tilings.for_one_row_down(experts.down, chosen)
    if tiling.splits == 1:
        launch(
            one_row_down, grid=(cdiv(hidden, tiling.outputs),), num_warps=tiling.warps,
            activated=activated, logits=logits, weight=experts.down, bias=experts.down_bias, inputs=width,
            result=result, routing=routing, OUTPUTS=tiling.outputs, DEPTH=tiling.depth, STAGES=tiling.stages,
        )  # fmt: skip
        return
    by_choice = x.new_empty(chosen, hidden, dtype=torch.float32)
    launch(
        one_choice_down, grid=(cdiv(hidden, tiling.outputs), chosen), num_warps=tiling.warps,
        activated=activated, logits=logits, weight=experts.down, bias=experts.down_bias, inputs=width,
        result=result_in(by_choice), routing=routing, OUTPUTS=tiling.outputs, DEPTH=tiling.depth, STAGES=tiling.stages,
    )  # fmt: skip
    finish(by_choice, result)


def _ahead(experts: Experts[Matrix], chosen: int, programs: int) -> Ahead:
    """Divides an expert's bytes among its programs. The pieces are rounded down, so none reaches past its end."""
    fetched = tilings.fetches_ahead(experts, chosen)
    half_bytes = experts.up.codes.nbytes // len(experts.held) // 2
    down_bytes = experts.down.codes.nbytes // len(experts.held)
    return Ahead(
        half_bytes=half_bytes,
        piece_bytes=0 if fetched == "nothing" else half_bytes // programs // 16 * 16,
        down=experts.down.codes,
        down_bytes=down_bytes,
        down_piece_bytes=down_bytes // programs // 16 * 16 if fetched == "both products" else 0,
    )


def _moe_batch(
    x: Tensor, experts: Experts[Matrix], *, norm: Norm, latent: Tensor | None, slots: Tensor | None, result: Epilogue
) -> None:
    normed = normalize(x, norm)
    router_input = normalize(x, experts.router_norm) if experts.router_norm else normed
    count = len(experts.router)
    hidden = result.columns
    routing = _routing(experts)
    pairs = len(x) * routing.CHOSEN.value
    tiling = tilings.for_groups(pairs / count, experts, x.itemsize)
    choices, groups = _route(router_input, experts, slots, routing, tiling.rows)

    activated = x.new_empty(groups.pairs.numel(), experts.up.outputs // halves(experts.activation))
    up_result = result_in(activated, bias=experts.up_bias, activation=experts.activation)
    _multiply(normed if latent is None else latent, experts.up, up_result, groups, routing, tiling, up=True)

    by_pair = x.new_empty(pairs, hidden)
    down_result = result_in(by_pair, bias=experts.down_bias)
    down_tiling = tilings.for_groups_down(tiling, experts.down)
    _multiply(activated, experts.down, down_result, groups, routing, down_tiling, up=False)
    launch(
        combine, grid=(cdiv(hidden, COMBINED_COLUMNS), len(x)), num_warps=2,
        by_pair=by_pair, choices=choices, result=result, routing=routing,
        COLUMNS=COMBINED_COLUMNS,
    )  # fmt: skip


def _route(
    x: Tensor, experts: Experts[Matrix], slots: Tensor | None, routing: Routing, tile_rows: int
) -> tuple[Choices, Groups]:
    rows, hidden = x.shape
    count = len(experts.router)
    tiling = tilings.for_router(rows, count, tile_rows, experts.router.itemsize)
    run = tiling.rows
    runs = cdiv(rows, run)
    pairs = rows * routing.CHOSEN.value
    tiles = pairs // tile_rows + min(len(experts.held), pairs)  # each expert's last tile may be partly empty

    def integers(*shape: int) -> Tensor:
        return x.new_empty(shape, dtype=torch.int32)

    logits = x.new_empty(rows, count, dtype=torch.float32)
    shares = x.new_empty(pairs, dtype=torch.float32)
    choices = Choices(experts=integers(pairs), shares=shares, counts=integers(runs * run, routing.PADDED_EXPERTS.value))
    groups = Groups(used=integers(1), experts=integers(tiles), sizes=integers(tiles), pairs=integers(tiles, tile_rows))
    launch(
        score, grid=(runs, cdiv(count, tiling.outputs)), num_warps=tiling.warps, num_stages=tiling.stages,
        x=x, router=experts.router, bias=experts.router_bias, logits=logits, rows=rows, routing=routing,
        INPUTS=hidden, ROWS=run, OUTPUTS=tiling.outputs, DEPTH=tiling.depth,
    )  # fmt: skip
    launch(
        route, grid=(runs,), num_warps=16 if routing.PADDED_RIVALS.value > 128 else 8,
        logits=logits, slots=slots, rows=rows, choices=choices, routing=routing, RUN=run,
    )  # fmt: skip
    launch(group, grid=(runs,), rows=rows, choices=choices, groups=groups, routing=routing, RUN=run, TILE=tile_rows)
    return choices, groups


def _multiply(
    x: Tensor, weight: Matrix, result: Epilogue, groups: Groups, routing: Routing, tiling: Tiling, *, up: bool
) -> None:
    outputs = weight.outputs
    inputs = x.shape[1]
    x_scales = None
    # TMA is no faster for smaller tiles, and has been timed only on an sm_90.
    by_tma = tiling.rows >= 64 and weight.FORMAT == "float" and architecture() == 90 and suits_tma(weight.codes)
    if weight.is_fp8_in_blocks and weight.multiplies_in_fp8(x.dtype):
        x, x_scales = normalize_to_fp8(x, None)
    across = cdiv(outputs, tiling.outputs) // tiling.series
    launch(
        grouped, grid=(len(groups.experts) * across,),
        num_warps=tiling.warps, num_stages=tiling.stages,
        descriptor=describe_weight(weight.codes, result, tiling) if by_tma else None,
        x=x, x_scales=x_scales, weight=weight, groups=groups, result=result, routing=routing, UP=up,
        INPUTS=inputs, ROWS=tiling.rows, OUTPUTS=tiling.outputs, DEPTH=tiling.depth,
        ACROSS=across, SERIES=tiling.series,
    )  # fmt: skip


def _routing(experts: Experts[Matrix]) -> Routing:
    shared = experts.shared
    sigmoid = experts.sigmoid
    return Routing(
        share_scales=experts.share_scales,
        choice_bias=sigmoid.bias if sigmoid else None,
        EXPERTS=constant(len(experts.router)),
        PADDED_EXPERTS=constant(max(16, next_power_of_2(len(experts.router)))),
        PADDED_RIVALS=constant(max(16, next_power_of_2(len(experts.router) - shared))),
        CHOSEN=constant(experts.chosen + shared),
        PADDED_CHOSEN=constant(next_power_of_2(experts.chosen + shared)),
        RENORMALIZE=constant(experts.renormalize),
        SCALE=constant(experts.scale),
        SHARED=constant(shared),
        ROUTED_SCALE=constant(sigmoid.scale if sigmoid else 1.0),
        GROUPS=constant(sigmoid.groups if sigmoid else 1),
        CHOSEN_GROUPS=constant(sigmoid.chosen_groups if sigmoid else 1),
        FIRST_HELD=constant(experts.held.start),
        HELD=constant(len(experts.held)),
    )
