"""How long torch's idle CPU threads spin, which it reads from the environment once, as it loads.

By default they spin 30 times as long. Beside any other busy process that starves the thread they wait for: on two
cores, two workers of a 360M model had not loaded after 90 s.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

VARIABLE, SPINS = "GOMP_SPINCOUNT", "10000"


@contextmanager
def brief_spinning() -> Iterator[None]:
    """Load torch, or start a process that does, inside it. The user's own value wins, and nothing is left behind."""
    if VARIABLE in os.environ:
        yield
        return
    os.environ[VARIABLE] = SPINS
    try:
        yield
    finally:
        os.environ.pop(VARIABLE, None)
