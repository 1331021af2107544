"""A request as the queue sees it. Each of its open choices has an `Assignment`, queued here or placed with a worker."""

import heapq
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec import structs

from paged_common.link.messages import AdapterChoice, Submit
from paged_common.link.ordering import SMALL_SHARE, QueueKey, queue_key
from paged_inference_engine.api import RequestError

from ..generations.choice import Choice
from ..generations.generation import Generation, Unavailable

CRASHES_BEFORE_SOLO = 2
SOLO_CRASHES = 3
COINCIDENCES = 4  # A choice may wait through this many crashes. Then our guess that it had not started is doubted.
START_OVERS = 3  # A request starts over on other weights this often, and then waits for the ones that it has.


@dataclass(eq=False, slots=True)
class Assignment:
    """Says where one choice is, and what has happened to it at workers."""

    ticket: "Ticket"
    choice: Choice
    arrival: int | None = None  # It takes its request's arrival when it is first placed, and keeps that.
    interrupted: bool = False  # It is a stream that has lost its worker, and is not yet running again.
    # These are the workers lost since it last gained a token, by boot id, and whether it may have been running there.
    crashes: dict[str, bool] = field(default_factory=dict)

    # The rest have a meaning only while it is placed.
    address: str = ""
    id: str = ""
    number: int = 0  # Its submit had this place among those on the link.
    sent_at: float = 0.0
    solo: bool = False
    accepted: bool = False

    @property
    def key(self) -> QueueKey:
        """Orders it among the choices that are placed."""
        return self.ticket.key_of(self, held=len(self.ticket.placed) - 1)

    @property
    def suspect_crashes(self) -> int:
        return sum(self.crashes.values())

    def submit(self) -> Submit:
        """Gives it a new id, and returns what a worker needs to start it or to carry on."""
        self.id = secrets.token_urlsafe(9)
        self.solo = self.suspect_crashes >= CRASHES_BEFORE_SOLO
        self.accepted = False
        terms = self.ticket.generation.terms
        return structs.replace(
            self.choice.submit(self.id, group=self.ticket.group, adapter=self.ticket.adapter),
            tenant=self.ticket.tenant,
            priority=terms.priority,
            streamed=terms.streamed,
            interrupted=self.interrupted,
            solo=self.solo,
        )

    def interrupt(self) -> None:
        """Notes that it was running when it lost its worker. Only a stream has anyone who sees the pause."""
        self.interrupted = self.ticket.generation.terms.streamed

    def blame(self, boot: str, running: bool) -> None:
        """Notes that its worker may have crashed, and fails the request if that has happened too often."""
        if self.solo:
            is_suspect = self.accepted  # Until then, it had not been given the engine.
        else:
            has_met_too_many = len(self.crashes) >= COINCIDENCES
            is_suspect = running or has_met_too_many
        self.crashes[boot] = is_suspect
        if self.suspect_crashes >= CRASHES_BEFORE_SOLO + SOLO_CRASHES:
            reason = f"this request crashed {SOLO_CRASHES} workers while running alone"
            self.ticket.generation.fail(Unavailable(500, reason))

    def refuse(self, reason: str, param: str) -> None:
        """Fails the request for a worker's reason, which names the field as the engine knows it."""
        if param == "adapter":  # The client named one that is served, so the fault is ours.
            return self.ticket.generation.fail(Unavailable(503, reason))
        if param == "grammar":
            param = self.choice.job.grammar_param
            reason = f"{param}: {reason}"
        self.ticket.generation.fail(RequestError(reason, param))


class Ticket:
    def __init__(self, generation: Generation, arrivals: Iterator[int], adapter: AdapterChoice = None) -> None:
        self.generation = generation
        self.adapter = adapter
        self.tenant = generation.tenant_name
        self.group = secrets.token_hex(8)  # The request's id would not do, since clients choose it and may repeat it.
        self.assignments: list[Assignment] = []
        self.placed: set[Assignment] = set()
        self.accepted = False  # Some worker has compiled its grammar and decoded its images.
        self.image_bytes = 0  # The files of its images take so many.
        self.least_context = 0  # Its longest choice needs this much for one more token.
        self._whole_context: int | None = None  # It needs this much for the whole reply, if that has a limit.
        self._queue: list[tuple[bool, int, Assignment]] = []  # This heap has the interrupted first, then by index.
        self._start_overs = 0
        self._arrivals = arrivals
        self._arrival = next(arrivals)
        self._ever_placed = 0

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def first(self) -> Assignment:
        return self._queue[0][-1]

    @property
    def key(self) -> QueueKey:
        """Orders it in the line, by its first queued choice."""
        return self.key_of(self.first, held=len(self.placed))

    @property
    def may_change_weights(self) -> bool:
        """Says whether it could start over. A stream cannot once it has output, because its client has read that."""
        if self.generation.terms.streamed:
            return not self.generation.has_output
        return self._start_overs < START_OVERS

    def key_of(self, assignment: Assignment, held: int) -> QueueKey:
        return queue_key(
            interrupted=assignment.interrupted,
            priority=self.generation.terms.priority,
            held=held,
            arrival=self._arrival if assignment.arrival is None else assignment.arrival,
        )

    def needed_context(self, longest_context: int) -> int:
        """Returns the context that a worker must have. A reply that could outgrow all starts on any, and moves on."""
        if self._whole_context and self._whole_context <= longest_context:
            return self._whole_context
        return self.least_context

    def take_on_choices(self) -> None:
        """Queues the generation's present wave."""
        choices = self.generation.choices
        self.assignments = [Assignment(self, choice) for choice in choices]
        wholes = [c.prompt_tokens + c.sampling.max_tokens for c in choices if c.sampling.max_tokens is not None]
        self._whole_context = max(wholes) if len(wholes) == len(choices) else None
        self.least_context = 0
        self.enqueue(self.assignments)

    def enqueue(self, assignments: Iterable[Assignment]) -> None:
        for assignment in assignments:
            choice = assignment.choice
            self.placed.discard(assignment)
            next_tokens = 0 if choice.sampling.max_tokens == 0 else 1
            self.least_context = max(self.least_context, choice.length + next_tokens)
            heapq.heappush(self._queue, (not assignment.interrupted, choice.index, assignment))
        if not (self.placed or self.generation.started_at):
            self.generation.weights = None

    def place_first(self) -> Assignment:
        """Takes the first choice off the queue. After each small share of them, a batch goes to the line's back."""
        assignment = heapq.heappop(self._queue)[-1]
        self.placed.add(assignment)
        if assignment.arrival is None:
            assignment.arrival = self._arrival
            self._ever_placed += 1
            if self._ever_placed % SMALL_SHARE == 0:
                self._arrival = next(self._arrivals)
        return assignment

    def change_weights(self, weights: str | None) -> None:
        """Binds it to these weights, and forgets whatever others have given it. Nothing may be placed."""
        if self.generation.weights:
            self._start_overs += 1
            self._queue = []
            self.least_context = 0
            self.generation.start_over()
            self.enqueue(self.assignments)
        self.generation.weights = weights

    def close(self) -> None:
        self.assignments = []
        self.placed = set()
        self._queue = []
