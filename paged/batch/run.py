"""One run takes up what an earlier one left, sends each other row through the server's own routes, and sums up."""

import asyncio
import io
import json
import logging
import signal
import sqlite3
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import uvloop

from paged_common.settings import ServeSettings
from paged_inference_engine.api import SetupError

from ..progress import progress_bar
from .lines import Response
from .output import Output, open_output
from .rows import BatchRow, read_rows
from .server import PrivateServer, answering_names, private_server

log = logging.getLogger("paged.batch")

ROWS_PER_SLOT = 2  # so that a slot which falls free has a row waiting
MAX_INFLIGHT_BYTES = 64 * 2**20  # of the bodies in flight. That is some 16 million tokens, more than KV pools hold
REPLY_BYTES_IN_MEMORY = 2**18  # a longer reply waits on disk, beside the output, until it is whole
LOGGED_FAILURES = 10
WATCH_SECONDS = 0.1  # between looks at the workers' weights, and between redraws of the progress bar
LOG_SECONDS = 30  # between reports of progress, where there is no terminal to draw on
CARRY_ON = "run the same command to carry on"


def run_batch(settings: ServeSettings, input_path: Path, output_path: Path, max_inflight: int | None) -> None:
    if input_path.resolve() == output_path.resolve():
        raise SetupError("the input and the output must be different files")
    next(read_rows(input_path), None)  # an input that cannot be read leaves no output behind
    logging.getLogger("paged.request").setLevel(logging.WARNING)  # the output says how each request went
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        with open_output(output_path.resolve()) as output:
            output.resume(read_rows(input_path), answering_names(settings))
            if output.written:
                log.info("Carrying on: %d of %d rows are answered", output.written, output.total)
            if output.written < output.total:
                uvloop.run(_run(settings, output.unanswered(read_rows(input_path)), output, max_inflight))
            output.rewrite()
    except KeyboardInterrupt:
        log.warning("Stopped: %s", CARRY_ON)
        sys.exit(130)
    except (OSError, sqlite3.OperationalError) as error:
        raise SetupError(f"cannot write {output_path} ({error}): mend that, and {CARRY_ON}") from None
    log.info("Wrote %s: %d rows answered, %d failed", output_path, output.written - output.failed, output.failed)


async def _run(settings: ServeSettings, rows: Iterator[BatchRow], output: Output, max_inflight: int | None) -> None:
    try:
        async with asyncio.TaskGroup() as tasks, private_server(settings, tasks) as server:
            _check_weights(server, output)  # before the rewrite, so that a refused output is left as it is
            output.rewrite()
            watching = tasks.create_task(_watch_weights(server, output))
            reporting = tasks.create_task(_report_progress(output))
            await _answer_all(rows, server, output, max_inflight or ROWS_PER_SLOT * server.slots)
            watching.cancel()
            reporting.cancel()
    except ExceptionGroup as errors:
        raise _first_of(errors) from None


async def _answer_all(rows: Iterator[BatchRow], server: PrivateServer, output: Output, max_inflight: int) -> None:
    """Reads the next row only when the rows in flight are few enough, and small enough."""
    finished: asyncio.Queue[int] = asyncio.Queue()  # the body's size, for each row that has got its line
    inflight_rows = 0
    inflight_bytes = 0

    async def answer(row: BatchRow) -> None:
        await _answer(row, server, output)
        finished.put_nowait(len(row.body))

    async with asyncio.TaskGroup() as tasks:
        for row in rows:
            tasks.create_task(answer(row))
            inflight_rows += 1
            inflight_bytes += len(row.body)
            await asyncio.sleep(0)  # reading a run of long lines must not starve the links to the workers
            while inflight_rows >= max_inflight or inflight_bytes >= MAX_INFLIGHT_BYTES or not finished.empty():
                inflight_bytes -= await finished.get()
                inflight_rows -= 1


async def _answer(row: BatchRow, server: PrivateServer, output: Output) -> None:
    if row.problem:
        _record_failure(output, row, None, {"code": "invalid_row", "message": row.problem, "param": None})
        return
    with SpooledTemporaryFile(REPLY_BYTES_IN_MEMORY, dir=str(output.path.parent)) as reply:
        response = await server.post(row.url, row.body, reply)
        if response.status_code == HTTPStatus.OK:
            _record_answer(output, row, response, server)
            return
        cause = _parse_body(response)["error"]
        if (
            response.status_code == HTTPStatus.SERVICE_UNAVAILABLE
        ):  # this row is not at fault, and the rest would follow
            raise SetupError(f"{cause['message']}: {CARRY_ON}")
        error = {"code": cause["code"] or cause["type"], "message": cause["message"], "param": cause["param"]}
        _record_failure(output, row, response, error)


def _record_answer(output: Output, row: BatchRow, response: Response, server: PrivateServer) -> None:
    if response.system_fingerprint not in output.fingerprints.values():
        _check_weights(server, output)  # this names both fingerprints, unless that worker has gone again
        raise SetupError(f"line {row.line} was answered with other weights than {output.path} was begun with")
    if row.url == "/v1/systemone":  # Clef repeats whatever name it was sent, and a later run checks the name
        body = _parse_body(response)
        if body["model"] not in server.models:
            by_weights = {weights: model for model, weights in output.fingerprints.items()}
            body["model"] = by_weights[str(response.system_fingerprint)]
        response = replace(response, body=io.BytesIO(json.dumps(body, ensure_ascii=False).encode()))
    output.append(row, response, None)


def _record_failure(output: Output, row: BatchRow, response: Response | None, error: dict[str, Any]) -> None:
    output.append(row, response, error | {"message": f"line {row.line}: {error['message']}", "line": row.line})
    if output.failed <= LOGGED_FAILURES:
        reason = row.problem or error["param"] or error["code"]  # a route's message may quote the request
        more = "; further failures are only in the output" if output.failed == LOGGED_FAILURES else ""
        log.warning("Line %d failed (%s)%s", row.line, reason, more)


def _parse_body(response: Response) -> dict[str, Any]:
    response.body.seek(0)
    return json.load(response.body)


def _check_weights(server: PrivateServer, output: Output) -> None:
    for model, fingerprint in server.fingerprints():
        output.require_weights(model, fingerprint)


async def _watch_weights(server: PrivateServer, output: Output) -> None:
    """A worker that is restarted loads whatever the model's folder holds by then."""
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        _check_weights(server, output)


async def _report_progress(output: Output) -> None:
    with progress_bar() as bar:
        task = bar.add_task("Answering", total=output.total, completed=output.written)
        logged_at = time.monotonic()
        try:
            while True:
                await asyncio.sleep(WATCH_SECONDS)
                bar.update(task, completed=output.written)
                if bar.disable and time.monotonic() - logged_at > LOG_SECONDS:
                    logged_at = time.monotonic()
                    log.info("%d of %d rows are done", output.written, output.total)
        finally:
            bar.update(task, completed=output.written)


def _first_of(error: Exception) -> Exception:
    """Returns the first exception of a group, however deeply groups are nested."""
    return _first_of(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
