"""What a frontend and a worker say to each other. `wire.py` turns it into bytes.

A frontend says `Hello` and nothing more until the `Welcome`. Fields travel by name, so a message may gain one that
has a default without a new protocol version.
"""

from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Annotated

from msgspec import Meta, Struct

from paged_inference_engine.api import (
    Fault,
    Finish,
    Info,
    Logprob,
    PoolingParams,
    Questions,
    Sampling,
    SleepLevel,
    SleepTag,
    Stats,
)
from paged_inference_engine.spec.images import Tiling

BEAT_SECONDS = 0.25  # Each side speaks at least this often.
WORKER_SILENCE_SECONDS = 3.0  # After this long a frontend gives up on a worker.
FRONTEND_SILENCE_SECONDS = 4.0  # After this long a worker gives up on a frontend.
REMEMBERED_UNLOADS = 256  # A process that was cut off during more of them could bring back an adapter.

Count = Annotated[int, Meta(ge=0, lt=2**31)]
TokenId = Count
TokenRun = Annotated[tuple[TokenId, ...], Meta(min_length=1)]


# Both sides send the following.


class AdapterLoad(Struct, frozen=True, kw_only=True):
    """Identifies the content that an admin has loaded under a name, and says where a worker can get it."""

    id: str  # This differs for every load.
    name: str
    source: str
    base: str = ""  # The admin says that it is for this model, whatever its own files say.
    digest: str = ""  # It is empty until workers have read the files for the first time.


AdapterChoice = str | AdapterLoad | None  # A name means an adapter that the worker was started with.


class AdapterOrder(Struct, frozen=True, kw_only=True):
    """Holds the last order about one adapter's name."""

    stamp: int
    load: AdapterLoad | None  # None means that it was unloaded.
    is_permanent: bool = False  # It unloads an adapter that workers start with, so it must never be forgotten.

    @property
    def precedence(self) -> tuple[int, str, bool]:
        return self.stamp, self.load.id if self.load else "", self.is_permanent


class WeightsOrder(Struct, frozen=True, kw_only=True, order=True):
    """Names the weights to serve. Until an admin orders any, they are those that each worker was started with."""

    stamp: int = 0
    source: str = ""
    digest: str = ""  # The tensors at `source` must have this.


class SleepOrder(Struct, frozen=True, kw_only=True, order=True):
    """Holds the last order to sleep or to wake."""

    stamp: int = 0
    is_asleep: bool = False
    freed: tuple[SleepTag, ...] = ()  # A sleep that frees nothing only stops the steps.
    level: SleepLevel = 1


class Switches(Struct, frozen=True):
    """Holds what an admin has ordered for one model.

    Every frontend and worker of the model keeps a copy, and tells the others when its copy changes. So an order reaches
    frontends that know nothing of each other, and outlasts any one process. Of two orders, the later stamp wins.
    """

    paused: bool = False
    paused_stamp: int = 0  # This says when `paused` was last set.
    cache_stamp: int = 0  # This says when the prefix cache was last reset.
    adapters: dict[str, AdapterOrder] = {}  # The key is the name.
    weights: WeightsOrder = WeightsOrder()
    sleep: SleepOrder = SleepOrder()

    @property
    def is_halted(self) -> bool:
        return self.paused or self.sleep.is_asleep

    def merged(self, other: "Switches") -> "Switches":
        paused_stamp, paused = max((self.paused_stamp, self.paused), (other.paused_stamp, other.paused))
        return Switches(
            paused=paused,
            paused_stamp=paused_stamp,
            cache_stamp=max(self.cache_stamp, other.cache_stamp),
            adapters=_merged_orders(self.adapters, other.adapters),
            weights=max(self.weights, other.weights),
            sleep=max(self.sleep, other.sleep),
        )


def _merged_orders(ours: dict[str, AdapterOrder], theirs: dict[str, AdapterOrder]) -> dict[str, AdapterOrder]:
    """Keeps the later order for each name. A trainer uses a new name for each version, so old unloads are dropped."""
    merged = dict(ours)
    for name, order in theirs.items():
        if name not in merged or order.precedence > merged[name].precedence:
            merged[name] = order
    unloads = [(order.stamp, name) for name, order in merged.items() if not (order.load or order.is_permanent)]
    for _, name in sorted(unloads)[:-REMEMBERED_UNLOADS]:
        del merged[name]
    return merged


