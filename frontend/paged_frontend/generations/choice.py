"""One sequence of a request: what was asked for, every token that it has gained, and what its route has yet to read.

It holds all that a worker needs, so a worker holds nothing that cannot be rebuilt.
"""

import hashlib
import secrets
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from paged_common.link.messages import AdapterChoice, PlacedImage, Submit, TokenFilter
from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import Logprob, Pooling, PoolingParams, Questions, Sampling

from ..chat.parsing.detokenizer import Decoding, Detokenizer
from .logprobs import Logprobs

NormalFinish = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Job:
    """Describes one sequence to generate or score."""

    tokens: list[int]
    sampling: Sampling
    stop: Sequence[str] = ()
    stop_finish: NormalFinish = "stop"  # This is reported when a stop string ends it.
    skip_special_tokens: bool = True
    decoding: Decoding | None = None
    grammar: str | None = None  # This is in llguidance's form.
    token_filter: TokenFilter | None = None
    grammar_param: str = "grammar"  # Errors name this field of the request, from which those two were made.
    score_from: int | None = None  # The logprobs of tokens[score_from:] are reported too.
    pooling: Pooling | None = None
    images: tuple[PlacedImage, ...] = ()
    files: Mapping[bytes, bytes] = field(default_factory=dict)  # These are the images' files, by their digests.

    @property
    def needs_preparing(self) -> bool:
        """Says whether a worker must first compile a grammar or decode images, either of which may fail."""
        return bool(self.grammar or self.images)


@dataclass(slots=True)
class Event:
    """Holds all that one job has gained since its last event: either scored tokens of its prompt, or new ones."""

    index: int  # This is the job's place in its request.
    scored: bool = False
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # A stop token is here, but not in the text.
    logprobs: Logprobs | None = None
    finish: NormalFinish | None = None
    stop: str | None = None  # This is the stop string that matched.


class Choice:
    def __init__(self, index: int, job: Job, tokenizer: Tokenizer, cache_scope: str = "") -> None:
        self.index = index
        self.job = job
        self._tokenizer = tokenizer
        self.prompt_tokens = len(job.tokens)
        self.sampling = _settled(job.sampling, cache_scope)
        self.start_over()

    def start_over(self) -> None:
        job = self.job
        self.started = False
        self.cached_tokens = 0
        self.output = array("i")
        self.position = job.score_from or self.prompt_tokens  # A worker must send the token at this position next.
        self.finish: NormalFinish | None = None
        self.pooled = array("f")  # This is the result of its job's `pooling`.
        self.last_token_at = 0.0
        self._detokenizer = Detokenizer(
            self._tokenizer, job.stop, job.sampling.min_tokens, job.skip_special_tokens, job.decoding
        )
        # The rest describe what the route has not read.
        self._read_to = self.position
        self._text = bytearray()
        self._scores: Logprobs | None = None
        self._logprobs: Logprobs | None = None

    @property
    def completion_tokens(self) -> int:
        return len(self.output)

    @property
    def length(self) -> int:
        return self.prompt_tokens + len(self.output)

    @property
    def unread_bytes(self) -> int:
        token_bytes = self.output.itemsize * (self.position - self._read_to)
        score_bytes = self._scores.size if self._scores else 0
        logprob_bytes = self._logprobs.size if self._logprobs else 0
        return token_bytes + len(self._text) + score_bytes + logprob_bytes

    def submit(self, id: str, *, group: str, adapter: AdapterChoice) -> Submit:
        """Returns what a worker needs to start this choice, or to carry on from where the last one stopped."""
        job = self.job
        return Submit(
            id=id,
            tokens=job.tokens + self.output.tolist(),
            prompt_len=self.prompt_tokens,
            sampling=self.sampling,
            score_from=self.position if self.position < self.prompt_tokens else None,
            grammar=job.grammar,
            token_filter=job.token_filter,
            pooling=job.pooling if isinstance(job.pooling, PoolingParams) else None,
            questions=job.pooling if isinstance(job.pooling, Questions) else None,
            images=job.images,
            adapter=adapter,
            group=group,
        )

    def receive(self, tokens: list[int], logprobs: list[Logprob] | None, finish: NormalFinish | None) -> int:
        """Takes the update that starts at `position`, and returns how many tokens the reply has gained."""
        if self.position < self.prompt_tokens:
            self._scores = _extended(self._scores, logprobs)
            self.position += len(tokens)
            self.finish = finish
            return 0
        text = self._detokenizer.feed(tokens, last_stops=finish == "stop")
        if self._detokenizer.stopped:
            finish = self.job.stop_finish
            tokens = tokens[: self._detokenizer.count - len(self.output)]
        if finish:
            text += self._detokenizer.flush()
        if logprobs:
            self._logprobs = _extended(self._logprobs, logprobs[: len(tokens)])
        self._text += text.encode()
        self.output.extend(tokens)
        self.position += len(tokens)
        self.finish = finish
        return len(tokens)

    def read(self) -> list[Event]:
        """Returns what has arrived since the last call: scored tokens, then new ones. The last event has the finish."""
        events = []
        start = self._read_to
        if start < self.prompt_tokens:
            scored = self.job.tokens[start : self.position]
            events.append(Event(self.index, scored=True, tokens=scored, logprobs=self._scores))
        new = self.output[max(start - self.prompt_tokens, 0) :].tolist()
        if new or not events:
            events.append(Event(self.index, text=self._text.decode(), tokens=new, logprobs=self._logprobs))
        events[-1].finish = self.finish
        events[-1].stop = self._detokenizer.stopped
        self._read_to = self.position
        self._text = bytearray()
        self._scores = None
        self._logprobs = None
        return events


def _settled(sampling: Sampling, cache_scope: str) -> Sampling:
    """Returns the sampling that workers get. It always has a seed, so that the next worker draws the same noise."""
    seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
    salt = sampling.cache_salt
    if cache_scope or salt:  # With no scope a salt is hashed too, so that none can be chosen to match another scope's.
        salt = hashlib.sha256(f"{cache_scope}:{salt}".encode()).hexdigest()
    return sampling.model_copy(update={"seed": seed, "cache_salt": salt})


def _extended(kept: Logprobs | None, more: list[Logprob] | None) -> Logprobs:
    kept = kept or Logprobs()
    kept.extend(more or ())
    return kept
