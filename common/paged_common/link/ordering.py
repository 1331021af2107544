"""The order in which waiting choices start.

A frontend orders its queue by this rule, and a worker orders by it what all of its frontends have sent.
"""

from typing import NamedTuple

# One request may run this many choices undisturbed. Beyond these it is a batch, which yields slots to others and does
# not go first when it is interrupted.
SMALL_SHARE = 8


class QueueKey(NamedTuple):
    """Sorts waiting choices. The one with the lowest key starts first."""

    can_wait: bool
    priority: int
    held: int  # This many choices of the same request are ahead of it, running or not.
    arrival: int


def queue_key(*, interrupted: bool, priority: int, held: int, arrival: int) -> QueueKey:
    goes_first = interrupted and held < SMALL_SHARE
    return QueueKey(not goes_first, priority, held, arrival)
