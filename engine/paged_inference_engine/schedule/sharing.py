"""Finds the decodes whose contexts start with the same blocks, so that a step reads those once for all of them.

It is for models in which some layer keeps every position. That store is the first of `Sequence.held`.
"""

from bisect import bisect_left
from collections import defaultdict

from .plan import SharedPrefix, Span

SHORTEST = 256  # A prefix of fewer positions is not looked for.
WORTHWHILE = 16384  # A step must be spared so many positions, to pay for the larger graph that it then takes.
LEVELS = 4  # Prefixes within prefixes are followed this deep.


def arrange(decodes: list[Span], block_size: int) -> tuple[list[Span], list[SharedPrefix]]:
    """Returns the decodes with each group together and the longest first, and the groups that save most first."""
    last_block = -(-SHORTEST // block_size) - 1
    groups = _groups_among(decodes, block=last_block, block_size=block_size, levels=LEVELS)
    if _saved(groups) < WORTHWHILE:
        return decodes, []
    grouped = {span.slot for group in groups for span in group.spans}
    alone = [SharedPrefix([span], 0) for span in decodes if span.slot not in grouped]
    ordered = sorted(groups + alone, key=_longest_own, reverse=True)
    groups.sort(key=lambda group: _saved([group]), reverse=True)
    return [span for group in ordered for span in group.spans], groups


def _groups_among(spans: list[Span], *, block: int, block_size: int, levels: int) -> list[SharedPrefix]:
    """Groups the spans that hold the same page for this block, and so the same KV up to its end."""
    holders = defaultdict(list)
    for span in spans:
        table = span.seq.held[0].pages
        if block < len(table):
            holders[table[block]].append(span)
    groups = []
    for same in holders.values():
        if len(same) > 1:
            groups += _best_groups(same, block=block, block_size=block_size, levels=levels)
    return groups


def _best_groups(spans: list[Span], *, block: int, block_size: int, levels: int) -> list[SharedPrefix]:
    """Makes one group of these spans, unless the longer prefixes of some would save more. No span joins two groups."""
    common = _common_prefix_length([span.seq.held[0].pages for span in spans], at_least=block + 1)
    whole = [SharedPrefix(spans, common * block_size)]
    if levels == 1:
        return whole
    longer = _groups_among(spans, block=common, block_size=block_size, levels=levels - 1)
    return max(whole, longer, key=_saved)


def _common_prefix_length(tables: list[list[int]], *, at_least: int) -> int:
    """Counts the leading pages that all the tables have in common.

    A page is shared only together with all before it. So tables that have parted never meet again, and bisection works.
    """

    def have_parted(index: int) -> bool:
        return any(table[index] != tables[0][index] for table in tables)

    shortest = min(map(len, tables))
    return bisect_left(range(shortest), True, lo=at_least, key=have_parted)


def _saved(groups: list[SharedPrefix]) -> int:
    return sum((len(group.spans) - 1) * group.positions for group in groups)


def _longest_own(group: SharedPrefix) -> int:
    """Returns the most positions that one of the group's spans has to read beyond the prefix."""
    return max(span.start for span in group.spans) - group.positions
