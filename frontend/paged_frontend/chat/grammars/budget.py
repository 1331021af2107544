"""One request's budget for writing and checking its grammar, and the processes in which grammars are checked.

The frontend never compiles a grammar itself, and a worker gets only one that has compiled within the budget.
"""

import atexit
import hashlib
import json
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from queue import LifoQueue
from typing import Literal, NamedTuple

from paged_inference_engine.api import RequestError

from ...threads.cancellation import check_cancelled

# A request has a base of CPU time, and earns more for each character of its schemas and formats, up to a limit.
BASE_SECONDS = 0.5
SECONDS_PER_CHARACTER = 20e-6
MAX_SECONDS = 8.0  # 512 tools with 1 MB of schemas, each with a pattern that llguidance refuses, took 4 s.
MAX_SECONDS_AT_ONCE = 3.0  # This bounds what a worker compiles. Those tools took 1 s in Qwen's XML.

CHECKERS = 4  # Each process starts when it is first needed, and takes about 25 MB while idle.
REMEMBERED = 8192  # An agent sends the same tools in every turn, so this many verdicts are kept.

Task = Literal["compile", "rehearse", "convert_gbnf", "first_bytes"]


class Outcome(NamedTuple):
    result: str
    reason: str  # This says why the text was refused, or is empty.
    seconds: float


class Budget:
    """It counts the time of the thread that made it, and of the checks that it asks for."""

    def __init__(self, param: str) -> None:
        self._param = param  # Errors name this field of the request.
        self._started = time.thread_time()
        self._checker_seconds = 0.0
        self._characters = 0

    def earn(self, characters: int) -> None:
        self._characters += characters

    def check(self) -> float:
        """Returns the seconds that are left. Raises if there are none, or if the client has left."""
        check_cancelled()
        allowed = min(BASE_SECONDS + SECONDS_PER_CHARACTER * self._characters, MAX_SECONDS)
        left = allowed - self._checker_seconds - (time.thread_time() - self._started)
        if left < 0.001:
            raise self._too_costly()
        return left

    def problem(self, grammar: str, task: Task = "compile") -> str:
        """Returns the reason why llguidance refuses a grammar, or ""."""
        self.check()
        key = hashlib.sha256(f"{task} {grammar}".encode()).digest()
        reason = _verdicts.get(key)
        if reason is None:
            reason = self.run(task, grammar).reason
            _verdicts.put(key, reason)
        return reason

    def run(self, task: Task, text: str) -> Outcome:
        checker = _idle_checkers.get()
        try:
            outcome = checker.run(task, text, seconds=min(self.check(), MAX_SECONDS_AT_ONCE))
        finally:
            _idle_checkers.put(checker)
        if outcome is None:
            raise self._too_costly()
        self._checker_seconds += outcome.seconds
        return outcome

    def _too_costly(self) -> RequestError:
        advice = "simplify its regular expressions, or use fewer optional parts"
        return RequestError(f"{self._param} takes too much time or memory to compile: {advice}", self._param)


class _Checker:
    """A process that runs `checker.py`. It is started again after it has been killed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def run(self, task: Task, text: str, seconds: float) -> Outcome | None:
        """Returns None if the task ran out of time, memory or stack."""
        process = self._running()
        assert process.stdin and process.stdout
        try:
            print(json.dumps([task, text, seconds]), file=process.stdin, flush=True)
            line = process.stdout.readline()
        except BaseException:  # After Ctrl-C, the next task must not get this one's answer.
            self.close()
            raise
        if line:
            return Outcome(*json.loads(line))
        status = process.wait()
        self.close()
        if status >= 0:
            raise RuntimeError(f"the process that checks grammars exited with status {status}")
        return None

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None

    def _running(self) -> subprocess.Popen[str]:
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("checker.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                start_new_session=True,  # Ctrl-C in a terminal is not meant for it.
            )
        return self._process


class _Verdicts:
    """The reasons for the grammars that were checked most recently, by digest."""

    def __init__(self) -> None:
        self._reasons: OrderedDict[bytes, str] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> str | None:
        with self._lock:
            if key in self._reasons:
                self._reasons.move_to_end(key)
            return self._reasons.get(key)

    def put(self, key: bytes, reason: str) -> None:
        with self._lock:
            self._reasons[key] = reason
            if len(self._reasons) > REMEMBERED:
                self._reasons.popitem(last=False)


_verdicts = _Verdicts()
_idle_checkers: LifoQueue[_Checker] = LifoQueue()  # The last one in is used first, so a quiet server starts only one.
for _ in range(CHECKERS):
    _checker = _Checker()
    _idle_checkers.put(_checker)
    atexit.register(_checker.close)
