"""How the experts' products are cut into tiles.

For one row, the candidates are timed on the card. For a batch the tiles follow from the rows that an expert gets.
"""

from math import gcd
from typing import Literal

from triton import cdiv, next_power_of_2

from ...records import Experts
from ..launch import architecture, multiprocessors, shared_memory
from ..matmul.tilings import GemvShape, Tiling, gemv_tilings, suits_tma
from ..matmul.weight import Matrix
from ..tuning import fastest


def for_one_row_router(router: Matrix) -> Tiling:
    """A program reads one expert's row at once. It is not timed, since every rank must sum alike to route alike."""
    depth = min(max(next_power_of_2(router.inputs), 1024), 8192)
    return Tiling("gemv", outputs=1, depth=depth, warps=4)


def for_one_row_up(weight: Matrix, chosen: int) -> Tiling:
    return fastest(("experts up", weight.form, *weight.codes.shape[1:], chosen), lambda: one_row_up_candidates(weight))


def fetches_ahead(experts: Experts[Matrix], chosen: int) -> Literal["nothing", "own rows", "both products"]:
    """Says what the L2 cache fetches once a program of the first product knows its expert."""
    options: list[Literal["nothing", "own rows", "both products"]] = ["nothing"]
    has_equal_halves = experts.up.outputs % 2 == 0
    if has_equal_halves and suits_tma(experts.up.codes) and suits_tma(experts.down.codes):
        options += ["own rows", "both products"]
    return fastest(("experts ahead", experts.up.form, *experts.up.codes.shape[1:], chosen), lambda: options)


def for_one_row_down(weight: Matrix, chosen: int) -> Tiling:
    key = ("experts down", weight.form, *weight.codes.shape[1:], chosen)
    return fastest(key, lambda: one_row_down_candidates(weight, chosen))


def one_row_up_candidates(weight: Matrix) -> list[Tiling]:
    """A program routes before it reads, which one warp does fastest. It then needs deep tiles to hide the latency."""
    if weight.has_four_bits:
        shapes = [GemvShape(outputs, warps=1, stages=stages) for outputs in (8, 4) for stages in (1, 2)]
        return gemv_tilings(weight, [*shapes, GemvShape(outputs=16, warps=1)])
    shapes = [
        GemvShape(outputs=4, warps=1, lanes=2),
        GemvShape(outputs=4, warps=1, lanes=4),
        GemvShape(outputs=4, warps=1, lanes=2, stages=2),
        GemvShape(outputs=2, warps=1, lanes=4),
        GemvShape(outputs=8, warps=1),
        GemvShape(outputs=8, warps=2, lanes=2),
        GemvShape(outputs=4, warps=4),
    ]
    return gemv_tilings(weight, shapes)


def one_row_down_candidates(weight: Matrix, chosen: int) -> list[Tiling]:
    """A program has its outputs' rows of every chosen expert, and its threads are divided among those experts.

    With `splits`, it has only one expert's rows, and another kernel sums over the experts.
    """
    shapes = [
        GemvShape(outputs=4, warps=4),
        GemvShape(outputs=8, warps=4),
        GemvShape(outputs=8, warps=8),
        GemvShape(outputs=4, warps=4, stages=2),
        GemvShape(outputs=8, warps=4, stages=2),
        GemvShape(outputs=4, warps=2, lanes=2),
        GemvShape(outputs=2, warps=1, lanes=4),
        GemvShape(outputs=2, warps=4, lanes=4),
    ]
    together = gemv_tilings(weight, shapes, x_rows=next_power_of_2(chosen))
    if chosen == 1:
        return together
    one_warp = [GemvShape(outputs=8, warps=1), GemvShape(outputs=4, warps=1), GemvShape(outputs=4, warps=1, stages=2)]
    return [*together, *(tiling._replace(splits=chosen) for tiling in gemv_tilings(weight, one_warp))]


def for_groups(rows_each: float, experts: Experts[Matrix], itemsize: int) -> Tiling:
    """Chooses by an expert's mean rows. While memory is the limit, nearly every expert's rows should fit one tile."""
    is_plain = experts.up.FORMAT == experts.down.FORMAT == "float"
    in_blocks = experts.up.is_fp8_in_blocks or experts.down.is_fp8_in_blocks
    if itemsize == 4:
        return Tiling(kernel="grouped", rows=16, outputs=64, depth=32, warps=4, stages=2)
    if rows_each <= 8 and experts.up.has_four_bits and experts.down.has_four_bits:
        return Tiling(kernel="grouped", rows=16, outputs=64, depth=256, warps=4, stages=3)
    if rows_each <= 8:
        return Tiling(kernel="grouped", rows=16, outputs=64, depth=128, warps=4, stages=4)
    if rows_each <= (48 if in_blocks else 24):
        return Tiling(kernel="grouped", rows=32, outputs=64, depth=128, warps=4, stages=4)
    if in_blocks:  # a scale serves 128 inputs
        return Tiling(kernel="grouped", rows=64, outputs=128, depth=128, warps=4, stages=3)
    if rows_each <= 64 or architecture() not in (0, 90):  # other GPUs lack the shared memory for the largest
        return Tiling(kernel="grouped", rows=64, outputs=128, depth=64, warps=4, stages=3)
    return Tiling(kernel="grouped", rows=128, outputs=256 if is_plain else 128, depth=64, warps=8, stages=4)


def for_groups_down(tiling: Tiling, weight: Matrix) -> Tiling:
    """A program whose tile takes hardly more steps than its pipeline has stages would mostly be starting up."""
    is_shallow = cdiv(weight.inputs, tiling.depth) <= tiling.stages + 1
    if is_shallow and weight.is_fp8_in_blocks and tiling.rows == 64 and architecture() in (0, 90):
        return tiling._replace(stages=4, series=gcd(cdiv(weight.outputs, tiling.outputs), 8))
    return tiling


def for_router(rows: int, experts: int, tile_rows: int, itemsize: int) -> Tiling:
    """Returns the tiles of the router's product. Their rows are also the length of a run in `routing.py`."""
    long_run_bytes = 64 * next_power_of_2(experts - 1) * 4  # `route` holds an int32 for each row and routed expert.
    if tile_rows <= 32 or long_run_bytes > shared_memory():
        too_many = cdiv(rows, 16) * cdiv(experts, 16) > multiprocessors()  # of the smallest tiles
        outputs = 64 if too_many and architecture() == 90 else 16
        return Tiling(kernel="grouped", rows=16, outputs=outputs, depth=512 // itemsize, warps=4, stages=4)
    return Tiling(kernel="grouped", rows=64, outputs=64, depth=64, warps=4, stages=4)
