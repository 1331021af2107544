"""Describes RoPE as numbers: how fast each pair of channels rotates, and how that is scaled to a longer context."""

import math
from dataclasses import dataclass

Frequencies = tuple[float, ...]  # Each pair of rotated channels has one, in radians per position.


@dataclass(frozen=True, slots=True, kw_only=True)
class RopeSpec:
    frequencies: Frequencies
    amplitude: float = 1.0  # It multiplies the cosines and sines.
    original_positions: int  # This is the context before it was stretched.
    long_frequencies: Frequencies | None = None  # LongRoPE uses these if the context that is served is longer.
    query_growth: float = 0.0  # Queries are scaled by 1 + this * ln(1 + position // original_positions).


def plain(base: float, rotary_dim: int) -> Frequencies:
    return tuple(base ** (-channel / rotary_dim) for channel in range(0, rotary_dim, 2))


def stretched(frequencies: Frequencies, factor: float, kept: list[float]) -> Frequencies:
    """Slows each pair down by `factor`, except for the share of it that is `kept`."""
    return tuple(each * (share + (1 - share) / factor) for each, share in zip(frequencies, kept, strict=True))


def kept_by_llama3(frequencies: Frequencies, positions: int, *, fewest: float, most: float) -> list[float]:
    """Returns the share of each frequency that Llama 3's scaling keeps.

    A pair that made `most` rotations in the original context stays, one that made `fewest` stretches, and others blend.
    """
    return [_ramp(positions * frequency / (2 * math.pi), fewest, most) for frequency in frequencies]


def kept_by_yarn(
    base: float, rotary_dim: int, positions: int, *, fewest: float, most: float, whole: bool
) -> list[float]:
    """Returns the share of each frequency that YaRN keeps.

    Unlike Llama 3's, its blend is even in the pairs' numbers. With `whole`, it starts and ends at whole numbers.
    """

    def pair_that_makes(rotations: float) -> float:
        return rotary_dim / 2 * math.log(positions / (2 * math.pi * rotations), base)

    first = pair_that_makes(most)
    last = pair_that_makes(fewest)
    if whole:
        first = math.floor(first)
        last = math.ceil(last)
    return [1 - _ramp(pair, max(first, 0), min(last, rotary_dim - 1)) for pair in range(rotary_dim // 2)]


def _ramp(value: float, low: float, high: float) -> float:
    if value <= low:
        return 0.0
    if value >= high:
        return 1.0
    return (value - low) / (high - low)