# A frontend sends the following.


class Hello(Struct, frozen=True):
    """Opens a link."""

    is_returning: bool = False  # This frontend's last link was cut, so even a draining worker takes it back.


class Ping(Struct, frozen=True):
    """Tells the worker that the frontend is alive."""


@dataclass(frozen=True)
class ThoughtBudget:
    """Says how many tokens a reply may think for, and how its thoughts begin and end."""

    tokens: Count
    is_open: bool  # The prompt has opened a thought already.
    begin: str  # A reply that starts with this text opens a thought.
    begin_again: str  # A later thought opens when this regex matches the latest text. It is empty if none can.
    ends: tuple[str, ...]  # Each of these texts ends a thought.
    closings: tuple[str, ...]  # The model must write one of these texts when the budget is spent.


@dataclass(frozen=True)
class TokenFilter:
    """Names the tokens to keep out of a reply."""

    allowed: bytes  # These bits are laid out as a `Constraint`'s mask. An empty one allows every token.
    banned: tuple[TokenRun, ...]  # The last token of each run may not follow the rest of it.
    thought_budget: ThoughtBudget | None = None


@dataclass(frozen=True, kw_only=True)
class PlacedImage:
    """Says where an image lies in a prompt, and how to resize it. Its file travels in an `Attach`."""

    start: Count
    end: Count
    digest: bytes  # This is the file's SHA-256.
    tiling: Tiling
    place: str  # An error names it by this path in the request.


class Attach(Struct, frozen=True):
    """Gives the worker one image's file for all choices of a group, until `Detach` or the end of the link."""

    group: str
    digest: bytes
    file: bytes


class Detach(Struct, frozen=True):
    """Says that no further choice of the group will come, so its files can go."""

    group: str


class Submit(Struct, frozen=True):
    """Asks for one choice. A resumed one looks like a new one, with its output so far after the prompt in `tokens`."""

    id: str  # An id is never used again, not even to resume.
    tokens: list[TokenId]
    prompt_len: Count
    sampling: Sampling
    score_from: Count | None = None
    grammar: str | None = None
    token_filter: TokenFilter | None = None
    pooling: PoolingParams | None = None
    questions: Questions | None = None  # A decision model gets these in place of `pooling`.
    images: tuple[PlacedImage, ...] = ()  # Their files have been attached to `group`.
    adapter: AdapterChoice = None  # `Welcome.weights_with` says which ones a worker can serve.
    group: str = ""  # All choices of one request have the same group, and queue as one.
    tenant: str = ""  # Tenants take turns, and share a worker's slots.
    priority: int = 0
    streamed: bool = True  # Someone would see it pause.
    interrupted: bool = False  # It is a stream that was running when it lost its worker.
    solo: bool = False  # It is suspected of crashing workers, and runs alone until it gains a token.


class Abort(Struct, frozen=True):
    """Drops a choice."""

    id: str


class Proceed(Struct, frozen=True):
    """Answers the `Accepted` of a solo run. A crash loses unread messages, and the frontend must know who ran."""

    id: str


class ReadAdapter(Struct, frozen=True):
    """Asks whether the worker can serve an adapter that is about to be loaded. `FilesRead` is the answer."""

    load: AdapterLoad


class AdaptersInUse(Struct, frozen=True):
    """Lists the loads that this frontend still needs, even if their names now stand for something else."""

    load_ids: frozenset[str]


class CheckWeights(Struct, frozen=True, kw_only=True):
    """Asks whether the worker could load the weights that are about to be ordered. `FilesRead` is the answer."""

    id: str
    source: str


class WeightsInUse(Struct, frozen=True, kw_only=True):
    """Says that this frontend has heard an order about weights, and starts no request on any others."""

    stamp: int
    earlier: tuple[WeightsOrder, ...] = ()  # Its open replies began on these, and need them to their end.


# A worker sends the following.


class Condition(Struct, frozen=True, kw_only=True):
    """Says how far a worker has got with the orders about its weights and its sleep."""

    digest: str = ""  # Its weights have this digest. It is empty if they were lost, and could not be read again.
    weights_stamp: int = 0  # It has done all that it can about this order, until any pause or sleep is over.
    weights_problem: str = ""  # This is why it lacks the ordered weights. Only an admin may be told.
    is_asleep: bool = False
    sleep_stamp: int = 0
    sleep_problem: str = ""


