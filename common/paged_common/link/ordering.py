"""The order in which waiting choices start.

A frontend orders its queue by this rule, and a worker orders by it what all of its frontends have sent.
"""

from collections import Counter
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# One request may run this many choices undisturbed. Beyond these it is a batch, which yields slots to others and does
# not go first when it is interrupted.
SMALL_SHARE = 8


class QueueKey(NamedTuple):
    """Sorts the waiting choices of one tenant. The one with the lowest key starts first."""

    can_wait: bool
    priority: int
    held: int  # This many choices of the same request are ahead of it, running or not.
    arrival: int


class Turn(NamedTuple):
    """Sorts the choices of different tenants. At equal urgency, the tenant that holds fewer goes first."""

    can_wait: bool
    priority: int
    held: int  # This many choices of the same tenant are ahead of it, running or not.


def queue_key(*, interrupted: bool, priority: int, held: int, arrival: int) -> QueueKey:
    goes_first = interrupted and held < SMALL_SHARE
    return QueueKey(not goes_first, priority, held, arrival)


def turn_of(key: QueueKey, tenant_holds: int) -> Turn:
    return Turn(key.can_wait, key.priority, tenant_holds)


def starting_order(waiting: Iterable[tuple[T, QueueKey, str]], running: Counter[str]) -> list[T]:
    """Orders choices, each given with its key and its tenant. `running` counts each tenant's running choices."""
    by_key = sorted(waiting, key=itemgetter(1))
    if len({tenant for _, _, tenant in by_key}) == 1:  # A worker runs this between steps, and usually for one tenant.
        return [choice for choice, _, _ in by_key]
    held = running.copy()
    turns: list[tuple[Turn, T]] = []
    for choice, key, tenant in by_key:
        turns.append((turn_of(key, held[tenant]), choice))
        held[tenant] += 1
    turns.sort(key=itemgetter(0))
    return [choice for _, choice in turns]
