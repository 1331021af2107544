"""Refuses a weights file that has its full length but is partly zeros, as an interrupted download or copy leaves it.

Good files hold zeros too: biases, norms, padding rows, a projection that starts out as zeros, and pruned experts. Those
fill whole rows of one matrix, or whole experts, whereas damage starts anywhere and runs on through whatever follows.
"""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

from ..api import SetupError
from .safetensors_header import StoredTensor, stored_tensors

SCANNED_BYTES = 2**20  # at a time
SHORTEST_DAMAGE = 4096  # Fewer zero bytes than a disk's block may be chance in a pruned matrix.
SHORTEST_ROW_END = 64  # The same holds for fewer zero bytes than this at the end of a row.
LARGEST_ZERO_SHARE = 0.45  # No padding, single projection or pruned expert takes this share of a file.
PROBE_SPACING = 2**22  # Parallel downloads fetch parts of 8 MiB or more, so a probe falls well inside each.
SHORTEST_HOLE = 2**20
ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
OFTEN_ALL_ZEROS = re.compile(r".*(lora_B\.weight|qzeros|zero_point|_bias|token_type_embeddings\.weight)")


def check_not_zeroed(path: Path, used_keys: Collection[str]) -> None:
    """Raises `SetupError` if zeros have replaced part of the matrices that the model uses."""
    matrices = [tensor for tensor in stored_tensors(path) if tensor.key in used_keys and len(tensor.shape) > 1]
    remedy = "as a broken download leaves it: delete it, and download or copy it again"
    with path.open("rb") as file:
        if matrix := _start_of_zeroed_tail(file, matrices, path.stat().st_size):
            raise SetupError(f"{path} holds only zeros from {matrix.key} to its end, {remedy}")
        if matrix := _start_of_hole(file, matrices):
            raise SetupError(f"{path} holds a long run of zeros that starts inside {matrix.key}, {remedy}")


def _start_of_zeroed_tail(file: BinaryIO, matrices: list[StoredTensor], file_size: int) -> StoredTensor | None:
    zeros_start = _start_of_zeros(file, end=file_size)
    zeroed = [matrix for matrix in matrices if _is_suspect(matrix, zeros_start)]
    if not zeroed or file_size - zeros_start < SHORTEST_DAMAGE:
        return None
    first = zeroed[0]
    are_whole_experts = 0 <= first.start - zeros_start < SHORTEST_ROW_END and all(map(_is_expert, zeroed))
    if len(zeroed) > 1 and not are_whole_experts:
        return first
    is_large = zeroed[-1].end - max(first.start, zeros_start) >= LARGEST_ZERO_SHARE * file_size
    return first if is_large or _cuts_a_row(file, first, zeros_start) else None


def _is_expert(matrix: StoredTensor) -> bool:
    return bool(ONE_EXPERT.search(matrix.key))


def _start_of_hole(file: BinaryIO, matrices: list[StoredTensor]) -> StoredTensor | None:
    """Looks for a part that a parallel download has left out. Whole matrices of zeros are legal here."""
    judged_until = 0
    for matrix in matrices:
        first_probe = math.ceil(matrix.start / PROBE_SPACING) * PROBE_SPACING
        for probe in range(first_probe, matrix.end, PROBE_SPACING):
            if not (_are_zeros(file, probe, SHORTEST_DAMAGE) and _are_zeros(file, probe, SHORTEST_HOLE)):
                continue
            is_new_run = probe > judged_until
            judged_until = probe + PROBE_SPACING
            if is_new_run:
                zeros_start = _start_of_zeros(file, end=probe)
                first = next(each for each in matrices if each.end > zeros_start)
                if _cuts_a_row(file, first, zeros_start):
                    return first
    return None


def _are_zeros(file: BinaryIO, start: int, count: int) -> bool:
    file.seek(start)
    return file.read(count) == bytes(count)


def _start_of_zeros(file: BinaryIO, *, end: int) -> int:
    """Returns where the run of zero bytes that reaches `end` starts."""
    while end:
        start = file.seek(max(0, end - SCANNED_BYTES))
        if kept := file.read(end - start).rstrip(b"\0"):
            return start + len(kept)
        end = start
    return 0


def _is_suspect(matrix: StoredTensor, zeros_start: int) -> bool:
    if matrix.start >= zeros_start:
        return not OFTEN_ALL_ZEROS.fullmatch(matrix.key)
    return matrix.end - zeros_start >= SHORTEST_DAMAGE


def _cuts_a_row(file: BinaryIO, matrix: StoredTensor, zeros_start: int) -> bool:
    """Says whether the zeros start inside a row, in columns that the row before has values in."""
    if zeros_start <= matrix.start:
        return False
    row_bytes = matrix.size // math.prod(matrix.shape[:-1])
    rest_of_row = (matrix.end - zeros_start) % row_bytes
    if rest_of_row < SHORTEST_ROW_END:
        return False
    if zeros_start - row_bytes < matrix.start:
        return True
    file.seek(zeros_start - row_bytes)
    return any(file.read(rest_of_row))
