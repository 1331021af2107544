"""Has the L2 cache fetch the start of each row of a weight, while a product of a few rows waits for its input.

Between two products lie small kernels, such as a norm, during which the memory would otherwise be idle.
"""

import triton
import triton.language as tl

from .tilings import Tiling

THREADS = tl.constexpr(128)  # A tile's rows are cut into so many pieces in all, so that no two threads fetch the same.
LEAST_PIECE = 64  # bytes


def piece_bytes(tiling: Tiling, *, weight_rows: int, splits: int = 1) -> int:
    """Divides `tiling.ahead` among the pieces of all programs. The result is 0 if they would be too small."""
    pieces = weight_rows * splits * max(1, THREADS.value // tiling.outputs)
    return tiling.ahead // pieces // LEAST_PIECE * LEAST_PIECE


@triton.jit
def prefetch_rows(codes, weight_rows, row_bytes, first_byte, piece):
    """Fetches pieces of `piece` bytes from `first_byte` of each row on, but nothing past a row's end."""
    PIECES: tl.constexpr = max(1, THREADS // weight_rows.shape[0])
    at = first_byte + tl.arange(0, PIECES)[None, :] * piece
    starts = codes.to(tl.pointer_type(tl.int8)) + weight_rows[:, None].to(tl.int64) * row_bytes + at
    tl.inline_asm_elementwise(
        """{ .reg .pred has_bytes;
        setp.gt.s32 has_bytes, $2, 0;
        @has_bytes cp.async.bulk.prefetch.L2.global [$1], $2;
        mov.u32 $0, 0; }""",
        "=r,l,r", [starts.to(tl.int64), tl.minimum(piece, row_bytes - at)], dtype=tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
