"""Which worker gets a request: the least loaded, with a head start for one that has probably cached its prompt."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from itertools import takewhile

from paged_common.link.messages import AdapterChoice

from ..generations.choice import Choice
from .remote import Remote
from .ticket import Assignment

HASHED_TOKENS = 32  # A prompt has one hash for each run of this many tokens.
PREFIX_WORTH = 4  # A worker that has seen the whole prompt may have this many more requests and still be chosen.
REMEMBERED_HASHES = 2**15  # For each worker, these cover a million tokens in about 5 MB.


def choose(remotes: Sequence[Remote], assignment: Assignment) -> Remote:
    if len(remotes) == 1:
        return remotes[0]
    choice = assignment.choice
    hashes = _prefix_hashes(choice, assignment.ticket.adapter)
    most_slots = max(remote.workload.slots for remote in remotes)

    def cost(remote: Remote) -> tuple[float, int]:
        workload = remote.workload
        load = workload.load * most_slots / workload.slots  # This compares workers as if all were of one size.
        seen_hashes = sum(1 for _ in takewhile(remote.prefixes.__contains__, hashes))
        seen_share = seen_hashes * HASHED_TOKENS / choice.prompt_tokens
        return load - PREFIX_WORTH * seen_share, workload.sent

    best = min(remotes, key=cost)
    _remember(best.prefixes, hashes)
    return best


def _remember(lru: OrderedDict[int, None], hashes: list[int]) -> None:
    """Marks a prompt's hashes as just used. The first is marked last, so that a prompt is forgotten from its end."""
    for prefix_hash in reversed(hashes):
        lru[prefix_hash] = None
        lru.move_to_end(prefix_hash)
    while len(lru) > REMEMBERED_HASHES:
        lru.popitem(last=False)


def _prefix_hashes(choice: Choice, adapter: AdapterChoice) -> list[int]:
    """Hashes ever longer prefixes of the prompt. A collision costs only a cache miss, so Python's own hash will do."""
    if not choice.sampling.use_prefix_cache:
        return []
    tokens = choice.job.tokens
    chain = hash((choice.sampling.cache_salt, adapter))
    images_by_run = defaultdict(list)  # All images have the same tokens, so each enters the run in which it starts.
    for image in choice.job.images:
        images_by_run[image.start // HASHED_TOKENS].append(image.digest)
    hashes = []
    for run, end in enumerate(range(HASHED_TOKENS, len(tokens) + 1, HASHED_TOKENS)):
        chain = hash((chain, *tokens[end - HASHED_TOKENS : end], *images_by_run.get(run, ())))
        hashes.append(chain)
    return hashes
