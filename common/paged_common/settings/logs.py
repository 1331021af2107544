"""Writes each log record to stderr as one line of text or JSON, and never makes the caller wait for a reader.

Fields that are given as `extra=` are kept. Never log a prompt or a key.
"""

import json
import logging
import os
import select
import sys
import threading
from datetime import UTC, datetime
from queue import SimpleQueue
from typing import Any, TextIO

MAX_BACKLOG_BYTES = 4 * 2**20  # about 30,000 lines. Beyond it, new lines are dropped
FLUSH_SECONDS = 1.0  # an exit waits this long for a reader

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}  # the last is uvicorn's


def setup_logging(log_format: str) -> None:
    """Has our own loggers, named `paged.*`, report progress, and libraries only warnings."""
    # A file has no reader to wait for, and what is written to it at once outlasts a SIGKILL.
    may_block = sys.stderr is not None and not sys.stderr.seekable()
    handler = _PipeHandler(sys.stderr) if may_block else logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("paged").setLevel(logging.INFO)


def flush_logs() -> None:
    """Waits briefly for the last lines to be written. Call it before `os._exit`, which skips Python's own flush."""
    for handler in logging.getLogger().handlers:
        handler.flush()


def dropped_lines() -> int:
    """Counts the lines that this process has dropped because nothing read them."""
    return sum(handler.dropped for handler in logging.getLogger().handlers if isinstance(handler, _PipeHandler))


class _PipeHandler(logging.Handler):
    """Leaves the writing to a thread, since a pipe, a socket or a terminal blocks its writer when it is full.

    The standard library's `QueueListener` bounds no bytes, and waits for ever at exit if nothing reads.
    """

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._descriptor = stream.fileno()  # a thread that waited in the stream itself would hold its lock at exit
        self._encoding = stream.encoding
        self._queue: SimpleQueue[bytes | threading.Event] = SimpleQueue()  # a signal handler may put to this kind
        # Only `emit` writes these two, and only the thread writes the next two.
        self.dropped = 0
        self._bytes_queued = 0
        self._dropped_reported = 0
        self._bytes_written = 0
        threading.Thread(target=self._write_queued, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._line(record)
        except Exception:
            self.handleError(record)
            return
        if self._bytes_queued - self._bytes_written > MAX_BACKLOG_BYTES:
            self.dropped += 1
        else:
            self._bytes_queued += len(line)
            self._queue.put(line)

    def flush(self) -> None:
        reached = threading.Event()
        self._queue.put(reached)
        reached.wait(FLUSH_SECONDS)

    def _line(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(self._encoding, "backslashreplace")

    def _write_queued(self) -> None:
        while True:
            item = self._queue.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            self._write(item)
            self._bytes_written += len(item)
            if self._bytes_written == self._bytes_queued:
                self._report_dropped()

    def _report_dropped(self) -> None:
        count = self.dropped - self._dropped_reported
        if count:
            self._dropped_reported += count
            message = f"{count} log lines were dropped, because nothing was reading stderr"
            record = logging.getLogger("paged").makeRecord("paged", logging.WARNING, __file__, 0, message, (), None)
            self._write(self._line(record))

    def _write(self, line: bytes) -> None:
        """Writes one line at a time, which keeps it whole among those of other processes on the same pipe."""
        while line:
            try:
                line = line[os.write(self._descriptor, line) :]
            except BlockingIOError:  # the parent made the pipe non-blocking
                select.select([], [self._descriptor], [])
            except OSError:  # the reader is gone
                return


def _extra_fields(record: logging.LogRecord) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS}


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        fields = "".join(f" {name}={value}" for name, value in _extra_fields(record).items())
        line = f"{self.formatTime(record, '%H:%M:%S')} {level}{record.message.strip()}{fields}"
        if line.isprintable():
            return line
        return repr(line)[1:-1]  # escapes, so that no text can forge a line or steer a terminal


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **_extra_fields(record),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)
