"""What a frontend and a worker say to each other. `wire.py` turns it into bytes.

A frontend says `Hello` and nothing more until the `Welcome`. Fields travel by name, so a message may gain one that
has a default without a new protocol version.
"""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from paged_inference_engine.api import Count, Finish, Info, Logprob, Pooling, Sampling, Stats, TokenId, Update

BEAT_SECONDS = 0.25  # each side speaks at least this often
WORKER_SILENCE_SECONDS = 3.0  # a frontend gives up on a worker
FRONTEND_SILENCE_SECONDS = 4.0  # a worker gives up on a frontend

TokenRun = Annotated[tuple[TokenId, ...], Field(min_length=1)]


# From a frontend.


@dataclass(frozen=True)
class Hello:
    pass


@dataclass(frozen=True)
class Ping:
    pass


@dataclass(frozen=True)
class ThoughtBudget:
    """Says how many tokens a reply may think for, and how its thoughts begin and end."""

    tokens: Count
    is_open: bool  # The prompt has opened a thought already.
    begin: str  # A reply that starts with this text opens a thought.
    begin_again: str  # This text opens a thought anywhere later. It is empty if a reply has only one.
    ends: tuple[str, ...]  # Each of these texts ends a thought.
    closings: tuple[str, ...]  # The model must write one of these texts when the budget is spent.


@dataclass(frozen=True)
class TokenFilter:
    """Tokens to keep out of a reply."""

    allowed: bytes  # as a `Constraint`'s mask. Empty allows all
    banned: tuple[TokenRun, ...]  # the last token of each may not follow the rest of it
    thought_budget: ThoughtBudget | None = None


@dataclass(frozen=True)
class Submit:
    """New and resumed requests look alike: `tokens` is the prompt, then whatever was generated so far."""

    id: str  # never reused, not even to resume
    tokens: list[TokenId]
    prompt_len: Count
    sampling: Sampling
    score_from: Count | None = None
    grammar: str | None = None
    solo: bool = False  # suspected of crashing workers: run it alone until it gains a token
    group: str = ""  # the same for all choices of one HTTP request, which take their turns as one
    priority: int = 0
    streamed: bool = True  # someone would see it pause
    interrupted: bool = False  # a stream that was running when it lost its worker
    token_filter: TokenFilter | None = None
    pooling: Pooling | None = None
    adapter: str | None = None  # only for a worker that has it among its `adapters`


@dataclass(frozen=True)
class Abort:
    id: str


@dataclass(frozen=True)
class Proceed:
    """Answers the `Accepted` of a solo run: a crash loses unread messages, and the frontend must know who ran."""

    id: str


# From a worker.


@dataclass(frozen=True)
class Welcome:
    boot: str  # differs for every start of a worker
    pid: int
    model: str
    info: Info
    stats: Stats
    traits: dict[str, str]  # what a frontend's model must have in common with its own
    weights: str  # their identity
    adapters: dict[str, str] = field(default_factory=dict)  # the identity of each, by name

    def weights_with(self, adapter: str | None) -> str:
        """The identity of all that would answer."""
        return f"{self.weights}_{self.adapters[adapter]}" if adapter else self.weights


# A plain tuple is checked without calling Python, which counts at one row per token.
Row = tuple[str, int, list[TokenId], list[Logprob] | None, Finish | None, int, str | None, list[float] | None]


def row_of(update: Update) -> Row:
    return update[:8]


@dataclass(frozen=True)
class Report:
    """One step's news for this frontend, or a part if it has many logprobs. With no rows, it is the heartbeat."""

    rows: list[Row]
    submits: int  # how many of this link's submits the stats include
    stats: Stats  # its `COUNTERS` hold only what no link has been told yet, so frontends can add them up


COUNTERS = ("preemptions", "prefix_query_tokens", "prefix_hit_tokens", "drafted_tokens", "accepted_tokens")


@dataclass(frozen=True)
class Accepted:
    """The engine has it. Sent only where that is in doubt: for a grammar, and for a solo run."""

    id: str


@dataclass(frozen=True)
class Refused:
    id: str
    reason: str
    param: str


@dataclass(frozen=True)
class Returned:
    """The worker has dropped these. Submit them again."""

    ids: list[str]
    yielded: bool = False  # their slots went to requests whose turn it was. Otherwise they made way for a solo run


@dataclass(frozen=True)
class Goodbye:
    """The link is over, and the worker has not crashed."""

    reason: str
    draining: bool = False


LinkMessage = Hello | Ping | Submit | Abort | Proceed | Welcome | Report | Accepted | Refused | Returned | Goodbye
