"""A request as the queue sees it. Each of its open choices is an `Entry`, queued here or placed with a worker."""

import heapq
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from paged_common.link.messages import Submit, Welcome
from paged_common.link.turns import SMALL_SHARE, Turn, turn
from paged_inference_engine.api import RequestError

from ..generations.choice import Choice
from ..generations.generation import Generation, Unavailable

CRASHES_BEFORE_SOLO = 2
SOLO_CRASHES = 3
COINCIDENCES = 4  # crashes that a choice may wait through. After these, our guess that it had not started is doubted
START_OVERS = 3  # on other weights, after which a request waits for the ones that it has


@dataclass(eq=False, slots=True)
class Entry:
    ticket: "Ticket"
    choice: Choice
    arrival: int | None = None  # that of its request when it was first placed, which it keeps if it comes back
    interrupted: bool = False  # a stream that lost its worker, until it runs again
    # By boot id, the workers lost since it last gained a token, and whether it may have been running there.
    crashes: dict[str, bool] = field(default_factory=dict)

    # While it is placed:
    address: str = ""
    id: str = ""
    number: int = 0  # of its submit on that link
    sent_at: float = 0.0
    solo: bool = False
    accepted: bool = False

    @property
    def turn(self) -> Turn:
        """While it is placed."""
        return self.ticket.turn_of(self, held=len(self.ticket.placed) - 1)

    def submit(self, id: str) -> Submit:
        """What a worker needs to start, or to carry on from where the last one stopped."""
        choice, generation = self.choice, self.ticket.generation
        self.id, self.solo, self.accepted = id, sum(self.crashes.values()) >= CRASHES_BEFORE_SOLO, False
        return Submit(
            id=id,
            tokens=choice.job.tokens + choice.output.tolist(),
            prompt_len=choice.prompt_tokens,
            sampling=choice.sampling,
            score_from=choice.position if choice.position < choice.prompt_tokens else None,
            grammar=choice.job.grammar,
            solo=self.solo,
            group=self.ticket.group,
            priority=generation.terms.priority,
            streamed=generation.terms.streamed,
            interrupted=self.interrupted,
            token_filter=choice.job.token_filter,
            pooling=choice.job.pooling,
            adapter=generation.terms.adapter,
        )

    def blame(self, boot: str, running: bool) -> None:
        """Its worker may have crashed. A solo run is to blame only if its turn had come."""
        self.crashes[boot] = self.accepted if self.solo else running or len(self.crashes) >= COINCIDENCES
        if sum(self.crashes.values()) >= CRASHES_BEFORE_SOLO + SOLO_CRASHES:
            reason = f"this request crashed {SOLO_CRASHES} workers while running alone"
            self.ticket.generation.fail(Unavailable(500, reason))

    def refuse(self, reason: str, param: str) -> None:
        """A worker cannot serve it, and says why in the engine's terms."""
        if param == "grammar":
            param = self.choice.job.grammar_param
            reason = f"{param}: {reason}"
        self.ticket.generation.fail(RequestError(reason, param))


class Ticket:
    def __init__(self, generation: Generation, arrivals: Iterator[int]) -> None:
        self.generation = generation
        self.group = secrets.token_hex(8)  # not the request's id, which clients choose and may repeat
        self.entries: list[Entry] = []
        self.placed: set[Entry] = set()
        self.accepted = False  # some worker has compiled its grammar
        self.adapter = generation.terms.adapter
        self._adapter_identity = ""  # at the worker whose weights its generation has
        self._queue: list[tuple[bool, int, Entry]] = []  # a heap: the interrupted first, then by index
        self._least = 0  # the context that its longest choice needs for one more token
        self._whole: int | None = None  # and for all of its reply, if that has a limit
        self._start_overs = 0
        self._arrivals, self._arrival = arrivals, next(arrivals)
        self._ever_placed = 0

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def first(self) -> Entry:
        return self._queue[0][-1]

    @property
    def turn(self) -> Turn:
        """Of its first queued entry."""
        return self.turn_of(self.first, held=len(self.placed))

    @property
    def may_change_weights(self) -> bool:
        return self._start_overs < START_OVERS

    def suits(self, worker: Welcome) -> bool:
        """Whether that has its adapter. A stream cannot start over, so it keeps to the content that it began with."""
        if self.adapter is None:
            return True
        is_bound = self.generation.terms.streamed and self.generation.weights is not None
        identity = worker.adapters.get(self.adapter)
        return identity == self._adapter_identity if is_bound else identity is not None

    def turn_of(self, entry: Entry, held: int) -> Turn:
        arrival = self._arrival if entry.arrival is None else entry.arrival
        return turn(entry.interrupted, self.generation.terms.priority, held=held, arrival=arrival)

    def need(self, longest_context: int) -> int:
        """The context that a worker must have. A reply that could outgrow them all starts on any, and moves on."""
        return self._whole if self._whole and self._whole <= longest_context else self._least

    def take_on_choices(self) -> None:
        """Queue the generation's present wave."""
        choices = self.generation.choices
        self.entries = [Entry(self, choice) for choice in choices]
        wholes = [c.prompt_tokens + c.sampling.max_tokens for c in choices if c.sampling.max_tokens is not None]
        self._least, self._whole = 0, max(wholes) if len(wholes) == len(choices) else None
        self.enqueue(self.entries)

    def enqueue(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            choice = entry.choice
            self.placed.discard(entry)
            self._least = max(self._least, choice.length + (choice.sampling.max_tokens != 0))
            heapq.heappush(self._queue, (not entry.interrupted, choice.index, entry))
        if not (self.placed or self.generation.started_at):
            self.generation.weights = None

    def place_first(self) -> Entry:
        """After each small share of its choices, a batch goes to the back of the line."""
        entry = heapq.heappop(self._queue)[-1]
        self.placed.add(entry)
        if entry.arrival is None:
            entry.arrival = self._arrival
            self._ever_placed += 1
            if self._ever_placed % SMALL_SHARE == 0:
                self._arrival = next(self._arrivals)
        return entry

    def change_weights(self, worker: Welcome) -> None:
        """With nothing placed. A reply that is not streamed starts over, if the two are known to differ."""
        generation, weights = self.generation, worker.weights_with(self.adapter)
        self._adapter_identity = worker.adapters[self.adapter] if self.adapter else ""
        if generation.weights and not generation.terms.streamed:
            self._start_overs += 1
            self._queue, self._least = [], 0
            generation.start_over()
            self.enqueue(self.entries)
        generation.weights = weights

    def close(self) -> None:
        self.entries, self.placed, self._queue = [], set(), []
