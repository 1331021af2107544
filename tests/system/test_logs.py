"""Logging to a pipe, in real processes whose stderr is read late or never."""

import re
import subprocess
import sys

import pytest

from paged_common.settings.logs import MAX_BACKLOG_BYTES

LINES = 10_000
FLOOD = f"""
import logging, sys
from paged import process
from paged_common.settings.logs import setup_logging
from paged_frontend.telemetry.registry import Registry

def run():
    for _ in range({LINES}):
        logging.getLogger("paged").info("x" * 1000)
    [family] = (each for each in Registry().families() if each.name == "paged_dropped_log_lines")
    print(int(family.samples[0].value), flush=True)
    sys.stdin.read()

setup_logging("text")
process.run_and_exit(run)
"""


def python(program):
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe, stderr=pipe, text=True)


def test_a_process_goes_on_and_exits_though_nothing_reads_its_log():
    with python(FLOOD) as flood:
        flood.stdin.close()
        try:
            assert flood.wait(60) == 0
        finally:
            flood.kill()


def test_a_late_reader_gets_a_bounded_backlog_and_a_count_of_the_rest():
    with python(FLOOD) as flood:
        dropped = int(flood.stdout.readline())
        kept = [flood.stderr.readline() for _ in range(LINES - dropped)]
        notice = flood.stderr.readline()
        flood.stdin.close()
    assert all(re.fullmatch(r"[\d:]+ x{1000}\n", line) for line in kept)
    assert MAX_BACKLOG_BYTES < sum(map(len, kept)) < MAX_BACKLOG_BYTES + 2**21  # the pipe itself holds some
    assert f"{dropped} log lines were dropped" in notice


@pytest.mark.parametrize("ending", ["pass", "process.run_and_exit(list)", "signal.raise_signal(signal.SIGTERM)"])
def test_the_last_lines_are_written_at_exit(ending):
    program = f"""
import logging, signal
from paged import process
from paged_common.settings.logs import setup_logging

process.prepare()
setup_logging("text")
for number in range(300):
    logging.getLogger("paged").info("line %d", number)
{ending}
"""
    with python(program) as child:
        _, log = child.communicate(timeout=60)
    assert re.findall(r"line (\d+)", log) == [str(number) for number in range(300)]
