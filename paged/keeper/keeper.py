"""Keeps a worker and a standby, and lets the standby take over when the worker is gone."""

import logging
import os
import signal
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from typing import NoReturn

from paged_common.settings import WorkerSettings
from paged_common.settings.logs import flush_logs
from paged_worker.main import import_engine
from paged_worker.signals import DRAIN_SIGNAL

from .. import process
from ..devices import runs_on_gpu
from ..watching import FreezeWatch, describe_exit, is_stopped
from .forks import Fork, Offer, Parent
from .held import Held, HeldLoan, HeldModel
from .lives import Lives

log = logging.getLogger("paged.supervisor")

POLL_SECONDS = 0.05
FORK_PAUSE_SECONDS = 0.25  # This bounds the rate of forks, if every worker dies at once.
# A standby that could not start, as when memory is short, is tried again later. Each failure doubles the wait.
FIRST_RETRY_SECONDS = 15.0
LAST_RETRY_SECONDS = 600.0


class Keeper:
    def __init__(self, settings: WorkerSettings, parent: Parent, *, listener_fd: int, segments: list[int]) -> None:
        self._settings = settings
        self._parent = parent
        self._lives = Lives(settings, parent, listener_fd=listener_fd, segments=segments)
        self._held: Held
        self._worker: Fork | None = None
        self._standby: Fork | None = None
        self._freeze_watch = FreezeWatch(settings.step_timeout)
        self._fork_at = 0.0
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._has_had_worker = False

    def run(self) -> None:
        """Keeps a worker and a standby until a signal comes, and then lets the worker drain."""
        if runs_on_gpu(self._settings):
            self._start_on_gpu()
        else:
            self._start_on_cpu()
        signals = process.catch_signals(signal.SIGTERM, signal.SIGINT, DRAIN_SIGNAL)
        while not signals:
            self._check_standby()
            self._check_worker()
            if not self._standby and self._held.can_make_standby and time.monotonic() >= self._fork_at:
                self._fork_standby()
            if self._standby and not self._worker:
                self._take_over(self._standby)
            wait([fork.process.sentinel for fork in (self._worker, self._standby) if fork], POLL_SECONDS)
        self._end_standby()
        self._drain()

    def _start_on_cpu(self) -> None:
        placeholder = Fork(self._lives.show_loading, self._parent)
        try:
            self._held = HeldModel(self._settings)
        finally:
            placeholder.end()

    def _start_on_gpu(self) -> None:
        self._held = HeldLoan()
        self._worker = Fork(partial(self._lives.load_and_serve, self._held), self._parent)
        self._has_had_worker = True
        import_engine()  # No standby then has to.

    def _drain(self) -> None:
        worker = self._worker
        if worker and worker.process.is_alive():
            os.kill(worker.pid, DRAIN_SIGNAL)
        while worker and worker.process.is_alive():
            self._answer(worker)
            worker.process.join(POLL_SECONDS)

    def _fork_standby(self) -> None:
        try:
            self._standby = Fork(partial(self._lives.stand_by, self._held), self._parent)
        except OSError as error:
            if not self._worker:
                raise
            self._retry_later(str(error))
        else:
            self._fork_at = time.monotonic() + FORK_PAUSE_SECONDS

    def _retry_later(self, reason: str) -> None:
        log.warning("Cannot start a standby (%s); trying again in %g s", reason, self._retry_seconds)
        self._fork_at = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, LAST_RETRY_SECONDS)

    def _take_over(self, standby: Fork) -> None:
        """A standby that is not warm yet hears of this once it is."""
        self._worker = standby
        self._standby = None
        self._lives.standby_pid.value = 0
        with suppress(OSError):  # If it has just died, the next check finds that.
            standby.channel.send(int(self._has_had_worker))
        self._has_had_worker = True

    def _check_standby(self) -> None:
        standby = self._standby
        if standby is None:
            return
        has_stopped = standby.has_stopped  # This comes before listening, so that its last words are not missed.
        standby.requests()
        if not has_stopped and not is_stopped(standby.pid):
            if standby.is_warm:
                self._lives.standby_pid.value = standby.pid
                self._retry_seconds = FIRST_RETRY_SECONDS
            return
        status = self._end_standby()
        if has_stopped and status and not standby.is_warm:
            self._retry_later(standby.complaint or f"it {describe_exit(status)}")
        else:
            log.warning("The standby (pid %d) is gone or frozen; starting another", standby.pid)

    def _end_standby(self) -> int | None:
        """Returns the standby's exit status, if there was a standby."""
        self._lives.standby_pid.value = 0
        standby = self._standby
        self._standby = None
        return standby.end() if standby else None

    def _answer(self, worker: Fork) -> None:
        for request in worker.requests():
            if isinstance(request, Offer):
                self._held.keep(request)
            else:
                self._end_standby()
                self._held.let_go()
                with suppress(OSError):
                    worker.channel.send(None)

    def _check_worker(self) -> None:
        worker = self._worker
        if worker is None:
            return
        has_stopped = worker.has_stopped  # This comes before listening, so that its last words are not missed.
        self._answer(worker)
        if not has_stopped and not self._freeze_watch.has_run_out(worker.pid):
            return
        worker.stop()
        self._worker = None
        if worker.is_ready and self._standby:  # It restores the open streams while the worker's memory is unpinned.
            self._lives.is_worker_dying.value = True
            self._take_over(self._standby)
        status = worker.end()
        self._lives.is_worker_dying.value = False

        has_failed_to_start = not worker.is_ready and (not worker.is_warm or status > 0)
        if has_failed_to_start or not self._held.can_make_standby:  # In the first case, its copies would fail alike.
            self._give_up(worker.complaint, status)
        fate = describe_exit(status) if has_stopped else f"was frozen for {self._settings.step_timeout:g} s"
        log.warning("The worker (pid %d) %s; the standby takes over", worker.pid, fate)
        self._fork_at = min(self._fork_at, time.monotonic() + FORK_PAUSE_SECONDS)

    def _give_up(self, complaint: str, status: int) -> NoReturn:
        """Ends as the worker has, so that the supervisor does what it would for a worker without a keeper."""
        self._end_standby()
        if complaint:
            self._parent.complain(complaint)
        if status == -signal.SIGKILL:
            flush_logs()
            signal.raise_signal(signal.SIGKILL)
        if status < 0:
            self._parent.complain(f"the worker {describe_exit(status)}")
        process.exit_now(abs(status))
