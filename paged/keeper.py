"""The *keeper* loads a model and warms it up, and then runs no more steps. It forks the worker and its standby.

Forked processes share the keeper's memory until they write to it, and what one writes no other sees. So the weights are
held once, and a worker cannot damage those of its successor. The keeper's children are in its process group, which the
supervisor ends as a whole, so the keeper's own death is an ordinary restart.
"""

import ctypes
import logging
import mmap
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Protocol

from paged_common.link.endpoints import Endpoint
from paged_common.settings import WorkerSettings
from paged_worker.listener import listen
from paged_worker.main import WarmModel, load_model, serve_model
from paged_worker.port import StandbyNews
from paged_worker.signals import DRAIN_SIGNAL

from . import process
from .segments import paths_of
from .watching import FreezeWatch, describe_exit, is_stopped

log = logging.getLogger("paged.supervisor")

POLL_SECONDS = 0.05
FORK_PAUSE_SECONDS = 0.25  # This bounds the rate of forks, if every worker dies at once.
RETRY_SECONDS = 15.0  # A fork that failed, as when memory is short, is tried again after this long.


class Parent(Protocol):
    """Stands for the supervisor, which every process here answers to."""

    def follow(self) -> None:
        """Starts the threads that a process needs, and that a fork leaves behind."""

    def say_ready(self) -> None: ...

    def complain(self, reason: str) -> None: ...


class _Fork:
    """Runs a function in a forked process. The function gets one end of a pipe, and `pipe` is the other."""

    def __init__(self, run: Callable[[Connection], None], parent: Parent) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()

        def main() -> None:
            process.prepare()
            signal.signal(DRAIN_SIGNAL, signal.SIG_DFL)
            parent.follow()
            process.run_and_exit(lambda: run(theirs), parent.complain)

        self.process = context.Process(target=main)
        with theirs:
            self.process.start()
        assert self.process.pid
        self.pid = self.process.pid

    def end(self) -> None:
        """Kills the process if it still runs, and waits until it is gone."""
        self.process.kill()
        self.process.join()
        self.process.close()
        self.pipe.close()


class Keeper:
    def __init__(self, settings: WorkerSettings, parent: Parent, *, listener_fd: int, segments: list[int]) -> None:
        self._settings = settings
        self._parent = parent
        self._listener_fd = listener_fd
        self._segments = segments
        self._worker: _Fork | None = None
        self._standby: _Fork | None = None
        self._standby_pid = ctypes.c_int.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))  # The worker reads this too.
        self._freeze_watch = FreezeWatch(settings.step_timeout)
        self._fork_at = 0.0
        self._has_had_worker = False

    def run(self) -> None:
        """Keeps a worker and a standby until a signal comes, and then lets the worker drain."""
        model = self._load()
        signals = process.catch_signals(signal.SIGTERM, signal.SIGINT, DRAIN_SIGNAL)
        while not signals:
            self._check_standby()
            self._check_worker()
            if not self._standby and time.monotonic() >= self._fork_at:
                self._fork_standby(model)
            if self._standby and not self._worker:
                self._take_over(self._standby)
            wait([fork.process.sentinel for fork in (self._worker, self._standby) if fork], POLL_SECONDS)
        self._end_standby()
        if self._worker and self._worker.process.is_alive():
            os.kill(self._worker.pid, DRAIN_SIGNAL)
            self._worker.process.join()

    def _load(self) -> WarmModel:
        """Loads on a thread that then ends. So do its OpenMP threads, for which a forked process would wait in vain.

        ZeroMQ's threads do not survive a fork either, so another process shows frontends that a worker is loading.
        """

        def show_loading(pipe: Connection) -> None:
            with listen(Endpoint.parse(self._settings.bind), self._settings.link_secret, self._listener_fd):
                pipe.recv()

        placeholder = _Fork(show_loading, self._parent)
        try:
            with ThreadPoolExecutor(1, "loading") as thread:
                return thread.submit(load_model, self._settings).result()
        finally:
            placeholder.end()

    def _stand_by(self, model: WarmModel, pipe: Connection) -> None:
        """Runs in the standby, which touches neither the port nor host memory until the worker before it is gone."""
        takeovers: int = pipe.recv()

        def say_ready() -> None:
            pipe.send("ready")
            self._parent.say_ready()

        socket = listen(Endpoint.parse(self._settings.bind), self._settings.link_secret, self._listener_fd)
        news = StandbyNews(pid=lambda: self._standby_pid.value, takeovers=takeovers)
        serve_model(model, self._settings, socket, say_ready, segments=paths_of(self._segments), standby=news)

    def _fork_standby(self, model: WarmModel) -> None:
        try:
            self._standby = _Fork(lambda pipe: self._stand_by(model, pipe), self._parent)
        except OSError as error:
            if not self._worker:
                raise
            log.warning("Cannot start a standby (%s); trying again in %g s", error, RETRY_SECONDS)
            self._fork_at = time.monotonic() + RETRY_SECONDS
        else:
            self._standby_pid.value = self._standby.pid
            self._fork_at = time.monotonic() + FORK_PAUSE_SECONDS

    def _take_over(self, standby: _Fork) -> None:
        self._worker = standby
        self._standby = None
        self._standby_pid.value = 0
        with suppress(OSError):  # If it has just died, the next check finds that.
            standby.pipe.send(int(self._has_had_worker))
        self._has_had_worker = True

    def _check_standby(self) -> None:
        standby = self._standby
        if standby and (not standby.process.is_alive() or is_stopped(standby.pid)):
            log.warning("The standby (pid %d) is gone or frozen; starting another", standby.pid)
            self._end_standby()

    def _end_standby(self) -> None:
        self._standby_pid.value = 0
        if self._standby:
            self._standby.end()
            self._standby = None

    def _check_worker(self) -> None:
        worker = self._worker
        if worker is None:
            return
        status = worker.process.exitcode
        if status is None:
            if not self._freeze_watch.has_run_out(worker.pid):
                return
            fate = f"was frozen for {self._settings.step_timeout:g} s"
        else:
            fate = describe_exit(status)
            if status > 0 and not _was_ready(worker):  # Its copies would fail alike. It has told the supervisor why.
                process.exit_now(status)
        log.warning("The worker (pid %d) %s; the standby takes over", worker.pid, fate)
        worker.end()
        self._worker = None
        self._fork_at = min(self._fork_at, time.monotonic() + FORK_PAUSE_SECONDS)


def _was_ready(ended: _Fork) -> bool:
    try:
        return ended.pipe.poll() and bool(ended.pipe.recv())
    except (EOFError, OSError):
        return False
