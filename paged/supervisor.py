"""Runs frontends and workers as child processes, and restarts any that end. It never loads torch."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
from prometheus_client.multiprocess import mark_process_dead

from paged_common.settings import FrontendSettings, ServeSettings
from paged_inference_engine.api import SetupError

from .child import READY
from .devices import share_devices

log = logging.getLogger("paged.supervisor")

POLL_SECONDS = 0.05
BACK_OFF_SECONDS = (0, 0.25, 0.5, 1, 2, 4, 8, 15)
STEADY_SECONDS = 30  # a child that was ready for this long is restarted at once again
EXIT_SECONDS = 3  # to leave after SIGTERM, on top of a frontend's --shutdown-timeout


@dataclass
class Child:
    """One place in the server, and the process that fills it now."""

    name: str
    arguments: list[str]
    orders: dict[str, Any]
    variables: dict[str, str]
    descriptors: tuple[int, ...] = ()
    frozen_seconds: float | None = None  # how long it may stay stopped before it is replaced

    def __post_init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket
        self._complaint = ""  # why it says that it could not start
        self._start_at = self._ready_at = 0.0
        self._awake_at = time.monotonic()
        self._was_ready = False
        self._restarts = 0

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def tend(self) -> None:
        """Raises `SetupError` if it ends before it has ever been ready."""
        now = time.monotonic()
        if self._process is None:
            if now >= self._start_at:
                self._start()
            return
        status, said = self._process.poll(), ""
        with suppress(OSError):
            said = self._channel.recv(2**16, socket.MSG_DONTWAIT).decode(errors="replace")
        if said.startswith(READY):
            self._was_ready, self._ready_at = True, now
        elif said:
            self._complaint = said
        if status is None:
            return self._end_if_frozen(self._process.pid, now)
        reason = self._complaint or f"{self.name} {_describe(status)}"
        if not self._was_ready:
            short_of_memory = "; if memory ran out, lower --num-blocks or use a smaller model"
            raise SetupError(reason + short_of_memory * (status == -signal.SIGKILL))
        if self._ready_at and now - self._ready_at > STEADY_SECONDS:
            self._restarts = 0
        delay = BACK_OFF_SECONDS[min(self._restarts, len(BACK_OFF_SECONDS) - 1)]
        log.warning("%s; restarting in %g s", reason, delay)
        self._channel.close()
        mark_process_dead(self._process.pid, self.orders["folder"])  # a frontend's queue went with it
        self._process, self._start_at, self._ready_at, self._restarts = None, now + delay, 0.0, self._restarts + 1

    def signal(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def _end_if_frozen(self, pid: int, now: float) -> None:
        """A stopped process has stopped its own watchdog too."""
        if self.frozen_seconds is None or psutil.Process(pid).status() != psutil.STATUS_STOPPED:
            self._awake_at = now
        elif now - self._awake_at > self.frozen_seconds:
            self._complaint = f"{self.name} was frozen for {self.frozen_seconds:g} s"
            self.kill()

    def _start(self) -> None:
        """In a process group of its own, so that Ctrl-C reaches only the supervisor."""
        self._complaint = ""
        self._channel, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "paged.child", *self.arguments]
        variables = os.environ | self.variables
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), env=variables, pass_fds=self.descriptors, process_group=0
            )
        with suppress(OSError):  # it has died already, which the next turn reports
            self._channel.sendall(json.dumps(self.orders).encode() + b"\n")


def supervise(settings: ServeSettings | FrontendSettings, listener: socket.socket) -> None:
    """Until SIGTERM or SIGINT. Frontends stop first, so that open requests finish; a second signal ends all at once."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: signals.append(number))

    with socket_folder() as folder:
        workers, frontends = _plan(settings, folder, listener.fileno())
        try:
            while not signals:
                for child in workers + frontends:
                    child.tend()
                time.sleep(POLL_SECONDS)
            listener.close()
            for children, seconds in ((frontends, settings.shutdown_timeout + EXIT_SECONDS), (workers, EXIT_SECONDS)):
                deadline = time.monotonic() + seconds
                for child in children:
                    child.signal(signal.SIGTERM)
                while any(child.running for child in children) and time.monotonic() < deadline and len(signals) == 1:
                    for child in workers if children is frontends else ():  # open requests still need them
                        child.tend()
                    time.sleep(POLL_SECONDS)
        finally:
            for child in frontends + workers:
                child.kill()


def socket_folder() -> tempfile.TemporaryDirectory[str]:
    """Only this user can reach the sockets in it."""
    parent = "/tmp" if len(tempfile.gettempdir()) > 60 else None  # a socket's path has to be short
    return tempfile.TemporaryDirectory(prefix="paged-", dir=parent)


def plan_workers(settings: ServeSettings, folder: str) -> tuple[list[Child], str]:
    """Also returns their endpoints, as a frontend's setting."""
    shares = share_devices(settings)
    binds = [f"ipc://{folder}/worker-{i}" for i in range(len(shares))]
    each = partial(_orders, settings, folder, cpu_kv_share=settings.cpu_kv_share / len(shares))
    workers = [
        Child(f"worker {i}", ["worker"], each(bind=binds[i]), share, frozen_seconds=settings.step_timeout)
        for i, share in enumerate(shares)
    ]
    return workers, ",".join(binds)


def _orders(settings: ServeSettings | FrontendSettings, folder: str, **changes: object) -> dict[str, Any]:
    given = settings.model_dump(exclude_unset=True)  # the engine tells a default from the same value given
    return {"folder": folder, "log_format": settings.log_format, "settings": given | changes}


def _plan(settings: ServeSettings | FrontendSettings, folder: str, listener: int) -> tuple[list[Child], list[Child]]:
    if isinstance(settings, ServeSettings):
        workers, endpoints = plan_workers(settings, folder)
    else:
        workers, endpoints = [], settings.workers
    orders = partial(_orders, settings, folder, workers=endpoints)
    counters = {"PROMETHEUS_MULTIPROC_DIR": folder}
    frontends = []
    for i in range(settings.api_server_count):
        seed = None if settings.seed is None else settings.seed + i  # or they would all draw the same samples
        arguments = ["frontend", str(listener), str(i)]
        frontends.append(Child(f"frontend {i}", arguments, orders(seed=seed), counters, (listener,)))
    return workers, frontends


def _describe(status: int) -> str:
    return (
        f"exited with status {status}"
        if status >= 0
        else f"was ended by signal {-status} ({signal.strsignal(-status)})"
    )
