"""Whose turn it is. A frontend orders its queue by this rule, and a worker what all its frontends have sent it."""

from typing import NamedTuple

# The choices that one request may run undisturbed. Beyond these it is a batch, which yields slots to others and does
# not go first when it is interrupted.
SMALL_SHARE = 8


class Turn(NamedTuple):
    """Lower is sooner."""

    can_wait: bool
    priority: int
    held: int  # choices of the same request that are ahead of this one, running or not
    arrival: int


def turn(interrupted: bool, priority: int, *, held: int, arrival: int) -> Turn:
    return Turn(not interrupted or held >= SMALL_SHARE, priority, held, arrival)
