"""Decides how much of a prompt one step prefills. Every running stream waits for that step, so less can be better.

The sizes suit an 8B model on an H100, where a step of decodes takes 6 ms and each row of a prompt adds 0.025.
"""

from .plan import CHUNK_MULTIPLE

SHORT_PROMPT = 1024  # A prompt is short if it has at most this many tokens left.
SMOOTH_ROWS = 512  # So many rows in a step, streams included, about double its time.
CROWD = 48  # So many streams are a crowd.
CROWDED_ROWS = 5 * CHUNK_MULTIPLE
BACKLOG = 8  # With so many requests waiting, only the rate of prefill counts.


def paced_rows(left: int, *, streams: int, waiting: int, follows: bool) -> int:
    """Returns the most rows that a prompt may take. `follows` says that the step has another prompt already.

    A few streams get a short prompt, or a long one's short rest, in pieces that they hardly notice. A long one would
    make them stutter for long in any pieces, so they wait for it at once. In a crowd such waits are common, and it is
    their length that counts.
    """
    if not streams or waiting >= BACKLOG:
        return left
    if follows and left > SHORT_PROMPT:  # It would hold up the first token of the one before.
        return 0
    if streams >= CROWD:
        return min(left, CROWDED_ROWS)
    if left <= SHORT_PROMPT and not (follows or waiting):
        return min(left, SMOOTH_ROWS - streams)
    return left


def aligned_end(start: int, end: int, length: int) -> int:
    """Moves the end of a long chunk back to where the next one starts best, if that one is long too."""
    both_are_long = min(end - start, length - end) >= 4 * CHUNK_MULTIPLE
    return end - end % CHUNK_MULTIPLE if both_are_long else end