class Welcome(Struct, frozen=True):
    """Answers `Hello`, once the worker is warm. It comes again whenever `condition` changes."""

    boot: str  # This differs for every start of a worker.
    pid: int
    model: str
    info: Info
    stats: Stats
    traits: dict[str, str]  # A frontend's model must agree with these.
    weights: str  # This is the model's fingerprint.
    adapters: dict[str, str] = {}  # These are the adapters' digests, by name.
    switches: Switches = Switches()
    condition: Condition = Condition()

    def weights_with(self, adapter: AdapterChoice) -> str | None:
        """Returns the fingerprint of the model with this adapter, or None if the worker lacks the adapter."""
        if not adapter:
            return self.weights
        if isinstance(adapter, AdapterLoad):
            return f"{self.weights}_{adapter.digest}" if self.info.max_lora_rank else None
        if adapter not in self.adapters:
            return None
        return f"{self.weights}_{self.adapters[adapter]}"


class LinkUpdate(Struct, array_like=True, gc=False):
    """Carries an engine's `Update`, and has the same fields in the same order.

    There is one for each token, so it travels without names. It may still gain a field at its end.
    """

    id: str
    index: int
    tokens: list[TokenId]
    logprobs: list[Logprob] | None = None
    finish: Finish | None = None
    cached: Count = 0
    error: str | None = None
    pooled: list[float] | None = None
    fault: Fault | None = None


class Report(Struct, frozen=True):
    """Holds one step's news for this frontend, or a part if it has many logprobs. An empty one is the heartbeat."""

    updates: list[LinkUpdate]
    submits: int  # The stats include this many of the link's submits.
    stats: Stats  # Its counts hold only what no link has been told yet, so that frontends can add them up.
    standby_pid: int = 0  # This process is ready to take over from the worker, unless it is 0.
    takeovers: int = 0  # A worker that has taken over says 1, in its first report only.


COUNTERS = (
    *("preemptions", "prefix_query_tokens", "prefix_hit_tokens"),
    *("drafted_spans", "drafted_tokens", "accepted_tokens"),
    *("host_hit_tokens", "host_saved_bytes", "host_restored_bytes"),
)


def gained_since(earlier: Stats, stats: Stats) -> Stats:
    """Returns the stats with each count reduced to what it has gained, as a `Report` has them."""
    gained = {name: getattr(stats, name) - getattr(earlier, name) for name in COUNTERS}
    by_position = zip_longest(stats.accepted_by_position, earlier.accepted_by_position, fillvalue=0)
    return replace(stats, **gained, accepted_by_position=tuple(now - before for now, before in by_position))


class Accepted(Struct, frozen=True):
    """Says that the engine has a choice.

    It is sent only where that is in doubt: for a grammar, images or a solo run.
    """

    id: str


class Refused(Struct, frozen=True):
    """Says that a choice can never be served, and which field is at fault."""

    id: str
    reason: str
    param: str


class Returned(Struct, frozen=True):
    """Says that the worker has dropped these choices, and that the frontend should submit them again."""

    ids: list[str]
    yielded: bool = False  # Their slots went to requests that were due. Otherwise they made way for a solo run.


class FilesRead(Struct, frozen=True, kw_only=True):
    """Answers `ReadAdapter` or `CheckWeights` with the digest of the files, or with why they cannot be served."""

    id: str
    digest: str = ""
    error: str = ""


class Draining(Struct, frozen=True):
    """Says that the worker exits once every frontend has hung up, or when its --shutdown-timeout has passed.

    Until then it serves this link as before. Only the frontend knows whether another worker could take over.
    """


class Goodbye(Struct, frozen=True):
    """Says that the link is over, and that the worker has not crashed."""

    reason: str
    draining: bool = False


# A worker's step loop acts on these.
Order = (
    Submit | Attach | Detach | Abort | Proceed | Switches | ReadAdapter | AdaptersInUse | CheckWeights | WeightsInUse
)
LinkMessage = Hello | Ping | Order | Welcome | Report | Accepted | Refused | Returned | FilesRead | Draining | Goodbye
