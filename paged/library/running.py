"""The server's jobs on an engine in this process: what the pool, the link and the worker do for a server."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from paged_common.text.tokenizer import Tokenizer
from paged_frontend.generations.choice import Choice, Job
from paged_inference_engine import Engine, Request, RequestError
from paged_inference_engine.machine.interrupts import holding_ctrl_c
from paged_worker.filtering import Filtered
from paged_worker.grammar import Grammars


@dataclass(slots=True)
class Run:
    """One job, and how far it has got."""

    request: Request
    choice: Choice
    error: str | None = None

    @property
    def done(self) -> bool:
        return bool(self.choice.finish or self.error)


class Runner:
    def __init__(self, engine: Engine, folder: Path, tokenizer: Tokenizer) -> None:
        self._engine, self._tokenizer, self._limits = engine, tokenizer, engine.info.limits
        self._grammars = Grammars(folder, self._limits.vocab_size, engine.info.eos_token_ids)
        self._ids = map(str, itertools.count())
        self._open: dict[str, Run] = {}  # every stream's, since one step advances them all

    def prepare(self, job: Job, adapter: str | None) -> Run:
        """Raises `RequestError` if the engine would not take it."""
        if adapter is not None and adapter not in (known := self._engine.info.adapters):
            raise RequestError(f"model must name one of lora_modules ({', '.join(known) or 'none was given'})", "model")
        self._limits.check(job.tokens, job.sampling)
        constraint = self._grammars.compile(job.grammar).result() if job.grammar else None
        if job.token_filter:
            constraint = Filtered(job.token_filter, self._limits.vocab_size, constraint)
        request = Request(
            id=next(self._ids),
            tokens=job.tokens,
            sampling=job.sampling,
            score_from=job.score_from,
            constraint=constraint,
            pooling=job.pooling,
            adapter=adapter,
        )
        return Run(request, Choice(0, job, self._tokenizer))

    @contextmanager
    def submitted(self, runs: Sequence[Run]) -> Iterator[None]:
        """However the block ends, none of these stays in the engine."""
        try:
            with holding_ctrl_c():
                for run in runs:
                    self._engine.add(run.request)
                    self._open[run.request.id] = run
            yield
        finally:
            with holding_ctrl_c():
                for run in runs:
                    self._engine.abort(run.request.id)
                    self._open.pop(run.request.id, None)

    def step(self) -> None:
        with holding_ctrl_c():
            for update in self._engine.step():
                run = self._open.get(update.id)
                if run is None or run.done:
                    continue
                if update.pooled is not None:
                    run.choice.pooled = array("f", update.pooled)
                if update.finish == "error":
                    run.error = update.error
                elif update.tokens or update.finish:
                    run.choice.receive(update.tokens, update.logprobs, update.finish)
                else:
                    run.choice.cached_tokens = update.cached
                if run.done:
                    self._engine.abort(update.id)  # the engine knows nothing of stop strings
