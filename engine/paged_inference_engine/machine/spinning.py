"""Sets how long torch's idle CPU threads spin, which it reads from the environment once, as it loads.

By default they spin 30 times as long. Beside any other busy process that starves the thread they wait for: on two
cores, two workers of a 360M model had not loaded after 90 s.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

VARIABLE = "GOMP_SPINCOUNT"
SPINS = "10000"


@contextmanager
def brief_spinning() -> Iterator[None]:
    """Sets the variable while torch loads, or a process that loads it starts. The user's own value wins."""
    if VARIABLE in os.environ:
        yield
        return
    os.environ[VARIABLE] = SPINS
    try:
        yield
    finally:
        os.environ.pop(VARIABLE, None)
