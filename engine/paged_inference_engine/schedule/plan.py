"""What the scheduler asks of a runner for one step, and what comes back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..api import Logprob
from .sequence import Sequence

CHUNK_MULTIPLE = 1024  # positions. A GPU attends fastest in a long chunk that starts at a multiple of it


@dataclass(slots=True, kw_only=True)
class Span:
    """Consecutive positions of one sequence, one row of the batch each."""

    seq: Sequence
    epoch: int
    slot: int
    start: int  # for a decode this is an upper bound: the device knows the true position
    rows: int
    samples: int  # its last rows, which each sample a token: 0 or 1 for a chunk, all for a decode
    scored: range = range(0)  # positions whose given token gets a logprob, each from the row before it
    pooled: range = range(0)  # positions whose rows are pooled
    adapter: int = -1

    @property
    def live(self) -> bool:
        return self.epoch == self.seq.epoch


class SharedPrefix(NamedTuple):
    spans: list[Span]  # consecutive decodes
    positions: int  # whole blocks, which all of them hold


@dataclass(frozen=True, slots=True, kw_only=True)
class TableWrite:
    """Entries for a slot's block table, from `index` on."""

    slot: int
    index: int
    blocks: list[int]
    windowed: bool = False  # for the table of the layers that have a window


@dataclass(frozen=True, slots=True, kw_only=True)
class Move:
    """Overwrite whole pages with others, or with zeros."""

    source: list[int] | None
    target: list[int]


@dataclass(slots=True)
class Plan:
    moves: list[Move] = field(default_factory=list)  # done first, in this order
    loads: list[Sequence] = field(default_factory=list)  # admitted now: what they bring goes to their slots
    table_writes: list[TableWrite] = field(default_factory=list)
    decodes: list[Span] = field(default_factory=list)  # the slot's newest token, then drafts; longest first
    chunks: list[Span] = field(default_factory=list)  # tokens that the host loaded
    shared: list[SharedPrefix] = field(default_factory=list)  # a runner may read each just once
    admits: bool = True  # whether more sequences may start in it

    @property
    def spans(self) -> list[Span]:
        return self.decodes + self.chunks


@dataclass(slots=True)
class StepResult:
    """Indexed by output row: the sampling rows of `Plan.spans` in order, then the scoring or pooled rows likewise."""

    tokens: list[int]  # sampling rows only; -1 after a rejected draft
    logprobs: dict[int, Logprob]  # the rows that asked
    pooled: dict[int, list[float]] = field(default_factory=dict)  # by slot
