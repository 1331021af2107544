"""Runs many short `paged` commands, each in a fork, so that the imports are paid for once.

Reads a JSON list of [arguments, variables], and prints a JSON list of what each command wrote.
"""

import io
import json
import os
import runpy
import signal
import sys
import tempfile
from contextlib import redirect_stdout, suppress


def paged(arguments):
    sys.argv = ["paged", *arguments]
    runpy.run_module("paged", run_name="__main__")


def in_fork(arguments, variables):
    with tempfile.TemporaryFile("w+") as output:
        if child := os.fork():
            os.waitpid(child, 0)
            output.seek(0)
            return output.read()
        try:
            signal.alarm(20)
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            os.environ.update(variables)
            paged(arguments)
        except BaseException as ending:
            print(ending)
        finally:
            sys.stdout.flush()
            os._exit(0)


if __name__ == "__main__":
    with suppress(SystemExit), redirect_stdout(io.StringIO()):
        paged(["serve", "--help"])
    print(json.dumps([in_fork(*command) for command in json.load(sys.stdin)]))
