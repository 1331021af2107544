"""One run: take up what an earlier one left, send each other row through the server's own routes, and sum up."""

import asyncio
import logging
import signal
import sqlite3
import sys
import time
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

import uvloop

from paged_common.settings import ServeSettings
from paged_inference_engine.api import SetupError

from ..progress import progress_bar
from .output import Output, open_output
from .rows import Row, read_rows
from .server import PrivateServer, answering_names, private_server

log = logging.getLogger("paged.batch")

ROWS_PER_SLOT = 2  # so that a slot which falls free has a row waiting
LOGGED_FAILURES = 10
DRAW_SECONDS, LOG_SECONDS = 0.1, 30  # between reports of progress: on a terminal, and elsewhere
CARRY_ON = "run the same command to carry on"


def run_batch(settings: ServeSettings, input: Path, output_path: Path, max_inflight: int | None) -> None:
    if input.resolve() == output_path.resolve():
        raise SetupError("the input and the output must be different files")
    next(read_rows(input), None)  # an input that cannot be read leaves no output behind
    logging.getLogger("paged.request").setLevel(logging.WARNING)  # the output says how each one went
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        with open_output(output_path.resolve()) as output:
            output.resume(read_rows(input), answering_names(settings))
            if output.written:
                log.info("Carrying on: %d of %d rows are answered", output.written, output.total)
            if output.written < output.total:
                uvloop.run(_answer_all(settings, output.unanswered(read_rows(input)), output, max_inflight))
                output.rewrite()
    except KeyboardInterrupt:
        log.warning("Stopped: %s", CARRY_ON)
        sys.exit(130)
    except (OSError, sqlite3.OperationalError) as error:
        raise SetupError(f"cannot write {output_path} ({error}): mend that, and {CARRY_ON}") from None
    log.info("Wrote %s: %d rows answered, %d failed", output_path, output.written - output.failed, output.failed)


async def _answer_all(settings: ServeSettings, rows: Iterator[Row], output: Output, max_inflight: int | None) -> None:
    async def answer_rows(server: PrivateServer) -> None:
        for row in rows:
            await _answer(row, server, output)

    try:
        async with asyncio.TaskGroup() as tasks, private_server(settings, tasks) as server:
            reporting = tasks.create_task(_report_progress(output))
            async with asyncio.TaskGroup() as lanes:
                for _ in range(min(max_inflight or ROWS_PER_SLOT * server.slots, output.total)):
                    lanes.create_task(answer_rows(server))
            reporting.cancel()
    except ExceptionGroup as errors:
        raise _first_of(errors) from None


async def _answer(row: Row, server: PrivateServer, output: Output) -> None:
    response, error = None, {"code": "invalid_row", "message": row.problem, "param": None}
    if not row.problem:
        status, request_id, body = await server.post(row.url, row.body)
        if status == HTTPStatus.SERVICE_UNAVAILABLE:  # no fault of this row, and the rest would follow
            raise SetupError(f"{body['error']['message']}: {CARRY_ON}")
        response = {"status_code": status, "request_id": request_id, "body": body}
        if status == HTTPStatus.OK:
            if body["model"] not in server.models:  # which a later run checks. Clef's route repeats any name
                body["model"] = server.models[0]
            return output.append(row, response, None)
        cause = body["error"]
        error = {"code": cause["code"] or cause["type"], "message": cause["message"], "param": cause["param"]}
    output.append(row, response, error | {"message": f"line {row.line}: {error['message']}", "line": row.line})
    if output.failed <= LOGGED_FAILURES:  # by its code, since a message may quote the request
        more = "; further failures are only in the output" if output.failed == LOGGED_FAILURES else ""
        log.warning("Line %d failed (%s)%s", row.line, row.problem or error["param"] or error["code"], more)
    await asyncio.sleep(0)  # a run of bad lines must not starve the links to the workers


async def _report_progress(output: Output) -> None:
    with progress_bar() as bar:
        task, logged_at = bar.add_task("Answering", total=output.total, completed=output.written), time.monotonic()
        try:
            while True:
                await asyncio.sleep(DRAW_SECONDS)
                bar.update(task, completed=output.written)
                if bar.disable and time.monotonic() - logged_at > LOG_SECONDS:
                    logged_at = time.monotonic()
                    log.info("%d of %d rows are done", output.written, output.total)
        finally:
            bar.update(task, completed=output.written)


def _first_of(error: Exception) -> Exception:
    return _first_of(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
