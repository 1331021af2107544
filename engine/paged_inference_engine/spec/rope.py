"""RoPE as numbers: how fast each pair of channels turns, and the ways of stretching that to a longer context."""

import math
from dataclasses import dataclass

Frequencies = tuple[float, ...]  # radians per position, for each pair of channels that turns


@dataclass(frozen=True, slots=True, kw_only=True)
class RopeSpec:
    frequencies: Frequencies
    amplitude: float = 1.0  # of the cosines and sines
    original_positions: int  # the context before it was stretched
    long_frequencies: Frequencies | None = None  # LongRoPE: they replace the others if the context served is longer
    query_growth: float = 0.0  # queries are scaled by 1 + this * ln(1 + position // original_positions)


def plain(base: float, turned: int) -> Frequencies:
    return tuple(base ** (-channel / turned) for channel in range(0, turned, 2))


def stretched(frequencies: Frequencies, factor: float, kept: list[float]) -> Frequencies:
    """Slow each pair down by `factor`, except for the share of it that is `kept`."""
    return tuple(each * (share + (1 - share) / factor) for each, share in zip(frequencies, kept, strict=True))


def kept_by_llama3(frequencies: Frequencies, positions: int, *, fewest: float, most: float) -> list[float]:
    """Pairs that made `most` turns in the original context stay, those that made `fewest` stretch, the rest blend."""
    return [_ramp(positions * frequency / (2 * math.pi), fewest, most) for frequency in frequencies]


def kept_by_yarn(base: float, turned: int, positions: int, *, fewest: float, most: float, whole: bool) -> list[float]:
    """As Llama 3, but the blend is even in the pairs' numbers. With `whole` it starts and ends at whole numbers."""

    def pair_that_makes(turns: float) -> float:
        return turned / 2 * math.log(positions / (2 * math.pi * turns), base)

    first, last = pair_that_makes(most), pair_that_makes(fewest)
    if whole:
        first, last = math.floor(first), math.ceil(last)
    return [1 - _ramp(pair, max(first, 0), min(last, turned - 1)) for pair in range(turned // 2)]


def _ramp(value: float, low: float, high: float) -> float:
    return 0.0 if value <= low else 1.0 if value >= high else (value - low) / (high - low)
