"""These records say what the scheduler asks of a runner for one step, and what comes back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..api import Adapter, Logprob
from .sequence import Sequence
from .tiles import TileWork

CHUNK_MULTIPLE = 1024  # A GPU attends fastest in a long chunk that starts at a multiple of this position.

# A slot with a constraint has the allowed tokens of each sampling row. A row past the list's end gives no token.
Masks = dict[int, list[bytes | None]]


@dataclass(slots=True, kw_only=True)
class Span:
    """A span is consecutive positions of one sequence. Each of them is one row of the batch."""

    seq: Sequence
    epoch: int
    slot: int
    start: int  # For a decode this is an upper bound, since only the device knows the true position.
    rows: int
    samples: int  # So many of its last rows each sample a token: none or one of a chunk, and all of a decode.
    scored: range = range(0)  # The given tokens at these positions get a logprob, each from the row before it.
    pooled: range = range(0)  # The rows of these positions are pooled.
    adapter: int = -1  # This is the place of its LoRA adapter, if it has one.

    @property
    def live(self) -> bool:
        """Tells whether the sequence has kept running since the span was planned."""
        return self.epoch == self.seq.epoch


class SharedPrefix(NamedTuple):
    spans: list[Span]  # These are consecutive decodes.
    positions: int  # All of them hold the same pages for so many positions, which are whole blocks.


@dataclass(frozen=True, slots=True, kw_only=True)
class TableWrite:
    """Puts page numbers into a slot's table for one store, from the column `index` on."""

    slot: int
    store: int  # This is an index into `Geometry.stores`.
    index: int
    pages: list[int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Move:
    """Overwrites whole pages with others, or with zeros if it has no source."""

    source: list[int] | None
    target: list[int]


class HostPage(NamedTuple):
    """Says where a page lies in host memory."""

    segment: int
    place: int  # This is its index in that segment.
    stamp: int  # Its label had this stamp when it was found.


@dataclass(frozen=True, slots=True, kw_only=True)
class Transfer:
    """Copies whole pages to host memory or back, in the background. It may outlast any number of steps."""

    number: int  # Transfers finish in the order of these.
    is_save: bool
    pages: list[int]
    host_pages: list[HostPage]


class Upload(NamedTuple):
    """Copies an adapter from host memory to one of the device's places."""

    place: int
    adapter: Adapter


@dataclass(slots=True)
class Plan:
    moves: list[Move] = field(default_factory=list)  # These are done first, in this order.
    transfers: list[Transfer] = field(default_factory=list)  # These start once the moves are done.
    uploads: list[Upload] = field(default_factory=list)
    loads: list[Sequence] = field(default_factory=list)  # These start now, so their tokens go to their slots.
    table_writes: list[TableWrite] = field(default_factory=list)
    decodes: list[Span] = field(default_factory=list)  # Each is a slot's newest token, and then any drafts.
    drafts: int = 0  # So many are made for each decode with several rows, though it may check fewer.
    chunks: list[Span] = field(default_factory=list)  # Each prefills tokens that the host loaded.
    image_tiles: list[TileWork] = field(default_factory=list)  # The tower works on these before the forward pass.
    slots_with_tiles: list[int] = field(default_factory=list)  # If it has any work, these slots have more to come.
    shared: list[SharedPrefix] = field(default_factory=list)  # A runner may read each of these just once.
    admits: bool = True  # More sequences may still start in this step.

    @property
    def spans(self) -> list[Span]:
        return self.decodes + self.chunks


@dataclass(slots=True)
class StepResult:
    """Holds a step's results by output row. The sampling rows of `Plan.spans` come first, then the scoring rows.

    Logprobs and pooled values are as the model computed them, so they may be NaN.
    """

    tokens: list[int]  # Each sampling row has a token, or one of the negative numbers of `spec.tokens`.
    logprobs: dict[int, Logprob]  # Only the rows that asked have one.
    pooled: dict[int, list[float]] = field(default_factory=dict)  # The key is the slot.
    # These rows of the batch, in order, had a hidden state that was not finite. Only those of chunks mean anything.
    overflowed: list[int] = field(default_factory=list)
    transferred: int = 0  # The transfers up to this number have finished.
