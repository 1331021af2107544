"""Finds the decodes whose contexts start with the same blocks, so that a step reads those once for all of them."""

from bisect import bisect_left
from collections import defaultdict

from .plan import SharedPrefix, Span

SHORTEST = 256  # positions
WORTHWHILE = 16384  # positions that a step must be spared, to pay for the larger graph that it then takes
LEVELS = 4  # of prefixes within prefixes that are looked at


def arrange(decodes: list[Span], block_size: int) -> tuple[list[Span], list[SharedPrefix]]:
    """The decodes with each group together, and the groups by what they save. Both come greatest first."""
    groups = _among(decodes, -(-SHORTEST // block_size) - 1, block_size, LEVELS)
    if _saved(groups) < WORTHWHILE:
        return decodes, []
    grouped = {span.slot for group in groups for span in group.spans}
    alone = [SharedPrefix([span], 0) for span in decodes if span.slot not in grouped]
    ordered = sorted(groups + alone, key=_longest_own, reverse=True)
    groups.sort(key=lambda group: _saved([group]), reverse=True)
    return [span for group in ordered for span in group.spans], groups


def _among(spans: list[Span], block: int, block_size: int, levels: int) -> list[SharedPrefix]:
    """The best groups of those who hold the same block at this index, and so the same KV up to its end."""
    holders = defaultdict(list)
    for span in spans:
        if block < len(blocks := span.seq.blocks):
            holders[blocks[block]].append(span)
    return [group for same in holders.values() if len(same) > 1 for group in _best(same, block, block_size, levels)]


def _best(spans: list[Span], block: int, block_size: int, levels: int) -> list[SharedPrefix]:
    """A sequence joins one group. That is all of these, unless the longer prefixes of some would save more."""
    tables = [span.seq.blocks for span in spans]
    indexes = range(min(map(len, tables)))
    common = bisect_left(indexes, True, block + 1, key=lambda at: any(table[at] != tables[0][at] for table in tables))
    whole = [SharedPrefix(spans, common * block_size)]
    return max(whole, _among(spans, common, block_size, levels - 1), key=_saved) if levels > 1 else whole


def _saved(groups: list[SharedPrefix]) -> int:
    return sum((len(group.spans) - 1) * group.positions for group in groups)


def _longest_own(group: SharedPrefix) -> int:
    return max(span.start for span in group.spans) - group.positions
