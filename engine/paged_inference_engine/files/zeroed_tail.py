"""Refuses a weights file that has its full length but ends in zeros, as an interrupted download or copy leaves it.

Good files hold zeros too: biases, norms, padding rows, and a projection that starts out as zeros. Those fill whole rows
of one matrix, whereas damage starts anywhere and runs on through whatever follows.
"""

import math
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

from ..api import SetupError
from .safetensors_header import StoredTensor, stored_tensors

SCANNED_BYTES = 2**20  # at a time
SHORTEST_DAMAGE = 4096  # Fewer zero bytes than a disk's block may be chance in a pruned matrix.
SHORTEST_ROW_END = 64  # The same holds for fewer zero bytes than this at the end of a row.
LARGEST_ZERO_SHARE = 0.45  # No padding, and no single projection, takes this share of a file.
OFTEN_ALL_ZEROS = re.compile(r".*(lora_B\.weight|qzeros|zero_point|_bias|token_type_embeddings\.weight)")


def check_tail(path: Path, used_keys: Collection[str]) -> None:
    """Raises `SetupError` if zeros at the end of the file have replaced matrices that the model uses."""
    with path.open("rb") as file:
        zeros_start = _start_of_final_zeros(file)
        file_size = path.stat().st_size
        if file_size - zeros_start < SHORTEST_DAMAGE:
            return
        matrices = [tensor for tensor in stored_tensors(path) if tensor.key in used_keys and len(tensor.shape) > 1]
        zeroed = [matrix for matrix in matrices if _is_suspect(matrix, zeros_start)]
        if not zeroed:
            return
        first = zeroed[0]
        zeroed_bytes = first.end - max(first.start, zeros_start)
        is_large = zeroed_bytes >= LARGEST_ZERO_SHARE * file_size
        if len(zeroed) > 1 or is_large or _cuts_a_row(file, first, zeros_start):
            problem = f"{path} holds only zeros from {first.key} to its end, as a broken download leaves it"
            raise SetupError(f"{problem}: delete it, and download or copy it again")


def _start_of_final_zeros(file: BinaryIO) -> int:
    end = file.seek(0, os.SEEK_END)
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
