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

from paged_inference_engine.api import SetupError

from .child import READY
from .counters import SharedCounters
from .segments import empty_segment
from .watching import FreezeWatch, OomWatch, describe_exit

log = logging.getLogger("paged.supervisor")

BACK_OFF_SECONDS = (0, 0.25, 0.5, 1, 2, 4, 8, 15)
STEADY_SECONDS = 30  # A child that was ready for this long is restarted at once again.


@dataclass(kw_only=True)
class Child:
    """Stands for one place in the server, and for the process that fills it at the moment."""

    role: str  # This is "worker", "frontend", "keeper" for a worker that has a standby, or a headless "node".
    index: int
    model: str | None = None  # Messages name a worker's model, if the server has several.
    must_start: bool = True  # Otherwise, one that has never been ready is tried again like any other.
    listener: socket.socket | None  # Each process inherits this, so no other program can take its port in between.
    orders: dict[str, Any]
    variables: dict[str, str] = field(default_factory=dict)
    counters: SharedCounters | None = None
    freeze_watch: FreezeWatch | None = None  # It is replaced if it stays stopped until this runs out.
    segments: list[int] = field(default_factory=list)  # These hold KV: first its own, and then its siblings'.

    def __post_init__(self) -> None:
        self.failure_to_start = ""  # This says why it has never been ready, once it has tried.
        self._name = f"{self.role} {self.index}"
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket
        self._complaint = ""  # This is why it says that it could not start.
        self._start_at = 0.0
        self._ready_at = 0.0
        self._was_ever_ready = False
        self._restarts = 0
        self._oom_watch = OomWatch() if self.segments or self.role == "keeper" else None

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
        was_ready_at = self._ready_at
        self._listen(now)
        is_memory_short = self._oom_watch is not None and self._oom_watch.saw_kill_lately()
        standby_took_over = 0 < was_ready_at < self._ready_at  # Each worker of a keeper says that it is ready.
        if is_memory_short and (status or standby_took_over):
            self._fall_back_to_plain_worker()
            status = self._process.returncode
        if status is None:
            self._end_if_frozen(self._process.pid)
        else:
            self._plan_restart(self._process.pid, status, now)

    def signal(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number)

    def kill(self) -> None:
        """Ends its whole process group, which for a keeper includes the worker and the standby."""
        if self._process:
            with suppress(OSError):  # The group is empty.
                os.killpg(self._process.pid, signal.SIGKILL)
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
        self.kill()
        reason = self._complaint or f"{self._name} {describe_exit(status)}"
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

    def _fall_back_to_plain_worker(self) -> None:
        """Gives the memory back for good, since each replacement would take the same memory and be killed again."""
        log.warning("Memory has run out, so %s goes on with no KV in host memory and no standby", self._name)
        self.kill()
        if self.segments:
            empty_segment(self.segments[0])
        self.segments = []
        self.role = "worker"
        self._oom_watch = None

    def _end_if_frozen(self, pid: int) -> None:
        if self.freeze_watch and self.freeze_watch.has_run_out(pid):
            self._complaint = f"{self._name} was frozen for {self.freeze_watch.seconds:g} s"
            self.kill()

    def _start(self) -> None:
        self._complaint = ""
        variables = os.environ | self.variables
        orders = self.orders | {"segments": self.segments}
        if self.counters:
            folder = self.counters.folder()
            variables["PROMETHEUS_MULTIPROC_DIR"] = folder
            orders = orders | {"counters_folder": folder}
        listener_fd = self.listener.fileno() if self.listener else -1
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "paged.child", self.role, str(listener_fd), str(self.index)],
                stdin=theirs.fileno(),
                env=variables,
                pass_fds=[listener_fd, *self.segments] if self.listener else [],
                process_group=0,  # With a group of its own, it does not get the terminal's Ctrl-C.
            )
        with suppress(OSError):  # If it has died already, the next `tend` reports that.
            self._channel.sendall(json.dumps(orders).encode() + b"\n")
