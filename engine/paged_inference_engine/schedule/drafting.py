"""Decides how many drafts a step makes, and which sequences get them.

One count serves the whole step. It depends only on the running sequences' own histories and on costs that were measured
beforehand, and never on a clock. A seeded run therefore takes the same steps, and rounds alike, each time.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

LONGEST_PAUSE = 24  # A step with n-gram drafts costs up to 1.5 plain ones, so futile tries then cost about 2%.
ASSUMED_RATE = 0.7  # This share of a new sequence's drafts is expected to be right, as is usual for a trained head.
ASSUMED_TRIES = 2.0  # That assumption weighs as much as so many drafts that were really checked.
FADING = 0.98  # With each token, what earlier drafts showed keeps this much of its weight.


class StepCosts(NamedTuple):
    """Holds the measured time of a step of decodes with drafts, as a multiple of the time without them."""

    sequences: list[int]  # These sizes of batch were measured, in rising order.
    ratios: dict[int, list[float]]  # Each count of drafts has one for each of those sizes.

    def ratio(self, sequences: int, count: int) -> float:
        """Interpolates. A batch that is larger than any that was measured gains nothing by drafts."""
        if sequences > max(self.sequences, default=0):
            return math.inf
        return float(np.interp(sequences, self.sequences, self.ratios[count]))


@dataclass(slots=True)
class DraftHistory:
    """Remembers how one sequence's drafts have fared. Each `length` is the sequence's number of tokens at the time."""

    hits: float = 0.0
    tries: float = 0.0  # A draft that follows a wrong one is never checked, and does not count.
    updated_at: int = 0
    pause: int = 0  # So many tokens pass between tries of n-grams. It grows while they miss.
    resumes_at: int = 0

    def rate(self, length: int) -> float:
        """Estimates the chance that a draft is right. Without news it drifts back, so drafts are tried again."""
        weight = FADING ** (length - self.updated_at)
        return (weight * self.hits + ASSUMED_RATE * ASSUMED_TRIES) / (weight * self.tries + ASSUMED_TRIES)

    def record(self, length: int, *, drafted: int, accepted: int) -> None:
        weight = FADING ** (length - self.updated_at)
        self.hits = weight * self.hits + accepted
        self.tries = weight * self.tries + min(accepted + 1, drafted)
        self.updated_at = length
        if accepted:
            self.pause = 0
            self.resumes_at = 0
        else:
            self.pause = min(2 * self.pause + 2, LONGEST_PAUSE)

    def take_turn(self, length: int) -> bool:
        """Tells whether the pause is over. If it is, the next one starts."""
        if length < self.resumes_at:
            return False
        self.resumes_at = length + self.pause
        return True


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftPolicy:
    counts: tuple[int, ...] = ()  # The drafter can make these numbers of drafts. Without `costs`, there is at most one.
    costs: StepCosts | None = None
    pauses: bool = False  # A sequence whose drafts miss gets none for a while. N-grams match only in some passages.

    def best_count(self, rates: list[float]) -> int:
        """Returns the count that is expected to give most tokens a second, from each sequence's rate of acceptance."""
        assert self.costs
        rate = sum(rates) / len(rates)
        best_count = 0
        best_speed = 1.0
        for count in self.counts:
            expected_tokens = sum(rate**drafts for drafts in range(count + 1))
            speed = expected_tokens / self.costs.ratio(len(rates), count)
            if speed > best_speed:
                best_count = count
                best_speed = speed
        return best_count


class DraftCounters:
    """Counts drafts since the engine's start."""

    def __init__(self, most_drafts: int) -> None:
        self.spans = 0
        self.drafted = 0
        self.accepted_by_position = [0] * most_drafts

    def add(self, *, drafted: int, accepted: int) -> None:
        self.spans += 1
        self.drafted += drafted
        for position in range(accepted):
            self.accepted_by_position[position] += 1
