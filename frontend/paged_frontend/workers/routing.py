"""Which worker gets a request: the least loaded, with a head start for one that has probably cached its prompt."""

from collections.abc import Sequence
from itertools import islice, takewhile

from ..generations.choice import Choice
from .remote import Remote
from .ticket import Entry

PIECE_TOKENS = 32
PREFIX_WORTH = 4  # a worker that has seen the whole prompt may have this many more requests and still be chosen
REMEMBERED_PIECES = 2**15  # for each worker: a million tokens, in about 3 MB


def choose(remotes: Sequence[Remote], entry: Entry) -> Remote:
    if len(remotes) == 1:
        return remotes[0]
    choice, most_slots = entry.choice, max(remote.slots for remote in remotes)
    prefixes = _prefix_hashes(choice, entry.ticket.adapter)

    def cost(remote: Remote) -> tuple[float, int]:
        seen = sum(1 for _ in takewhile(remote.prefixes.__contains__, prefixes))
        load = remote.load * most_slots / remote.slots  # as if all were of one size
        return load - PREFIX_WORTH * seen * PIECE_TOKENS / choice.prompt_tokens, remote.sent

    best = min(remotes, key=cost)
    for prefix in reversed(prefixes):  # so that a prompt is forgotten from its end
        best.prefixes[prefix] = best.prefixes.pop(prefix, None)
    for prefix in list(islice(best.prefixes, max(len(best.prefixes) - REMEMBERED_PIECES, 0))):
        del best.prefixes[prefix]
    return best


def _prefix_hashes(choice: Choice, adapter: str | None) -> list[int]:
    """A collision costs only a cache miss, so Python's own hash will do."""
    if not choice.sampling.use_prefix_cache:
        return []
    chain = hash((choice.sampling.cache_salt, adapter))
    ends = range(PIECE_TOKENS, len(choice.job.tokens) + 1, PIECE_TOKENS)
    return [chain := hash((chain, *choice.job.tokens[end - PIECE_TOKENS : end])) for end in ends]
