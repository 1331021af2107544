"""Runs a page's Python blocks one after another in a process of their own, as if they were typed at one prompt."""

import io
import os
from contextlib import redirect_stdout

_NAMES = {"__name__": "__main__"}


def set_up(folder, variables):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)


def run(source, place):
    """Returns what the block printed."""
    with redirect_stdout(io.StringIO()) as printed:
        exec(compile(source, place, "exec"), _NAMES)
    return printed.getvalue()
