"""A `Constraint`'s mask as an array, in which token `t` is bit `t % 8` of byte `t // 8`."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint8]


def pack(allowed: NDArray[np.bool_]) -> Bits:
    return np.packbits(allowed, bitorder="little")


def from_mask(mask: bytes, size: int) -> Bits:
    """Cuts or pads a mask to `size` bytes. The padding allows nothing."""
    return np.frombuffer(mask[:size].ljust(size, b"\0"), np.uint8)


def only(tokens: Iterable[int], vocab_size: int) -> Bits:
    allowed = np.zeros(vocab_size, bool)
    allowed[[token for token in tokens if token < vocab_size]] = True
    return pack(allowed)


def without(bits: Bits, tokens: Iterable[int]) -> Bits:
    left = bytearray(bits.data)
    for token in tokens:
        left[token // 8] &= ~(1 << token % 8)
    return np.frombuffer(left, np.uint8)


def both(bits: Bits, mask: bytes | None) -> Bits:
    """Allows the tokens that both allow. A mask that is None allows every token."""
    return bits if mask is None else bits & from_mask(mask, len(bits))
