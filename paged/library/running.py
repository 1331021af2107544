"""Runs the server's jobs on an engine in this process, as the pool, the link and the worker do for a server."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from paged_common.text.tokenizer import Tokenizer
from paged_frontend.generations.choice import Choice, Job
from paged_inference_engine import Adapter, Engine, Request, RequestError, Update
from paged_inference_engine.machine.interrupts import holding_ctrl_c
from paged_worker.preparing import Preparer, in_present_cache


@dataclass(slots=True)
class LocalChoice:
    """Pairs a choice with the engine's request for it."""

    choice: Choice
    request: Request
    error: str | None = None

    @property
    def done(self) -> bool:
        return bool(self.choice.finish or self.error)

    def receive(self, update: Update) -> None:
        if update.pooled is not None:
            self.choice.pooled = array("f", update.pooled)
        if update.finish == "error":
            self.error = update.error
        elif update.tokens or update.finish:
            self.choice.receive(update.tokens, update.logprobs, update.finish)
        else:
            self.choice.cached_tokens = update.cached


class LocalWorker:
    def __init__(self, engine: Engine, folder: Path, tokenizer: Tokenizer) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._preparer = Preparer(folder, engine.info)
        self._ids = map(str, itertools.count())
        self._open: dict[str, LocalChoice] = {}  # Those of every stream are here, since one step advances them all.
        self._cache_resets = 0
        # The engine knows those that it was loaded with by their names. Open requests keep what a name once stood for.
        self.adapters: dict[str, str | Adapter] = {name: name for name in engine.info.adapters}

    def reset_prefix_cache(self) -> None:
        self._cache_resets += 1

    def prepare(self, jobs: Sequence[Job], adapter: str | None) -> list[LocalChoice]:
        """Prepares jobs that a server would get as one request. Raises `RequestError` if any cannot be served."""
        info = self._engine.info
        if adapter is not None and adapter not in self.adapters:
            known = ", ".join(self.adapters) or "none was given"
            raise RequestError(f"model must name one of lora_modules ({known})", "model")
        group = next(self._ids)
        prepared = []
        for job in jobs:
            info.limits.check(job.tokens, job.sampling)
            choice = Choice(0, job, self._tokenizer)
            submit = choice.submit(next(self._ids), group=group, adapter=None)
            request = self._preparer.prepare(submit, job.files).result()
            if adapter is not None:
                request = replace(request, adapter=self.adapters[adapter])
            prepared.append(LocalChoice(choice, in_present_cache(request, self._cache_resets)))
        return prepared

    @contextmanager
    def submitted(self, choices: Sequence[LocalChoice]) -> Iterator[None]:
        """Keeps these choices in the engine for as long as the block lasts, however it ends."""
        try:
            with holding_ctrl_c():
                for local in choices:
                    self._engine.add(local.request)
                    self._open[local.request.id] = local
            yield
        finally:
            with holding_ctrl_c():
                for local in choices:
                    self._engine.abort(local.request.id)
                    self._open.pop(local.request.id, None)

    def finish_open(self) -> None:
        """Steps until the engine is idle. What open streams gain meanwhile waits for their readers."""
        while self._engine.busy:
            self.step()

    def step(self) -> None:
        with holding_ctrl_c():
            for update in self._engine.step():
                local = self._open.get(update.id)
                if local is None or local.done:
                    continue
                local.receive(update)
                if local.done:
                    self._engine.abort(update.id)  # The engine knows nothing of stop strings.
