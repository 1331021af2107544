"""How much of a prompt one step reads. Every running stream waits for that step, so less can be better than all.

The sizes suit an 8B model on an H100, where a step of decodes takes 6 ms and each row of a prompt adds 0.025.
"""

from .plan import CHUNK_MULTIPLE

SHORT_PROMPT = 1024  # tokens left to read
SMOOTH_ROWS = 512  # in a step, with one for each stream. They about double its time
CROWD = 48  # streams
CROWDED_ROWS = 5 * CHUNK_MULTIPLE
BACKLOG = 8  # waiting requests. From here on, only the rate of reading counts


def paced_rows(left: int, *, streams: int, waiting: int, follows: bool) -> int:
    """The most that a prompt may take, with so many requests `waiting` behind it. It `follows` any in the same step.

    A few streams get a short prompt, or a long one's short rest, in pieces that they hardly notice. A long one would
    make them stutter for long in any pieces, so they wait for it at once. In a crowd such waits are common, and it is
    their length that counts.
    """
    if not streams or waiting >= BACKLOG:
        return left
    if follows and left > SHORT_PROMPT:  # it would hold up the first token of the one before
        return 0
    if streams >= CROWD:
        return min(left, CROWDED_ROWS)
    if left <= SHORT_PROMPT and not (follows or waiting):
        return min(left, SMOOTH_ROWS - streams)
    return left


def aligned_end(start: int, end: int, length: int) -> int:
    """A long chunk ends where the next one starts best, if that is long too."""
    return end - end % CHUNK_MULTIPLE if min(end - start, length - end) >= 4 * CHUNK_MULTIPLE else end
