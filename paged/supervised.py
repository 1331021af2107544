"""One child of the supervisor, which is started again whenever it ends. `child.py` is what runs inside it."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from paged_inference_engine.api import SetupError

from .child import READY
from .counters import SharedCounters

log = logging.getLogger("paged.supervisor")

BACK_OFF_SECONDS = (0, 0.25, 0.5, 1, 2, 4, 8, 15)
STEADY_SECONDS = 30  # A child that was ready for this long is restarted at once again.


@dataclass(kw_only=True)
class Child:
    """Stands for one place in the server, and for the process that fills it at the moment."""

    role: str  # This is "worker" or "frontend".
    index: int
    model: str | None = None  # Messages name a worker's model, if the server has several.
    must_start: bool = True  # Otherwise, one that has never been ready is tried again like any other.
    listener: socket.socket  # Each process inherits this, so no other program can take its port in between.
    orders: dict[str, Any]
    variables: dict[str, str] = field(default_factory=dict)
    counters: SharedCounters | None = None
    frozen_seconds: float | None = None  # It may stay stopped for this long before it is replaced.

    def __post_init__(self) -> None:
        self.failure_to_start = ""  # This says why it has never been ready, once it has tried.
        self._name = f"{self.role} {self.index}"
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket
        self._complaint = ""  # This is why it says that it could not start.
        self._start_at = 0.0
        self._ready_at = 0.0
        self._awake_at = time.monotonic()
        self._was_ever_ready = False
        self._restarts = 0

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def tend(self) -> None:
        """Starts or restarts the process if that is due. Raises `SetupError` if it must start and cannot."""
        now = time.monotonic()
        if self._process is None:
            if now >= self._start_at:
                self._start()
            return
        status = self._process.poll()  # This comes before listening, so that its last words are not missed.
        self._listen(now)
        if status is None:
            self._end_if_frozen(self._process.pid, now)
        else:
            self._plan_restart(self._process.pid, status, now)

    def signal(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def _listen(self, now: float) -> None:
        with suppress(OSError):
            said = self._channel.recv(2**16, socket.MSG_DONTWAIT).decode(errors="replace")
            if said.startswith(READY):
                self._was_ever_ready = True
                self.failure_to_start = ""
                self._ready_at = now
            elif said:
                self._complaint = said

    def _plan_restart(self, pid: int, status: int, now: float) -> None:
        reason = self._complaint or f"{self._name} {_describe(status)}"
        if self.model:
            reason = f"{self.model}: {reason}"
        if not self._was_ever_ready:
            if status == -signal.SIGKILL:
                reason += "; if memory ran out, lower --num-blocks or use a smaller model"
            if self.must_start:
                raise SetupError(reason)
            self.failure_to_start = reason
        if self._ready_at and now - self._ready_at > STEADY_SECONDS:
            self._restarts = 0
        delay = BACK_OFF_SECONDS[min(self._restarts, len(BACK_OFF_SECONDS) - 1)]
        log.warning("%s; restarting in %g s", reason, delay)
        self._channel.close()
        if self.counters:
            self.counters.forget_gauges_of(pid)
        self._process = None
        self._start_at = now + delay
        self._ready_at = 0.0
        self._restarts += 1

    def _end_if_frozen(self, pid: int, now: float) -> None:
        """Kills a process that stays stopped, since that has stopped its own watchdog too."""
        if self.frozen_seconds is None or psutil.Process(pid).status() != psutil.STATUS_STOPPED:
            self._awake_at = now
        elif now - self._awake_at > self.frozen_seconds:
            self._complaint = f"{self._name} was frozen for {self.frozen_seconds:g} s"
            self.kill()

    def _start(self) -> None:
        self._complaint = ""
        variables = os.environ | self.variables
        orders = self.orders
        if self.counters:
            folder = self.counters.folder()
            variables["PROMETHEUS_MULTIPROC_DIR"] = folder
            orders = orders | {"counters_folder": folder}
        listener_fd = self.listener.fileno()
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "paged.child", self.role, str(listener_fd), str(self.index)],
                stdin=theirs.fileno(),
                env=variables,
                pass_fds=[listener_fd],
                process_group=0,  # With a group of its own, it does not get the terminal's Ctrl-C.
            )
        with suppress(OSError):  # If it has died already, the next `tend` reports that.
            self._channel.sendall(json.dumps(orders).encode() + b"\n")


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
